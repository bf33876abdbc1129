"""`train.init_from`: a new run starts from another's weights, which are matched by name."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from node_cli.config.stored import to_plain
from node_cli.data.tabulate import fingerprint
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config
from node_cli.models.config import CoordinateMlpConfig, EquationsConfig
from node_cli.runner.behaviour import departs_from
from node_cli.runner.build.assembly import Setup
from node_cli.runner.session import Session
from node_cli.runner.sources import edited_sources
from node_cli.runs.checkpoint import Checkpoint, read_checkpoint
from node_cli.target import TargetConfig

_KEY, _MOST_NAMES = "train.init_from", 8
_SCALARS = "scalars"  # The tensor in which equations keep all their shared parameters.


def names_of(setup: Setup) -> dict[str, Any]:
    """The names of the numbers in `Model.state()`, which holds them by position."""
    model, layout = setup.model, setup.model.layout
    paths = {id(module): path for path, module in model.module.named_modules()}
    networks = {
        name: {"path": paths[id(network)], "activation": network.activation, "inputs": _inputs(setup, name)}
        for name, network in model.networks.items()
    }
    return {
        "trained": list(model.weights.named),
        "scalars": {scalar.name: (scalar.tensor, scalar.element) for scalar in model.scalars},
        "own": {scalar.name: column for column, scalar in enumerate(model.trajectory_parameters)},
        "starts": {name: column for column, name in enumerate(layout.initial, layout.first_initial)},
        "networks": networks,
    }


def _inputs(setup: Setup, network: str) -> list[str]:
    spec, model = setup.config.model, setup.model
    if isinstance(spec, EquationsConfig | CoordinateMlpConfig):
        texts = spec.networks[network].inputs if isinstance(spec, EquationsConfig) else spec.inputs
        return ["".join(str(text).split()) for text in texts]
    return [*model.states, *model.layout.inputs, *model.layout.covariates]


def take_weights(session: Session, setup: Setup, run: str) -> None:
    try:
        checkpoint, findings = read_checkpoint(Path(run), "best")
    except DiagnosticError as error:
        raise DiagnosticError(replace(error.diagnostic, key=_KEY)) from None
    session.report(findings)
    transfer = _Transfer(setup, checkpoint, run)
    transfer.take_tensors()
    transfer.take_scalars()
    if not transfer.taken:
        message = f"{run} has no parameter or network with the name of one in this model."
        raise bad_config(_KEY, message, f"It has: {_listing(transfer.unused())}.")
    for heading, names in (
        (f"Taken from {run}", transfer.taken),
        ("Moved inside their new bounds", transfer.clipped),
        ("Started from the mean over its trajectories", transfer.averaged),
        ("Not in that run, so started as configured", transfer.new),
        ("In that run but not trained here", transfer.unused()),
    ):
        if names:
            session.say(f"{heading}: {_listing(names)}.")
    if _lacks_state(session, setup, checkpoint, run):
        message = (
            f"With the same code and the tensors of {run}, the module computes something else than there."
        )
        fix = "Only parameters and buffers are saved. Register its random or cached tensors as buffers."
        session.report([Diagnostic(Code.BAD_RUN, message, fix, "warning", key=_KEY)])


def _lacks_state(session: Session, setup: Setup, source: Checkpoint, run: str) -> bool:
    """It can be told only if the code, its arguments and the data are those of the other run."""
    return (
        source.get("behaviour") is not None
        and source["config"]["model"] == to_plain(setup.config)["model"]
        and list(source["data"].values()) == list(fingerprint(setup.dataset).values())
        and not edited_sources(replace(session.job, folder=Path(run)))
        and departs_from(source["behaviour"], setup.model, setup.dataset, setup.backend.placement)
    )


@dataclass
class _Transfer:
    setup: Setup
    source: Checkpoint
    run: str
    taken: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)
    clipped: list[str] = field(default_factory=list)
    averaged: list[str] = field(default_factory=list)

    def take_tensors(self) -> None:
        """Copy networks and other tensors.

        A network's scales are copied too, since its weights assume them.
        """
        model, names = self.setup.model, names_of(self.setup)
        mine, theirs = model.module.state_dict(), self.source["model"]["tensors"]
        for name, network in names["networks"].items():
            self.take_network(name, network, mine)
        whole = isinstance(self.setup.config.model, TargetConfig)
        for name in _loose(mine, names, whole):
            if name in theirs and theirs[name].shape != mine[name].shape:
                raise self.misfit(f"'{name}'", "shape", list(theirs[name].shape), list(mine[name].shape))
            if name in theirs:
                mine[name].copy_(theirs[name])
            if name in names["trained"]:
                (self.taken if name in theirs else self.new).append(name)
        if whole:  # The module may work out attributes as it loads.
            model.module.load_state_dict(mine)
        if model.own_loss:
            model.own_loss.effects.start()

    def take_network(self, name: str, new: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        label = f"network {name}"
        if (old := self.source["names"]["networks"].get(name)) is None:
            self.new.append(label)
            return
        mine, theirs = _under(tensors, new["path"]), _under(self.source["model"]["tensors"], old["path"])
        if _widths(mine) != _widths(theirs):
            raise self.misfit(f"The {label}", "layers of", _widths(theirs), _widths(mine))
        if old["activation"] != new["activation"]:
            raise self.misfit(f"The {label}", "the activation", old["activation"], new["activation"])
        # A renamed input is accepted. A reordered one is refused, since it would get another input's weights.
        if any(a != b and a in old["inputs"] for a, b in zip(new["inputs"], old["inputs"], strict=False)):
            raise self.misfit(f"The {label}", "the inputs", *(", ".join(n["inputs"]) for n in (old, new)))
        for key, tensor in mine.items():
            tensor.copy_(theirs[key])
        self.taken.append(label)

    def take_scalars(self) -> None:
        variables, model = self.setup.variables, self.setup.model
        values, starts = variables.read().tolist(), dict(enumerate(model.layout.initial))
        for position, scalar in variables.scalars.items():
            entry = (
                variables.per_trajectory[position - variables.shared]
                if position >= variables.shared
                else None
            )
            if entry is None:
                value = self.value_of(scalar.name, None) if scalar.tensor == _SCALARS else None
            elif entry.column < len(model.trajectory_parameters):
                value = self.value_of(model.trajectory_parameters[entry.column].name, entry.trajectory)
            else:
                column = self.source["names"]["starts"].get(starts[entry.column - model.layout.first_initial])
                value = self.source["model"]["learned"].get(entry.trajectory, {}).get(column)
            if value is not None:
                values[position] = min(max(value, scalar.low), scalar.high)
                self.clipped += [scalar.name] * (values[position] != value)
        variables.write(variables.placement.tensor(values))

    def value_of(self, name: str, trajectory: str | None) -> float | None:
        """A parameter may be shared in one run and per trajectory in the other."""
        names, state = self.source["names"], self.source["model"]
        value: float | None = None
        if name in names["scalars"]:
            tensor, element = names["scalars"][name]
            value = state["tensors"][tensor].flatten()[element].item()
        elif name in names["own"] and state["learned"]:
            by_id = {each: learned[names["own"][name]] for each, learned in state["learned"].items()}
            value = by_id[trajectory] if trajectory in by_id else fmean(by_id.values())
            if trajectory not in by_id:
                self.averaged.append(name if trajectory is None else f"{name}[{trajectory}]")
        if name not in (found := self.new if value is None else self.taken):
            found.append(name)
        return value

    def unused(self) -> list[str]:
        names, tensors = self.source["names"], self.source["model"]["tensors"]
        scalars = [name for name, (tensor, _) in names["scalars"].items() if tensor == _SCALARS]
        loose = [name for name in _loose(tensors, names, False) if name in names["trained"]]
        offered = [*scalars, *names["own"], *(f"network {name}" for name in names["networks"]), *loose]
        return [name for name in offered if name not in self.taken]

    def misfit(self, what: str, aspect: str, theirs: object, mine: object) -> DiagnosticError:
        message = f"{what} has {aspect} {theirs} in {self.run}, but {mine} here."
        return bad_config(_KEY, message, "Make it the same, or give it another name to start it afresh.")


def _loose(tensors: dict[str, Tensor], names: dict[str, Any], whole: bool) -> list[str]:
    """The tensors outside the networks, which are copied whole by name. All of a user's module's are."""
    inside = tuple(f"{network['path']}." for network in names["networks"].values())
    return [name for name in tensors if not name.startswith(inside) and (whole or name != _SCALARS)]


def _under(tensors: dict[str, Tensor], path: str) -> dict[str, Tensor]:
    prefix = f"{path}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _widths(network: dict[str, Tensor]) -> list[int]:
    shapes = [tensor.shape for name, tensor in network.items() if name.endswith(".weight")]
    return [shapes[0][1], *(shape[0] for shape in shapes)]


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
