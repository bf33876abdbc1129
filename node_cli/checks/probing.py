"""Helpers for the extra evaluations that checks make: other backends, time limits and restored state."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from node_cli.data.dataset import Dataset
from node_cli.engines.eager.engine import TorchEngine
from node_cli.models.model import Model
from node_cli.ode import site
from node_cli.ode.solver import Engine
from node_cli.training.backend import Backend, Placement, Ranks
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Evaluation


class _OutOfTime(BaseException):
    """Not an Exception, so that a user's `except Exception` lets it through."""


@contextmanager
def observing(observer: Any) -> Iterator[None]:
    """Call `observer` after each call of a model function."""
    site.observers.append(observer)
    try:
        yield
    finally:
        site.observers.remove(observer)


@contextmanager
def at_most(seconds: float) -> Iterator[None]:
    """Abandon the block at the first call of a model function after `seconds`.

    Compiled code makes no such calls, so it is never abandoned.
    """
    end = time.monotonic() + seconds

    def look_at_clock(call: site.Call) -> None:
        if time.monotonic() > end:
            raise _OutOfTime

    with suppress(_OutOfTime), observing(look_at_clock):
        yield


@contextmanager
def same_random_numbers(placement: Placement) -> Iterator[None]:
    """Restore the global generators afterwards, so that each such block draws the same numbers."""
    kind = placement.device.type
    real = kind != "cpu" and getattr(torch, kind).is_available()
    devices = [placement.device.index or 0] if real else []
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=devices, device_type=kind if real else "cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def preserved(model: Model, placement: Placement) -> Iterator[None]:
    """Restore the model's values and the random generators afterwards, so that the run is unaffected."""
    tensors, learned = [*model.module.parameters(), *model.module.buffers()], model.learned
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        with same_random_numbers(placement):
            yield
    finally:
        model.learned = learned
        if model.own_loss:
            model.own_loss.effects.restore()
        with torch.no_grad():
            for tensor, values in zip(tensors, saved, strict=True):
                if 0 not in tensor.stride():  # An expanded buffer cannot be written, so it is unchanged.
                    tensor.copy_(values)


def on_torch(backend: Backend, engine: Engine | None = None, **changes: Any) -> Backend:
    """On the torch engine and this rank alone. A method that only torchdiffeq has gives way to its kin."""
    method = replace(backend.method, **changes)
    if not method.has_tableau:
        method = replace(method, name="dopri5" if method.adaptive else "rk4")
    return Backend(backend.placement, engine or TorchEngine(), method, Ranks())


def with_method(backend: Backend, **changes: Any) -> Backend:
    """On the run's engine and this rank alone."""
    return replace(backend, method=replace(backend.method, **changes), ranks=Ranks())


def tasks_on(tasks: Tasks, backend: Backend, dataset: Dataset | None = None) -> Tasks:
    return Tasks(tasks.variables, dataset or tasks.dataset, backend, tasks.loss)


def longest_step(tasks: Tasks) -> float:
    """The longest step of a fixed-step method, which also ends a step at every data row."""
    gaps = (np.diff(each.clock, prepend=each.start).max() for each in tasks.dataset.trajectories)
    return min(tasks.backend.method.fixed_step, float(max(gaps)))


def is_sound(evaluation: Evaluation) -> bool:
    """Whether the loss and the gradient are both finite."""
    gradient = evaluation.gradient
    return evaluation.finite and gradient is not None and bool(gradient.isfinite().all())
