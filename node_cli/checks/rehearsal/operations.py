"""What the checks need to know of each ATen operation, worked out once from its schema and tags."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from node_cli.torch_compat import direct_call, internals

# These read no values, so their operands may have any device and dtype.
_METADATA = {"set_", "is_same_size", "_has_same_storage_numel", "is_set_to", "resize_", "resize_as_"}
_INDEXING = {"index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put"}
# These lack torch's pointwise tag, but also accept a 0-dim CPU tensor as a number.
_READ_SCALARS = {"fill", "masked_fill", "index_fill", "floor_divide", "rsub", "isclose", "normal", "where"}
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
    reads_cpu_scalars: bool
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
    name = _SPELLINGS.get(stem, stem.strip("_").removesuffix("_ex").replace("linalg_", "linalg."))
    return Operation(
        run=direct_call(overload),
        aten_name=aten_name,
        name=name,
        is_view=(overload.is_view and stem != "lift_fresh") or aten_name in _METADATA,
        is_pointwise=pointwise,
        is_indexing=stem in _INDEXING,
        reads_cpu_scalars=pointwise or stem in _READ_SCALARS or stem.startswith("_foreach"),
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
