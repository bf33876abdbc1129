"""`late-start`: initial values that are probably meant for t = 0, with data that begin later."""

import numpy as np

from node_cli.data.config import DatasetConfig, TableConfig
from node_cli.diagnostic import Code, Diagnostic
from node_cli.expressions.columns import names_in
from node_cli.models.config import EquationsConfig, ModelConfig, ParameterConfig
from node_cli.models.values import initial_of, is_file
from node_cli.training.simulation import Simulation

_MATCHES = 1e-3  # Of a column's range.


def late_start(spec: ModelConfig, source: DatasetConfig, simulation: Simulation) -> Diagnostic | None:
    """Not for times such as calendar years, where the record is far shorter than its distance from zero."""
    timeline = simulation.timeline
    if not (isinstance(spec, EquationsConfig) and isinstance(source, TableConfig)):
        return None
    late = [i for i, each in enumerate(timeline.trajectories) if 0 < each.start < each.end / 2]
    if source.start is not None or not late or timeline.model.layout.initial:
        return None
    fixed = [state for state, text in spec.states.items() if _is_fixed(spec, text, f"model.states.{state}")]
    if not fixed or _begins_on_the_data(simulation, timeline.offsets[late]):
        return None
    start = timeline.trajectories[late[0]].start
    message = (
        f"The initial value of {fixed[0]} is applied at t = {start:g}, where the data begin, not at t = 0."
    )
    fix = f"If it is the value at t = 0, set dataset.start=0. If not, dataset.start={start:g} says so."
    return Diagnostic(Code.LATE_START, message, fix, "advice", key=f"model.states.{fixed[0]}")


def _is_fixed(spec: EquationsConfig, state: object, key: str) -> bool:
    """A number, or an expression of constants and covariates."""
    trained = {name for name, each in spec.parameters.items() if isinstance(each, ParameterConfig)}
    text = initial_of(state)
    names = names_in(text, key) if isinstance(text, str) and not is_file(text) else []
    return text is not None and not trained & set(names)


def _begins_on_the_data(simulation: Simulation, rows: np.ndarray) -> bool:
    timeline = simulation.timeline
    data = timeline.columns(timeline.model.observation.names)
    misses = np.abs(simulation.observables - data)[rows]
    spans = np.fmax.reduce(data) - np.fmin.reduce(data)
    return bool(np.isfinite(misses).any() and not (misses > _MATCHES * spans).any())
