"""What each move does to the state, as differentiable functions that decide nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from node_cli.engines.eager.entries import NONE, Action, Move, Reading, Step
from node_cli.engines.eager.stepper import Length, Newton, Stages, take_stages
from node_cli.engines.evaluator import Evaluator, Frame
from node_cli.engines.jacobians import gradients
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.tableau import Tableau


@dataclass(frozen=True)
class Lags:
    """Zeros that carry the derivatives of a step's start and goal."""

    start: Tensor
    goal: Tensor

    def at(self, fraction: float) -> Tensor:
        if fraction in (0, 1):  # An infinite rate of change at a fixed end must not meet a factor of zero.
            return self.goal if fraction else self.start
        return torch.lerp(self.start, self.goal, fraction)


class Motion:
    def __init__(self, evaluator: Evaluator, method: Method) -> None:
        self.evaluator, self.method = evaluator, method

    @cached_property
    def tableau(self) -> Tableau:
        return self.method.tableau

    def lags(self, step: Step, state: Tensor) -> Lags | None:
        evaluator, aimed = self.evaluator, step.target != NONE
        if not (evaluator.timed and torch.is_grad_enabled() and (step.live.any() or aimed.any())):
            return None
        start = torch.where(evaluator.tensor(step.live != 0), state[:, evaluator.states], 0)
        if not aimed.any():
            return Lags(start, torch.zeros_like(start))
        times = _column(evaluator, evaluator.start(step.indices)[1], step.target)
        return Lags(start, torch.where(evaluator.tensor(aimed), times - times.detach(), 0))

    def length(self, h: Floats) -> Length:
        return float(h[0]) if len(h) == 1 or (h == h[0]).all() else self.evaluator.tensor(h[:, None])

    def scale(self, *states: Tensor) -> Tensor:
        largest = states[0].abs() if len(states) == 1 else torch.maximum(*(state.abs() for state in states))
        return self.method.atol + self.method.rtol * largest.detach()

    def newton(self, scale: Tensor) -> Newton:
        return Newton(scale * self.evaluator.precision.newton_tolerance(self.method.rtol))

    def stages(self, step: Step, state: Tensor, lags: Lags | None, first: Tensor | None = None) -> Stages:
        evaluator = self.evaluator
        frame, y, h = (
            evaluator.frame(step.indices, step.row),
            evaluator.y_of(state),
            self.length(step.goal - step.t),
        )
        if lags is not None:
            h = h + (lags.goal - lags.start)[:, None]

        def rate(fraction: float, y: Tensor) -> Tensor:
            return evaluator.field(frame, step.time_at(fraction), y, lags.at(fraction) if lags else None)

        newton = self.newton(self.scale(y)) if self.tableau.implicit else None
        return take_stages(self.tableau, rate, y, h, first, newton)

    def apply(self, move: Move, state: Tensor) -> Tensor:
        if isinstance(move, Step):
            lags = self.lags(move, state)
            return self.finish(move, state, self.stages(move, state, lags), lags)
        if isinstance(move, Action):
            return self.act(move, state)
        assert isinstance(move, Reading)
        return self.read(move, state)

    def interpolate(self, stages: Stages, fraction: Floats) -> Tensor:
        inside = stages.start + stages.h * stages.weighted(
            self.evaluator.tensor(self.tableau.weights_at(fraction))
        )
        whole = fraction == 1
        return (
            torch.where(self.evaluator.tensor(whole[:, None]), stages.end, inside) if whole.any() else inside
        )

    def finish(self, step: Step, state: Tensor, stages: Stages, lags: Lags | None) -> Tensor:
        """The state where the step ends, which may be short of its goal."""
        evaluator, whole = self.evaluator, bool(((step.end == step.goal) & (step.root == NONE)).all())
        y = stages.end if whole else self.interpolate(stages, step.fraction)
        if not (evaluator.timed and torch.is_grad_enabled() and (lags or (step.root != NONE).any())):
            return self.with_clock(step, state, y, None, None)
        lags = lags or Lags(*y.new_zeros((2, len(y))))
        end_lag = self.end_lag(step, lags)
        if whole:
            return self.with_clock(step, state, y, end_lag, lags)
        slope = stages.weighted(evaluator.tensor(self.tableau.slopes_at(step.fraction))).detach()
        # The interpolant was read at a fixed fraction, which drifts in time as the step's ends move.
        drift = lags.start + evaluator.tensor(step.fraction) * (lags.goal - lags.start)
        y, end_lag = self.follow_root(step, y + slope * (end_lag - drift)[:, None], slope, end_lag)
        return self.with_clock(step, state, y, end_lag, lags)

    def end_lag(self, step: Step, lags: Lags) -> Tensor:
        at_goal = torch.where(self.evaluator.tensor(step.end == step.goal), lags.goal, 0)
        return torch.where(self.evaluator.tensor(step.root != NONE), lags.start, at_goal)

    def follow_root(self, step: Step, y: Tensor, slope: Tensor, lag: Tensor) -> tuple[Tensor, Tensor]:
        """Move the end along the slope by as much as keeps the condition at zero."""
        evaluator, rooted = self.evaluator, np.flatnonzero(step.root != NONE)
        if not len(rooted):
            return y, lag
        if evaluator.taps is not None:  # Taps need every row, and then all rows are rooted or none.
            assert len(rooted) == len(step)
        cut = step.select(rooted)
        frame, here = evaluator.frame(cut.indices, cut.row), evaluator.take(y, rooted)
        rate = self.condition_rate(cut, frame, here, evaluator.take(slope, rooted))
        value = _column(
            evaluator, evaluator.conditions(frame, cut.end, here, evaluator.take(lag, rooted)), cut.root
        )
        shift = (value.detach() - value) * torch.where(rate == 0, 0, 1 / rate)
        shift = evaluator.put(torch.zeros_like(lag), rooted, shift)
        return y + slope * shift[:, None], lag + shift

    def condition_rate(self, step: Step, frame: Frame, y: Tensor, slope: Tensor) -> Tensor:
        shift = y.new_zeros(len(y)).requires_grad_()
        values = self.evaluator.conditions(frame, step.end, y.detach() + slope * shift[:, None], shift)
        return gradients(_column(self.evaluator, values, step.root).sum(), [shift], retain=True)[0]

    def with_clock(
        self, step: Step, before: Tensor, y: Tensor, end_lag: Tensor | None, lags: Lags | None
    ) -> Tensor:
        if not self.evaluator.timed:
            return y
        end_lag = y.new_zeros(len(y)) if end_lag is None else end_lag
        length_lag = end_lag if lags is None else end_lag - lags.start
        if (still := step.goal == step.t).any():
            length_lag = torch.where(self.evaluator.tensor(still), before[:, -1], length_lag)
        return torch.cat([y, end_lag[:, None], length_lag[:, None]], 1)

    def act(self, action: Action, state: Tensor) -> Tensor:
        evaluator = self.evaluator
        module = evaluator.system.events[action.event[0]].action
        assert module is not None
        frame, dt = evaluator.frame(action.indices, action.row), evaluator.per_row(action.dt)
        if not evaluator.timed:
            return evaluator.call(module, "event", frame, action.t, state, None, dt)
        clock = state[:, evaluator.states :]
        y = evaluator.call(
            module, "event", frame, action.t, evaluator.y_of(state), clock[:, 0], dt + clock[:, 1]
        )
        return torch.cat([y, clock], 1)

    def read(self, reading: Reading, state: Tensor) -> Tensor:
        evaluator = self.evaluator
        frame, lag = (
            evaluator.frame(reading.indices, reading.row),
            state[:, evaluator.states] if evaluator.timed else None,
        )
        y, sampled = evaluator.y_of(state), evaluator.schedule.time[reading.mark]
        return evaluator.call(evaluator.problem.readout, "observe", frame, reading.t, y, lag, None, sampled)


def _column(evaluator: Evaluator, values: Tensor, columns: Ints) -> Tensor:
    """Each row's own column."""
    return values.gather(1, evaluator.tensor(np.maximum(columns, 0)[:, None]))[:, 0]
