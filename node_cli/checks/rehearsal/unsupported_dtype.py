"""unsupported-dtype: float64 and missing operations on MPS, and dtypes that change or clash anywhere."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog, creation_of
from node_cli.checks.rehearsal.operand_names import find_name
from node_cli.checks.rehearsal.operations import Operation
from node_cli.checks.rehearsal.tags import has_values, storage_of, tensors_in
from node_cli.checks.stack import Place, blamed_frame, here, is_users, outward, place_of
from node_cli.checks.tensor_list import dtype_name
from node_cli.checks.tensor_names import Held
from node_cli.diagnostic import Code, Diagnostic, Severity
from node_cli.ode.site import Call, current_call
from node_cli.torch_compat import internals

DOUBLES = (torch.float64, torch.complex128)
_FOLLOW_THE_STATE = "Give it the state's dtype: pass dtype=y.dtype where it is made, or call .to(y)."


def fix_for(held: Held | None) -> str:
    if held and held.kind in ("attribute", "global"):
        return f"Make {held.name} a buffer (self.register_buffer), which follows the model's dtype."
    return _FOLLOW_THE_STATE


def widens_exactly(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a tensor of a narrower dtype holds only numbers that are exact in float16, such as 0.5.

    Those were probably not rounded, so mixing them with `dtype` loses nothing.
    """
    with internals.disable_dispatch(), internals.disable_torch_function():
        if not has_values(tensor):
            return True
        values = tensor.detach()
        return tensor.dtype.itemsize < dtype.itemsize and torch.equal(values.half().to(values.dtype), values)


class _Mark(NamedTuple):
    """Set on a storage whose dtype was reported, so that what is computed from it is not reported again."""

    wanted: torch.dtype
    severity: Severity
    reported_to: object


