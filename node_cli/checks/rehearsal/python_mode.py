"""The rehearsal's function mode: fakes `.device` and its kin, and handles moves such as `.to()`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from node_cli.checks.rehearsal.device_mismatch import DeviceMismatch
from node_cli.checks.rehearsal.diagnostic_log import DiagnosticLog
from node_cli.checks.rehearsal.host_sync import HostSync
from node_cli.checks.rehearsal.mps_support import FALL_BACK, missing_on_mps
from node_cli.checks.rehearsal.tags import ANYWHERE, Tag, new_origin, set_tag, storage_of, tag_of, tensors_in
from node_cli.checks.rehearsal.unsupported_dtype import DOUBLES, UnsupportedDtype
from node_cli.ode.site import current_call
from node_cli.torch_compat import CHECKPOINT_METADATA_READER, dispatch_custom_function, internals

Function = Callable[..., Any]
Arguments = Sequence[Any]
Keywords = dict[str, Any]

_CPU = torch.device("cpu")
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
# These read tensor arguments as numbers, so the result does not take their device.
_FROM_NUMBERS = (torch.arange, torch.linspace, torch.logspace, torch.full, torch.scalar_tensor)


def _getter(name: str) -> Function:
    getter: Function = getattr(Tensor, name).__get__
    return getter


class PythonMode(TorchFunctionMode):
    def __init__(
        self, log: DiagnosticLog, devices: DeviceMismatch, dtypes: UnsupportedDtype, syncs: HostSync
    ) -> None:
        super().__init__()
        self._log, self._devices, self._dtypes, self._syncs = log, devices, dtypes, syncs
        self._on_device = log.on_device
        self.device = _CPU if log.device == "cpu" else torch.device(log.device, 0)
        answers = {"device": self.device, "is_cpu": False, f"is_{log.device}": True}
        self._handlers: dict[Function, Function] = {
            **{_getter(name): partial(self._answer, answer) for name, answer in answers.items()},
            **dict.fromkeys((Tensor.get_device, torch.get_device), partial(self._answer, 0)),
            **dict.fromkeys((*_FROM_DATA, *_FROM_NUMBERS, Tensor.new_tensor), self._create),
            **dict.fromkeys((Tensor.numpy, Tensor.__array__), self._numpy),
            **dict.fromkeys((Tensor.tolist, Tensor.__repr__, Tensor.__format__), self._read),
            **dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index),
            **dict.fromkeys(FALL_BACK, self._falling_back),
            _getter("grad"): self._grad,
            Tensor.grad.__set__: self._set_grad,  # type: ignore[union-attr]
            internals.parse_to: self._parse_to,
            torch.autograd.grad: self._gradients,
            internals.custom_function_call: self._custom_function,
            torch.nn.functional.one_hot: self._one_hot,
            Tensor.to: self._to,
            Tensor.cpu: lambda func, args, kwargs: self._move(args[0], _CPU, kwargs, "cpu"),
            Tensor.cuda: lambda func, args, kwargs: self._move(
                args[0], "cuda", {"non_blocking": kwargs.get("non_blocking", False)}, "cuda"
            ),
            Tensor.type_as: lambda func, args, kwargs: self._to(func, (*args, *kwargs.values()), {}),
            Tensor.type: self._type,
            Tensor.unbind: self._unbind,
            Tensor.__deepcopy__: self._deepcopy,
        }

    def __torch_function__(
        self, func: Function, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if handler := self._handlers.get(func):
            return handler(func, args, kwargs or {})
        if kwargs and kwargs.get("device") is not None:
            return self._create(func, args, kwargs)
        if types and types != (Tensor,) and internals.torch_function_enabled():
            return NotImplemented  # Run the tensor subclass's handler first, with this mode still active.
        result = func(*args, **kwargs) if kwargs else func(*args)
        if self._log.unplaced:
            self._tag_unplaced(result, (*args, *(kwargs or {}).values()))
        return result

    def _tag_unplaced(self, result: Any, arguments: Arguments) -> None:
        """Tag a result that is still ANYWHERE: the device if an argument is there, else the CPU."""
        self._log.unplaced = False
        for tensor in tensors_in((result,)):
            if tag_of(tensor) == ANYWHERE:
                tags = [tag_of(argument) for argument in tensors_in(arguments)]
                if self._log.device in tags:
                    set_tag(tensor, self._log.device)
                elif ANYWHERE not in tags:
                    set_tag(tensor, new_origin())

    def _answer(self, on_device: Any, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        # torch.utils.checkpoint compares this with the real device, which it read while this mode was off.
        if self._on_device(args[0]) and sys._getframe(2).f_code.co_name != CHECKPOINT_METADATA_READER:
            return on_device
        return func(*args, **kwargs)

    def _custom_function(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Keep this mode active inside a custom Function, which torch.func runs as a single torch call."""
        with self:
            return dispatch_custom_function(args, kwargs)

    def _falling_back(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        self._log.falls_back = True
        try:
            return func(*args, **kwargs)
        finally:
            self._log.falls_back = False

    def wants_device(self, requested: Any, operation: str) -> bool:
        kind = "cuda" if isinstance(requested, int) else torch.device(requested).type
        if kind not in ("cpu", self._log.device):
            self._devices.other_device(kind, operation)
        return kind != "cpu" and self._log.device != "cpu"

    def _is_the_devices(self, requested: Any) -> bool:
        """A line that names another device has been reported for that."""
        return isinstance(requested, int) or torch.device(requested).type == self._log.device

    def _placing(self, func: Function, *args: Any, **kwargs: Any) -> Any:
        """Run a call whose result the caller will tag."""
        before, self._log.placing = self._log.placing, True
        try:
            return func(*args, **kwargs)
        finally:
            self._log.placing = before

    def _create(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        requested, name = kwargs.get("device"), getattr(func, "__name__", "call")
        if str(requested) == "meta":
            return func(*args, **kwargs)
        sources = tensors_in([*args, kwargs.get("data")])
        model = args[0] if args and isinstance(args[0], Tensor) and func not in _FROM_NUMBERS else None
        data = sources[func is Tensor.new_tensor :]
        there = model is not None and self._on_device(model)
        if requested is not None:
            there, kwargs = self.wants_device(requested, name), {**kwargs, "device": _CPU}
        if func in _FROM_DATA[1:] and model is not None:
            moved = self._move(model, self.device if there else _CPU, {"dtype": kwargs.get("dtype")}, name)
            return func(moved, *args[1:], **kwargs)
        if func in _FROM_DATA and any(map(self._on_device, sources)) and not (there and model is not None):
            self._syncs.sync(f"torch.{name}", None)
        elif there and func in (*_FROM_DATA, Tensor.new_tensor) and not any(map(self._on_device, data)):
            self._syncs.upload(name, next(iter(data), None))
        if there and kwargs.get("generator") is not None:
            self._devices.cpu_generator(name)
        if there and self._log.device == "mps" and name in missing_on_mps():
            self._dtypes.missing_on_mps(name)
        result = self._placing(func, *args, **kwargs)
        if there and func in _FROM_DATA[1:] and not result.requires_grad:
            result = self._placing(result.clone)  # It may share a NumPy array's memory.
        for tensor in tensors_in((result,)):
            self._tag_new(tensor, there, name, sources)
        return result

    def _tag_new(self, tensor: Tensor, there: bool, operation: str, sources: list[Tensor]) -> None:
        if there and self._log.device == "mps" and tensor.dtype in DOUBLES:
            self._dtypes.double_on_mps(operation, sources)
        set_tag(tensor, self._log.device if there else new_origin())

    def _parse_to(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        # Torch would read a bare integer as an index of this machine's own accelerator.
        args = [f"cuda:{value}" if type(value) is int else value for value in args]
        kwargs = {key: f"cuda:{value}" if type(value) is int else value for key, value in kwargs.items()}
        device, *rest = internals.parse_to(*args, **kwargs)
        like = tensors_in([*args, *kwargs.values()])
        return (self.device if like and self._on_device(like[0]) else device, *rest)

    def _to(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor, *rest = args
        kwargs = dict(kwargs)
        flags = [value for value in rest if isinstance(value, bool)]
        copy = rest.pop() if len(flags) == 2 else kwargs.pop("copy", False)
        device, dtype, non_blocking, memory_format = self._parse_to(func, rest, kwargs)
        options = {"dtype": dtype, "copy": copy, "memory_format": memory_format or torch.preserve_format}
        if device is None or device.type == "meta":
            return tensor.to(device=device, **options)
        return self._move(tensor, device, options | {"non_blocking": non_blocking}, "to")

    def _move(self, tensor: Tensor, device: Any, options: Keywords, operation: str) -> Tensor:
        there = self.wants_device(device, operation)
        if there == self._on_device(tensor):
            return tensor.to(device=_CPU, **options)
        if not there and tag_of(tensor) != ANYWHERE:
            self._syncs.sync(operation, tensor)
        if there and not options.get("non_blocking") and self._is_the_devices(device):
            self._syncs.upload(operation, tensor)
        moved: Tensor = self._placing(tensor.to, device=_CPU, **{**options, "copy": True})
        self._tag_new(moved, there, operation, [tensor])
        if moved.grad_fn is not None:
            moved.grad_fn.register_prehook(partial(self._move_gradients_back, tag_of(tensor)))
        return moved

    def _move_gradients_back(
        self, tag: Tag, gradients: tuple[Tensor | None, ...]
    ) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else self._copy_to(tag, gradient) for gradient in gradients)

    def _copy_to(self, tag: Tag, tensor: Tensor) -> Tensor:
        copy: Tensor = self._placing(tensor.clone)
        set_tag(copy, tag)
        return copy

    def _type(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
        if wanted is None:
            name = func(tensor)
            return name.replace("torch.", f"torch.{self.device.type}.") if self._on_device(tensor) else name
        if isinstance(wanted, torch.dtype):
            return func(*args, **kwargs)
        # torch.FloatTensor and its kin name a device as well as a dtype.
        path = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
        _, *device, kind = path.split(".")
        dtype = torch.get_default_dtype() if kind == "Tensor" else getattr(torch, kind).dtype
        return self._move(tensor, device[0] if device else _CPU, {"dtype": dtype}, "type")

    def _grad(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Autograd delivers a gradient to the device of its tensor, even that of a 0-dim CPU tensor."""
        gradient = func(*args)
        if gradient is not None and self._on_device(gradient) != self._on_device(args[0]):
            set_tag(gradient, tag_of(args[0]))
        return gradient

    def _set_grad(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        self._devices.gradient(*args)
        return func(*args)

    def _gradients(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        gradients = func(*args, **kwargs)
        inputs = args[1] if len(args) > 1 else kwargs["inputs"]
        if not isinstance(gradients, tuple):
            return gradients
        return tuple(
            self._copy_to(tag_of(x), g)
            if g is not None and isinstance(x, Tensor) and self._on_device(g) != self._on_device(x)
            else g
            for x, g in zip([inputs] if isinstance(inputs, Tensor) else inputs, gradients, strict=True)
        )

    def _deepcopy(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        copy = self._placing(func, *args, **kwargs)
        if storage_of(copy) is not storage_of(args[0]):
            set_tag(copy, tag_of(args[0]))
        return copy

    def _numpy(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        tensor = args[0]
        if tag_of(tensor) != self._log.device:
            return func(*args, **kwargs)
        if kwargs.get("force"):
            self._syncs.sync("numpy", tensor)
        else:
            self._devices.to_numpy(tensor)
        return func(self._copy_to(None, tensor.detach()), *args[1:], **kwargs)

    def _read(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        if not self._on_device(args[0]):
            return func(*args, **kwargs)
        self._syncs.sync("tolist" if func is Tensor.tolist else "print", args[0])
        with internals.disable_dispatch():
            return func(*args, **kwargs)

    def _one_hot(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        """Hide the `.item()` of one_hot's range check, which runs only on the CPU.

        Without `num_classes` it syncs on every device, so that case is not hidden.
        """
        source, *classes = *args, *kwargs.values()
        if not isinstance(source, Tensor) or classes in ([], [-1]):
            return func(*args, **kwargs)
        with internals.disable_dispatch():
            result = func(*args, **kwargs)
        set_tag(result, tag_of(source))
        return result

    def _index(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        if current_call() is not None:
            self._syncs.pick(args[0], args[1], sys._getframe(2))
        result = func(*args, **kwargs)
        self._log.unplaced = False  # Any ANYWHERE tensors were temporary indices or values.
        return result

    def _unbind(self, func: Function, args: Arguments, kwargs: Keywords) -> Any:
        caller = sys._getframe(2)
        if caller.f_code is Tensor.__iter__.__code__ and caller.f_back and current_call() is not None:
            self._syncs.iterate(args[0], caller.f_back)
        return func(*args, **kwargs)
