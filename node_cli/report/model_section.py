"""The model as it was written, with the values that were fitted, and its noise."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from node_cli.data.config import TableConfig
from node_cli.models.config import EquationsConfig, HamiltonianConfig, MlpConfig, ParameterConfig
from node_cli.models.values import initial_of
from node_cli.report.digest import counted, number, trajectory_name, with_error
from node_cli.report.markup import Html, joined, tag
from node_cli.report.view import View
from node_cli.target import TargetConfig
from node_cli.training.hidden_starts import rows_for_test_start
from node_cli.training.likelihood.entries import Entry, entries_of, expressions_of

_MOST_OPEN, _MOST_NAMES = 12, 6
_NAME = re.compile(r"((?<![\w.])[^\W\d]\w*)")
Line = tuple[str, str, str]  # What is defined, the expression, and a remark.


def equations(view: View) -> Html:
    """Long lists are folded, but never the equations themselves."""
    spec, model = view.config.model, view.simulation.timeline.model
    groups = _written(view, spec) if isinstance(spec, EquationsConfig) else {"": list(_unwritten(view))}
    groups["Networks"] = [
        (f"{name}{_inputs(view, name)}:", f"layers {'-'.join(map(str, sizes))}, {net.activation}", "")
        for name, net in model.networks.items()
        if (sizes := (net.linear[0].in_features, *(x.out_features for x in net.linear)))
    ]
    groups["Fitted starts of test records"] = list(_test_starts(view))
    groups["Noise"] = list(_noise(view))
    trained = {name.partition("[")[0]: "" for name in (*view.result.parameters, *model.networks)}
    trained |= {name: _estimate(**entry) for name, entry in view.result.parameters.items()}
    blocks = (_block(title, lines, trained) for title, lines in groups.items() if lines)
    return tag("div", *blocks, kind="equations")


def _estimate(value: float | None, stderr: float | None, **_: float | None) -> str:
    return " ± ".join(with_error(value, stderr)) if stderr else number(value, 6)


def _block(title: str, lines: list[Line], trained: dict[str, str]) -> Html:
    rows = tag("div", *(_line(each, trained) for each in lines), kind="lines")
    if not title:
        return rows
    if len(lines) > _MOST_OPEN and title != "Definitions":  # Those have the rate laws.
        return tag("details", tag("summary", f"{title} ({len(lines):,})"), rows)
    return joined([tag("h3", title), rows])


def _line(line: Line, trained: dict[str, str]) -> Html:
    left, expression, remark = line
    small = tag("small", _marked(remark, trained)) if remark else ""
    return tag("p", tag("b", left), " ", _marked(expression, trained), " ", small)


def _marked(text: str, trained: dict[str, str]) -> Html:
    """Trained names stand out, and have their values as tooltips."""
    return joined(
        tag("var", part, title=trained[part]) if index % 2 and part in trained else part
        for index, part in enumerate(_NAME.split(text))
    )


def _written(view: View, spec: EquationsConfig) -> dict[str, list[Line]]:
    fitted = _fitted_starts(view)
    trained = {name: each for name, each in spec.parameters.items() if isinstance(each, ParameterConfig)}
    constants = {name: each for name, each in spec.parameters.items() if name not in trained}
    return {
        "": [
            (
                f"d{name}/dt =",
                _brief(text),
                _start(view, initial_of(spec.states.get(name)), len(fitted[name])),
            )
            for name, text in spec.equations.items()
        ],
        "Definitions": _assignments(spec.define),
        "Observed": _assignments(spec.observe),
        "Constants": _assignments(constants),
        "Start": list(_rest(spec)),
        "Events": list(_events(spec)),
        "Priors": [
            (f"{name} ~", each.prior, f"of its {each.prior_scale}" * (each.prior_scale != "linear"))
            for name, each in trained.items()
            if each.prior
        ],
    }


def _fitted_starts(view: View) -> defaultdict[str, set[str]]:
    """For each state, the trajectories in which its start is trained; for an array, that of any element."""
    model, found = view.variables.model, defaultdict[str, set[str]](set)
    states = {model.observation.states.get(i, name): name for i, name in enumerate(model.states)}
    for each in view.variables.per_trajectory:
        if (place := each.column - model.layout.first_initial) >= 0:
            column = model.layout.initial[place]
            found[states.get(column, column).partition("[")[0]].add(each.trajectory)
    return found


def _start(view: View, value: object, fitted: int) -> str:
    """`fitted` counts the trajectories in which it is trained."""
    source, total = view.config.dataset, len(view.simulation.timeline.trajectories)
    time = source.start if isinstance(source, TableConfig) else None
    when, observed = ("", "first") if time is None else (f" at t = {time:.10g}", "nearest")
    if value is not None:
        return f"from {_brief(value)}{when}"
    if not fitted:
        return f"from its {observed} observation{when}"
    others = f" in {fitted:,} of {total:,} trajectories, else from its {observed} observation"
    return f"from a fitted value{when}" + others * (fitted < total)


def _test_starts(view: View) -> Iterator[Line]:
    timeline, rows = view.simulation.timeline, rows_for_test_start(view.config.dataset)
    for each in timeline.trajectories:
        if each.state is not None:
            pairs = zip(timeline.model.states, each.state.tolist(), strict=True)
            values = _some([f"{name} = {number(x, 6)}" for name, x in pairs if not np.isnan(x)])
            yield f"{trajectory_name(each.id)}:", values, f"from its first {counted(rows, 'row')}, not scored"


def _assignments(values: Mapping[str, object]) -> list[Line]:
    return [(f"{name} =", _brief(value), "") for name, value in values.items()]


def _brief(value: object) -> str:
    """A long list, and every digit, are in the whole config."""
    if isinstance(value, float):
        return f"{value:.8g}"
    long = isinstance(value, list) and len(str(value)) > 200
    return f"a list of {np.size(np.array(value, object)):,} numbers" if long else str(value)


def _rest(spec: EquationsConfig) -> Iterator[Line]:
    if spec.steady_state is not None:
        held = ", ".join(f"{name} = {_brief(value)}" for name, value in spec.steady_state.items())
        where = "" if spec.steady_state_where is None else f"where {spec.steady_state_where}"
        yield "at rest", held and f"with {held}", where


def _events(spec: EquationsConfig) -> Iterator[Line]:
    for name, event in spec.events.items():
        crossing = f"when {event.when} crosses 0" + f" {event.direction}ward" * (event.direction != "both")
        triggers = {
            crossing: event.when is not None,
            f"at t = {', '.join(map(str, event.at or []))}": bool(event.at),
            f"at rows with {event.rows}": event.rows is not None,
        }
        trigger = next((text for text, used in triggers.items() if used), "after every step")
        actions = [f"{state} ← {text}" for state, text in event.set.items()] + ["stop"] * event.stop
        yield f"{name}:", f"{trigger}: {', '.join(actions)}", ""


def _unwritten(view: View) -> Iterator[Line]:
    spec, model = view.config.model, view.simulation.timeline.model
    states = _some(model.states)
    if isinstance(spec, TargetConfig):
        arguments = ", ".join(f"{name}={_brief(value)}" for name, value in spec.arguments.items())
        yield f"d[{states}]/dt =" if model.dynamics else "module:", f"{spec.target}({arguments})", ""
    elif isinstance(spec, MlpConfig):
        reads = _some([*model.states, *model.layout.inputs, *model.layout.covariates])
        yield f"d[{states}]/dt =", f"a network of {reads}", ""
    elif isinstance(spec, HamiltonianConfig):
        yield f"d[{states}]/dt =", "Hamilton's equations, with a network as the energy", ""
    elif not isinstance(spec, EquationsConfig):
        yield f"[{_some(spec.outputs)}] =", f"a network of {_some([*map(str, spec.inputs)])}", ""


def _some(names: Collection[str]) -> str:
    first = ", ".join(list(names)[:_MOST_NAMES])
    return first + f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)


def _inputs(view: View, name: str) -> str:
    spec = view.config.model
    written = spec.networks.get(name) if isinstance(spec, EquationsConfig) else None
    return f"({', '.join(map(str, written.inputs))})" if written else ""


def _noise(view: View) -> Iterator[Line]:
    loss, model = view.config.loss, view.simulation.timeline.model
    yield from ((f"{name}:", f"sigma = {text}", "") for name, text in loss.sigma.items())
    if loss.name == "likelihood" and not model.own_loss:
        yield from (_distribution(view, entry) for entry in entries_of(loss.noise, model))


def _distribution(view: View, entry: Entry) -> Line:
    found = {key: view.result.parameters.get(entry.name_of(key)) for key in entry.estimated}
    terms = [f"{key} = {_estimate(**each)}" for key, each in found.items() if each]
    terms += [f"{key} = {text}" for key, text in expressions_of(entry.config)]
    law = entry.config.distribution + f"({', '.join(terms)})" * bool(terms)
    return f"{entry.quantity.name} ~", law, f"{' and '.join(found)} estimated" if found else ""
