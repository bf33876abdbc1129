"""The stepper: what each tape entry does to the state, as functions that autograd can differentiate.

It does not choose a step, nor say whether it is accepted. Times stay on the host as constants, and their
derivatives are carried by tangents: tensors whose value is zero. See "The derivative of an event's time" in
docs/numerics.md.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from node_cli.diagnostic import bad_config
from node_cli.engines.eager.controller import Tolerance
from node_cli.engines.eager.entries import NONE, Action, Samples, Step, TapeEntry
from node_cli.engines.eager.runge_kutta import Newton, Stages, StepSize, take_step
from node_cli.engines.evaluator import CallContext, Evaluator
from node_cli.engines.jacobians import gradients
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import MOST_TORCH_STIFF_STATES
from node_cli.ode.tableau import Tableau


@dataclass(frozen=True)
class TimeTangents:
    t: Tensor
    t_next: Tensor

    def at(self, theta: float) -> Tensor:
        if theta in (0, 1):  # df/dt may be infinite at an end, as for sqrt(t), and zero times that is NaN.
            return self.t_next if theta else self.t
        return torch.lerp(self.t, self.t_next, theta)


class Stepper:
    def __init__(self, evaluator: Evaluator, method: Method) -> None:
        self.evaluator, self.method = evaluator, method

    @cached_property
    def tableaus(self) -> tuple[Tableau, Tableau | None]:
        method, states = self.method, self.evaluator.states
        if states <= MOST_TORCH_STIFF_STATES:
            return method.tableau, method.stiff_tableau
        if method.tableau.implicit:
            message = (
                f"The torch engine's Jacobians are dense, so it takes solver=stiff up to "
                f"{MOST_TORCH_STIFF_STATES:,} states, and this model has {states:,}."
            )
            raise bad_config(
                "solver.name", message, "Use engine=native, which is sparse, or an explicit solver."
            )
        return method.tableau, None

    def tableau_of(self, step: Step) -> Tableau:
        tableau = self.tableaus[step.stiff[0]]
        assert tableau is not None
        return tableau

    @cached_property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.method.rtol, self.evaluator.tensor(self.method.atols(self.evaluator.states)))

    def time_tangents(self, step: Step, state: Tensor) -> TimeTangents | None:
        """None where neither end of the step has a derivative."""
        evaluator, to_event = self.evaluator, step.event_time != NONE
        if not (
            evaluator.moving_times and torch.is_grad_enabled() and (step.t_moves.any() or to_event.any())
        ):
            return None
        start = torch.where(evaluator.tensor(step.t_moves != 0), state[:, evaluator.states], 0)
        if not to_event.any():
            return TimeTangents(start, torch.zeros_like(start))
        times = _column(evaluator, evaluator.start(step.indices)[1], step.event_time)
        return TimeTangents(start, torch.where(evaluator.tensor(to_event), times - times.detach(), 0))

    def step_size(self, h: Floats) -> StepSize:
        return float(h[0]) if len(h) == 1 or (h == h[0]).all() else self.evaluator.tensor(h[:, None])

    def newton(self, tolerance: Tensor) -> Newton:
        return Newton(tolerance * self.evaluator.precision.newton_tolerance(self.method.rtol))

    def take_step(
        self, step: Step, state: Tensor, tangents: TimeTangents | None, fsal: Tensor | None = None
    ) -> Stages:
        evaluator, h = self.evaluator, self.step_size(step.t_next - step.t)
        context, y = evaluator.context(step.indices, step.row), evaluator.y_of(state)
        if tangents is not None:
            h = h + (tangents.t_next - tangents.t)[:, None]

        def rate(theta: float, y: Tensor) -> Tensor:
            return evaluator.field(context, step.time_at(theta), y, tangents.at(theta) if tangents else None)

        tableau = self.tableau_of(step)
        newton = self.newton(self.tolerance.at(y)) if tableau.implicit else None
        return take_step(tableau, rate, y, h, fsal, newton)

    def apply(self, entry: TapeEntry, state: Tensor) -> Tensor:
        if isinstance(entry, Step):
            tangents = self.time_tangents(entry, state)
            return self.end_state(entry, state, self.take_step(entry, state, tangents), tangents)
        if isinstance(entry, Action):
            return self.act(entry, state)
        assert isinstance(entry, Samples)
        return self.read(entry, state)

    def dense_output(self, stages: Stages, theta: Floats) -> Tensor:
        tensor, at_end = self.evaluator.tensor, theta == 1
        inside = stages.y + stages.h * stages.weighted(tensor(stages.tableau.weights_at(theta)))
        return torch.where(tensor(at_end[:, None]), stages.y_next, inside) if at_end.any() else inside

    def dense_rate(self, stages: Stages, theta: Floats) -> Tensor:
        return stages.weighted(self.evaluator.tensor(stages.tableau.rate_weights_at(theta)))

    def end_state(self, step: Step, state: Tensor, stages: Stages, tangents: TimeTangents | None) -> Tensor:
        """The state at t_end, which may be short of t_next."""
        evaluator, whole = self.evaluator, bool(((step.t_end == step.t_next) & (step.root == NONE)).all())
        y = stages.y_next if whole else self.dense_output(stages, step.theta)
        if not (
            evaluator.moving_times and torch.is_grad_enabled() and (tangents or (step.root != NONE).any())
        ):
            return self.with_clock(step, state, y, None, None)
        tangents = tangents or TimeTangents(*y.new_zeros((2, len(y))))
        end = self.end_tangent(step, tangents)
        if whole:
            return self.with_clock(step, state, y, end, tangents)
        slope = self.dense_rate(stages, step.theta).detach()
        # y was read at a constant theta, whose time moves with the step's ends. The slope undoes that.
        at_theta = tangents.t + evaluator.tensor(step.theta) * (tangents.t_next - tangents.t)
        y, end = self.follow_root(step, y + slope * (end - at_theta)[:, None], slope, end)
        return self.with_clock(step, state, y, end, tangents)

    def end_tangent(self, step: Step, tangents: TimeTangents) -> Tensor:
        """A root starts from the tangent of `t`, which it keeps if it only grazes its surface."""
        at_t_next = torch.where(self.evaluator.tensor(step.t_end == step.t_next), tangents.t_next, 0)
        return torch.where(self.evaluator.tensor(step.root != NONE), tangents.t, at_t_next)

    def follow_root(self, step: Step, y: Tensor, slope: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
        """The implicit function theorem for g(t_end, y) = 0: t_end shifts by -dg / (dg/dt), and y with it."""
        evaluator, rooted = self.evaluator, np.flatnonzero(step.root != NONE)
        if not len(rooted):
            return y, tangent
        if evaluator.calls is not None:  # A logged call has every row, so then all rows have a root or none.
            assert len(rooted) == len(step)
        cut = step.select(rooted)
        context, here = evaluator.context(cut.indices, cut.row), evaluator.take(y, rooted)
        rate = self.condition_rate(cut, context, here, evaluator.take(slope, rooted))
        values = evaluator.conditions(context, cut.t_end, here, evaluator.take(tangent, rooted))
        value = _column(evaluator, values, cut.root)
        shift = (value.detach() - value) * torch.where(rate == 0, 0, 1 / rate)
        shift = evaluator.put(torch.zeros_like(tangent), rooted, shift)
        return y + slope * shift[:, None], tangent + shift

    def condition_rate(self, step: Step, context: CallContext, y: Tensor, slope: Tensor) -> Tensor:
        """The time derivative, at t_end, of each row's `root` condition."""
        shift = y.new_zeros(len(y)).requires_grad_()
        values = self.evaluator.conditions(context, step.t_end, y.detach() + slope * shift[:, None], shift)
        return gradients(_column(self.evaluator, values, step.root).sum(), [shift], retain=True)[0]

    def with_clock(
        self, step: Step, before: Tensor, y: Tensor, end: Tensor | None, tangents: TimeTangents | None
    ) -> Tensor:
        """Appends the tangents of the time and of the last step's length, where the state has them."""
        if not self.evaluator.moving_times:
            return y
        end = y.new_zeros(len(y)) if end is None else end
        last_dt = end if tangents is None else end - tangents.t
        if (zero_length := step.t_next == step.t).any():
            last_dt = torch.where(self.evaluator.tensor(zero_length), before[:, -1], last_dt)
        return torch.cat([y, end[:, None], last_dt[:, None]], 1)

    def act(self, action: Action, state: Tensor) -> Tensor:
        evaluator = self.evaluator
        module = evaluator.system.events[action.event[0]].action
        assert module is not None
        context, dt = evaluator.context(action.indices, action.row), evaluator.per_row(action.last_dt)
        if not evaluator.moving_times:
            return evaluator.call(module, "event", context, action.t, state, None, dt)
        y, clock = evaluator.y_of(state), state[:, evaluator.states :]
        y = evaluator.call(module, "event", context, action.t, y, clock[:, 0], dt + clock[:, 1])
        return torch.cat([y, clock], 1)

    def read(self, samples: Samples, state: Tensor) -> Tensor:
        evaluator, readout = self.evaluator, self.evaluator.problem.readout
        context, sampled = (
            evaluator.context(samples.indices, samples.row),
            evaluator.schedule.time[samples.point],
        )
        tangent = state[:, evaluator.states] if evaluator.moving_times else None
        return evaluator.call(
            readout, "observe", context, samples.t, evaluator.y_of(state), tangent, None, sampled
        )


def _column(evaluator: Evaluator, values: Tensor, columns: Ints) -> Tensor:
    """values[i, columns[i]]"""
    return values.gather(1, evaluator.tensor(np.maximum(columns, 0)[:, None]))[:, 0]
