"""Runs a function on real tensors under a dispatch mode, and builds the graph of its operations.

make_fx is not used, because its imports alone take longer than tracing and compiling a model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.graph import ZERO, Slots
from node_cli.compiler.memory import Memory
from node_cli.compiler.movement import INDEXING, MOVES, TAKES_INDEX_LIST, move
from node_cli.compiler.nested import leaves, map_instances
from node_cli.compiler.rules import BOOLEAN_RULES, RULES
from node_cli.compiler.symbolic import Sym
from node_cli.compiler.unsupported import DATA_DEPENDENT, Unsupported, traced_line
from node_cli.tensors import to_host
from node_cli.torch_compat import DispatchMode, MissingTorchName, internals, require

OpOverload = Any  # One overload of an ATen operation. Torch has no public name for its class.

_SHAPED_LIKE = frozenset(
    {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "lift_fresh"}
)
_UNSAFE_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_READS_A_VALUE = frozenset({"_local_scalar_dense", "is_nonzero", "equal", "allclose"})


class Watcher(DispatchMode):
    """A dispatch mode of the compiler. If torch lacks what tracing needs, making one raises Unsupported."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        try:
            require(("dispatch_mode", "schema_of", "disable_torch_function"))
        except MissingTorchName as missing:
            raise Unsupported(f"{missing}, which the tracer needs") from missing
        return super().__new__(cls)


def run(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Any:
    """Passes an operation on. A rehearsal's function mode must not take it for the model's call."""
    with internals.disable_torch_function():
        return func(*args, **(kwargs or {}))


class Recorder(Watcher):
    def __init__(self, memory: Memory, dtype: torch.dtype) -> None:
        super().__init__()
        self.memory, self.graph, self.dtype = memory, memory.graph, dtype
        self.recording = False  # While it is, the torch calls are its own and not the function's.

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self.recording = True
        try:
            return self.record(func, args, kwargs or {})
        except Unsupported as unsupported:
            unsupported.place = unsupported.place or traced_line()
            raise
        finally:
            self.recording = False

    def record(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise Unsupported(f"it draws random numbers ({name})")
        if name in _SHAPED_LIKE or "empty" in name:
            return self.as_literals(run(func, args, kwargs), blank="empty" in name)
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _UNSAFE_VIEWS:
            if func is torch.ops.aten.view.dtype:
                raise Unsupported("it reinterprets a tensor's bits")
            return run(func, args, kwargs)
        symbols, options = map_instances(Tensor, self.symbol, (list(args), dict(kwargs)))
        written = options.pop("out", None) is not None or name.endswith("_")
        if internals.schema_of(func).is_mutable and not written:
            raise Unsupported(f"it changes a tensor that outlives the call ({name})")
        if written:  # Refuse before the user's tensor is changed.
            target = kwargs.get("out", args[0])
            self.memory.overwrite(target, self.memory.read(target))
        result = run(func, args, kwargs)
        if all(self.is_literal(leaf) for leaf in leaves((symbols, options))):
            return self.as_literals(result)
        if name.removesuffix("_") in TAKES_INDEX_LIST:
            symbols[1] = list(map(self.index, args[1], symbols[1]))
        self.store(result, self.rule(func, name.removesuffix("_"), args, result)(*symbols, **options))
        if name == "convolution_backward" and result[0] is not None:
            # Its rule moves the padding's gradient to the original, and a literal must hold its true value.
            result[0].masked_fill_(
                torch.from_numpy(self.memory.read(result[0]) == ZERO).to(result[0].device), 0
            )
        return result

    def rule(self, func: OpOverload, name: str, args: Sequence[Any], result: Any) -> Callable[..., Any]:
        if name in _READS_A_VALUE:
            raise Unsupported(DATA_DEPENDENT)
        if name in ("_to_copy", "copy"):
            return self.conversion(args[name == "copy"].dtype, result.dtype, name == "copy")
        if name in MOVES:
            return lambda *symbols, **options: move(getattr(torch.ops.aten, name), *symbols, **options)
        boolean = isinstance(result, Tensor) and result.dtype == torch.bool
        rule = (BOOLEAN_RULES.get(name) if boolean else None) or INDEXING.get(name) or RULES.get(name)
        if rule is None or func.namespace != "aten":
            raise Unsupported(f"it uses {name}, an operation that the compiler does not have")
        return rule

    def conversion(self, source: torch.dtype, target: torch.dtype, into_first: bool) -> Callable[..., Sym]:
        if (
            source.is_floating_point
            and target.is_floating_point
            and target.itemsize < min(source.itemsize, self.dtype.itemsize)
        ):
            raise Unsupported(f"it rounds {source} to {target}")

        def convert(*symbols: Any, **_: Any) -> Sym:
            value: Sym = symbols[into_first]
            if target == torch.bool:
                return value.ne(0)
            return (
                value.apply("trunc") if source.is_floating_point and not target.is_floating_point else value
            )

        return convert

    def index(self, tensor: Tensor | None, symbol: Sym | None) -> Tensor | Sym | None:
        """A tensor if it never changes."""
        if tensor is None or self.is_literal(symbol):
            return None if tensor is None else torch.from_numpy(tensor.cpu().numpy())
        if tensor.dtype in (torch.bool, torch.uint8):
            raise Unsupported("it indexes with a mask that changes from call to call")
        return symbol

    def symbol(self, tensor: Tensor) -> Sym:
        if tensor.is_complex() or tensor.layout != torch.strided:
            raise Unsupported("it uses a complex or sparse tensor")
        return Sym(self.graph, self.memory.read(tensor))

    def is_literal(self, value: Any) -> bool:
        return not isinstance(value, Sym) or self.graph.is_literal(value.slots)

    def as_literals(self, result: Any, blank: bool = False) -> Any:
        for tensor in leaves(result):
            if isinstance(tensor, Tensor):
                if tensor.is_complex():
                    raise Unsupported("it uses a complex or sparse tensor")
                values = np.zeros(tensor.shape) if blank else to_host(tensor)
                self.memory.write(tensor, self.graph.literals(values))
        return result

    def store(self, result: Any, symbols: Sym | Sequence[Sym]) -> None:
        pairs = [(result, symbols)] if isinstance(symbols, Sym) else zip(result, symbols, strict=True)
        for tensor, symbol in pairs:
            if tensor is not None and tensor.numel():
                self.memory.write(tensor, _shaped(symbol.slots, tensor))


def _shaped(slots: Slots, tensor: Tensor) -> Slots:
    return (
        slots.reshape(tensor.shape) if slots.size == tensor.numel() else np.broadcast_to(slots, tensor.shape)
    )
