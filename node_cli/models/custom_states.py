"""A user's module's states: what the data measure of them, and where they start.

`observe` and `initial` are called once as the model is built, to learn which names they return.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.compiler.snapshot import Snapshot
from node_cli.data.dataset import Dataset
from node_cli.data.elements import Array, abridged, find_arrays
from node_cli.diagnostic import bad_config, suggest, summarised
from node_cli.expressions.shapes import Shape, element_names
from node_cli.models.layout import Layout
from node_cli.models.members import declared_initial, declared_observe
from node_cli.models.observation import Observation
from node_cli.models.user_function import UserColumns, called, drivers_for, fault_in, what_it_is
from node_cli.ode.system import Point
from node_cli.tensors import to_host

ToTensor = Callable[[Any], Tensor]
START_ARGUMENTS = ("t", "y0", "u")
_ROWS = 7  # Of a trial call. It is raised if there are as many states or columns.


def runs_of(columns: Sequence[int]) -> list[tuple[int, int]]:
    """The ranges that these columns make, in their order."""
    ends = [i + 1 for i, column in enumerate(columns) if list(columns[i + 1 : i + 2]) != [column + 1]]
    return [(columns[first], columns[end - 1] + 1) for first, end in zip([0, *ends], ends, strict=False)]


def _chosen(table: Tensor, runs: list[tuple[int, int]]) -> Tensor:
    parts = [table[:, first:end] for first, end in runs]
    return parts[0] if len(parts) == 1 else torch.cat([table[:, :0], *parts], 1)


class ChosenStates(nn.Module):
    def __init__(self, states: Sequence[int]) -> None:
        super().__init__()
        self.runs = runs_of(states)

    def forward(self, point: Point) -> Tensor:
        return _chosen(point.y, self.runs)


class UserStart(nn.Module):
    """Each state is a column of the trajectory's args, or of what `initial` gives, which follows them."""

    def __init__(self, layout: Layout, given: UserColumns | None, columns: Sequence[int]) -> None:
        super().__init__()
        self.width, self.given, self.runs = layout.args_width, given, runs_of(columns)

    def forward(self, point: Point) -> Tensor:
        args = point.args[:, : self.width]
        return _chosen(args if self.given is None else torch.cat([args, self.given(point)], 1), self.runs)


class Trial:
    """Calls the user's functions at made-up states, and leaves no mark on the module."""

    def __init__(self, module: nn.Module, dataset: Dataset, states: list[str], tensor: ToTensor) -> None:
        self.module, self.dataset, self.states, self.tensor = module, dataset, states, tensor
        self.random = np.random.default_rng(0)
        self.rows = min(set(range(_ROWS, _ROWS + 3)) - {len(states), len(dataset.measured)})

    def first_values(self, names: Sequence[str]) -> Tensor:
        columns = (self.dataset.stacked(name) for name in names)
        return self.tensor(np.tile([np.append(x[~np.isnan(x)], 1.0)[0] for x in columns], (self.rows, 1)))

    def point(self, layout: Layout, sizes: Any = 1.0) -> Point:
        y = sizes * self.random.uniform(0.5, 1, (self.rows, len(self.states)))
        inputs = self.first_values(layout.inputs).repeat_interleave(layout.terms, 1)
        own = self.tensor(np.zeros((self.rows, len(layout.trajectory_parameters))))
        args = torch.cat([own, self.first_values([*layout.covariates, *layout.initial, *layout.firsts])], 1)
        t, zero = self.tensor(float(self.dataset.trajectories[0].start)), self.tensor(0.0)
        return Point(t, zero, zero, self.tensor(y), args, inputs)

    @contextmanager
    def calling(self) -> Iterator[None]:
        with torch.random.fork_rng(devices=[]), Snapshot([self.module], self.module.parameters()).restored():
            yield

    def result(self, function: Any, point: Point, extra: list[Tensor]) -> Any:
        with self.calling(), torch.enable_grad():
            return function(point.t, point.y.clone().requires_grad_().clone(), *extra)

    def copied_states(self, observe: UserColumns, layout: Layout) -> dict[int, int]:
        """The result that is the very value of each state, whatever the time, the data and the weights."""
        near = self.point(layout)
        far = self.point(layout, self.random.choice([-1e3, 1e-3, 1e3], near.y.shape))
        span = float(self.dataset.trajectories[0].clock[-1]) - float(near.t)
        far = far._replace(t=far.t + 0.37 * span, args=1.3 * far.args + 0.1, row=1.3 * far.row + 0.1)
        with self.calling(), torch.no_grad(), self.moved_weights():
            found = _copies(observe, near)
            with suppress(Exception):  # It may refuse states that it will never meet.
                found &= _copies(observe, far)
        return dict(sorted(found, reverse=True))

    def refuse_mixing(self, function: UserColumns, layout: Layout) -> None:
        """Which rows share a call is the solver's choice, so such a result would mean nothing."""
        point = self.point(layout)
        factors = self.tensor(np.linspace(0.5, 1, self.rows)[:, None])
        point = point._replace(args=point.args * factors, row=point.row * factors)
        alone = point._replace(y=point.y[:1], args=point.args[:1], row=point.row[:1])
        with self.calling(), torch.no_grad():
            first, again, single = (to_host(function(each))[0] for each in (point, point, alone))
        scale = np.nan_to_num(np.abs(first)).max(initial=0)
        if np.array_equal(first, again) and (np.abs(first - single) > 1e-4 * scale).any():
            fix = "Each row is a case of its own, so take no max, mean or sum down the rows. Use a constant."
            raise function.fault("This gives a row another value when other rows are beside it.", fix)

    @contextmanager
    def moved_weights(self) -> Iterator[None]:
        """A gain that starts at 1 must not pass for none."""
        trained = [each for each in self.module.parameters() if each.requires_grad]
        saved = [each.clone() for each in trained]
        try:
            for each in trained:
                each.data.mul_(1.01).add_(1e-3)
            yield
        finally:
            for each, values in zip(trained, saved, strict=True):
                each.data.copy_(values)


