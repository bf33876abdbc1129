"""The Python state that a trace takes for granted: attributes, tensors, closures, classes and globals.

It is compared by identity, and arrays by their bytes, which takes a few microseconds for a usual module.
"""

import ctypes
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.compiler.unsupported import is_users_file

# A larger container or array is a table of data. It is followed by identity alone, unless the trace read it.
_MOST_ITEMS, _MOST_BYTES = 4096, 2**16
_ABSENT = object()
Array = Tensor | np.ndarray[Any, Any]


class Snapshot:
    def __init__(self, roots: Iterable[object], trained: Iterable[Tensor]) -> None:
        """The values of the `trained` tensors are free to change."""
        self._trained = set(map(id, trained))
        self._containers: list[Any] = []
        self._arrays: list[Array] = []
        self._reach(list(roots))
        self._items = gc.get_referents(*self._containers)
        self._contents = list(map(_bytes_of, self._arrays))
        self._copies = [(each, each.copy()) for each in self._containers if isinstance(each, dict | list)]

    def include(self, tensors: Iterable[Tensor]) -> None:
        known = set(map(id, self._arrays))
        self._arrays += [tensor for tensor in tensors if id(tensor) not in known]
        self._contents += map(_bytes_of, self._arrays[len(known) :])

    def holds(self) -> bool:
        """Whether everything is as it was."""
        items = gc.get_referents(*self._containers)  # The items of them all, in one call.
        return (
            len(items) == len(self._items)
            and all(map(is_, items, self._items))
            and list(map(_bytes_of, self._arrays)) == self._contents
        )

    def changed_entries(self) -> Iterator[tuple[dict[Any, Any], Any, Any]]:
        """The dictionary, the key and the earlier value of each attribute or entry that has changed."""
        for now, then in self._copies:
            for key in [*now, *then.keys() - now.keys()] if isinstance(now, dict) else ():
                if now.get(key, _ABSENT) is not then.get(key, _ABSENT):
                    yield now, key, then.get(key, _ABSENT)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo what the block assigns or appends, such as a count of calls."""
        try:
            yield
        finally:
            for entries, key, value in list(self.changed_entries()):
                entries.update({key: value}) if value is not _ABSENT else entries.pop(key)
            for now, then in self._copies:
                if isinstance(now, list):
                    now[:] = then

    def _reach(self, pending: list[Any]) -> None:
        seen: dict[int, object] = {}
        names: set[str] = set()  # The globals and attributes that the user's code mentions.
        namespaces: list[dict[str, Any]] = []
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                pending += self._parts(value, names, namespaces)
            if not pending:  # Only the names in use are followed: a notebook's globals lead everywhere.
                mentioned = (space[name] for space in namespaces for name in names & space.keys())
                pending = [each for each in mentioned if id(each) not in seen]
        self._containers += {id(space): space for space in namespaces}.values()

    def _parts(self, value: Any, names: set[str], namespaces: list[dict[str, Any]]) -> list[Any]:
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in self._trained and _is_small_and_dense(value):
                self._arrays.append(value)
            return []
        if isinstance(value, dict | list | set | tuple | CellType):
            if not isinstance(value, CellType) and len(value) > _MOST_ITEMS:
                return []
            self._containers += [] if isinstance(value, tuple) else [value]
            return gc.get_referents(value)
        if isinstance(value, FunctionType):
            if is_users_file(value.__code__.co_filename):
                names.update(_names_in(value.__code__))
                namespaces.append(value.__globals__)
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if isinstance(value, ModuleType):
            namespaces += [vars(value)] if _is_users(value) else []
            return []
        if isinstance(value, type):
            if not _is_users(sys.modules.get(value.__module__)):
                return []
            self._containers += (own := gc.get_referents(vars(value)))
            return [*value.__bases__, *own[0].values()]
        return _held_by(value)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | staticmethod | classmethod):
        return gc.get_referents(value)
    if isinstance(value, nn.Module | SimpleNamespace) or _is_users(sys.modules.get(type(value).__module__)):
        return [getattr(value, "__dict__", None), type(value)]
    return []


def _is_users(module: ModuleType | None) -> bool:
    file = module and vars(module).get("__file__")
    return is_users_file(file) if file else getattr(module, "__name__", None) == "__main__"


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_small_and_dense(array: Array) -> bool:
    dense = isinstance(array, np.ndarray) or (array.layout == torch.strided and array.is_cpu)
    return dense and not nn.parameter.is_lazy(array) and array.nbytes <= _MOST_BYTES


def _bytes_of(array: Array) -> bytes:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    storage = array.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())
