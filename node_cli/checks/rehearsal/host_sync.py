"""host-sync: a model function makes the CPU wait for the device, or loops over elements in Python."""

from __future__ import annotations

import dis
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog
from node_cli.checks.rehearsal.operand_names import find_name
from node_cli.checks.rehearsal.operations import Operation
from node_cli.checks.rehearsal.tags import tag_of, tensors_in
from node_cli.checks.stack import blamed_frame, is_users, place_of
from node_cli.diagnostic import Code, Diagnostic
from node_cli.ode.site import Call, current_call

_LONG_LOOP = 16  # Fewer indexings than this at one place count as unpacking the states, not as a loop.
_FEWEST_ROWS = 3
_KEEP_IT_A_TENSOR = "Keep the value in a tensor: use torch.where for a branch, and torch.sin, not math.sin."
_KEEP_THE_SHAPE = "Use torch.where(mask, a, b), whose shape does not depend on the values."
_VECTORISE = "Work on whole tensors: y[:, 0] for a state, slices or torch.roll for neighbours."
_STAY_THERE = "Stay on the device: use torch functions, and keep constants in buffers."
_MAKE_IT_ONCE = (
    "Make it once in __init__, with self.register_buffer. For one number, use y.new_full((), value)."
)
_COPIES = ("copy_", "cpu", "to", "type", "numpy", "as_tensor", "asarray")
_SHAPED_BY_VALUES = ("index", "nonzero", "masked_select", "unique")


class HostSync:
    def __init__(self, log: DiagnosticLog) -> None:
        self._log = log
        self.outside_models = self.uploads = 0
        self._picks: Counter[tuple[CodeType, int]] = Counter()

    def finish_call(self, call: Call) -> None:
        self._picks.clear()

    def check(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Report an operation on the device that syncs because its result or shape depends on values."""
        if operation.is_indexing and _is_seldom():  # Torch copies indices from the CPU, and waits.
            self.uploads += sum(not self._log.on_device(index) for index in tensors_in(args[1]))
        if operation.is_indexing and not self._indexes_by_mask(args):
            return
        if kwargs.get("output_size") is not None:
            return
        if operation.name.startswith("linalg.") or self._log.inside_derivative():
            # Syncs in torch's error checks and derivatives are not reported: the user cannot avoid them.
            self.outside_models += _is_seldom()
        else:
            self.sync(operation.name, next(iter(tensors_in(args)), None))

    def _indexes_by_mask(self, args: Sequence[Any]) -> bool:
        indices = tensors_in(args[1])
        masks = [index for index in indices if index.dtype == torch.bool and self._log.on_device(index)]
        # x[mask] = number becomes masked_fill, which needs no count of the mask.
        fills = len(args) > 2 and len(indices) == 1 and args[2].numel() == 1
        return bool(masks) and not (fills and tag_of(args[2]) != self._log.device)

    def sync(self, operation: str, tensor: Tensor | None) -> None:
        if _is_seldom():
            self.outside_models += 1
            return
        by_values = operation.startswith(_SHAPED_BY_VALUES)
        action = "indexing by a boolean mask" if operation.startswith("index") else f"{operation}()"
        if operation == "item":
            action = "reading a number (.item(), float(), bool() or an if)"
        fix = _KEEP_THE_SHAPE if by_values else _KEEP_IT_A_TENSOR
        if operation in _COPIES:
            action, fix = "a copy to the CPU", _STAY_THERE
        message = f"{action} makes the CPU wait for {self._log.device} at every evaluation"
        self._report(message, fix, operation, tensor, blamed_frame())

    def upload(self, operation: str, tensor: Tensor | None) -> None:
        """A blocking copy to the device, which waits for all the work that was queued before it."""
        if _is_seldom():
            self.uploads += 1
            return
        message = f"a copy to {self._log.device} makes the CPU wait for it at every evaluation"
        self._report(message, _MAKE_IT_ONCE, operation, tensor, blamed_frame())

    def pick(self, tensor: Tensor, index: Any, frame: FrameType) -> None:
        """Count how often one expression indexes with an integer during one call of a model function."""
        indices = index if isinstance(index, tuple) else (index,)
        if int in map(type, indices) and is_users(frame):
            site = (frame.f_code, frame.f_lasti)
            self._picks[site] += 1
            self._check_loop(tensor, self._picks[site], type(indices[0]) is int, frame)

    def iterate(self, tensor: Tensor, frame: FrameType) -> None:
        unpacking = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("UNPACK")
        if is_users(frame) and not unpacking:
            self._check_loop(tensor, min(len(tensor), _LONG_LOOP), True, frame)

    def _check_loop(self, tensor: Tensor, count: int, by_row: bool, frame: FrameType) -> None:
        looped = count == _LONG_LOOP or (by_row and _covers_rows(tensor, count, frame))
        if looped and not _in_loss() and self._log.on_device(tensor):
            message = f"a Python loop sends work to {self._log.device} one element at a time"
            self._report(message, _VECTORISE, "loop", tensor, frame)

    def _report(
        self, message: str, fix: str, operation: str, tensor: Tensor | None, frame: FrameType | None
    ) -> None:
        place = place_of(frame)
        if self._log.is_new(Code.HOST_SYNC, place):
            held = None if tensor is None else find_name(tensor, frame)
            name = held.name if held else None
            finding = Diagnostic(Code.HOST_SYNC, message, fix, "warning", operation=operation, tensor=name)
            self._log.add(finding, place)


def _in_loss() -> bool:
    return (call := current_call()) is not None and call.role == "loss"


def _is_seldom() -> bool:
    """Whether the running code is called once a step, and not at every evaluation of a solver."""
    return current_call() is None or _in_loss()


def _covers_rows(tensor: Tensor, count: int, frame: FrameType) -> bool:
    """Whether the loop has indexed once for each trajectory, which shows a loop even in a small batch."""
    call = current_call()
    if call is None or count < _FEWEST_ROWS or not count == len(call.trajectories) == len(tensor):
        return False
    if tensor.stride(0) < max(tensor.stride()):
        return False  # The rows of a transpose are states.
    held = find_name(tensor, frame)
    return held is not None and held.kind == "local" and tensor.dim() > 1