class UnsupportedDtype:
    def __init__(self, log: DiagnosticLog) -> None:
        self._log = log
        self.spreading = False  # Whether any storage has a _Mark, which `spread` must then pass on.
        self._reported_on_mps: set[str] = set()
        self._cast: tuple[torch.dtype, torch.dtype, Place] | None = None

    def double_on_mps(self, operation: str, operands: Sequence[Tensor]) -> None:
        """Report an operation that made a float64 tensor on MPS, unless an operand there already was one."""
        doubles = [tensor for tensor in operands if tensor.dtype in DOUBLES]
        if any(map(self._log.on_device, doubles)) or self._repeats_forward_fault("double"):
            return
        frame = blamed_frame()
        if self._log.is_new(Code.UNSUPPORTED_DTYPE, "double", place_of(frame)):
            held = find_name(doubles[0], frame) if doubles else None
            maker = "a conversion" if operation == "to" else operation
            message = f"{maker} makes a float64 tensor, and mps has no float64"
            fix = "Use the state's dtype (dtype=y.dtype, or .to(y)); NumPy arrays are float64 unless told."
            created = creation_of(doubles[0], held) if doubles else None
            self._add(message, fix, "error", operation, place_of(frame), held, created)

    def missing_on_mps(self, operation: str) -> None:
        if self._repeats_forward_fault("missing"):
            return
        place = here()
        if self._log.is_new(Code.UNSUPPORTED_DTYPE, "missing", place):
            message = f"PyTorch {torch.__version__.partition('+')[0]} has no {operation} on mps"
            if self._log.inside_derivative():
                message += f", and {internals.current_node().name()} needs it"
            fix = "Compute it once in __init__ if it is constant, or run with device=cpu."
            self._add(message, fix, "error", operation, place)

    def _repeats_forward_fault(self, fault: str) -> bool:
        """Whether this is a derivative, and the same kind of fault has been seen before."""
        repeated = fault in self._reported_on_mps and self._log.inside_derivative()
        self._reported_on_mps.add(fault)
        return repeated

    def mixed(self, operation: Operation, operands: Sequence[Tensor]) -> None:
        """Warn of an operation in a model function that silently promoted operands of several dtypes."""
        floats = [tensor for tensor in operands if tensor.is_floating_point() and tensor.dim()]
        if current_call() is None or len({tensor.dtype for tensor in floats}) < 2:
            return
        if self._log.inside_derivative() or self._reported_as_double(floats):
            return
        wanted, stray = self._stray_operand(floats)
        overwritten = operation.writes_first and stray is operands[0]
        if overwritten or not widens_exactly(stray, wanted):
            effect = f"{operation.name} silently mixes it with {str(wanted).removeprefix('torch.')}"
            self._report_stray(operation, stray, wanted, effect, "warning")

    def run_in_one_dtype(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Report an operation that refused mixed dtypes, and run it in one dtype so as to go on."""
        floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
        wanted, stray = self._stray_operand(floats)
        result = operation.run(*_cast(args, floats[0].dtype if operation.writes_first else wanted), **kwargs)
        if not self._log.inside_derivative() and not self._reported_as_double(floats):
            effect = f"{operation.name} refuses to mix it with {str(wanted).removeprefix('torch.')}"
            self._report_stray(operation, stray, wanted, effect, "error")
        return result

    def _reported_as_double(self, floats: Sequence[Tensor]) -> bool:
        return self._log.device == "mps" and any(tensor.dtype in DOUBLES for tensor in floats)

    def _report_stray(
        self, operation: Operation, stray: Tensor, wanted: torch.dtype, effect: str, severity: Severity
    ) -> None:
        reported = self._mark_of(stray)
        if reported and (severity == "warning" or reported.severity == "error"):
            return
        self._mark(stray, wanted, severity)
        frame = blamed_frame()
        if self._log.is_new(Code.UNSUPPORTED_DTYPE, severity, place_of(frame)):
            held = find_name(stray, frame)
            message = f"{held.label if held else 'a tensor'} is {dtype_name(stray)}, and {effect}"
            created = creation_of(stray, held)
            self._add(message, fix_for(held), severity, operation.name, place_of(frame), held, created)

    def _stray_operand(self, floats: Sequence[Tensor]) -> tuple[torch.dtype, Tensor]:
        """The dtype that the operands should have, and the first operand that does not have it."""
        known = (mark.wanted for mark in map(self._mark_of, floats) if mark)
        wanted = next(known, None) or _state_dtype(blamed_frame()) or floats[0].dtype
        return wanted, next(tensor for tensor in floats if tensor.dtype != wanted)

    def _mark(self, tensor: Tensor, wanted: torch.dtype, severity: Severity) -> None:
        self.spreading = True
        storage_of(tensor).rehearsal_stray = _Mark(wanted, severity, self._log.token)

    def _mark_of(self, tensor: Tensor) -> _Mark | None:
        mark: _Mark | None = getattr(storage_of(tensor), "rehearsal_stray", None)
        return mark if mark and mark.reported_to is self._log.token else None

    def spread(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Pass the mark of a reported dtype on to the results that have inherited that dtype."""
        for operand in operands:
            if mark := self._mark_of(operand):
                for result in results:
                    if result.dtype == operand.dtype:
                        storage_of(result).rehearsal_stray = mark

    def note_cast(self, source: Tensor, result: Tensor) -> None:
        """Remember a user's cast of the state's dtype.

        It is reported only if the result has the new dtype.
        """
        if current_call() is None or source.dtype == result.dtype:
            return
        if source.is_floating_point() and result.is_floating_point() and source.dim():
            frame = blamed_frame()
            if not is_users(frame):
                self._check_result(source)  # The solver casts what a user's function has returned.
            elif self._cast is None and _state_dtype(frame) == source.dtype:
                self._cast = (source.dtype, result.dtype, place_of(frame))

    def finish_call(self, call: Call) -> None:
        self._check_result(call.result)

    def _check_result(self, result: object) -> None:
        cast, self._cast = self._cast, None
        if cast is None or not isinstance(result, Tensor) or result.dtype != cast[1]:
            return
        if self._reported_as_double([result]) or self._mark_of(result):
            return
        self._mark(result, cast[0], "warning")
        if self._log.is_new(Code.UNSUPPORTED_DTYPE, "warning", cast[2]):
            state = str(cast[0]).removeprefix("torch.")
            message = f"the state is {state}, but after this cast the model returns {dtype_name(result)}"
            self._add(message, "Remove the cast, and choose with the dtype key.", "warning", "to", cast[2])

    def _add(
        self,
        message: str,
        fix: str,
        severity: Severity,
        operation: str,
        place: Place,
        held: Held | None = None,
        created: str | None = None,
    ) -> None:
        name = held.label if held else None
        finding = Diagnostic(
            Code.UNSUPPORTED_DTYPE, message, fix, severity, operation=operation, tensor=name, created=created
        )
        self._log.add(finding, place)


def _state_dtype(frame: FrameType | None) -> torch.dtype | None:
    """The dtype of the arguments of the outermost `forward` or `loss` of the user's that is running."""
    found = None
    for caller in filter(is_users, outward(frame)):
        code = caller.f_code
        if code.co_name in ("forward", "loss"):
            arguments = tensors_in(caller.f_locals.get(name) for name in code.co_varnames[: code.co_argcount])
            found = next((tensor.dtype for tensor in arguments[::-1] if tensor.is_floating_point()), found)
    return found


def _cast(values: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [
        value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value
        for value in values
    ]
