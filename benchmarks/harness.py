"""Keeps each contender in a process of its own, so that thread pools and peak memory stay apart."""

import importlib
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.workloads import Workload

CLASSES = {
    "node-train": "ours.Ours",
    "diffrax": "jax_peers.Diffrax",
    "lax.scan": "jax_peers.Scan",
    "torchdiffeq": "torch_peers.Torchdiffeq",
    "torchode": "torch_peers.Torchode",
}
_SECONDS_A_ROUND, _SETTLE = 0.3, 0.1
_contender: Any = None


def _begin(library: str, workload: Workload, setting: str) -> None:
    global _contender
    if "one-core" in setting:  # XLA's thread pool can cost more than it gives.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # JAX would otherwise take any GPU that it finds, and most of the memory that the others need.
    os.environ.update(JAX_PLATFORMS=workload.device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    module, _, name = CLASSES[library].partition(".")
    _contender = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)(workload, setting)


def _call(method: str, *arguments: Any) -> Any:
    if method == "peak_megabytes":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return getattr(_contender, method)(*arguments)


class Entry:
    def __init__(self, library: str, workload: Workload, setting: str) -> None:
        self.library, self.setting, self.device = library, setting, workload.device
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pool.submit(_begin, library, workload, setting).result()
        self.first_step, self.steps = 0.0, 1
        self.samples: list[float] = []

    def call(self, method: str, *arguments: Any) -> Any:
        return self.pool.submit(_call, method, *arguments).result()

    def warm_up(self) -> "Entry":
        self.first_step = self.call("first_step")
        self.steps = max(1, min(5000, round(_SECONDS_A_ROUND / self.call("time", 1))))
        return self

    def measure(self) -> None:
        time.sleep(_SETTLE)  # The last contender's threads may still be spinning.
        self.samples.append(self.call("time", self.steps))

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def close(self) -> None:
        self.pool.shutdown()


def alternate(entries: list[Entry], rounds: int) -> None:
    for _ in range(rounds):
        for entry in entries:
            entry.measure()
