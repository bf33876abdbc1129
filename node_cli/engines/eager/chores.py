"""Everything that happens between steps: new inputs, events and samples."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from node_cli.engines.eager.agenda import ANY, FIXED, Agenda, Chores, root_anchor
from node_cli.engines.eager.caller import to_host
from node_cli.engines.eager.journal import Journal
from node_cli.engines.eager.motion import Motion
from node_cli.engines.eager.moves import NONE, Action, Reading, Step
from node_cli.ode.problem import INPUT, SAMPLE, Ints, ranges
from node_cli.ode.solution import Firing, Status
from node_cli.ode.system import Trigger


def settle(motion: Motion, agenda: Agenda, journal: Journal, state: Tensor) -> tuple[Tensor, list[int]]:
    """Do all that is due. Returns the state, and the trajectories whose slope may have jumped."""
    work = _Work(motion, agenda, journal, state)
    while len((chores := agenda.chores(motion.caller.schedule)).members):
        work.do(chores)
    return work.state, work.changed


class _Work:
    def __init__(self, motion: Motion, agenda: Agenda, journal: Journal, state: Tensor) -> None:
        self.motion, self.agenda, self.journal, self.state = motion, agenda, journal, state
        self.caller, self.schedule = motion.caller, motion.caller.schedule
        self.changed: list[int] = []

    def do(self, chores: Chores) -> None:
        agenda = self.agenda
        if self.caller.timed:
            self.tie_time(chores.members, chores.anchor)
        marks, marked = agenda.cursor[chores.members], chores.members[chores.from_mark]
        agenda.cursor[marked] += 1
        agenda.last_mark[marked] = agenda.t[marked]
        for kind in sorted(set(chores.kind.tolist())):
            mine = chores.kind == kind
            if kind == SAMPLE:
                self.read(chores.members[mine], marks[mine])
            elif kind == INPUT:
                agenda.row[chores.members[mine]] = self.schedule.row[marks[mine]]
                self.changed += chores.members[mine].tolist()
            else:
                self.fire(kind, chores.members[mine], marks[mine], chores.slot[mine])

    def tie_time(self, members: Ints, anchors: Ints) -> None:
        """Things at one time may move apart as parameters change: a step of no length lies between them."""
        agenda = self.agenda
        needed = (anchors != ANY) & (anchors != agenda.anchor[members])
        if (rooted := np.flatnonzero(needed & (anchors < ANY))).size:
            needed[rooted] = self.still_on_surface(members[rooted], root_anchor(anchors[rooted]))
        if not needed.any():
            return
        members, anchors = members[needed], anchors[needed]
        t, live = agenda.t[members], (agenda.anchor[members] != FIXED) * 1
        step = Step.toward(members, agenda.row[members], t, t, live, np.maximum(anchors, NONE))
        step = replace(step, root=np.where(anchors < ANY, root_anchor(anchors), NONE))
        before = self.caller.take(self.state, members)
        self.journal.move(step, before)
        if torch.is_grad_enabled():
            self.state = self.caller.put(self.state, members, self.motion.apply(step, before))
        agenda.anchor[members] = anchors
        self.changed += members.tolist()

    def still_on_surface(self, members: Ints, conditions: Ints) -> NDArray[np.bool_]:
        """An earlier action at this time may have moved the state off a condition's zero."""
        caller, agenda = self.caller, self.agenda
        with torch.no_grad():
            y = caller.y_of(caller.take(self.state, members))
            values = to_host(
                caller.conditions(caller.frame(members, agenda.row[members]), agenda.t[members], y)
            )
        return np.abs(values[np.arange(len(members)), conditions]) <= agenda.rest[members, conditions]

    def read(self, members: Ints, marks: Ints) -> None:
        reading = Reading(members, self.schedule.row[marks], self.agenda.t[members], marks)
        self.journal.move(reading, self.caller.take(self.state, members))

    def fire(self, index: int, members: Ints, marks: Ints, slots: Ints) -> None:
        agenda, system = self.agenda, self.caller.system
        event, rows = system.events[index], agenda.row[members]
        agenda.pending[members, index] = False
        if event.trigger == Trigger.AT:
            agenda.event_times[members, slots] = np.inf
        elif event.trigger != Trigger.WHEN:
            rows = self.schedule.row[marks] if event.trigger == Trigger.ROWS else agenda.held_row[members]
        if self.journal.firings is not None:
            self.journal.firings += [
                Firing(int(member), index, float(agenda.t[member])) for member in members
            ]
        if event.action is not None:
            self.act(
                Action(members, rows, agenda.t[members], agenda.dt[members], np.full(len(members), index))
            )
        if event.stop:
            self.stop(members, index)
        elif event.trigger == Trigger.WHEN:
            condition = np.full(len(members), system.triggered_by(Trigger.WHEN).index(index))
            agenda.end(
                members[agenda.piles_up(members, condition, self.caller.precision)], Status.EVENTS_PILED_UP
            )

    def act(self, action: Action) -> None:
        before = self.caller.take(self.state, action.members)
        self.journal.move(action, before)
        self.state = self.caller.put(self.state, action.members, self.motion.act(action, before))
        self.changed += action.members.tolist()

    def stop(self, members: Ints, event: int) -> None:
        """The samples that are left all read the final state."""
        cursor = self.agenda.cursor[members]
        left = self.schedule.offsets[members + 1] - cursor
        marks = ranges(cursor, left)
        if (samples := self.schedule.kind[marks] == SAMPLE).any():
            self.read(np.repeat(members, left)[samples], marks[samples])
        self.agenda.end(members, Status.STOPPED + event)
