"""device-mismatch: a CPU tensor where the device needs its own, and the reverse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog, creation_of
from node_cli.checks.rehearsal.operand_names import find_name
from node_cli.checks.rehearsal.operations import Operation
from node_cli.checks.rehearsal.tags import ANYWHERE, origin_of, tag_of, tensors_in
from node_cli.checks.stack import blamed_frame, here, is_users, place_of
from node_cli.checks.tensor_names import Held, assigned_name
from node_cli.diagnostic import Code, Diagnostic
from node_cli.ode.site import current_call

_MAKE_IT_THERE = (
    "Make it where the state is: pass device=y.device and dtype=y.dtype. If it holds numbers from a list or "
    "from NumPy, make it once in __init__, with self.register_buffer."
)


def fix_for(held: Held | None) -> str:
    if held is None or held.kind == "local":
        return _MAKE_IT_THERE
    if held.kind == "unregistered":
        if isinstance(held.holder, str):
            return f"Make {held.root} an attribute of the model, in __init__."
        if not held.name.endswith("]"):
            return f"Wrap {held.root} in torch.nn.ModuleList (or ModuleDict), so that it moves and trains."
        return f"Wrap {held.root} in torch.nn.ParameterList (or ParameterDict), so that it moves and trains."
    if held.kind in ("parameter", "buffer"):
        return "Register it in __init__, before the model is moved to its device."
    if held.name != held.root:
        return "Keep it in a buffer of its own, with self.register_buffer."
    if held.kind == "global":
        return f'In __init__, write self.register_buffer("{held.root.lower()}", {held.root}) and use that.'
    return f'Write self.register_buffer("{held.variable}", ...) in place of the assignment.'


class DeviceMismatch:
    def __init__(self, log: DiagnosticLog) -> None:
        self._log = log

    def check(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Report the CPU operands of an operation that also has operands on the device."""
        if operation.aten_name in ("copy_", "_foreach_copy_"):
            return
        written = tensors_in([args[0] if operation.writes_first else None, kwargs.get("out")])
        operands = tensors_in([*args, *kwargs.values()])
        if operation.is_indexing:
            operands = self._beyond_indexing_rules(args)
        numbers = tensors_in(each for i, each in enumerate(args) if i in operation.scalar_positions)
        for tensor in operands:
            as_number = tensor.dim() == 0 and any(tensor is number for number in numbers)
            legal = as_number and not any(tensor is target for target in written)
            if not legal and not self._log.on_device(tensor):
                report = self._report_returned_gradient if self._log.inside_derivative() else self._report
                report(operation, tensor)

    def gradient(self, tensor: Any, gradient: Any) -> None:
        """Report a gradient, passed to autograd or assigned to `.grad`, on another device than its tensor."""
        if not (isinstance(tensor, Tensor) and isinstance(gradient, Tensor) and gradient.dim()):
            return
        on_cpu = [side for side in (tensor, gradient) if not self._log.on_device(side)]
        if len(on_cpu) != 1 or ANYWHERE in (tag_of(tensor), tag_of(gradient)):
            return
        origin = origin_of(on_cpu[0])
        # What a model function made on the CPU is reported where the solver uses it.
        if not origin.in_model and origin.reported_to is not self._log.token:
            message = f"of a tensor and its gradient, one is on the CPU and one on {self._log.device}"
            self._once(message, "Make the gradient with torch.zeros_like or ones_like.", "grad")

    def _report_returned_gradient(self, operation: Operation, tensor: Tensor) -> None:
        """Inside one of torch's derivatives, report only a CPU tensor that a custom `backward` returned.

        Any other mismatch there was already reported for the forward operation.
        """
        origin = origin_of(tensor)
        if not (origin.in_backward and origin.place and tensor.dim()) or origin.in_model:
            return
        fresh = origin.reported_to is not self._log.token
        if fresh and self._log.is_new(Code.DEVICE_MISMATCH, origin.place):
            message = f"backward returns a gradient made here on the CPU, for a tensor on {self._log.device}"
            fix = "Return it on the device of the incoming gradient: call .to(gradient)."
            finding = Diagnostic(Code.DEVICE_MISMATCH, message, fix, operation=operation.name)
            self._log.add(finding, origin.place)

    def _beyond_indexing_rules(self, args: Sequence[Any]) -> list[Tensor]:
        """The operands of an indexing operation that must be on the device.

        Torch allows CPU indices into a device tensor, and a 0-dim value from either device.
        """
        values = [value for value in tensors_in(args[2:]) if value.dim()]
        if self._log.on_device(args[0]):
            return values
        return [args[0]] if any(map(self._log.on_device, tensors_in([args[1], values]))) else []

    def _report(self, operation: Operation, tensor: Tensor) -> None:
        origin = origin_of(tensor)
        if origin.reported_to is self._log.token:
            return
        origin.reported_to = self._log.token
        frame = blamed_frame()
        returned = origin.in_model and current_call() is None and origin.place is not None
        place = origin.place if returned and origin.place else place_of(frame)
        held = None if returned else find_name(tensor, frame)
        lasting = held is not None and held.kind != "local"
        identity = (held.holder, held.label) if held and lasting else origin.place or place
        if not self._log.is_new(Code.DEVICE_MISMATCH, identity):
            return
        name = held.label if held else assigned_name(origin.place) if returned and origin.place else None
        message = self._message(operation, tensor, name, returned)
        fix = fix_for(held)
        if tensor.dim() == 0 and not lasting:
            fix = "Make the scalar on the device, as y.new_full((), value) does, or pass a Python number."
        if not is_users(frame) and not returned:
            fix = "This is a fault in node-train, not in your model: please report it."
        created = creation_of(tensor, held)
        finding = Diagnostic(
            Code.DEVICE_MISMATCH, message, fix, operation=operation.name, tensor=name, created=created
        )
        self._log.add(finding, place)

    def _message(self, operation: Operation, tensor: Tensor, name: str | None, returned: bool) -> str:
        device = self._log.device
        if returned:
            return f"the model returns a tensor made here on the CPU, but the state is on {device}"
        subject = name or ("a scalar tensor" if tensor.dim() == 0 else "a tensor")
        return f"{subject} is on the CPU, but {operation.name} combines it with a tensor on {device}"

    def to_numpy(self, tensor: Tensor) -> None:
        frame = blamed_frame()
        if self._log.is_new(Code.DEVICE_MISMATCH, "numpy", place_of(frame)):
            held = find_name(tensor, frame)
            name = held.name if held else None
            message = f"{name or 'a tensor'} is on {self._log.device}, where NumPy cannot read it"
            fix = "Use torch functions and buffers in place of NumPy: no gradient passes through NumPy."
            finding = Diagnostic(Code.DEVICE_MISMATCH, message, fix, operation="numpy", tensor=name)
            self._log.add(finding, place_of(frame))

    def other_device(self, named: str, operation: str) -> None:
        message = f"this line asks for {named}, but the run is on {self._log.device}"
        self._once(message, "Name no device: use y.device.", operation)

    def cpu_generator(self, operation: str) -> None:
        message = f"{operation} draws on {self._log.device} with a generator that is on the CPU"
        self._once(message, "Draw on the CPU, then move the result with .to(device).", operation)

    def _once(self, message: str, fix: str, operation: str) -> None:
        place = here()
        if self._log.is_new(Code.DEVICE_MISMATCH, message, place):
            self._log.add(Diagnostic(Code.DEVICE_MISMATCH, message, fix, operation=operation), place)
