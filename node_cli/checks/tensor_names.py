"""The names by which the user's code holds its tensors, and the lines that assign them."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from node_cli.checks.stack import Owner, Place, owner

Kind = Literal["parameter", "buffer", "attribute", "unregistered", "global", "local"]

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEEPEST = 4  # Levels of nested containers that are searched.
_WIDEST = 1000  # Items searched in each container, so that a long list of data stays cheap.


class Held(NamedTuple):
    """A tensor, and the expression by which the user's code refers to it."""

    name: str  # Such as self.layers[0].weight.
    tensor: Tensor
    kind: Kind
    root: str  # What the user assigned: self.layers.
    holder: type | str | None = None  # The class with that attribute, or the file with that global.

    @property
    def label(self) -> str:
        """The name for a finding.

        Unregistered layers go by their container, so that they are reported once.
        """
        return self.root if self.kind == "unregistered" else self.name

    @property
    def variable(self) -> str:
        return self.root.rpartition(".")[2]


def held_by_module(module: nn.Module, prefix: str = "self") -> Iterator[Held]:
    """Registered tensors first, then those that `module.to()` does not move."""
    parts = [(f"{prefix}.{path}".rstrip("."), part) for path, part in module.named_modules()]
    seen = {id(part) for _, part in parts}
    for path, part in parts:
        for kind, name, tensor in _registered(part):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield Held(f"{path}.{name}", tensor, kind, f"{path}.{name}", type(part))
    for path, part in parts:
        for name, value in vars(part).items():
            if name not in _MODULE_INTERNALS:
                yield from _held(f"{path}.{name}", value, "attribute", type(part), seen)


def _registered(module: nn.Module) -> Iterator[tuple[Kind, str, Tensor]]:
    """The module's own parameters and buffers, even if its class overrides the methods that list them."""
    for name, parameter in nn.Module.named_parameters(module, recurse=False):
        yield "parameter", name, parameter
    for name, buffer in nn.Module.named_buffers(module, recurse=False):
        yield "buffer", name, buffer


def held_by_globals(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[Held]:
    seen: set[int] = set()
    for name in global_names(code):
        if name in namespace:
            yield from _held(name, namespace[name], "global", code.co_filename, seen)


def held_by_locals(frame: FrameType) -> Iterator[Held]:
    for name, value in frame.f_locals.items():
        yield from _held(name, value, "local", None, set())


def held_by_model(module: nn.Module) -> Iterator[Held]:
    """The tensors of the module, then the global tensors that its code names."""
    seen = set()
    for held in held_by_module(module):
        seen.add(id(held.tensor))
        yield held
    for function in _users_functions(module):
        for held in held_by_globals(function.__code__, function.__globals__):
            if id(held.tensor) not in seen:
                seen.add(id(held.tensor))
                yield held


def _users_functions(module: nn.Module) -> list[FunctionType]:
    """The user's `forward` methods, and every function of the user's that they name, recursively."""
    found: list[FunctionType] = []
    for kind in dict.fromkeys(type(part) for part in module.modules()):
        waiting: list[Any] = [kind.forward]
        while waiting:
            function = inspect.unwrap(waiting.pop())
            if isinstance(function, FunctionType) and function not in found and source_file(function):
                found.append(function)
                for name in global_names(function.__code__):
                    named = (function.__globals__.get(name), getattr(kind, name, None))
                    waiting += filter(inspect.isfunction, named)
    return found


def global_names(code: CodeType) -> list[str]:
    nested = (global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return list(dict.fromkeys([*code.co_names, *(name for names in nested for name in names)]))


def _held(root: str, value: Any, kind: Kind, holder: type | str | None, seen: set[int]) -> Iterator[Held]:
    for name, tensor in _inside(root, value, seen, _DEEPEST):
        loose_parameter = kind != "local" and isinstance(tensor, nn.Parameter)
        yield Held(name, tensor, "unregistered" if loose_parameter else kind, root, holder)


def _inside(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    if id(value) in seen or depth < 0:
        return
    if isinstance(value, Tensor):
        seen.add(id(value))
        yield name, value
    elif members := _members(value):
        seen.add(id(value))
        for suffix, member in members:
            yield from _inside(name + suffix, member, seen, depth - 1)


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value[:_WIDEST])]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in islice(value.items(), _WIDEST)]
    if isinstance(value, nn.Module):
        plain = {name: item for name, item in vars(value).items() if name not in _MODULE_INTERNALS}
        registered = {name: tensor for _, name, tensor in _registered(value)}
        named = {**registered, **dict(value.named_children()), **plain}
        return [(f".{name}", item) for name, item in named.items()]
    if type(value).__name__ == "SimpleNamespace" or source_file(type(value)):
        return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    return []


def source_file(defined: Any) -> str | None:
    """The file of a class or function, if it is the user's."""
    try:
        file = inspect.getfile(defined)
    except (TypeError, OSError):
        return None
    return file if owner(file) is Owner.USER else None


def assigned_name(place: Place) -> str | None:
    """The variable that a line assigns."""
    found = re.match(r"\s*([\w.]+)\s*(:[^=]+)?=(?!=)", linecache.getline(place.file or "", place.line or 0))
    return found[1] if found else None


def assignment_of(held: Held) -> Place | None:
    """The line that assigns an attribute or a global, from the source."""
    for file, scope in scopes_of(held):
        lines = [node.lineno for node in mentions(held, scope) if isinstance(node.ctx, ast.Store)]
        if lines:
            return Place(file, min(lines))
    return None


def scopes_of(held: Held) -> Iterator[tuple[str, ast.AST]]:
    """The syntax trees that may assign the variable: the user's classes that hold it, or its file."""
    if isinstance(held.holder, str):
        yield held.holder, _parse("".join(linecache.getlines(held.holder)))
    elif held.holder is not None:
        for base in held.holder.__mro__:
            if file := source_file(base):
                for node in ast.walk(_parse("".join(linecache.getlines(file)))):
                    if isinstance(node, ast.ClassDef) and node.name == base.__name__:
                        yield file, node


def mentions(held: Held, scope: ast.AST) -> Iterator[ast.Name | ast.Attribute]:
    is_global = isinstance(held.holder, str)
    for node in ast.walk(scope):
        if isinstance(node, ast.Name) and is_global and node.id == held.variable:
            yield node
        if isinstance(node, ast.Attribute) and not is_global and node.attr == held.variable:
            yield node


@lru_cache(maxsize=8)
def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # The file was edited after it was imported.
        return ast.Module([], [])
