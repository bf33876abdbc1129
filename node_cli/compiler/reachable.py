"""The mutable Python objects that a user's code can reach. It stops at the objects and code of libraries."""

import gc
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.compiler.unsupported import is_users_file

# A larger container or array is a table of data, and too slow to look through before each solve.
_MOST_ITEMS, _MOST_BYTES = 4096, 2**16
Array = Tensor | np.ndarray[Any, Any]


class Reachable:
    def __init__(self, roots: Iterable[object], ignored: Iterable[object]) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.collections: list[list[Any] | set[Any]] = []
        self.cells: list[CellType] = []
        self.arrays: list[Array] = []
        self.classes: dict[int, type] = {}  # By the id of their dictionaries.
        self._names: set[str] = set()  # The globals and attributes that the user's code mentions.
        self._globals: dict[int, dict[str, Any]] = {}
        seen, pending = {id(each): each for each in ignored}, list(roots)
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
            if not pending:
                pending = [each for each in self._mentioned() if id(each) not in seen]
        self.dicts += self._globals.values()

    def _mentioned(self) -> Iterator[object]:
        """Only the globals in use are followed: those of a notebook lead everywhere."""
        return (space[name] for space in self._globals.values() for name in self._names & space.keys())

    def _visit(self, value: Any) -> list[Any]:
        """Notes the value if it can change, and gives what it leads to."""
        if isinstance(value, Tensor | np.ndarray):
            self.arrays += [value] if _is_small_and_dense(value) else []
            return []
        if isinstance(value, dict | list | set | tuple):
            return self._visit_container(value) if len(value) <= _MOST_ITEMS else []
        if isinstance(value, CellType):
            self.cells.append(value)
            return gc.get_referents(value)
        if isinstance(value, FunctionType):
            if _is_own_file(value.__code__.co_filename):
                self._names.update(_names_in(value.__code__))
                self._globals[id(value.__globals__)] = value.__globals__
            return [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if isinstance(value, ModuleType) and _is_own(value):
            self._globals[id(vars(value))] = vars(value)
            return []
        if isinstance(value, type) and _is_own(sys.modules.get(value.__module__)):
            (attributes,) = gc.get_referents(vars(value))  # The dictionary behind the read-only view.
            self.classes[id(attributes)] = value
            return [attributes, *value.__bases__]
        return _held_by(value)

    def _visit_container(self, value: dict[Any, Any] | list[Any] | set[Any] | tuple[Any, ...]) -> list[Any]:
        if isinstance(value, dict):
            self.dicts.append(value)
            return list(value.values())
        self.collections += [] if isinstance(value, tuple) else [value]
        return list(value)


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property | staticmethod | classmethod):
        return gc.get_referents(value)
    if isinstance(value, nn.Module | SimpleNamespace) or _is_own(sys.modules.get(type(value).__module__)):
        return [getattr(value, "__dict__", None), type(value)]
    return []


def _is_own(module: ModuleType | None) -> bool:
    file = module and vars(module).get("__file__")
    return _is_own_file(file) if file else getattr(module, "__name__", None) == "__main__"


@cache
def _is_own_file(file: str) -> bool:
    return is_users_file(file) and "site-packages" not in file and "dist-packages" not in file


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_small_and_dense(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return array.nbytes <= _MOST_BYTES and not array.dtype.hasobject
    dense = array.layout == torch.strided and array.is_cpu and not nn.parameter.is_lazy(array)
    return dense and array.untyped_storage().nbytes() <= _MOST_BYTES
