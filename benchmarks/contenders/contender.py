"""What the harness asks of each library."""

import time
from abc import ABC, abstractmethod

import numpy as np

from benchmarks.workloads import Workload


class Contender(ABC):
    def __init__(self, workload: Workload, setting: str) -> None:
        self.workload, self.setting = workload, setting

    @abstractmethod
    def loss_and_gradient(self) -> tuple[float, np.ndarray]:
        """At the starting weights. The gradient has each layer's matrix, and then its bias."""

    @abstractmethod
    def first_step(self) -> float:
        """The seconds of the first training step, which compiles whatever there is to compile."""

    @abstractmethod
    def time(self, steps: int) -> float:
        """The seconds of one training step, over this many."""


class Looping(Contender):
    """A library for which the user writes the training loop."""

    @abstractmethod
    def step(self) -> float:
        """Loss, gradient and update. It returns the loss, which waits for the work to end."""

    def first_step(self) -> float:
        return self.time(1)

    def time(self, steps: int) -> float:
        began = time.perf_counter()
        losses = [self.step() for _ in range(steps)]
        assert np.isfinite(losses).all()
        return (time.perf_counter() - began) / steps
