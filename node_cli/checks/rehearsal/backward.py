"""Knowing when autograd is running, and standing around its engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from node_cli.diagnostic import Phase


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def current_phase() -> Phase:
    return "backward" if in_backward() else "forward"


@contextmanager
def replacing(holder: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Route a library's function through `wrapper`, which gets the original as its first argument."""
    original = getattr(holder, name)
    setattr(holder, name, partial(wrapper, original))
    try:
        yield
    finally:
        setattr(holder, name, original)


@contextmanager
def around_backward(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Every `backward()`, `autograd.grad` and `torch.func` gradient goes through this one function."""
    with replacing(torch.autograd, "_engine_run_backward", wrapper):
        yield
