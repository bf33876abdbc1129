"""`model=equations`: from the config to modules."""

from functools import partial

from node_cli.data.dataset import Dataset
from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.operations import COMPARES
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.program import Keyed, Signature
from node_cli.models.calibration import calibrate_networks
from node_cli.models.config import EquationsConfig, EventConfig, ParameterConfig
from node_cli.models.formulas import Formulas, Learned, SymbolTable, initial_leaf
from node_cli.models.layout import Layout
from node_cli.models.model import Dynamics, Model, RowEvent, Scalar
from node_cli.models.names import bounds, check_equations, check_states, first_columns, row_names
from node_cli.models.network import Network
from node_cli.models.observables import build_observation, observed_expressions, state_columns
from node_cli.models.switches import Field
from node_cli.models.triggers import trigger_of
from node_cli.ode.system import DIRECTIONS, Event, Trigger


def build_equations(config: EquationsConfig, dataset: Dataset, root: str = "model") -> Model:
    """`root` is the config key under which the equations were written."""
    check_equations(config, root, (*dataset.inputs, *dataset.covariates))
    return _Builder(config, dataset, root).model()


def _keyed(text: object, key: str) -> Keyed:
    return parse(text, key), key


class _Builder:
    def __init__(self, config: EquationsConfig, dataset: Dataset, root: str) -> None:
        self.config, self.dataset, self.root = config, dataset, root
        trained = {name: p for name, p in config.parameters.items() if isinstance(p, ParameterConfig)}
        self.per_trajectory = [
            Scalar(name, p.init, *bounds(p)) for name, p in trained.items() if p.per_trajectory
        ]
        shared = [(name, p) for name, p in trained.items() if not p.per_trajectory]
        self.scalars = [Scalar(name, p.init, *bounds(p), "scalars", i) for i, (name, p) in enumerate(shared)]
        self.observed = observed_expressions(config, dataset, root)
        self.networks = {name: self.network(name) for name in config.networks}
        learned = Learned([scalar.init for scalar in self.scalars], self.networks.values())
        names = [scalar.name for scalar in self.scalars]
        equations = {n: _keyed(config.equations[n], f"{root}.equations.{n}") for n in config.states}
        self.symbols = SymbolTable(
            learned, self.layout(), list(config.states), names, self.defines(), self.signatures(), equations
        )

    def model(self) -> Model:
        symbols, dynamics = self.symbols, self.dynamics()
        inputs = [keyed for signature in symbols.networks.values() for keyed in signature.inputs]
        # Built only to check names, so that a misspelling in an unused expression is an error too.
        symbols.function([*symbols.defines.values(), *inputs], "any")
        observation = build_observation(self.observed, symbols)
        model = Model(
            symbols.learned,
            symbols.states,
            symbols.layout,
            observation,
            dynamics,
            self.scalars,
            self.per_trajectory,
        )
        model.networks = self.networks
        model.function_of = lambda texts: symbols.function([_keyed(*pair) for pair in texts])
        model.calibrate = partial(calibrate_networks, self.config, symbols, dynamics.field)
        return model

    def network(self, name: str) -> Network:
        spec, key = self.config.networks[name], f"{self.root}.networks.{name}"
        return Network([len(spec.inputs), *spec.hidden, spec.outputs], spec.activation, spec.penalty, key)

    def signatures(self) -> dict[str, Signature]:
        return {
            name: Signature(
                [_keyed(text, f"{self.root}.networks.{name}.inputs") for text in spec.inputs], spec.outputs
            )
            for name, spec in self.config.networks.items()
        }

    def defines(self) -> dict[str, Keyed]:
        constants = {
            name: p for name, p in self.config.parameters.items() if not isinstance(p, ParameterConfig)
        }
        sections = {"parameters": constants, "define": self.config.define}
        return {
            n: _keyed(text, f"{self.root}.{s}.{n}")
            for s, texts in sections.items()
            for n, text in texts.items()
        }

    def layout(self) -> Layout:
        config, dataset = self.config, self.dataset
        firsts = first_columns(config, self.root)
        for column, key in firsts.items():
            self.require(column, key)
        initial = [self.start_column(name) for name, text in config.states.items() if text is None]
        cells = [name for name in row_names(config, self.root) if name in dataset.measured]
        names = tuple(scalar.name for scalar in self.per_trajectory)
        return Layout(
            names,
            dataset.covariates,
            tuple(initial),
            tuple(firsts),
            dataset.inputs,
            dataset.hold,
            tuple(cells),
        )

    def require(self, column: str, key: str) -> str:
        if column not in self.dataset.columns:
            raise bad_config(
                key, f"The data has no column '{column}'.", suggest(column, self.dataset.columns)
            )
        return column

    def start_column(self, state: str) -> str:
        states = list(self.config.states)
        column = state_columns(self.observed, states).get(states.index(state), state)
        if column not in self.dataset.measured:
            message = f"'{state}' starts from its first observation, but no column of the data measures it."
            raise bad_config(
                f"{self.root}.states.{state}", message, "Give it a number, a parameter or first(COLUMN)."
            )
        return column

    def dynamics(self) -> Dynamics:
        config, root, symbols = self.config, self.root, self.symbols
        field = Field(symbols)
        start = [self.initial_value(name) for name in config.states]
        events, conditions, row_events = [], [], {}
        for index, (name, spec) in enumerate(config.events.items()):
            key = f"{root}.events.{name}"
            trigger, times = trigger_of(spec, key), [_keyed(text, f"{key}.at") for text in spec.at or []]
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
        crossing = symbols.function(conditions) if conditions else None
        return Dynamics(field, symbols.function(start, "start"), tuple(events), crossing, row_events)

    def initial_value(self, state: str) -> Keyed:
        text, key = self.config.states[state], f"{self.root}.states.{state}"
        return (
            (Node("name", name=initial_leaf(self.start_column(state))), key)
            if text is None
            else _keyed(text, key)
        )

    def action(self, spec: EventConfig, trigger: Trigger, key: str) -> Formulas | None:
        if not spec.set:
            return None
        check_states(spec.set, self.config, f"{key}.set")
        new_state = [_keyed(spec.set.get(name, name), f"{key}.set.{name}") for name in self.config.states]
        return self.symbols.function(
            new_state, {Trigger.ROWS: "rows", Trigger.EVERY_STEP: "every_step"}.get(trigger, "flow")
        )

    def depends_on_trained(self, times: list[Keyed]) -> bool:
        program = self.symbols.function(times, "start").program
        trained = {scalar.name for scalar in (*self.scalars, *self.per_trajectory)}
        return bool(program.uses("network") or trained.intersection(program.uses("leaf")))


def _condition(text: object, key: str) -> Keyed:
    node = parse(text, key)
    if node.op in COMPARES:
        message = "`when` takes an expression that crosses zero, not a true-or-false condition."
        raise bad_config(key, message, "For x < 1, write `when: x - 1` with `direction: down`.")
    return node, key