def _copies(observe: UserColumns, point: Point) -> set[tuple[int, int]]:
    states = {column.tobytes(): state for state, column in enumerate(to_host(point.y).T)}
    results = (column.tobytes() for column in to_host(observe(point)).T)
    return {(states[values], result) for result, values in enumerate(results) if values in states}


def build_observation(trial: Trial, columns: list[str], layout: Layout) -> Observation:
    """`columns` are those that may be fitted."""
    states, observe = trial.states, declared_observe(trial.module)
    if observe is None:
        measured = set(columns)
        direct = {index: name for index, name in enumerate(states) if name in measured}
        return Observation(list(direct.values()), ChosenStates(list(direct)), direct)
    extra, point = drivers_for(observe, "observe", layout), trial.point(layout)
    result = trial.result(observe, point, extra(point))
    if isinstance(result, Mapping) and result:
        arrays = {each.name: each for each in find_arrays(columns, 1)}
        parts = {name: _observed(name, value, trial.rows, arrays) for name, value in result.items()}
        shapes = {name: shape for name, (shape, _) in parts.items()}
        names = [element for _, elements in parts.values() for element in elements]
    else:
        _check_bare(observe, result, trial.rows, columns)
        shapes, names = {None: (len(columns),)}, columns
    for name in (name for name in names if name not in columns and trial.dataset.measured):
        message = f"`observe` gives '{name}', which is not a measured column of the data."
        raise fault_in(observe, message, suggest(name, abridged(columns)))
    channels = UserColumns(trial.module, observe, extra, shapes)
    trial.refuse_mixing(channels, layout)
    copies = trial.copied_states(channels, layout) if trial.dataset.measured else {}
    return Observation(names, channels, {state: names[result] for state, result in sorted(copies.items())})


def _observed(name: Any, value: Any, rows: int, arrays: dict[str, Array]) -> tuple[Shape, Sequence[str]]:
    """The shape of one row's value, and its columns."""
    shape = tuple(value.shape[1:]) if isinstance(value, Tensor) and value.shape[:1] == (rows,) else ()
    if math.prod(shape) == 1:
        return (), [str(name)]
    if (array := arrays.get(name)) and len(array.elements) == math.prod(shape):
        return array.shape, array.elements
    return shape, element_names(str(name), shape)


def _check_bare(observe: Any, result: Any, rows: int, columns: list[str]) -> None:
    shapes = [(rows, len(columns)), *[(rows,)] * (len(columns) == 1)]
    if not (columns and isinstance(result, Tensor) and result.shape in shapes):
        measured = f"the data measure {summarised(columns)}" if columns else "the data measure nothing"
        message = f"`observe` returned {what_it_is(result)} for {rows} rows, and {measured}."
        raise fault_in(observe, message, 'Return a value for each column by name, as in {"height": y[:, 0]}.')


