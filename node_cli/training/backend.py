"""Where and how the numbers are computed. Every tensor reaches the device through here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.engines.backward import BothWays, goes_backward
from node_cli.engines.steady.solver import bind
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem
from node_cli.ode.solver import Engine, Solver

Value = TypeVar("Value")


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype

    def tensor(self, values: Any) -> Tensor:
        """Real numbers take the run's dtype; integers and truth values keep theirs."""
        array = np.asarray(values)
        return torch.tensor(array, dtype=self.dtype if array.dtype.kind == "f" else None).to(self.device)

    def module(self, module: nn.Module) -> None:
        for buffer in module.buffers():  # An expanded one could not be loaded from a checkpoint.
            if buffer.layout == torch.strided and 0 in buffer.stride():
                buffer.data = buffer.contiguous()
        module.to(dtype=self.dtype).to(self.device)


@dataclass(frozen=True)
class Ranks:
    """The processes that share the trajectories. Each holds all parameters, and takes the same steps."""

    rank: int = 0
    count: int = 1

    def share(self, total: int) -> np.ndarray[Any, np.dtype[np.int64]]:
        return np.arange(self.rank, total, self.count)

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value. It returns only when every rank has got this far."""
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def sum(self, *tensors: Tensor) -> list[Tensor]:
        if self.count == 1:
            return list(tensors)
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        torch.distributed.all_reduce(flat)
        return [
            part.view_as(tensor)
            for part, tensor in zip(flat.split([t.numel() for t in tensors]), tensors, strict=True)
        ]


@dataclass(frozen=True)
class Backend:
    placement: Placement
    engine: Engine
    method: Method
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def can_fork(self) -> bool:
        """A copy of the process cannot share a GPU or ranks, and a user's own code may keep a state."""
        return (
            self.engine.capabilities.compiled
            and self.placement.device.type == "cpu"
            and self.ranks.count == 1
        )

    @contextmanager
    def torch_threads_for(self, light: bool) -> Iterator[None]:
        """After an operation, torch's threads spin for milliseconds, which halves the native engine's speed.

        So an optimiser whose own arithmetic is light does it on one thread.
        """
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if light and self.engine.capabilities.compiled else threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def bind(self, problem: Problem) -> Solver:
        forward = partial(bind, self.engine, method=self.method)
        return (
            BothWays(forward, problem, self.method) if goes_backward(problem.schedule) else forward(problem)
        )
