"""`dataset.test.estimate_start`: a test record's initial state, fitted to its leading rows."""

from dataclasses import replace

import numpy as np

from node_cli.data.config import DatasetConfig, TableConfig
from node_cli.data.dataset import TEST, Dataset, Floats, Trajectory
from node_cli.diagnostic import Code, Diagnostic, summarised
from node_cli.models.model import Model
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.likelihood.measurements import censored_cells
from node_cli.training.simulation import simulate
from node_cli.training.sizes import initial_states
from node_cli.training.timeline import Timeline

_KEY = "dataset.test.estimate_start"
_PROBE = 1e-3  # Of a state's size: the step of a central difference, far above the solver's error.
_TIE = 1e-6  # What the rows leave open stays where the model starts it.
_UNSEEN = 1e-5  # A change in the rows, for a change of one size, that the solver's error could hide.
_MOST_SOLVES = 100


def rows_for_test_start(source: DatasetConfig) -> int:
    return (source.test_start_rows or 0) if isinstance(source, TableConfig) else 0


def with_test_starts(
    model: Model, dataset: Dataset, backend: Backend, source: DatasetConfig, loss: LossConfig
) -> tuple[Dataset, list[Diagnostic]]:
    """Everything that was trained stays as it is."""
    if not (rows := rows_for_test_start(source)) or model.dynamics is None:
        return dataset, []
    trajectories, findings = list(dataset.trajectories), []
    spread = np.nan_to_num(np.nanstd(Timeline(model, dataset.training()).columns(model.observation.names), 0))
    for index, each in enumerate(trajectories):
        if each.split[0] == TEST:
            fit = _StartFit(model, dataset, backend, loss, each, rows, np.where(spread > 0, spread, 1))
            state, open_states = fit.solved()
            trajectories[index] = replace(each, state=state)
            findings += [_undetermined(each, open_states, rows)] if open_states else []
    return replace(dataset, trajectories=trajectories), findings[:1]


class _StartFit:
    """Its variables are the states' moves from the model's own start, in units of their sizes."""

    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        backend: Backend,
        loss: LossConfig,
        whole: Trajectory,
        rows: int,
        spread: Floats,
    ) -> None:
        self.model, self.dataset, self.backend, self.spread = model, dataset, backend, spread
        self.whole, self.rows = whole, rows
        self.leading = whole if dataset.hold == "cubic" or whole.t[0] < whole.start else _head(whole, rows)
        timeline = Timeline(model, replace(dataset, trajectories=[self.leading]))
        self.data = np.where(
            censored_cells(loss, timeline), np.nan, timeline.columns(model.observation.names)
        )[:rows]
        self.usual = initial_states(timeline, backend)[0]
        first = self.data[whole.t[:rows] == whole.start]
        measured = [
            state
            for state, column in model.observation.states.items()
            if np.isclose(first[:, model.observation.names.index(column)], self.usual[state], 1e-6, 0).any()
        ]
        self.hidden = np.setdiff1d(np.arange(len(model.states)), measured)
        self.sizes = np.array(model.state_sizes or [1.0] * len(model.states))[self.hidden]

    def solved(self) -> tuple[Floats | None, list[str]]:
        """The state, and the names of those that the rows do not determine."""
        from scipy.optimize import least_squares

        start = np.zeros(len(self.hidden))
        if not len(start):
            return None, []
        if not np.isfinite(self.residuals(start)).all():
            return None, [self.model.states[state] for state in self.hidden]
        found = least_squares(self.residuals, start, self.jacobian, max_nfev=_MOST_SOLVES, gtol=1e-12)
        _, strengths, directions = np.linalg.svd(found.jac, full_matrices=False)
        is_open = (np.abs(directions[strengths < _UNSEEN]) > 0.1).any(0)
        return self.state(found.x), [self.model.states[state] for state in self.hidden[is_open]]

    def state(self, x: Floats) -> Floats:
        state = np.full(len(self.usual), np.nan)
        state[self.hidden] = self.usual[self.hidden] + self.sizes * x
        return state

    def misses(self, points: Floats) -> Floats:
        """A row for each point. All are solved at once, as copies of the trajectory."""
        copies = [replace(self.leading, state=self.state(x)) for x in points]
        solved = simulate(self.model, replace(self.dataset, trajectories=copies), self.backend).observables
        values = solved.reshape(len(points), len(self.leading), -1)[:, : self.rows]
        return np.asarray(((values - self.data) / self.spread)[:, ~np.isnan(self.data)])

    def residuals(self, x: Floats) -> Floats:
        return np.append(self.misses(x[None])[0], _TIE * x)

    def jacobian(self, x: Floats) -> Floats:
        """One-sided beside a point that cannot be solved, such as a level below zero."""
        steps = _PROBE * np.eye(len(x))
        here, up, down = np.split(self.misses(np.vstack([x, x + steps, x - steps])), [1, 1 + len(x)])
        one_sided = np.nan_to_num(np.where(np.isnan(up), here - down, up - here))
        slopes = np.where(np.isnan(up - down), one_sided, (up - down) / 2) / _PROBE
        return np.vstack([slopes.T, _TIE * np.eye(len(x))])


def _head(whole: Trajectory, rows: int) -> Trajectory:
    """Those rows, and as many more as give each column its next value, which an input may lead up to."""
    later = (np.flatnonzero(~np.isnan(values[rows:]))[:1] for values in whole.columns.values())
    return whole.take(slice(rows + 1 + max((int(each[0]) for each in later if len(each)), default=0)))


def _undetermined(trajectory: Trajectory, states: list[str], rows: int) -> Diagnostic:
    message = (
        f"The first {rows} rows of test trajectory {trajectory.id} do not determine its initial "
        f"{summarised(states)}, so its errors may be those of a wrong start."
    )
    return Diagnostic(Code.NOT_IDENTIFIABLE, message, "Give it more rows.", "warning", key=_KEY)
