"""The ways in which a value leaves torch unseen by the dispatcher. A trace would take it for a constant."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from node_cli.compiler.nested import leaves
from node_cli.compiler.recorder import Recorder
from node_cli.compiler.unsupported import DATA_DEPENDENT, LEAVES_TORCH, Unsupported, traced_line

# torch.Tensor([...]) calls these with the dispatcher switched off.
_TO_A_NUMBER = {
    Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__index__, Tensor.__complex__,
}  # fmt: skip
_TO_MEMORY = {
    Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__reduce_ex__,
    Tensor.data_ptr, Tensor.storage, Tensor.untyped_storage, Tensor.apply_, Tensor.map_, Tensor.map2_,
}  # fmt: skip
ESCAPES: dict[Any, str] = dict.fromkeys(_TO_A_NUMBER, DATA_DEPENDENT)
ESCAPES |= dict.fromkeys(_TO_MEMORY, LEAVES_TORCH)
# These read the tensors in a Python sequence as numbers.
_FROM_A_SEQUENCE = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}


class EscapeGuard(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.memory = recorder, recorder.memory
        self.refusal: Unsupported | None = None

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)  # type: ignore[no-untyped-call]
        if self.refusal and raised[0] is None:  # A bare `except` in the module has swallowed it.
            raise self.refusal

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        try:
            return self.call(func, args, kwargs or {})
        except Unsupported as refusal:
            self.refusal = self.refusal or refusal
            raise

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self.recorder.recording and any(map(self.varies, leaves(_taken_out(func, args, kwargs)))):
            raise Unsupported(ESCAPES.get(func, LEAVES_TORCH), traced_line())
        if func is Tensor.__getitem__ and not self.recorder.recording:
            args = self.looked_up(*args)
        return func(*args, **kwargs)

    def looked_up(self, x: Tensor, index: Any) -> tuple[Tensor, Any]:
        """Torch would read a 0-dim index as a number. One that varies is applied here, as a lookup."""
        parts = index if isinstance(index, tuple) else (index,)
        for axis, part in enumerate(parts):
            if (
                isinstance(part, Tensor)
                and not (part.dim() or part.dtype == torch.bool)
                and self.varies(part)
            ):
                picked = torch.ops.aten.index(x, [*[None] * axis, part])
                return self.looked_up(picked, (*parts[:axis], *parts[axis + 1 :]))
            if not isinstance(part, slice):
                break
        return x, index

    def varies(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        try:
            held = self.memory.holds(value)
        except NotImplementedError:  # A wrapper of torch.func, which has no storage of its own.
            return True
        return held and not self.memory.graph.is_literal(self.memory.read(value))


def _taken_out(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    if func in ESCAPES:
        return list(args)
    if func in _FROM_A_SEQUENCE:
        return [each for each in (*args, *kwargs.values()) if isinstance(each, Sequence)]
    if func in (Tensor.__getitem__, Tensor.__setitem__):
        indices = args[1] if isinstance(args[1], tuple) else args[1:2]
        return [each for each in indices if isinstance(each, list | tuple)]
    return []
