"""`model=equations`: from the config to modules."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from node_cli.data.dataset import Dataset
from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.operations import COMPARES
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed, leaf_of_first
from node_cli.models.calibration import calibrate_networks
from node_cli.models.config import EquationsConfig, EventConfig, ParameterConfig
from node_cli.models.formulas import Formulas, Learned, SymbolTable, initial_leaf
from node_cli.models.layout import Layout
from node_cli.models.model import Array, Dynamics, Model, RowEvent, Scalar
from node_cli.models.names import (
    bounds,
    check_bounds,
    check_equations,
    check_states,
    first_columns,
    row_names,
)
from node_cli.models.network import Network
from node_cli.models.observables import build_observation, find_outputs, state_columns
from node_cli.models.priors import prior_of, within_support
from node_cli.models.steady_start import starts_at_rest, with_steady_start
from node_cli.models.switches import Field
from node_cli.models.triggers import trigger_of
from node_cli.models.values import initial_of, initial_values
from node_cli.models.written import Written, keyed
from node_cli.ode.system import DIRECTIONS, Event, Trigger


def build_equations(config: EquationsConfig, dataset: Dataset, root: str = "model") -> Model:
    """`root` is the config key under which the equations were written."""
    check_equations(config, root, (*dataset.inputs, *dataset.covariates))
    return _Builder(config, dataset, root).model()


class _Builder:
    def __init__(self, config: EquationsConfig, dataset: Dataset, root: str) -> None:
        self.config, self.dataset, self.root = config, dataset, root
        self.written = written = Written(config, root, dataset.arrays)
        self.columns, self.measured = set(dataset.columns), set(dataset.measured)
        trained = {name: p for name, p in config.parameters.items() if isinstance(p, ParameterConfig)}
        own = {name: p for name, p in trained.items() if p.per_trajectory}
        shared = {name: p for name, p in trained.items() if not p.per_trajectory}
        self.per_trajectory = list(self.elements(own))
        self.scalars = [
            replace(each, tensor="scalars", element=i) for i, each in enumerate(self.elements(shared))
        ]
        self.outputs = find_outputs(written, dataset)
        self.states = [element for name in config.states for element in written.elements(name)]
        self.networks = {name: self.network(name) for name in config.networks}
        self.started, firsts = self.start_columns(), first_columns(config, root)
        starts = {self.start_leaf(state): written.shapes.get(state, ()) for state in self.started}
        starts |= {leaf_of_first(name): written.column_shapes.get(name, ()) for name in firsts}
        self.symbols = SymbolTable(
            Learned([scalar.init for scalar in self.scalars], self.networks.values()),
            self.layout(firsts),
            list(config.states),
            list(shared),
            written.defines,
            written.signatures,
            {n: written.formula(config.equations[n], f"{root}.equations.{n}") for n in config.states},
            list(own),
            list(starts),
            written.shapes | {leaf: shape for leaf, shape in starts.items() if shape},
        )

    def elements(self, parameters: dict[str, ParameterConfig]) -> Iterator[Scalar]:
        for name, parameter in parameters.items():
            key = f"{self.root}.parameters.{name}"
            values = initial_values(parameter, key, self.written.files).ravel().tolist()
            check_bounds(parameter, values, key)
            prior, logarithmic = prior_of(parameter, key), parameter.scale == "log"
            low, high = within_support(prior, *bounds(parameter), values, key)
            for element, value in zip(self.written.elements(name), values, strict=True):
                yield Scalar(element, value, low, high, logarithmic=logarithmic, prior=prior)

    def model(self) -> Model:
        symbols, dynamics = self.symbols, self.dynamics()
        inputs = [each for signature in symbols.networks.values() for each in signature.inputs]
        # Built only to check names, so that a misspelling in an unused expression is an error too.
        Program([*symbols.defines.values(), *inputs], symbols.scope("any"))
        observation = build_observation(self.outputs, self.written, symbols)
        model = Model(
            symbols.learned,
            self.states,
            symbols.layout,
            observation,
            dynamics,
            self.scalars,
            self.per_trajectory,
        )
        model.networks, model.arrays = self.networks, list(self.arrays())
        model.function_of = lambda texts: symbols.numbers([keyed(*pair) for pair in texts])
        model.network_inputs, model.written = symbols.network_inputs, True
        model.calibrate = partial(calibrate_networks, self.config, symbols, dynamics.field)
        return model

    def arrays(self) -> Iterator[Array]:
        symbols, first = self.symbols, 0
        for kind, names in (
            ("state", symbols.states),
            ("parameter", symbols.scalars),
            ("trajectory_parameter", symbols.trajectory_parameters),
        ):
            for name, position in symbols.positions(names).items():
                if shape := symbols.shapes.get(name):
                    yield Array(name, kind, shape, position + np.arange(math.prod(shape)).reshape(shape))  # type: ignore[arg-type]
        for output in self.outputs:
            if output.shape:
                positions = np.full(output.shape, -1, np.int64)
                positions.flat[output.kept] = first + np.arange(len(output.kept))
                yield Array(output.name, "output", output.shape, positions)
            first += len(output.columns)

    def network(self, name: str) -> Network:
        spec, key = self.config.networks[name], f"{self.root}.networks.{name}"
        return Network([len(spec.inputs), *spec.hidden, spec.outputs], spec.activation, spec.penalty, key)

    def layout(self, firsts: dict[str, str]) -> Layout:
        dataset, cells = self.dataset, row_names(self.config, self.root)
        fitted, given = (
            [
                c
                for state, columns in self.started.items()
                for c in columns
                if self.is_relaxed(state) == relaxed
            ]
            for relaxed in (False, True)
        )
        return Layout(
            tuple(scalar.name for scalar in self.per_trajectory),
            dataset.covariates,
            tuple(fitted),
            (
                *given,
                *(self.require(c, key) for name, key in firsts.items() for c in self.written.columns(name)),
            ),
            dataset.inputs,
            dataset.hold,
            tuple(name for name in cells if name in self.measured),
        )

    def is_relaxed(self, state: str) -> bool:
        """Then its first observation is only where the search begins, and is not worth fitting."""
        return starts_at_rest(self.config, state) and self.config.steady_state_where is None

    def require(self, column: str, key: str) -> str:
        if column not in self.columns:
            raise bad_config(
                key, f"The data has no column '{column}'.", suggest(column, self.dataset.columns)
            )
        return column

    def start_columns(self) -> dict[str, list[str]]:
        """For each state that starts from its first observation, the column of each element."""
        started = [name for name, state in self.config.states.items() if initial_of(state) is None]
        index = {element: i for i, element in enumerate(self.states)}
        first = {name: index[self.written.elements(name)[0]] for name in started}
        direct, found = state_columns(self.outputs, self.written, first), dict[str, list[str]]()
        for state in sorted(started, key=self.is_relaxed):
            for element in self.written.elements(state):
                if (column := direct.get(index[element], element)) not in self.measured:
                    problem = "starts from its first observation, but no column of the data measures it"
                    fix = "Give it a number, a parameter or first(COLUMN)."
                    raise bad_config(f"{self.root}.states.{state}", f"'{element}' {problem}.", fix)
                found.setdefault(state, []).append(column)
        return found

    def start_leaf(self, state: str) -> str:
        return initial_leaf(f"{state}[:]" if state in self.written.shapes else self.started[state][0])

    def dynamics(self) -> Dynamics:
        config, root, symbols = self.config, self.root, self.symbols
        field = Field(symbols)
        start = [self.initial_value(name) for name in config.states]
        events, conditions, row_events = [], [], {}
        for index, (name, spec) in enumerate(config.events.items()):
            key = f"{root}.events.{name}"
            trigger, times = trigger_of(spec, key), [keyed(text, f"{key}.at") for text in spec.at or []]
            action = self.action(spec, trigger, key)
            events.append(
                Event(
                    name,
                    trigger,
                    action,
                    spec.stop,
                    DIRECTIONS[spec.direction],
                    len(times),
                    self.depends_on_trained(times),
                )
            )
            start += times
            if trigger == Trigger.WHEN:
                conditions.append(_condition(spec.when, f"{key}.when"))
            if trigger == Trigger.ROWS:
                cells = [name for name, kind, _ in (action.leaves if action else []) if kind == "cell"]
                row_events[index] = RowEvent(self.require(str(spec.rows), f"{key}.rows"), tuple(cells))
        crossing = symbols.numbers(conditions) if conditions else None
        shapes = [*symbols.state_shapes, *[()] * (len(start) - len(config.states))]
        moving = [
            each for each in (field, crossing, *(e.action for e in events)) if isinstance(each, Formulas)
        ]
        idle = frozenset(symbols.layout.inputs) - {name for each in moving for name, _, _ in each.leaves}
        dynamics = Dynamics(
            field, symbols.function(start, "start", shapes), tuple(events), crossing, row_events, idle
        )
        return with_steady_start(dynamics, self.written, symbols, start[: len(config.states)])

    def initial_value(self, state: str) -> Keyed:
        key = f"{self.root}.states.{state}"
        if state in self.started:
            return Node("name", name=self.start_leaf(state)), key
        return self.written.value(initial_of(self.config.states[state]), key)

    def action(self, spec: EventConfig, trigger: Trigger, key: str) -> Formulas | None:
        if not spec.set:
            return None
        check_states(spec.set, self.config, f"{key}.set")
        new_state = [self.written.formula(spec.set.get(n, n), f"{key}.set.{n}") for n in self.config.states]
        role = {Trigger.ROWS: "rows", Trigger.EVERY_STEP: "every_step"}.get(trigger, "flow")
        return self.symbols.function(new_state, role, self.symbols.state_shapes)

    def depends_on_trained(self, times: list[Keyed]) -> bool:
        program = self.symbols.function(times, "start").program
        trained = {*self.symbols.scalars, *self.symbols.trajectory_parameters}
        return bool(program.uses("network") or trained.intersection(program.uses("leaf")))


def _condition(text: object, key: str) -> Keyed:
    node = parse(text, key)
    if node.op in COMPARES:
        message = "`when` takes an expression that crosses zero, not a true-or-false condition."
        raise bad_config(key, message, "For x < 1, write `when: x - 1` with `direction: down`.")
    return node, key
