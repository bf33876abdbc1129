"""The Python state that a trace takes for granted: attributes, tensors, closures, classes and globals.

It is compared by identity, and arrays by their bytes, which takes a few microseconds for a usual module.
"""

import ctypes
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import eq, getitem, is_, setitem
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.reachable import Array, Reachable

_ABSENT = object()


class Change(NamedTuple):
    name: str
    old: Any
    assign: Callable[[Any], None]
    read: Callable[[], Any]


class Snapshot:
    def __init__(self, roots: Iterable[object], trained: Iterable[Tensor]) -> None:
        """The values of the `trained` tensors are free to change."""
        self._state = state = Reachable(roots, trained)
        self._containers = [*state.dicts, *state.collections, *state.cells]
        self._items = gc.get_referents(*self._containers)  # The items of them all, in one call.
        self._arrays, self._contents = state.arrays, list(map(_bytes_of, state.arrays))
        self._dicts = list(map(dict, state.dicts))
        self._collections = list(map(list, state.collections))
        self._cells = list(map(gc.get_referents, state.cells))

    def include(self, tensors: Iterable[Tensor]) -> None:
        """Also follow these tensors' values, wherever they are kept."""
        known = {each.untyped_storage().data_ptr() for each in self._arrays if isinstance(each, Tensor)}
        self._arrays += [tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in known]
        self._contents += map(_bytes_of, self._arrays[len(self._contents) :])

    def holds(self) -> bool:
        """Whether everything is as it was."""
        items = gc.get_referents(*self._containers)
        return (
            len(items) == len(self._items)
            and all(map(is_, items, self._items))
            and list(map(_bytes_of, self._arrays)) == self._contents
        )

    def changes(self) -> Iterator[Change]:
        """The attributes, entries and variables that have been assigned since."""
        for now, then in zip(self._state.dicts, self._dicts, strict=True):
            for key in then | now:
                if now.get(key, _ABSENT) is not (old := then.get(key, _ABSENT)):
                    assign = partial(_assign, self._state.classes.get(id(now)), now, key)
                    yield Change(str(key), old, assign, partial(now.get, key))
        for items, before in zip(self._state.collections, self._collections, strict=True):
            if isinstance(items, list) and len(items) == len(before):
                for i in (i for i, old in enumerate(before) if items[i] is not old):
                    yield Change(f"item {i} of a list", before[i], *_access(items, i, setitem, getitem))
        for cell, held in zip(self._state.cells, self._cells, strict=True):
            if held and cell.cell_contents is not held[0]:
                access = _access(cell, "cell_contents", setattr, getattr)
                yield Change("a variable of its closure", held[0], *access)

    def has_altered_contents(self) -> bool:
        """Whether a list or a set has another length, or an array other values."""
        lengths = map(eq, map(len, self._state.collections), map(len, self._collections))
        return not all(lengths) or list(map(_bytes_of, self._arrays)) != self._contents

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo what the block assigns or appends, such as a count of calls."""
        try:
            yield
        finally:
            self.restore()

    def restore(self) -> None:
        if self.holds():
            return
        for change in list(self.changes()):
            change.assign(change.old)
        for now, then in zip(self._state.collections, self._collections, strict=True):
            if len(now) != len(then) or not all(map(is_, now, then)):
                now.clear()
                now.extend(then) if isinstance(now, list) else now.update(then)
        for array, content in zip(self._arrays, self._contents, strict=True):
            if (now_held := _bytes_of(array)) != content and len(now_held) == len(content):
                _write_bytes(array, content)


def _assign(owner: type | None, entries: dict[Any, Any], key: Any, value: Any) -> None:
    """A class's dictionary must be changed through the class, which caches its attributes."""
    if value is _ABSENT:
        delattr(owner, key) if owner else entries.pop(key)
    else:
        setattr(owner, key, value) if owner else entries.update({key: value})


def _access(
    holder: Any, key: Any, assign: Callable[..., None], read: Callable[..., Any]
) -> tuple[Callable[[Any], None], Callable[[], Any]]:
    return partial(assign, holder, key), partial(read, holder, key)


def _write_bytes(array: Array, content: bytes) -> None:
    if isinstance(array, np.ndarray):
        array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
    else:
        array.untyped_storage().copy_(
            torch.frombuffer(bytearray(content), dtype=torch.uint8).untyped_storage()
        )


def _bytes_of(array: Array) -> bytes:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    storage: Any = array.untyped_storage().cpu()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())
