"""The lines of a user's module at which a gradient is cut off, or computed by the user's own `backward`."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from node_cli.checks.probing import preserved
from node_cli.checks.rehearsal.first_call import FirstCall
from node_cli.checks.rehearsal.tags import tensors_in
from node_cli.checks.stack import Place, is_users, nearest_frame, outward, place_of
from node_cli.checks.tensor_names import source_file
from node_cli.torch_compat import function_class

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_DETACHING: dict[Any, str] = {Tensor.detach: ".detach()", torch.detach: "torch.detach", _DATA: ".data"}
_LEAVING: dict[Any, str] = {
    Tensor.item: ".item()",
    Tensor.__float__: "a conversion to a Python number",
    Tensor.tolist: ".tolist()",
    torch.tensor: "torch.tensor(...)",
    Tensor.new_tensor: ".new_tensor(...)",
}


@dataclass(frozen=True)
class Cut:
    place: Place
    operation: str
    leaves: frozenset[int]  # The ids of the tensors whose gradient would pass through it.


class _Cuts(TorchFunctionMode):
    """Records each call of the user's that cuts the autograd graph. A detach at `undo_at` becomes a clone."""

    def __init__(self, undo_at: Place | None = None) -> None:
        super().__init__()
        self.undo_at = undo_at
        self.found: list[Cut] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        live = [tensor for tensor in tensors_in(args[func is Tensor.new_tensor :]) if tensor.requires_grad]
        operation = _DETACHING.get(func) or _LEAVING.get(func)
        if not torch.is_grad_enabled() and isinstance(result, Tensor) and result.is_floating_point():
            operation = "torch.no_grad()"
        frame = nearest_frame() if operation and live else None
        if operation and frame and is_users(frame) and not _inside_function(frame):
            if place_of(frame) == self.undo_at and func in _DETACHING:
                return args[0].clone()
            leaves = {id(getattr(node, "variable", None)) for node in _graph(live)} | set(map(id, live))
            self.found.append(Cut(place_of(frame), operation, frozenset(leaves)))
        return result


def _inside_function(frame: FrameType) -> bool:
    """Whether this is the `forward` of an autograd.Function, where leaving the graph is no fault."""
    kinds = _heirs(torch.autograd.Function)  # From torch 2.14, their `apply` leaves no frame to look for.
    forwards = {getattr(inspect.unwrap(kind.forward), "__code__", None) for kind in kinds}
    return any(each.f_code in forwards for each in outward(frame))


def _heirs(kind: type[Any]) -> list[type[Any]]:
    return [each for heir in kind.__subclasses__() for each in (heir, *_heirs(heir))]


def _graph(tensors: Sequence[Tensor]) -> Iterator[Any]:
    waiting, seen = [tensor.grad_fn for tensor in tensors], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]


def find_cuts(call: FirstCall) -> list[Cut]:
    """The cuts in one call of the model.

    A detach is left out if undoing it changes no derivative, as when the copy is only logged.
    """
    with warnings.catch_warnings(action="ignore"):
        with _Cuts() as cuts, preserved(call.model, call.placement), torch.enable_grad():
            call.total()
        plain = _derivatives(call)
        found = list({(cut.place, cut.leaves): cut for cut in cuts.found}.values())
        detaching = [cut for cut in found if cut.operation in _DETACHING.values()]
        proven = [cut for cut in detaching if _matters(call, cut, plain)]
    return proven + [cut for cut in found if cut not in detaching]


def _derivatives(call: FirstCall) -> list[Tensor]:
    found = call.derivatives()
    with suppress(Exception):  # The module may raise at a state that is not in the data.
        found += call.derivatives(moved=True)
    return [derivative.nan_to_num() for derivative in found]


def _matters(call: FirstCall, cut: Cut, plain: list[Tensor]) -> bool:
    with suppress(Exception), _Cuts(undo_at=cut.place):
        return not all(map(torch.equal, _derivatives(call), plain))
    return True  # Undoing it raised: the code needs a detached tensor, as NumPy does.


def wrong_function(call: FirstCall) -> tuple[str, Place] | None:
    """The name and line of the first autograd.Function of the user's that fails `gradcheck`."""
    with preserved(call.model, call.placement), torch.enable_grad():
        kinds = map(function_class, _graph([call.total()[0]]))
        for kind in dict.fromkeys(kind for kind in kinds if kind and source_file(kind)):
            if not all(_passes(kind, arguments) for arguments in _arguments_of(kind, call)):
                lines, first = inspect.getsourcelines(kind.backward)
                returns = [n for n, line in enumerate(lines, first) if line.split()[:1] == ["return"]]
                return kind.__name__, Place(source_file(kind), returns[-1] if returns else first)
    return None


def _arguments_of(kind: Any, call: FirstCall) -> list[tuple[Any, ...]]:
    seen, apply = [], kind.apply

    def spy(*arguments: Any) -> Any:
        seen.append(arguments)
        return apply(*arguments)

    kind.apply = spy
    try:
        call.total()
    finally:
        del kind.apply
    return seen


def _passes(kind: Any, arguments: tuple[Any, ...]) -> bool:
    """`gradcheck` at shifted arguments, since values of 0 or 1 could hide a wrong formula."""
    moved = [
        (1.1 * each.detach() + 0.1).requires_grad_()
        if isinstance(each, Tensor) and each.requires_grad
        else each
        for each in arguments
    ]
    narrow = any(each.dtype == torch.float32 for each in tensors_in(moved))
    slack: dict[str, Any] = {"eps": 1e-2, "atol": 1e-2, "rtol": 5e-2} if narrow else {}
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return torch.autograd.gradcheck(
            kind.apply,
            tuple(moved),
            raise_exception=False,
            fast_mode=True,
            check_undefined_grad=False,
            **slack,
        )
    return True
