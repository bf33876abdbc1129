"""`model=custom`: a user's module with forward(t, y), and the events that it declares."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Dataset
from node_cli.data.elements import abridged
from node_cli.diagnostic import bad_config, suggest, summarised
from node_cli.models.config import EventConfig
from node_cli.models.custom_states import Initial, ToTensor, Trial, build_observation, build_start
from node_cli.models.gradient_hooks import GradientHooks
from node_cli.models.layout import Layout
from node_cli.models.members import declared_initial, declared_observe, declared_penalty, declared_states
from node_cli.models.model import Dynamics, Model, RowEvent, Scalar
from node_cli.models.modes import Modes
from node_cli.models.triggers import trigger_of
from node_cli.models.user_function import Extra, UserCondition, UserFunction, accepts, drivers_for
from node_cli.ode.system import DIRECTIONS, Event, Point, Trigger

_MOST_NAMED_ELEMENTS = 16


class UserField(UserFunction):
    """The module's own `forward`, with what training needs to know of the module as it was built."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__(module, module, _drivers(module, layout))
        self.modes, self.gradient_hooks = Modes(module), GradientHooks(module)


def in_mode(model: Model, training: bool) -> AbstractContextManager[None]:
    """A user's module is in eval mode, but for the blocks that ask for training mode."""
    if model.own_loss:
        return model.own_loss.modes.using(training)
    field = model.dynamics and model.dynamics.field
    return field.modes.using(training) if isinstance(field, UserField) else nullcontext()


def gradient_hooks(model: Model) -> GradientHooks | None:
    field = model.dynamics and model.dynamics.field
    return field.gradient_hooks if isinstance(field, UserField) and field.gradient_hooks.by_name else None


class Concatenate(nn.ModuleList):
    def forward(self, point: Point) -> Tensor:
        return torch.cat([part(point) for part in self], 1)


class EventTimes(nn.Module):
    def __init__(self, owner: nn.Module, times: Any) -> None:
        super().__init__()
        self.owner = owner
        self.user_function: Callable[[], Any] = times if callable(times) else lambda: times

    def values(self, like: Tensor) -> Tensor:
        times = self.user_function()
        parts = [like.new_zeros(0)]
        for part in _listed(times):
            parts.append(part.reshape(-1).to(like) if isinstance(part, Tensor) else like.new_full((1,), part))
        return torch.cat(parts)

    def forward(self, point: Point) -> Tensor:
        return self.values(point.y).expand(len(point.y), -1)


def _listed(times: Any) -> list[Any]:
    if isinstance(times, np.ndarray):
        return list(times.reshape(-1).tolist())
    return list(times) if isinstance(times, list | tuple | range) else [times]


def declared_events(module: nn.Module) -> dict[str, EventConfig]:
    """`events`, an attribute or a method: for each name, a dict with the keys of the YAML form."""
    events = getattr(module, "events", {})
    events = events() if inspect.ismethod(events) else events
    if not (isinstance(events, Mapping) and all(isinstance(spec, Mapping) for spec in events.values())):
        raise bad_config(
            "model", "The module's `events` is not a dict of dicts.", 'Write {"name": {"when": ...}}.'
        )
    for name, spec in events.items():
        for key, value in spec.items():
            _check_key(name, key, value)
    return {name: EventConfig(**spec) for name, spec in events.items()}


def _check_key(event: str, key: str, value: Any) -> None:
    keys, what = [field.name for field in fields(EventConfig)], f"`{key}` of the event '{event}'"
    if key not in keys:
        raise bad_config("model", f"The event '{event}' has an unknown key '{key}'.", suggest(str(key), keys))
    if key in ("when", "set") and not callable(value):
        raise bad_config("model", f"{what} is not a function.", "Give a function of (t, y).")
    if key in ("stop", "every_step") and not isinstance(value, bool):
        raise bad_config("model", f"{what} is {value!r}.", "Give True or False.")
    for time in _listed(value) if key == "at" and not callable(value) else ():
        if not isinstance(time, Real | Tensor):
            raise bad_config("model", f"{what} has {time!r}.", "Give numbers, parameters, or a function.")
        if isinstance(time, Tensor) and time.grad_fn is not None:
            message = f"{what} is computed from a parameter only once, so it would not follow the training."
            raise bad_config("model", message, "Give a function, as in `lambda: [2 * self.delay]`.")


def dose_columns(module: nn.Module) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(e.rows) for e in declared_events(module).values() if e.rows is not None))


def build_custom(
    module: nn.Module, dataset: Dataset, columns: list[str], tensor: ToTensor = torch.tensor
) -> Model:
    """`columns` are those that may be fitted. The module must be where `tensor` puts its results."""
    cells = dose_columns(module)
    columns = [column for column in columns if column not in cells]
    if not (states := declared_states(module) or columns):
        message = "The dataset has no measured columns, which would be the module's states."
        raise bad_config("model", message, 'Name them in the module, as in states = ["x", "v"].')
    layout = Layout((), dataset.covariates, (), (), dataset.inputs, dataset.hold, cells)
    field, trial = UserField(module, layout), Trial(module, dataset, states, tensor)
    observation = build_observation(trial, columns, layout)
    start, layout = build_start(trial, observation, layout)
    # The layout is settled only now, and moves the covariates.
    field.extra = _drivers(module, layout)
    if isinstance(channels := observation.channels, UserFunction):
        channels.extra = drivers_for(channels.user_function, "observe", layout)
    model = Model(
        module, states, layout, observation, _dynamics(field, start, layout), list(named_scalars(module))
    )
    model.trajectory_parameters = [Scalar(name, 0.0) for name in layout.trajectory_parameters]
    model.penalty = declared_penalty(module)
    return model


