"""Multiple shooting: segments that start from the data.

A state that the data does not give at a segment's start becomes a variable. Its jump from the end of the
segment before, in units of its typical size, is one more residual.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Floats
from node_cli.ode.problem import SAMPLE, Ints
from node_cli.ode.system import Point
from node_cli.training.tasks.solving import TrajectorySet
from node_cli.training.tasks.task import Scope
from node_cli.training.timeline import Timeline, cut
from node_cli.training.variables import ParameterSpace


@dataclass(frozen=True)
class Segments:
    trajectories: TrajectorySet  # Its args end with: whether it resumes, its start, and the next one's start.
    space: ParameterSpace
    rows: Ints  # For each new variable, the data row
    states: Ints  # and the state that it stands for.
    jump_weights: Floats  # (data rows, states)


class SegmentStart(nn.Module):
    def __init__(self, start: nn.Module, width: int, states: int) -> None:
        super().__init__()
        self.start, self.width, self.states = start, width, states

    def forward(self, point: Point) -> Tensor:
        usual, width = self.start(point), self.width
        resumes, given = (
            point.args[:, width : width + 1],
            point.args[:, width + 1 : width + 1 + self.states],
        )
        return torch.cat(
            [torch.where(resumes != 0, given, usual[:, : self.states]), usual[:, self.states :]], 1
        )


def segments_of(
    trajectories: TrajectorySet, indices: Ints, timeline: Timeline, space: ParameterSpace, scope: Scope
) -> Segments | None:
    """Neighbours share a sample. None if no trajectory is longer than one segment."""
    whole, model, length = trajectories.schedule, timeline.model, scope.segment
    assert length is not None
    points, owner = np.flatnonzero(whole.kind == SAMPLE), whole.sample_owner
    number = np.arange(len(points)) - whole.samples_before[whole.offsets[owner]]
    cuts = ((number > 0) | timeline.begins_tail[whole.row[points]]) & ~whole.rests[points]
    cuts &= whole.time[points] >= 0  # What lies before the start is one solve, backward.
    after = points[cuts & (number % (length - 1) == 0) & (number < whole.sample_counts[owner] - 1)]
    if not len(after):
        return None
    schedule, parents = cut(whole, after)
    resumes = schedule.resumed == 1
    starts = np.zeros((len(schedule), len(model.states)))
    starts[resumes] = np.nan
    for measured, column in () if scope.free_starts else model.observation.states.items():
        starts[resumes, measured] = timeline.column(column)[whole.row[after]]
    segment, state = np.nonzero(np.isnan(starts))
    positions = np.full(starts.shape, -1)
    positions[segment, state] = len(space) + np.arange(len(segment))
    sizes, rows = np.array(model.state_sizes)[state], schedule.first_row[segment]
    jump_weights = np.zeros((len(timeline), len(model.states)))
    jump_weights[rows, state] = 1 / sizes
    base = np.column_stack(
        [trajectories.base[parents], resumes, np.nan_to_num(starts), np.zeros_like(starts)]
    )
    positions = np.column_stack(
        [trajectories.positions[parents], np.full(len(starts), -1), positions, np.roll(positions, -1, 0)]
    )
    pieces = replace(trajectories, schedule=schedule, base=base, positions=positions)
    return Segments(pieces, space.extended(sizes, indices[parents[segment]]), rows, state, jump_weights)
