"""Calls of a module's own loss under the checks, which see nothing of compiled code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import TRAIN, Dataset
from node_cli.dropin.defaults import setting, stand_in
from node_cli.dropin.request import NEAREST_OF_THEIRS
from node_cli.models.model import Model
from node_cli.ode.site import calling
from node_cli.training.backend import Placement
from node_cli.training.tasks.module import items_of, placed

_MOST_ITEMS, _SHORT_STEP = 64, 1e-3


def first_loss(model: Model, dataset: Dataset, placement: Placement) -> Tensor:
    """Of a first batch. Its solves are sketched, unless the module then raises."""
    own, (items, indices) = model.own_loss, items_of(dataset, TRAIN)
    assert own is not None
    chosen = indices[: own.batch_size or _MOST_ITEMS].tolist()
    try:
        with solves_for_checks(model):
            loss, _ = own(placed(items.batch(chosen), placement))
    except (ValueError, AssertionError):  # Such as a distribution's, whose argument is not yet positive.
        if own.needs_true_solves:
            raise
        own.needs_true_solves = True
        return first_loss(model, dataset, placement)
    return loss if isinstance(loss, Tensor) else placement.tensor(loss)


def watched_solves() -> AbstractContextManager[None]:
    """By torchdiffeq, with each call of the function made known to the checks."""
    return setting(stand_in, _by_torchdiffeq)


def solves_for_checks(model: Model) -> AbstractContextManager[None]:
    """If it can, one short Euler step stands for each. That runs every operation, and cannot fail."""
    own = model.own_loss
    return setting(stand_in, own and (_by_torchdiffeq if own.needs_true_solves else _sketch))


def _by_torchdiffeq(func: Any, y0: Any, t: Tensor, method: str | None, options: Any, **others: Any) -> Any:
    import torchdiffeq

    def field(time: Tensor, y: Any) -> Any:
        with _field_call(time) as call:
            call.result = func(time, y)
        return call.result

    method = "dopri5" if method == "stiff" else NEAREST_OF_THEIRS.get(method or "", method)
    options = {name: value for name, value in (options or {}).items() if name != "engine"}
    if y0[0].device.type == "mps" and method in (None, "dopri5"):
        options.setdefault("dtype", torch.float32)
    return torchdiffeq.odeint(field, y0, t, method=method, options=options, **others)


def _sketch(func: Any, y0: Any, t: Tensor, **others: Any) -> Any:
    if others["event_fn"] is not None:  # A loop over events ends only if they are found.
        return _by_torchdiffeq(func, y0, t, **others)
    parts = y0 if isinstance(y0, tuple) else (y0,)
    time = t[0].to(parts[0].dtype).to(parts[0].device)
    with _field_call(time) as call:
        call.result = func(time, y0)
    slopes = call.result if isinstance(y0, tuple) else (call.result,)
    # Scaled by the times, which may be trained too.
    spans = (_SHORT_STEP * (t - t[0]).tanh()).to(time.dtype).to(time.device)
    paths = tuple(
        y
        + spans.reshape(-1, *[1] * y.dim())
        * (f.reshape(y.shape) if f.numel() == y.numel() else f).to(y.dtype)
        for y, f in zip(parts, slopes, strict=True)
    )
    return paths if isinstance(y0, tuple) else paths[0]


@contextmanager
def _field_call(time: Tensor) -> Iterator[Any]:
    with calling("field", np.array([time.item()]), ()) as call:
        yield call
