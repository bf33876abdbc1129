"""SBML's events as events of the language.

Here a jump is no crossing, but in SBML one event's assignments can trigger another. So an event that may do
that is followed, at the same moment, by the others: each fires if its trigger has just turned true.

Events that can set each other off in a circle, and triggers that jump or oscillate by themselves, are watched
instead. The trigger goes into an equation, where the solver misses none of its changes. That equation runs a
timer while the trigger differs from its last known value, and the event fires an instant later.
"""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import combinations
from typing import Any

from node_cli.expressions.parser import COMPARISONS, Node
from node_cli.expressions.trees import name
from node_cli.importer import terms
from node_cli.importer.sbml import SbmlModel
from node_cli.importer.sbml_file import Element
from node_cli.importer.source import Source
from node_cli.importer.triggers import INSTANT, Moment, Trigger

_STAIRS, _WAVES = ("floor", "ceil"), ("sin", "cos", "tan")


@dataclass(eq=False)
class _Event:
    name: str
    source: Source
    trigger: Trigger
    assignments: dict[str, Node]
    tested: frozenset[str]  # The names that its trigger depends on.
    copied: frozenset[str]  # Those that its new values depend on, as they were when it was triggered.

    def guarded(self, guard: Node) -> dict[str, Node]:
        return {state: terms.where(guard, value, name(state)) for state, value in self.assignments.items()}


def write_events(model: SbmlModel) -> None:
    model.write_rates()
    written = [each for each in model.file.model.getListOfEvents() if _has_trigger(each)]
    events = [event for each in written if (event := _event(each, model)).assignments]
    writer = _Writer(model, events)
    for event in _readers_first(events):
        writer.write(event)


def _has_trigger(element: Element) -> bool:
    return bool(element.isSetTrigger() and element.getTrigger().isSetMath())


def _event(element: Element, model: SbmlModel) -> _Event:
    experiment, source, written = model.experiment, model.file.named(element), element.getTrigger()
    condition = model.math(written, source)
    values = {
        a.getVariable(): model.math(a, source) for a in element.getListOfEventAssignments() if a.isSetMath()
    }
    model.write_rates()
    trigger = Trigger(condition, written.getLevel() < 3 or written.getInitialValue(), experiment)
    copied = map(experiment.reads, values.values()) if element.getUseValuesFromTriggerTime() else ()
    return _Event(
        element.getId() or "event",
        source,
        trigger,
        model.assignments(values),
        experiment.reads(condition),
        frozenset[str]().union(*copied),
    )


def _readers_first(events: list[_Event]) -> list[_Event]:
    """Events that fire together all compute their values first, but the language takes them in turn."""

    def spoils(writer: _Event, reader: _Event) -> bool:
        return writer is not reader and not reader.copied.isdisjoint(writer.assignments)

    for a, b in combinations(events, 2):
        if spoils(a, b) and spoils(b, a) and a.trigger.condition == b.trigger.condition:
            feature = f"the same trigger as '{a.name}', and each sets what the other reads"
            raise b.source.unsupported(feature, "Join the two into one event.")
    left, ordered = list(events), []
    while left:
        ordered.append(min(left, key=lambda event: sum(spoils(event, other) for other in left)))
        left.remove(ordered[-1])
    return ordered


