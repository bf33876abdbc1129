"""Everything that happens between steps: new inputs, events and samples."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.engines.eager.entries import NONE, Action, Samples, Step
from node_cli.engines.eager.recorder import Recorder
from node_cli.engines.eager.state import ANY_SOURCE, CONSTANT_TIME, DueEvents, IntegratorState, root_source
from node_cli.engines.eager.stepper import Stepper
from node_cli.ode.problem import INPUT, SAMPLE, Ints, ranges
from node_cli.ode.solution import Firing, Status
from node_cli.ode.system import Trigger
from node_cli.tensors import to_host


def handle_due_events(
    stepper: Stepper, progress: IntegratorState, recorder: Recorder, state: Tensor
) -> tuple[Tensor, list[int], list[int]]:
    """Handles all that is due. Returns the state, the trajectories whose slope must be taken again, and those
    of them that had an action or a new input.
    """
    handler = _Handler(stepper, progress, recorder, state)
    while len((due := progress.due(stepper.evaluator.schedule)).indices):
        handler.handle(due)
    return handler.state, handler.changed + handler.jumped, handler.jumped


class _Handler:
    def __init__(
        self, stepper: Stepper, progress: IntegratorState, recorder: Recorder, state: Tensor
    ) -> None:
        self.stepper, self.progress, self.recorder, self.state = stepper, progress, recorder, state
        self.evaluator, self.schedule = stepper.evaluator, stepper.evaluator.schedule
        self.changed: list[int] = []
        self.jumped: list[int] = []

    def handle(self, due: DueEvents) -> None:
        progress = self.progress
        if self.evaluator.moving_times:
            self.set_time_source(due.indices, due.time_source)
        points = progress.cursor[due.indices]
        progress.cursor[due.indices[due.from_point]] += 1
        for kind in sorted(set(due.kind.tolist())):
            mine = due.kind == kind
            if kind == SAMPLE:
                self.save_current_state(due.indices[mine], points[mine])
            elif kind == INPUT:
                progress.row[due.indices[mine]] = self.schedule.row[points[mine]]
                self.jumped += due.indices[mine].tolist()
            else:
                self.fire(kind, due.indices[mine], points[mine], due.slot[mine])

    def set_time_source(self, indices: Ints, sources: Ints) -> None:
        """Two things at the same time may move apart as the parameters change.

        A step of zero length between them changes no value, but its derivative is the flow over that gap.
        See "Coinciding times" in docs/numerics.md.
        """
        progress = self.progress
        needed = (sources != ANY_SOURCE) & (sources != progress.time_source[indices])
        if (rooted := np.flatnonzero(needed & (sources < ANY_SOURCE))).size:
            needed[rooted] = self.still_on_surface(indices[rooted], root_source(sources[rooted]))
        if not needed.any():
            return
        indices, sources = indices[needed], sources[needed]
        t, t_moves = progress.t[indices], (progress.time_source[indices] != CONSTANT_TIME) * 1
        step = Step.toward(indices, progress.row[indices], t, t, t_moves, np.maximum(sources, NONE))
        step = replace(step, root=np.where(sources < ANY_SOURCE, root_source(sources), NONE))
        before = self.evaluator.take(self.state, indices)
        self.recorder.entry(step, before)
        if torch.is_grad_enabled():
            self.state = self.evaluator.put(self.state, indices, self.stepper.apply(step, before))
        progress.time_source[indices] = sources
        self.changed += indices.tolist()

    def still_on_surface(self, indices: Ints, conditions: Ints) -> NDArray[np.bool_]:
        """An earlier action at this time may have moved the state off a condition's zero."""
        evaluator, progress = self.evaluator, self.progress
        with torch.no_grad():
            y = evaluator.y_of(evaluator.take(self.state, indices))
            values = to_host(
                evaluator.conditions(
                    evaluator.context(indices, progress.row[indices]), progress.t[indices], y
                )
            )
        return (
            np.abs(values[np.arange(len(indices)), conditions]) <= progress.surface_band[indices, conditions]
        )

    def save_current_state(self, indices: Ints, points: Ints) -> None:
        samples = Samples(indices, self.schedule.row[points], self.progress.t[indices], points)
        self.recorder.entry(samples, self.evaluator.take(self.state, indices))

    def fire(self, index: int, indices: Ints, points: Ints, slots: Ints) -> None:
        progress, system = self.progress, self.evaluator.system
        event, rows = system.events[index], progress.row[indices]
        progress.pending[indices, index] = False
        if event.trigger == Trigger.AT:
            progress.event_times[indices, slots] = np.inf
        elif event.trigger != Trigger.WHEN:
            rows = (
                self.schedule.row[points]
                if event.trigger == Trigger.ROWS
                else progress.last_step_row[indices]
            )
        if self.recorder.firings is not None:
            self.recorder.firings += [Firing(int(i), index, float(progress.t[i])) for i in indices]
        if event.action is not None:
            self.act(
                Action(
                    indices,
                    rows,
                    progress.t[indices],
                    progress.last_dt[indices],
                    np.full(len(indices), index),
                )
            )
        if event.stop:
            self.stop(indices, index)
        elif event.trigger == Trigger.WHEN:
            condition = np.full(len(indices), system.triggered_by(Trigger.WHEN).index(index))
            progress.finish(
                indices[progress.is_zeno(indices, condition, self.evaluator.precision)],
                Status.EVENTS_PILED_UP,
            )

    def act(self, action: Action) -> None:
        before = self.evaluator.take(self.state, action.indices)
        self.recorder.entry(action, before)
        self.state = self.evaluator.put(self.state, action.indices, self.stepper.act(action, before))
        self.jumped += action.indices.tolist()

    def stop(self, indices: Ints, event: int) -> None:
        """All later samples read the final state."""
        cursor = self.progress.cursor[indices]
        left = self.schedule.offsets[indices + 1] - cursor
        points = ranges(cursor, left)
        if (samples := self.schedule.kind[points] == SAMPLE).any():
            self.save_current_state(np.repeat(indices, left)[samples], points[samples])
        self.progress.finish(indices, Status.STOPPED + event)
