"""torchdiffeq and torchode, differentiated by backpropagation, which is their fastest way."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from benchmarks.contenders.contender import Looping
from benchmarks.contenders.torch_field import Field
from benchmarks.workloads import LEARNING_RATE, Workload


class TorchPeer(Looping):
    """The setting is the number of threads."""

    def __init__(self, workload: Workload, setting: str) -> None:
        super().__init__(workload, setting)
        torch.set_num_threads(int(setting.split()[0]))
        self.field, dtype = Field(workload).to(workload.device), getattr(torch, workload.dtype)
        self.start, self.targets, self.times = (
            torch.tensor(values, dtype=dtype, device=workload.device)
            for values in (workload.start, workload.targets, workload.times)
        )
        self.optimizer = torch.optim.Adam(self.field.parameters(), LEARNING_RATE, fused=True)

    @abstractmethod
    def solve(self) -> Tensor:
        """(times, trajectories, states)"""

    def backward(self) -> float:
        self.optimizer.zero_grad()
        loss = (self.solve() - self.targets).square().mean()
        loss.backward()
        return loss.item()

    def loss_and_gradient(self) -> tuple[float, np.ndarray]:
        loss = self.backward()
        return loss, torch.cat([weight.grad.flatten() for weight in self.field.parameters()]).cpu().numpy()

    def step(self) -> float:
        loss = self.backward()
        self.optimizer.step()
        return loss


class Torchdiffeq(TorchPeer):
    def solve(self) -> Tensor:
        import torchdiffeq

        work = self.workload
        if work.solver == "rk4":
            options = {"step_size": work.step} if work.substeps > 1 else None
            return torchdiffeq.odeint(self.field, self.start, self.times, method="rk4", options=options)
        settings = {"method": "dopri5", "rtol": work.rtol, "atol": work.atol}  # It has no tsit5.
        if work.physics != "fall":
            return torchdiffeq.odeint(self.field, self.start, self.times, **settings)
        # An event stops its whole batch, so each trajectory is solved by itself.
        ends = [
            torchdiffeq.odeint_event(self.field, y, self.times[0], event_fn=lambda t, y: y[1], **settings)[1][
                -1
            ]
            for y in self.start
        ]
        return torch.stack([self.start, torch.stack(ends)])


class Torchode(TorchPeer):
    def __init__(self, workload: Workload, setting: str) -> None:
        import torchode

        super().__init__(workload, setting)
        term, fixed = torchode.ODETerm(self.field), workload.solver == "rk4"
        method = _classical_rk4(term) if fixed else torchode.Dopri5(term)
        control = (
            torchode.FixedStepController()
            if fixed
            else torchode.IntegralController(workload.atol, workload.rtol, term=term)
        )
        self.solver = torchode.AutoDiffAdjoint(method, control, backprop_through_step_size_control=False)
        self.problem = torchode.InitialValueProblem(
            y0=self.start, t_eval=self.times.expand(len(self.start), -1)
        )
        self.first = torch.full_like(self.start[:, 0], workload.step) if fixed else None

    def solve(self) -> Tensor:
        return self.solver.solve(self.problem, dt0=self.first).ys.transpose(0, 1)


def _classical_rk4(term: object) -> object:
    from torchode.interpolation import LinearInterpolation
    from torchode.single_step_methods.runge_kutta import ButcherTableau, ExplicitRungeKutta

    class Rk4(ExplicitRungeKutta):
        def convergence_order(self) -> int:
            return 4

        def build_interpolation(self, data: object) -> object:
            return LinearInterpolation(data.t0, data.dt, data.y0, data.y1)  # Every sample is a step's end.

    weights = [1 / 6, 1 / 3, 1 / 3, 1 / 6]
    stages = [[], [0.5], [0, 0.5], [0, 0, 1.0]]
    return Rk4(term, ButcherTableau.from_lists(c=[0, 0.5, 0.5, 1], a=stages, b=weights, b_low_order=weights))
