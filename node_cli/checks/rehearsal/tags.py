"""Where a rehearsed tensor would live.

The tag is an attribute of the storage: views share it, and it is freed with the memory it describes.
A storage with no tag is on the CPU.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from node_cli.checks.rehearsal.backward import in_backward
from node_cli.checks.stack import Place, here
from node_cli.ode.site import current_call
from node_cli.torch_compat import internals

# The tag of a tensor made inside torch's C++, whose intended device is unknown. It matches any device.
ANYWHERE = "anywhere"

_untyped_storage = Tensor.untyped_storage


@dataclass(eq=False, slots=True)
class Origin:
    """The tag of a CPU tensor, and of all that is computed from it on the CPU."""

    place: Place | None = None
    in_model: bool = False
    in_backward: bool = False
    # The token of the log that reported it. A later rehearsal must report a global again.
    reported_to: object = None


Tag = str | Origin | None  # A string is a device type, or ANYWHERE.


class _NoStorage:
    """Stands in for the storage of a tensor that has none, such as a sparse one."""

    rehearsal_tag = ANYWHERE


def new_origin() -> Origin:
    return Origin(here(), in_model=current_call() is not None, in_backward=in_backward())


def unwrap(tensor: Tensor) -> Tensor:
    """The tensor beneath the wrappers of vmap and grad, which have no storage."""
    return torch.func.debug_unwrap(tensor, recurse=True)


def has_values(tensor: Tensor) -> bool:
    """Whether the values can be read.

    Forward-mode derivatives use zero tensors with no memory, and reading one in a mode crashes Python.
    """
    return tensor.layout == torch.strided and not (internals.is_zero_tensor(tensor) or tensor.is_meta)


def storage_of(tensor: Tensor) -> Any:
    with internals.disable_torch_function():
        return plain_storage(unwrap(tensor))


def plain_storage(tensor: Tensor) -> Any:
    """A faster `storage_of` for dispatch modes, where nothing is wrapped and function modes are off."""
    try:
        return _untyped_storage(tensor)
    except RuntimeError:
        return _NoStorage()


def tag_of(tensor: Tensor) -> Tag:
    return getattr(storage_of(tensor), "rehearsal_tag", None)


def set_tag(tensor: Tensor, tag: Tag) -> None:
    storage_of(tensor).rehearsal_tag = tag


def origin_of(tensor: Tensor) -> Origin:
    """The origin of a CPU tensor; one made before the rehearsal gets an origin with no place."""
    tag = tag_of(tensor)
    if not isinstance(tag, Origin):
        tag = Origin()
        set_tag(tensor, tag)
    return tag


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found
