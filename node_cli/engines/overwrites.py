"""Finds the line at which a model changes, in place, a tensor that autograd has saved for the backward pass.

Torch notices only in the backward pass, when that line is no longer on the stack.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from node_cli.compiler.memory import identity
from node_cli.compiler.nested import leaves
from node_cli.compiler.recorder import Watcher
from node_cli.compiler.unsupported import Unsupported, traced_line
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.ode.site import current_call
from node_cli.torch_compat import BACKWARD_ENTRY, internals


@contextmanager
def naming_overwrites(repeat: Callable[[], object]) -> Iterator[None]:
    """If the block fails for that reason, raise the finding. `repeat` calls the model with gradients."""
    try:
        yield
    except RuntimeError as error:
        if _raised_by_the_model(error) or (finding := _first_overwrite(repeat)) is None:
            raise
        raise DiagnosticError(finding) from error


def _raised_by_the_model(error: RuntimeError) -> bool:
    """Torch's complaint comes from its backward pass, with none of the user's code running inside that."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].co_name != BACKWARD_ENTRY


class _Found(BaseException):
    """Not an Exception, so that it passes through the model's own handlers."""

    def __init__(self, finding: Diagnostic) -> None:
        self.finding = finding


def _first_overwrite(repeat: Callable[[], object]) -> Diagnostic | None:
    try:
        with suppress(Exception, Unsupported):
            watcher = _OverwriteWatcher()
            with torch.autograd.graph.saved_tensors_hooks(watcher.note, lambda saved: saved), watcher:
                repeat()
    except _Found as found:
        return found.finding
    return None


class _OverwriteWatcher(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[int, tuple[Tensor, tuple[str, int] | None]] = {}  # By storage, with the saving line.

    def note(self, tensor: Tensor) -> Tensor:
        kept = tensor.detach()
        if current_call() is not None:
            self.saved.setdefault(identity(tensor), (kept, traced_line()))
        return kept

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if internals.schema_of(func).is_mutable and current_call() is not None:
            for target in leaves(kwargs.get("out", args[0])):
                if isinstance(target, Tensor) and identity(target) in self.saved:
                    raise _Found(_finding(func.overloadpacket.__name__, self.saved[identity(target)][1]))
        return func(*args, **kwargs)


def _finding(operation: str, saved_at: tuple[str, int] | None) -> Diagnostic:
    file, line = traced_line() or (None, None)
    needs = f"line {saved_at[1]}" if saved_at and saved_at[0] == file else "an earlier operation"
    message = f"This changes a tensor in place ({operation}), but the gradient of {needs} needs it as it was."
    fix = (
        "Make a new tensor instead, as in y = y.clamp(min=0), or change a copy from .clone(). "
        "To change the state itself, use an event."
    )
    return Diagnostic(Code.WRITES_TO_INPUT, message, fix, file=file, line=line, operation=operation)