class _Writer:
    def __init__(self, model: SbmlModel, events: list[_Event]) -> None:
        self.experiment, self.events, self.memories = model.experiment, events, dict[_Event, str]()
        self.watched = {event for event in events if any(map(self._is_erratic, event.trigger.surfaces))}
        self.order = self._causes_first()

    def _triggered_by(self, cause: _Event) -> list[_Event]:
        others = (each for each in self.events if each is not cause and each not in self.watched)
        return [each for each in others if not each.tested.isdisjoint(cause.assignments)]

    def _causes_first(self) -> list[_Event]:
        while True:
            try:
                effects = {cause: self._triggered_by(cause) for cause in self.events}
                return list(TopologicalSorter(effects).static_order())[::-1]
            except CycleError as error:
                self.watched.update(error.args[1])

    def write(self, event: _Event) -> None:
        if event in self.watched:
            return self._watch(event)
        for moment in event.trigger.moments():
            self._fire(event, moment, {})
        return None

    def _fire(self, event: _Event, moment: Moment, further: dict[str, Node]) -> None:
        followers = self._followers(event)
        if followers:
            memories = {self._memory(each): each.trigger.condition for each in followers}
            self._add(f"before_{event.name}", moment.keys, memories)
        self._add(event.name, moment.keys, event.guarded(moment.guard) | further)
        for each in followers:
            turned_true = terms.all_of(each.trigger.condition, terms.denied(name(self._memory(each))))
            self._add(f"{each.name}_after_{event.name}", moment.keys, each.guarded(turned_true))

    def _followers(self, event: _Event) -> list[_Event]:
        """All that it can set off, each after those that can set it off."""
        reached = {event}
        for each in (each for each in self.order if each in reached):
            reached.update(self._triggered_by(each))
        return [each for each in self.order if each in reached and each is not event]

    def _watch(self, event: _Event) -> None:
        trigger, was = event.trigger, self._memory(event)
        if trigger.tests_an_instant():
            feature = "== or != between changing values, in a trigger that must be watched for jumps"
            raise event.source.unsupported(feature, "Compare with < or >, so that it holds for a while.")
        comment = f"Runs while the trigger of {event.name} differs from {was}."
        timer = self._state(f"{event.name}_timer", Node("-", (trigger.condition, name(was))), comment)
        start = {was: trigger.condition} if trigger.true_before_start else {}
        self._add(f"{event.name}_start", {"at": [terms.ZERO]}, start)
        for moment in trigger.timed_moments():
            self._fire(event, moment, {was: terms.where(moment.guard, terms.TRUE, name(was))})
        rises = Moment({"when": Node("-", (name(timer), INSTANT)), "direction": "up"}, terms.TRUE)
        self._fire(event, rises, {was: terms.TRUE, timer: terms.ZERO})
        falls = {"when": Node("+", (name(timer), INSTANT)), "direction": "down"}
        self._add(f"{event.name}_ends", falls, {was: terms.FALSE, timer: terms.ZERO})
        self.experiment.notes.append(
            f"A sample at the very time of the event '{event.name}' may come before it."
        )

    def _memory(self, event: _Event) -> str:
        if event not in self.memories:
            comment = f"Whether the trigger of {event.name} held when it was last looked at."
            self.memories[event] = self._state(f"{event.name}_was", terms.ZERO, comment)
        return self.memories[event]

    def _is_erratic(self, surface: tuple[Node, ...]) -> bool:
        """Whether it can be jumped over, or crossed many times in one long step."""
        experiment, distance = self.experiment, Node("-", surface)
        parts = [
            distance,
            *(experiment.define[n] for n in experiment.reads(distance) if n in experiment.define),
        ]
        return any(
            experiment.varies(node)
            if node.op in COMPARISONS or node.name in _STAIRS
            else "t" in experiment.reads(node)
            for part in parts
            for node in part.walk()
            if node.op in COMPARISONS or (node.op == "call" and node.name in (*_STAIRS, *_WAVES))
        )

    def _state(self, stem: str, equation: Node, comment: str) -> str:
        experiment = self.experiment
        new = experiment.names.fresh(stem)
        experiment.states[new], experiment.equations[new], experiment.comments[new] = (
            terms.ZERO,
            equation,
            comment,
        )
        return new

    def _add(self, label: str, keys: dict[str, Any], assignments: dict[str, Node]) -> None:
        chosen, count = label, 1
        while chosen in self.experiment.events:
            count += 1
            chosen = f"{label}_{count}"
        self.experiment.events |= {chosen: keys | {"set": assignments}} if assignments else {}