def described_states(model: Model, dataset: Dataset) -> Iterator[str]:
    """A misspelt state would pass for a hidden one, so those are named."""
    fitted, direct = {*model.observation.names, *model.layout.cells}, model.observation.states
    if dataset.measured and (hidden := [name for i, name in enumerate(model.states) if i not in direct]):
        yield f"States that no column measures directly: {summarised(abridged(hidden))}."
    has_observe = isinstance(model.observation.channels, UserFunction)
    if has_observe and (others := [name for name in dataset.measured if name not in fitted]):
        yield f"Columns that `observe` does not give, and so are not fitted: {summarised(abridged(others))}."


def _dynamics(field: UserField, initial: nn.Module, layout: Layout) -> Dynamics:
    module, events, conditions, start, row_events = field.owner, [], Concatenate(), Concatenate([initial]), {}
    for index, (name, spec) in enumerate(declared_events(module).items()):
        trigger, times = trigger_of(spec, f"model.events.{name}"), torch.zeros(0)
        if trigger == Trigger.WHEN:
            extra = _event_extra(name, spec.when, {}, layout)
            conditions.append(UserCondition(module, spec.when, extra))
        elif trigger == Trigger.AT:
            start.append(timer := EventTimes(module, spec.at))
            with torch.enable_grad():
                times = timer.values(times)
        elif trigger == Trigger.ROWS:
            row_events[index] = RowEvent(str(spec.rows))
        action, direction = _action(module, name, spec, layout), DIRECTIONS[spec.direction]
        events.append(Event(name, trigger, action, spec.stop, direction, len(times), times.requires_grad))
    return Dynamics(field, start, tuple(events), conditions if len(conditions) else None, row_events)


def _drivers(module: nn.Module, layout: Layout) -> Extra:
    if not (layout.inputs or layout.covariates):
        return lambda point: []
    if len(inspect.signature(module.forward).parameters) < 3:
        if _start_reads_them(module, layout):
            return lambda point: []
        message = "The dataset has inputs or covariates, which forward(t, y) has no way to receive."
        raise bad_config(
            "model._target_", message, "Write forward(t, y, u): u has the inputs, then the covariates."
        )
    return lambda point: [torch.stack(layout.drivers(point), 1)]


def _start_reads_them(module: nn.Module, layout: Layout) -> bool:
    """Or the observation, so that the field need not."""
    initial, observe = declared_initial(module), declared_observe(module)
    at_start = initial is not None and not layout.inputs and "u" in Initial(initial, []).arguments
    return at_start or (observe is not None and accepts(observe, 3))


def _action(module: nn.Module, name: str, spec: EventConfig, layout: Layout) -> UserFunction | None:
    if not spec.set:
        return None
    trigger_args: dict[str, Callable[[Point], Tensor]] = (
        {"dt": lambda point: point.dt} if spec.every_step else {}
    )
    if spec.rows is not None:
        column = layout.first_cell + layout.cells.index(str(spec.rows))
        trigger_args["amount"] = lambda point: point.row[:, column : column + 1]
    return UserFunction(module, spec.set, _event_extra(name, spec.set, trigger_args, layout))


def _event_extra(
    name: str, function: Any, trigger_args: dict[str, Callable[[Point], Tensor]], layout: Layout
) -> Extra:
    """After t and y come the trigger's own argument, and then `u` if the function needs one more."""
    names = ["t", "y", *trigger_args]
    if accepts(function, len(names)):
        return lambda point: [read(point) for read in trigger_args.values()]
    if (layout.inputs or layout.covariates) and accepts(function, len(names) + 1):
        return lambda point: [
            *(read(point) for read in trigger_args.values()),
            torch.stack(layout.drivers(point), 1),
        ]
    fix = f"Give a function of ({', '.join(names)}). Where the data has inputs or covariates, `u` may follow."
    raise bad_config("model", f"A function of the event '{name}' takes the wrong arguments.", fix)


def named_scalars(module: nn.Module) -> Iterator[Scalar]:
    """The elements of small parameters that belong to no layer."""
    for name, tensor in module.named_parameters():
        owner = type(module.get_submodule(name.rpartition(".")[0]))
        in_layer = owner.__module__.startswith("torch.nn") and owner not in (
            nn.ParameterList,
            nn.ParameterDict,
        )
        if tensor.requires_grad and not in_layer and tensor.numel() <= _MOST_NAMED_ELEMENTS:
            for element, (index, value) in enumerate(
                zip(np.ndindex(*tensor.shape), tensor.flatten().tolist(), strict=True)
            ):
                label = name if tensor.numel() == 1 else f"{name}[{','.join(map(str, index))}]"
                yield Scalar(label, value, tensor=name, element=element)
