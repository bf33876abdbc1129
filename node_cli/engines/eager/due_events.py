"""Everything that happens between steps: new inputs, events and samples."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.engines.eager.entries import NONE, Action, Reading, Step
from node_cli.engines.eager.recorder import Journal
from node_cli.engines.eager.state import ANY, FIXED, Agenda, Chores, root_anchor
from node_cli.engines.eager.transitions import Motion
from node_cli.ode.problem import INPUT, SAMPLE, Ints, ranges
from node_cli.ode.solution import Firing, Status
from node_cli.ode.system import Trigger
from node_cli.tensors import to_host


def settle(motion: Motion, agenda: Agenda, journal: Journal, state: Tensor) -> tuple[Tensor, list[int]]:
    """Do all that is due. Returns the state, and the trajectories whose slope may have jumped."""
    work = _Work(motion, agenda, journal, state)
    while len((chores := agenda.chores(motion.evaluator.schedule)).indices):
        work.do(chores)
    return work.state, work.changed


class _Work:
    def __init__(self, motion: Motion, agenda: Agenda, journal: Journal, state: Tensor) -> None:
        self.motion, self.agenda, self.journal, self.state = motion, agenda, journal, state
        self.evaluator, self.schedule = motion.evaluator, motion.evaluator.schedule
        self.changed: list[int] = []

    def do(self, chores: Chores) -> None:
        agenda = self.agenda
        if self.evaluator.timed:
            self.tie_time(chores.indices, chores.anchor)
        marks, marked = agenda.cursor[chores.indices], chores.indices[chores.from_mark]
        agenda.cursor[marked] += 1
        agenda.last_mark[marked] = agenda.t[marked]
        for kind in sorted(set(chores.kind.tolist())):
            mine = chores.kind == kind
            if kind == SAMPLE:
                self.read(chores.indices[mine], marks[mine])
            elif kind == INPUT:
                agenda.row[chores.indices[mine]] = self.schedule.row[marks[mine]]
                self.changed += chores.indices[mine].tolist()
            else:
                self.fire(kind, chores.indices[mine], marks[mine], chores.slot[mine])

    def tie_time(self, indices: Ints, anchors: Ints) -> None:
        """Things at one time may move apart as parameters change: a step of no length lies between them."""
        agenda = self.agenda
        needed = (anchors != ANY) & (anchors != agenda.anchor[indices])
        if (rooted := np.flatnonzero(needed & (anchors < ANY))).size:
            needed[rooted] = self.still_on_surface(indices[rooted], root_anchor(anchors[rooted]))
        if not needed.any():
            return
        indices, anchors = indices[needed], anchors[needed]
        t, live = agenda.t[indices], (agenda.anchor[indices] != FIXED) * 1
        step = Step.toward(indices, agenda.row[indices], t, t, live, np.maximum(anchors, NONE))
        step = replace(step, root=np.where(anchors < ANY, root_anchor(anchors), NONE))
        before = self.evaluator.take(self.state, indices)
        self.journal.move(step, before)
        if torch.is_grad_enabled():
            self.state = self.evaluator.put(self.state, indices, self.motion.apply(step, before))
        agenda.anchor[indices] = anchors
        self.changed += indices.tolist()

    def still_on_surface(self, indices: Ints, conditions: Ints) -> NDArray[np.bool_]:
        """An earlier action at this time may have moved the state off a condition's zero."""
        evaluator, agenda = self.evaluator, self.agenda
        with torch.no_grad():
            y = evaluator.y_of(evaluator.take(self.state, indices))
            values = to_host(
                evaluator.conditions(evaluator.frame(indices, agenda.row[indices]), agenda.t[indices], y)
            )
        return np.abs(values[np.arange(len(indices)), conditions]) <= agenda.rest[indices, conditions]

    def read(self, indices: Ints, marks: Ints) -> None:
        reading = Reading(indices, self.schedule.row[marks], self.agenda.t[indices], marks)
        self.journal.move(reading, self.evaluator.take(self.state, indices))

    def fire(self, index: int, indices: Ints, marks: Ints, slots: Ints) -> None:
        agenda, system = self.agenda, self.evaluator.system
        event, rows = system.events[index], agenda.row[indices]
        agenda.pending[indices, index] = False
        if event.trigger == Trigger.AT:
            agenda.event_times[indices, slots] = np.inf
        elif event.trigger != Trigger.WHEN:
            rows = self.schedule.row[marks] if event.trigger == Trigger.ROWS else agenda.held_row[indices]
        if self.journal.firings is not None:
            self.journal.firings += [Firing(int(index), index, float(agenda.t[index])) for index in indices]
        if event.action is not None:
            self.act(
                Action(indices, rows, agenda.t[indices], agenda.dt[indices], np.full(len(indices), index))
            )
        if event.stop:
            self.stop(indices, index)
        elif event.trigger == Trigger.WHEN:
            condition = np.full(len(indices), system.triggered_by(Trigger.WHEN).index(index))
            agenda.end(
                indices[agenda.piles_up(indices, condition, self.evaluator.precision)], Status.EVENTS_PILED_UP
            )

    def act(self, action: Action) -> None:
        before = self.evaluator.take(self.state, action.indices)
        self.journal.move(action, before)
        self.state = self.evaluator.put(self.state, action.indices, self.motion.act(action, before))
        self.changed += action.indices.tolist()

    def stop(self, indices: Ints, event: int) -> None:
        """The samples that are left all read the final state."""
        cursor = self.agenda.cursor[indices]
        left = self.schedule.offsets[indices + 1] - cursor
        marks = ranges(cursor, left)
        if (samples := self.schedule.kind[marks] == SAMPLE).any():
            self.read(np.repeat(indices, left)[samples], marks[samples])
        self.agenda.end(indices, Status.STOPPED + event)
