"""One call of torchdiffeq: trajectories that share a grid."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Diagnostic
from node_cli.engines.drift import drift_finding, drifted
from node_cli.engines.eager.forward import linearise
from node_cli.engines.evaluator import Evaluator
from node_cli.ode.method import Method, Sensitivity, share_of_size
from node_cli.ode.problem import SAMPLE, Floats, Ints
from node_cli.ode.rules import SLIVER
from node_cli.ode.solution import Status
from node_cli.tensors import to_host


class GaveUp(Exception):
    def __init__(self, status: Status) -> None:
        super().__init__(status)
        self.status = status


@contextmanager
def named_failures() -> Iterator[None]:
    """The library's failures are bare asserts, which must be told from those in the user's own code."""
    try:
        yield
    except AssertionError as error:
        if str(error).startswith("underflow in dt"):
            raise GaveUp(Status.STEP_UNDERFLOW) from None
        if str(error).startswith("non-finite values in state"):
            raise GaveUp(Status.NON_FINITE) from None
        raise


class Group:
    """The function that torchdiffeq calls, from time zero. A state is (rows, states, 1 + tangents)."""

    def __init__(
        self, evaluator: Evaluator, method: Method, indices: Ints, tangents: bool, lands: bool
    ) -> None:
        self.evaluator, self.method, self.indices, self.lands = evaluator, method, indices, lands
        schedule = evaluator.schedule
        points = slice(*schedule.offsets[indices[0] : indices[0] + 2])
        self.start, self.rows = schedule.start[indices], schedule.first_row[indices]
        self.times, index = np.unique(
            np.append(0, schedule.time[points] - self.start[0]), return_inverse=True
        )
        self.sampled = index[1:][schedule.kind[points] == SAMPLE]
        self.budget, self.apart = method.budget(schedule), np.arange(len(indices))
        atol = method.atols(evaluator.states)
        self.atol = evaluator.tensor(np.pad(atol, (0, evaluator.states - len(atol)), constant_values=np.inf))
        self.tried = self.rejected = self.tried_back = 0
        self.now, self.gave_up = 0.0, False
        self.counts, self.reached = np.zeros((len(indices), 3), np.int64), np.zeros(len(indices))
        y = evaluator.start(indices)[0][..., None]
        if tangents:
            by_start = linearise(evaluator, indices, y[:, :0, 0], lambda rows, _: rows.start(self.apart)[0])[
                1
            ]
            y = torch.cat([y, by_start], 2)
        self.path = self.solve(y)

    def samples(self) -> Tensor:
        return self.path[torch.from_numpy(self.sampled)].transpose(0, 1).flatten(0, 1)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        # The choice of a first step can look past the last time, where the model may not be defined.
        now, evaluator = self.start + min(max(float(t.detach()), 0.0), self.times[-1]), self.evaluator
        if self.method.sensitivity == Sensitivity.ADJOINT:  # It differentiates each call by itself.
            evaluator.forget_context()
        self.slope = slope = evaluator.field(evaluator.context(self.indices, self.rows), now, y[..., 0])[
            ..., None
        ]
        if y.shape[2] == 1:  # The adjoint insists on a derivative, even of a constant.
            return slope + 0 * y if y.requires_grad and not slope.requires_grad else slope
        by_state, direct = linearise(
            evaluator,
            self.indices,
            y[..., 0],
            lambda rows, y: rows.field(rows.context(self.apart, self.rows), now, y),
        )
        return torch.cat([slope, torch.baddbmm(direct, by_state, y[..., 1:])], 2)

    def callback_step(self, t: Tensor, y: Tensor, h: Tensor) -> None:
        interrupt.poll()
        self.now = float(t.detach())
        if self.tried >= self.budget:  # Its own max_num_steps counts for each output interval.
            raise GaveUp(Status.STEP_BUDGET)
        self.tried += 1

    def count_rejection(self, t: Tensor, y: Tensor, h: Tensor) -> None:
        self.rejected += 1

    def callback_step_adjoint(self, t: Tensor, y: Tensor, h: Tensor) -> None:
        interrupt.poll()
        self.tried_back, self.now = self.tried_back + 1, float(t.detach())
        if self.tried_back > self.budget:
            raise GaveUp(Status.STEP_BUDGET)

    def solve(self, y: Tensor) -> Tensor:
        if self.method.adaptive:  # Fixed-step methods warn of a callback that they do not have.
            self.callback_reject_step = self.count_rejection
        try:
            path = self.odeint(y, self.times) if len(self.times) > 1 else y[None]
        except GaveUp as failure:
            # A NaN slope also ends as an underflow.
            status = failure.status if self.slope.isfinite().all() else Status.NON_FINITE
            self.gave_up, self.counts[:, 0], self.reached[:] = True, status, self.now
            path = y.detach().expand(len(self.times), *y.shape) * torch.nan
        else:
            non_finite = to_host(path[..., 0].isfinite().all(2)) == 0
            self.counts[non_finite.any(0), 0] = Status.NON_FINITE
            self.reached = self.times[np.maximum(non_finite.argmax(0) - 1, 0)]
        self.counts[:, 1:] = self.tried - self.rejected, self.rejected
        return path

    def grid(self, times: Floats) -> Tensor:
        device = self.evaluator.zero.device
        return torch.tensor(times, dtype=torch.float32 if device.type == "mps" else torch.float64).to(device)

    @named_failures()
    def odeint(self, y: Tensor, times: Floats) -> Tensor:
        import torchdiffeq

        method, t, solve = self.method, self.grid(times), torchdiffeq.odeint
        name, options = "heun2" if method.name == "heun" else method.base, self.options(t)
        settings = {"rtol": method.rtol, "atol": self.atol[:, None], "method": name, "options": options}
        if method.sensitivity == Sensitivity.ADJOINT and torch.is_grad_enabled():
            # Every leaf is listed once: it gives a tensor that is only in a closure no gradient, silently.
            leaves = [*self.evaluator.system.weights.tensors, self.evaluator.args]
            backward = {key: value for key, value in options.items() if key != "norm"}
            leaves = [x for x in leaves if x.numel() and x.requires_grad]
            settings |= {
                "adjoint_params": leaves,
                "adjoint_atol": self.adjoint_atol(len(y), len(leaves)),
                "adjoint_options": backward,
            }
            solve = torchdiffeq.odeint_adjoint
        path: Tensor = solve(self, y, t, **settings)
        return path

    def adjoint_atol(self, rows: int, leaves: int) -> tuple[Tensor, ...]:
        """For the time, the state, its adjoint (whose unit is the inverse) and each leaf."""
        share = self.atol.new_full((), share_of_size(self.method.rtol, self.atol.dtype))
        inverse = torch.where(self.atol.isfinite(), share * (share / self.atol), torch.inf)
        return share, self.atol.repeat(rows), inverse.repeat(rows), *[share] * leaves

    def options(self, t: Tensor) -> dict[str, Any]:
        if not self.method.adaptive:
            step = self.method.fixed_step
            return {"grid_constructor": lambda field, y, t: self.grid(_subdivided(to_host(t), step))}
        options = {"dtype": t.dtype, "norm": _worst_trajectory, "max_step": self.method.max_step}
        # Only the dense output of dopri5 is as accurate as its steps.
        return options | {"step_t": t if self.lands or self.method.base != "dopri5" else t[[0, -1]]}

    def drift(self) -> list[Diagnostic]:
        """Solve the state alone backward over each interval, as the adjoint has just done."""
        path, self.tried = self.path.detach(), 0
        for i in range(len(self.times) - 1):
            try:
                with torch.no_grad():
                    back = self.odeint(path[i + 1], self.times[[i + 1, i]])[-1]
            except GaveUp:
                return [self.finding(0, np.inf, self.times[i])]
            distance = to_host((back - path[i]).abs().amax(2))
            for row, far in drifted(self.method, distance, to_host(path[i : i + 2].abs().amax((0, 3)))):
                return [self.finding(row, far, self.times[i])]
        return []

    def finding(self, row: int, distance: float, t: float) -> Diagnostic:
        schedule, index = self.evaluator.schedule, self.indices[row]
        return drift_finding(distance, schedule.origin[index] + self.start[row] + t, schedule.names[index])


def _worst_trajectory(scaled: Tensor) -> Tensor:
    """A batch shares one step, and its own norm would let many easy trajectories hide a hard one.

    Unless it is detached, the first step's length has a derivative, which the field's time lacks.
    """
    return scaled.detach()[..., 0].square().mean(1).max().sqrt()


def _subdivided(times: Floats, step: float) -> Floats:
    """Left alone, a fixed-step method would step over the samples and interpolate them linearly."""
    counts = [max(1, math.ceil(abs(gap) / step * (1 - SLIVER))) for gap in np.diff(times)]
    ends = zip(times[:-1], times[1:], counts, strict=True)
    return np.concatenate([*(np.linspace(a, b, count, endpoint=False) for a, b, count in ends), times[-1:]])
