"""Calls a function that was written for one 0-dim time, on rows that may each be at their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _TimeWasUsed(BaseException):
    pass


class _UnusedTime(Tensor):
    """Stands in for the time, and says so if anything is done with it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _TimeWasUsed


_UNUSED = torch.zeros((), device="cpu").as_subclass(_UnusedTime)


class ScalarTimeCall:
    """A vector `t` would silently break such a function. It learns the cheapest way that is right."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.uses_time, self.maps = False, True

    def __call__(self, *arguments: Tensor) -> Tensor:
        """A 1-dim argument is a time for each row, and a 2-dim one has the rows."""
        if all(argument.dim() != 1 for argument in arguments):
            return self.function(*arguments)
        if len(arguments[1]) == 1:
            return self.function(*(a[0] if a.dim() == 1 else a for a in arguments))
        if not self.uses_time:
            try:
                return self.function(*(_UNUSED if a.dim() == 1 else a for a in arguments))
            except _TimeWasUsed:
                self.uses_time = True
        if self.maps:
            try:
                along = tuple(0 if a.dim() else None for a in arguments)
                mapped: Tensor = torch.func.vmap(self.one_row, along)(*arguments)
                return mapped
            except RuntimeError:
                self.maps = False
        return torch.stack(
            [self.one_row(*(a[i] if a.dim() else a for a in arguments)) for i in range(len(arguments[1]))]
        )

    def one_row(self, *arguments: Tensor) -> Tensor:
        return self.function(*(a[None] if a.dim() else a for a in arguments))[0]
