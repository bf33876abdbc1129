"""What the checks need to know of each ATen operation, worked out once from its schema and tags."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch

from node_cli.torch_compat import direct_call, internals

# These read no values, so their operands may have any device and dtype.
_METADATA = {"set_", "is_same_size", "_has_same_storage_numel", "is_set_to", "resize_", "resize_as_"}
_INDEXING = {"index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put"}
# Where a 0-dim CPU tensor is read as a number. A pointwise operation on two tensors takes one on either side.
_ANY = range(64)
_SCALAR_POSITIONS: dict[str, Container[int]] = {
    **dict.fromkeys(
        ("fill", "masked_fill", "index_fill", "floor_divide", "rsub", "isclose", "normal", "where"), _ANY
    ),
    **dict.fromkeys(("lerp", "addcmul"), (2,)),
    **dict.fromkeys(("clamp", "clip"), ()),
}
_SYNCS = {"_linalg_check_errors", "_assert_async", "allclose", "equal"}
_SPELLINGS = {
    "_local_scalar_dense": "item",
    "_to_copy": "to",
    "addmm": "linear",
    "mm": "matmul",
    "bmm": "matmul",
    "mv": "matmul",
    "rsub": "sub",
    "lift_fresh": "tensor",
    "_index_put_impl": "index_put",
}


@dataclass(frozen=True, slots=True)
class Operation:
    run: Callable[..., Any]
    aten_name: str
    name: str  # The Python name, for messages.
    is_view: bool
    is_pointwise: bool
    is_indexing: bool
    scalar_positions: Container[int]  # Of the arguments that may be 0-dim CPU tensors.
    writes_first: bool
    may_sync: bool
    makes_fresh: bool  # Wraps data from Python or NumPy.


# Keyed by id, since hashing an overload is a slow Python call. Overloads are never freed.
_known: dict[int, Operation] = {}


def describe(overload: Any) -> Operation:
    try:
        return _known[id(overload)]
    except KeyError:
        return _known.setdefault(id(overload), _describe(overload))


def _describe(overload: Any) -> Operation:
    schema = internals.schema_of(overload)
    aten_name = schema.name.partition("::")[2]
    stem = aten_name.removesuffix("_")
    first = next(iter(schema.arguments), None)
    tags = set(overload.tags)
    pointwise = torch.Tag.pointwise in tags or _is_pointwise(stem)
    binary = (
        pointwise and sum("Tensor" in str(each.type) and not each.is_out for each in schema.arguments) <= 2
    )
    name = _SPELLINGS.get(stem, stem.strip("_").removesuffix("_ex").replace("linalg_", "linalg."))
    return Operation(
        run=direct_call(overload),
        aten_name=aten_name,
        name=name,
        is_view=(overload.is_view and stem != "lift_fresh") or aten_name in _METADATA,
        is_pointwise=pointwise,
        is_indexing=stem in _INDEXING,
        scalar_positions=_SCALAR_POSITIONS.get(stem, _ANY if binary or stem.startswith("_foreach") else ()),
        writes_first=bool(first and first.alias_info and first.alias_info.is_write),
        may_sync=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
        or stem in _SYNCS | _INDEXING,
        makes_fresh=stem == "lift_fresh",
    )


def _is_pointwise(stem: str) -> bool:
    """Some in-place forms lack the tag that their plain form has."""
    packet = getattr(torch.ops.aten, stem, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return bool(overloads) and torch.Tag.pointwise in overloads[0].tags
