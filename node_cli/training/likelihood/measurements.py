"""The measurements as a likelihood sees them: exact, or known only to lie beyond a limit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from node_cli.data.dataset import Floats, censoring_column
from node_cli.diagnostic import DiagnosticError, bad_data
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Keyed, Scope
from node_cli.models.formulas import Formulas
from node_cli.training.config import LossConfig, NoiseConfig
from node_cli.training.likelihood.entries import LIMITS, Entry, entries_of
from node_cli.training.timeline import Flags, Timeline

_DEEPEST = 1e-6
_SIGNS = {-2: "<= ", -1: "< ", 0: "", 1: "> ", 2: ">= "}


@dataclass(frozen=True)
class Measurements:
    """A row for each of the data's, and a column for each that is fitted."""

    entries: list[Entry]
    values: Floats  # A censored cell has its limit, which it may equal. NaN where there is none.
    sides: Floats  # -1 where the value is at most that, 1 where it is at least that, and else 0.

    def where(self, attribute: str) -> Flags:
        """The columns whose distribution is `logarithmic`, or is `discrete`."""
        flags = np.zeros(self.values.shape[1], bool)
        for each in self.entries:
            flags[each.quantity.columns] = getattr(each.distribution, attribute)
        return flags

    @property
    def working(self) -> Floats:
        """Their logarithms, where the distribution is of those."""
        logarithmic = self.where("logarithmic")
        return np.where(logarithmic, np.log(np.where(logarithmic, self.values, 1)), self.values)

    def depth(self) -> float:
        """The least noise over the largest, as far as that can be told from the data. See `depth_of`."""
        depth = 1.0
        for entry in self.entries:
            sizes = np.abs(entry.quantity.of(self.values))
            if not len(sizes := sizes[sizes > 0]):
                continue
            trees = filter(None, map(entry.written, entry.parameter_keys))
            if entry.distribution.logarithmic:
                depth = min(depth, sizes.min() / sizes.max())
            elif entry.distribution.discrete:
                depth = min(depth, np.sqrt(sizes.min() / sizes.max()))
            elif any(entry.quantity.name in node.names() for node, _ in trees):
                depth = min(depth, max(sizes.min() / sizes.max(), _DEEPEST))
        return float(depth)


def read_measurements(noise: Mapping[str, NoiseConfig], timeline: Timeline) -> Measurements:
    names, entries = timeline.model.observation.names, entries_of(noise, timeline.model)
    values = np.where(timeline.skipped[:, None], np.nan, timeline.columns(names))
    marks = np.nan_to_num(timeline.columns([censoring_column(name) for name in names])) * ~np.isnan(values)
    _refuse_other_censoring(timeline)
    for entry in entries:
        columns = entry.quantity.columns
        values[:, columns], marks[:, columns] = _censored(
            entry, values[:, columns], marks[:, columns], timeline
        )
    return Measurements(entries, values, np.sign(marks))


def censored_cells(loss: LossConfig, timeline: Timeline) -> Flags:
    """Those of the fitted columns, scored or not, that are written as a limit or lie beyond one."""
    cells = timeline.censored.copy()
    for entry in entries_of(loss.noise, timeline.model) if loss.name == "likelihood" else ():
        values = timeline.columns([timeline.model.observation.names[i] for i in entry.quantity.columns])
        for _, _, beyond in _beyond_limits(entry, values, timeline):
            cells[:, entry.quantity.columns] |= beyond
    return cells


def _beyond_limits(entry: Entry, values: Floats, timeline: Timeline) -> Iterator[tuple[int, Floats, Flags]]:
    """For each side that has a limit: its sign, the limit in each row, and the values at or beyond it."""
    for key, side in LIMITS.items():
        if written := entry.written(key):
            limits = _limits(written, timeline)[:, None]
            yield side, limits, side * (values - limits) >= 0


def at_row(timeline: Timeline, row: int, message: str, fix: str) -> DiagnosticError:
    """The message ends with the row's time and trajectory."""
    trajectory, line = timeline.locate(row)
    whose = f" in trajectory {trajectory.id}" * (len(timeline.trajectories) > 1)
    return bad_data(f"{message} at t = {timeline.t[row]:g}{whose}.", fix, trajectory.file, line)


def _censored(entry: Entry, values: Floats, marks: Floats, timeline: Timeline) -> tuple[Floats, Floats]:
    """A mark is a cell's own sign, as the dataset has it. It goes before the column's limits."""
    if entry.distribution.discrete:
        impossible = (marks == 0) & ((values < 0) | (values % 1 > 0))
        fix = "Counts are whole and not negative. For rates or averages, use normal or lognormal."
        _refuse(entry, timeline, impossible, values, marks, fix)
    for side, limits, beyond in _beyond_limits(entry, values, timeline):
        unmarked = beyond & (marks == 0)
        values, marks = np.where(unmarked, limits, values), np.where(unmarked, 2 * side, marks)
    if entry.distribution.logarithmic:
        fix = f"It needs positive values. For a limit of detection, set {entry.key}.censored_below."
        _refuse(entry, timeline, values <= 0, values, marks, fix)
    if not entry.distribution.discrete:
        return values, marks
    sides = np.sign(marks)
    inward = np.where(np.abs(marks) == 1, np.floor(sides * values) + 1, np.ceil(sides * values))
    counts = np.where(marks == 0, values, sides * inward)
    fix = "No count, or every count, lies there. Correct the limit."
    _refuse(entry, timeline, (counts < 0) | ((sides > 0) & (counts == 0)), values, marks, fix)
    return counts, marks


def _refuse(entry: Entry, timeline: Timeline, bad: Flags, values: Floats, marks: Floats, fix: str) -> None:
    for row, element in np.argwhere(bad).tolist():
        name = timeline.model.observation.names[entry.quantity.columns[element]]
        value = f"{_SIGNS[int(marks[row, element])]}{values[row, element]:.10g}"
        raise at_row(timeline, row, f"{name} is {entry.config.distribution}, and cannot be {value}", fix)


def _limits(written: Keyed, timeline: Timeline) -> Floats:
    """NaN in a row that has none."""
    model, channels = timeline.model, timeline.model.observation.channels
    symbols = channels.symbols if isinstance(channels, Formulas) else None
    others = [*model.observation.names, *([*symbols.states, *symbols.scalars] if symbols else [])]
    columns = ["t", *(name for name in timeline.dataset.columns if name not in others)]
    hints = dict.fromkeys(others, "A limit is known in advance: use numbers, constants and other columns.")
    program = Program([written], Scope(columns, symbols.defines if symbols else {}, {}, hints), [()])
    cells = {name: timeline.t if name == "t" else timeline.column(name) for name in program.uses("leaf")}
    leaves = {name: torch.from_numpy(values) for name, values in cells.items()}
    return evaluate(program, leaves, torch.from_numpy(timeline.t), {})[:, 0].numpy()


def _refuse_other_censoring(timeline: Timeline) -> None:
    """Any use of such a cell but as a measurement, or as the guess of a start, would take it for a number."""
    model, layout = timeline.model, timeline.model.layout
    fitted = set(model.observation.names) - {*layout.firsts, *layout.cells}
    for name in (name for name in timeline.dataset.columns if name not in fitted):
        marked = np.nan_to_num(timeline.column(censoring_column(name))) != 0
        if name in layout.firsts:
            marked &= timeline.t == timeline.t[timeline.offsets[timeline.owner]]
        for row in np.flatnonzero(marked).tolist():
            fix = "Write a number there. Only a measurement can be censored."
            raise at_row(timeline, row, f"The model needs the value of {name}, which is only a limit", fix)
