"""PEtab's steady states are limits as time goes on, but the language stops the clock to find one."""

import math
import operator
from typing import Any

from node_cli.expressions.parser import Node
from node_cli.expressions.trees import ONE, name, number, substituted
from node_cli.importer import terms
from node_cli.importer.experiment import Experiment
from node_cli.importer.layout import Layout, Protocol

_LONG_AFTER = 1e12
_SPANS = 1000  # Of the data: for so long the time keeps its pace on the way to a row at inf.
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def let_time_pass(experiment: Experiment, layout: Layout, concentrations: list[Node]) -> None:
    """The `concentrations` are defined from amounts, and carried over from pre-equilibration."""
    dynamics, before = [*experiment.equations.values(), *concentrations], experiment.steady_state
    at_rest = [math.isinf(line.time) for line in layout.lines]
    early = before is not None and any("t" in experiment.reads(each) for each in dynamics)
    late = any(at_rest) and any("t" in experiment.reads(each) for each in experiment.expressions())
    if not (early or late):
        return
    time = experiment.names.fresh("time")
    sections = (experiment.define, experiment.equations, experiment.observe, experiment.noise)
    for section in (*sections, experiment.events) if late else sections[:2]:
        _replace_time(section, name(time))
    experiment.define[time] = _running_on(experiment, layout, at_rest) if late else terms.TIME
    if before is not None:
        before[time] = number(_LONG_AFTER)
    if early:
        experiment.notes.append(
            f"Pre-equilibration takes what depends on time as it is at {time} = {_LONG_AFTER:g}."
        )


def _replace_time(section: dict[str, Any], time: Node) -> None:
    for key, value in section.items():
        if isinstance(value, dict):
            _replace_time(value, time)
        elif isinstance(value, Node):
            section[key] = substituted(value, {terms.TIME: time})


def _running_on(experiment: Experiment, layout: Layout, at_rest: list[bool]) -> Node:
    """A state keeps the time on the way to a row at inf.

    It comes to rest far sooner than the time that it stands for, since over 1e12 the rounding would swamp the
    derivative of a conserved total.
    """
    flag, clock, late = map(experiment.names.fresh, ("at_inf", "clock", "lateness"))
    layout.column(flag, dict(enumerate(map(float, at_rest))))
    layout.table.inputs.append(flag)
    horizon = _SPANS * max([1.0, *(line.time for line in layout.lines if math.isfinite(line.time))])
    beyond = terms.call("max", terms.minus(terms.over(name(clock), number(horizon)), ONE), terms.ZERO)
    experiment.define[late] = terms.times(name(flag), terms.power(beyond, number(4)))
    experiment.comments[late] = f"0 until {horizon:g}, and 1 at rest."
    experiment.states[clock], experiment.equations[clock] = terms.ZERO, terms.minus(ONE, name(late))
    if experiment.steady_state is not None:
        experiment.steady_state[clock] = terms.ZERO
    experiment.notes.append(
        f"Towards a row at inf, the state '{clock}' lets the time go on: at its true pace until {horizon:g}, "
        f"and then quickly to {_LONG_AFTER:g}."
    )
    hurried = terms.plus(name(clock), terms.times(number(_LONG_AFTER), name(late)))
    return terms.where(name(flag), hurried, terms.TIME)


def wait_for_events(experiment: Experiment, layout: Layout) -> None:
    """No event at a set time comes after the last finite row, so an empty row follows those that would."""
    times = [time for event in experiment.events.values() for time in event.get("at", ())]
    for index in reversed(range(len(layout.lines))):
        line, previous = layout.lines[index], layout.lines[index - 1]
        last = previous.time if index and previous.protocol == line.protocol else 0.0
        if math.isfinite(line.time) or math.isinf(last):
            continue
        latest = [_latest(time, experiment, layout, line.protocol) for time in times]
        if any(map(math.isnan, latest)):
            experiment.notes.append(
                "If an event comes after a trajectory's last finite time, add an empty row after the event."
            )
        if late := [time for time in latest if last < time < math.inf]:
            layout.insert_empty(index, float(f"{1.01 * max(late):.3g}"))
            experiment.notes.append("Empty rows before those at inf wait for the last event.")


def _latest(node: Node, experiment: Experiment, layout: Layout, protocol: Protocol) -> float:
    """With the estimated parameters at their upper bounds. NaN if it takes more than arithmetic."""
    if node.op == "number":
        return node.value
    if node.op == "name" and node.name in experiment.define:
        return _latest(experiment.define[node.name], experiment, layout, protocol)
    if node.op == "name" and node.name in layout.table.covariates:
        cell = layout.table.columns[node.name][layout.first_lines[protocol]]
        return layout.table.levels[node.name].index(cell) if isinstance(cell, str) else cell or 0.0
    if node.op == "name":
        value = experiment.parameters.get(node.name, math.nan)
        return value.get("max", math.nan) if isinstance(value, dict) else value
    parts = [_latest(each, experiment, layout, protocol) for each in node.args]
    if node.name == "choose":
        return parts[1 + int(parts[0])]
    return (
        _ARITHMETIC[node.op](*parts) if node.op in _ARITHMETIC and (node.op != "/" or parts[1]) else math.nan
    )
