"""Calls a function that expects one 0-dim time on a batch whose rows may be at different times."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from node_cli.tensors import is_out_of_memory


class _TimeWasUsed(BaseException):
    pass


class _UnusedTime(Tensor):
    """A placeholder for the time that raises `_TimeWasUsed` in any torch operation.

    It needs both hooks: where torch takes a tensor as a plain number, only the dispatcher sees it.
    """

    uses = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls.uses += 1
        raise _TimeWasUsed

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:
        cls.uses += 1
        raise _TimeWasUsed


_UNUSED = torch.full((), torch.nan, device="cpu").as_subclass(_UnusedTime)


class ScalarTimeCall:
    """Never passes a vector `t`, which would broadcast wrongly with no error.

    It tries one batched call (valid if the function ignores `t`), then vmap, then a loop over the rows, and
    remembers which of them failed.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self.uses_time, self.can_vmap, self.needs_autograd = False, True, False

    def __call__(self, *arguments: Tensor) -> Tensor:
        """A 0-dim argument is shared, a 1-dim one is a time for each row, and a 2-dim one is (rows, any)."""
        if all(argument.dim() != 1 for argument in arguments):
            return self.call(*arguments)
        if len(arguments[1]) == 1:
            return self.call(*(a[0] if a.dim() == 1 else a for a in arguments))
        if not self.uses_time:
            with suppress(_TimeWasUsed):
                uses = _UnusedTime.uses
                result = self.call(*(_UNUSED if a.dim() == 1 else a for a in arguments))
                if _UnusedTime.uses == uses:
                    return result
                self.can_vmap = False  # It has a bare `except`, which would hide vmap's refusals as well.
            self.uses_time = True
        if self.can_vmap:
            try:
                in_dims = tuple(0 if a.dim() else None for a in arguments)
                mapped: Tensor = torch.func.vmap(self.one_row, in_dims)(*arguments)
                return mapped
            except (RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                self.can_vmap = False  # If the function is at fault, it will raise again.
        rows = range(len(arguments[1]))
        return torch.stack([self.one_row(*(a[i] if a.dim() else a for a in arguments)) for i in rows])

    def one_row(self, *arguments: Tensor) -> Tensor:
        return self.call(*(a[None] if a.dim() else a for a in arguments))[0]

    def call(self, *arguments: Tensor) -> Tensor:
        """With copies, as the function may write to its arguments and then be called again."""
        copies = [argument if argument is _UNUSED else argument.clone() for argument in arguments]
        if self.needs_autograd:
            return self.with_autograd(*copies)
        try:
            return self.function(*copies)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
        self.needs_autograd = True
        return self.call(*arguments)

    def with_autograd(self, t: Tensor, y: Tensor, *others: Tensor) -> Tensor:
        """A function that calls autograd.grad may count on gradients being on, as they are in training."""
        wanted = torch.is_grad_enabled()
        with torch.enable_grad():
            result = self.function(t, y if y.requires_grad else y.requires_grad_(), *others)
        return result if wanted else result.detach()