class Initial:
    """The module's `initial` as a function of (t, y, *extra). It takes what it needs by name."""

    def __init__(self, function: Callable[..., Any], states: list[str]) -> None:
        self.__wrapped__, self.states = function, states
        given = inspect.signature(called(function)).parameters.values() if _has_code(function) else ()
        self.arguments = [p.name for p in given if p.name in START_ARGUMENTS or p.default is p.empty]
        for name in (name for name in self.arguments if name not in START_ARGUMENTS):
            fix = "It may take t, y0 (the first observations) and u (the inputs and covariates)."
            raise fault_in(function, f"`initial` has an argument '{name}'.", fix)

    def __call__(self, t: Tensor, y: Tensor, *extra: Tensor) -> Any:
        values = dict(zip([name for name in self.arguments if name != "t"], extra, strict=True), t=t)
        result = self.__wrapped__(**{name: values[name] for name in self.arguments})
        if isinstance(result, np.ndarray):
            return y.new_tensor(result)
        if isinstance(result, list | tuple) and len(result) == len(self.states):
            result = dict(zip(self.states, result, strict=True))
        if isinstance(result, Mapping | nn.ParameterDict):
            return {name: value for name, value in result.items() if value is not None}
        return result

    def extra(self, layout: Layout) -> Callable[[Point], list[Tensor]]:
        if "u" in self.arguments and not (layout.inputs or layout.covariates):
            message = "`initial` takes u, but the dataset has no inputs or covariates."
            raise fault_in(self.__wrapped__, message, "List them under dataset.covariates, or remove it.")
        firsts = slice(layout.args_width - len(layout.firsts), layout.args_width)
        names = [name for name in self.arguments if name != "t"]
        return lambda point: [
            torch.stack(layout.drivers(point), 1) if name == "u" else point.args[:, firsts] for name in names
        ]


def _has_code(function: Any) -> bool:
    """An attribute is read by a built-in function."""
    return getattr(function, "func", None) is not getattr


def build_start(trial: Trial, observation: Observation, layout: Layout) -> tuple[UserStart, Layout]:
    """A state that `initial` leaves out starts from its column, or else is trained for each trajectory."""
    states, function = trial.states, declared_initial(trial.module)
    initial = None if function is None else Initial(function, states)
    if initial and "y0" in initial.arguments:
        if not (trial.dataset.measured and observation.names):
            raise fault_in(function, "`initial` takes y0, but the data measure nothing.", "Remove it.")
        layout = replace(layout, firsts=tuple(observation.names))
    shapes, given = _given(trial, initial, layout) if initial else ({}, [])
    by_name = {name: column for column, name in enumerate(given)}
    left = [index for index, name in enumerate(states) if name not in by_name]
    measured = [index for index in left if index in observation.states]
    hidden = [index for index in left if index not in observation.states]
    if hidden and not trial.dataset.measured:
        message = f"With no data, nothing gives a start to: {summarised([states[i] for i in hidden])}."
        raise bad_config(
            "model", message, f'Give the module `initial`, as in {{"{states[hidden[0]]}": 0.0}}.'
        )
    layout = replace(
        layout,
        trajectory_parameters=tuple(f"initial({states[index]})" for index in hidden),
        initial=tuple(observation.states[index] for index in measured),
    )
    places = {state: column for column, state in enumerate(hidden)}
    places |= {state: column for column, state in enumerate(measured, layout.first_initial)}
    columns = [places[i] if i in places else layout.args_width + by_name[n] for i, n in enumerate(states)]
    if not (initial and shapes):
        return UserStart(layout, None, columns), layout
    values = UserColumns(trial.module, initial, initial.extra(layout), shapes)
    trial.refuse_mixing(values, layout)
    return UserStart(layout, values, columns), layout


def _given(trial: Trial, initial: Initial, layout: Layout) -> tuple[dict[Any, Shape], list[str]]:
    """The shape of each value that `initial` returns, and the states that they make up."""
    point, states = trial.point(layout), trial.states
    result = trial.result(initial, point, initial.extra(layout)(point))
    if isinstance(result, Tensor):
        return {None: (len(states),)}, states
    if not isinstance(result, Mapping):
        count = f" of {len(result)} values" if isinstance(result, list | tuple) else ""
        message = f"`initial` gives {what_it_is(result)}{count}, and the states are: {summarised(states)}."
        raise fault_in(
            initial, message, f'Give a value for each, or a mapping such as {{"{states[-1]}": 0.0}}.'
        )
    known: dict[Any, Array] = {each.name: each for each in find_arrays(states, 1)}
    known |= {name: Array(name, (), (name,)) for name in states}
    for name in (name for name in result if name not in known):
        fix = suggest(str(name), abridged(states))
        raise fault_in(initial, f"`initial` gives '{name}', which is not a state.", fix)
    given = [element for name in result for element in known[name].elements]
    if len(set(given)) < len(given):
        raise fault_in(initial, "`initial` gives both an array and an element of it.", "Keep one of them.")
    return {name: known[name].shape for name in result}, given
