"""SciPy's solution of a system in natural units, restarted at each jump and event."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

from benchmarks.textbook.system import System, Values, evaluate

_RTOL, _ATOL = 1e-10, 1e-13
DIFFERENCE_STEP = 1e-6  # A relative change of a parameter whose effect is far above these tolerances.
_MOST_CALLS, _MOST_FIRINGS = 50_000, 200
_DIRECTIONS = {"up": 1, "down": -1}


class _Unsolvable(ArithmeticError):
    pass


def solve(system: System, values: Values, times: np.ndarray, start: Sequence[float] = ()) -> np.ndarray:
    """The states at `times`, or NaN if the solve fails."""
    try:
        with warnings.catch_warnings(action="ignore"):
            y = list(start) or [evaluate(text, values) for text in system.starts.values()]
            return _integrate(system, values, times, y)
    except (ArithmeticError, ValueError):
        return np.full((len(times), len(system.starts)), np.nan)


def observed(system: System, parameters: Values) -> np.ndarray:
    """The measured columns, as (trajectories, samples, columns)."""
    tables, times = [], system.times
    for constants in system.constants:
        values = {**constants, **parameters}
        observe, states = system.function(system.observe.values(), values), solve(system, values, times)
        with np.errstate(all="ignore"):
            tables.append(np.column_stack(observe(times, states.T)))
    return np.array(tables)


def _integrate(system: System, values: Values, times: np.ndarray, y: list[float]) -> np.ndarray:
    field = _Field(system.function([system.equations[state] for state in system.starts], values))
    timed = {evaluate(at, values): event for event in system.events.values() for at in event.get("at", ())}
    jumps = {*timed, *(evaluate(text, values) for text in system.breaks)}
    crossings = [event for event in system.events.values() if "when" in event]
    conditions = [_condition(system, event, values) for event in crossings] or None
    t, rows, firings = 0.0, [y], 0
    for end in [*sorted(jump for jump in jumps if 0 < jump < times[-1]), times[-1]]:
        while t < end:
            field.confine(t, end)
            wanted = times[len(rows) : np.searchsorted(times, end, "right")]
            outputs = np.union1d(wanted, end)
            piece = solve_ivp(field, (t, end), y, "LSODA", outputs, events=conditions, rtol=_RTOL, atol=_ATOL)
            if not piece.success or firings > _MOST_FIRINGS:
                raise _Unsolvable
            rows.extend(np.transpose(piece.y)[: len(wanted)])
            if piece.status == 0:
                t, y = end, piece.y[:, -1]
            else:
                fired = next(i for i, found in enumerate(piece.t_events) if len(found))
                t, firings = piece.t_events[fired][0], firings + 1
                y = _after(system, crossings[fired], values, t, piece.y_events[fired][0])
        if end in timed:
            y = _after(system, timed[end], values, t, y)
    return np.array(rows, float)


class _Field:
    """The right-hand side between two jumps. At either end it is the limit from inside."""

    def __init__(self, function: Callable[[float, list[float]], list[float]]) -> None:
        self.function, self.calls, self.low, self.high = function, 0, 0.0, math.inf

    def confine(self, start: float, end: float) -> None:
        margin = 1e-12 * (end - start)
        self.low, self.high = float(start + margin), float(end - margin)

    def __call__(self, t: float, y: np.ndarray) -> list[float]:
        self.calls += 1
        if self.calls > _MOST_CALLS:
            raise _Unsolvable
        return self.function(min(max(t, self.low), self.high), y.tolist())


def _condition(system: System, event: dict[str, Any], values: Values) -> Callable[[float, np.ndarray], float]:
    function = system.function([event["when"]], values)

    def condition(t: float, y: np.ndarray) -> float:
        return function(t, y)[0]

    condition.terminal, condition.direction = True, _DIRECTIONS[event["direction"]]
    return condition


def _after(
    system: System, event: dict[str, Any], values: Values, t: float, y: Sequence[float]
) -> list[float]:
    return system.function([event["set"].get(state, state) for state in system.starts], values)(t, y)
