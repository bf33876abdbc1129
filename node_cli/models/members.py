"""The attributes and methods by which a user's module tells us more than its field."""

import ast
import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config
from node_cli.models.model import NOISE_TENSOR
from node_cli.models.user_function import accepts, fault_in, what_it_is

_MEMBERS = ("states", "initial", "observe", "penalty", "events")
_SYNONYMS = {
    **dict.fromkeys(["state_names", "hidden_states"], "states"),
    **dict.fromkeys(["initial_state", "initial_states", "initial_value", "initial_values"], "initial"),
    **dict.fromkeys(["initial_condition", "initial_conditions", "init_state"], "initial"),
    **dict.fromkeys(["observation", "observations", "observable", "observables"], "observe"),
    **dict.fromkeys(["penalties", "regularization", "regularisation", "regularizer"], "penalty"),
}
_ALIKE = 0.82  # As difflib measures it: a letter wrong, missing or exchanged.


def declared_states(module: nn.Module) -> list[str] | None:
    states: Any = getattr(module, "states", None)
    if inspect.ismethod(states) and accepts(states, 0):
        states = states()
    if not (isinstance(states, list | tuple) and states and all(isinstance(name, str) for name in states)):
        return None
    for name in (name for index, name in enumerate(states) if name in states[:index] or not name):
        raise bad_config("model", f"The module's `states` has '{name}' twice, or empty.", "Rename it.")
    return list(states)


def declared_initial(module: nn.Module) -> Callable[..., Any] | None:
    """An attribute becomes a function that reads it."""
    initial: Any = _member(module, "initial")
    if _is_function(initial):
        return initial  # type: ignore[no-any-return]
    if not isinstance(initial, Tensor | np.ndarray | Mapping | list | tuple | nn.ParameterDict):
        return None
    named = isinstance(initial, Mapping | nn.ParameterDict)
    values = initial.values() if named else initial if isinstance(initial, list | tuple) else [initial]  # type: ignore[union-attr]
    if any(isinstance(value, Tensor) and value.grad_fn is not None for value in values):
        message = "`initial` is computed from a parameter only once, so it would not follow the training."
        raise bad_config("model", message, "Make it a method: def initial(self).")
    return partial(getattr, module, "initial")


def declared_observe(module: nn.Module) -> Callable[..., Any] | None:
    return _function(module, "observe")


def declared_penalty(module: nn.Module) -> Callable[[], Tensor] | None:
    if (penalty := _function(module, "penalty")) is None or not accepts(penalty, 0):
        return None

    def checked() -> Tensor:
        with _own_parameters_only(module):
            value = penalty()
        if not isinstance(value, Tensor | int | float):
            raise fault_in(penalty, f"`penalty` returned {what_it_is(value)}.", "Return a tensor.")
        if not isinstance(value, Tensor):
            fix = "Keep it a tensor, with no .item() or float(). For no penalty, return 0."
            if value:
                raise fault_in(penalty, "`penalty` returned a plain number, which has no gradient.", fix)
            return next(module.parameters(), Tensor()).new_zeros(())
        if value.numel() != 1:
            raise fault_in(
                penalty, f"`penalty` returned {what_it_is(value)}.", "Return one number: .sum() it."
            )
        return value.reshape(())

    return checked


@contextmanager
def _own_parameters_only(module: nn.Module) -> Iterator[None]:
    """A likelihood keeps its noise on the module, where a sum over `parameters()` would shrink it."""
    if (noise := getattr(module, NOISE_TENSOR, None)) is None:
        yield
        return
    setattr(module, NOISE_TENSOR, None)
    try:
        yield
    finally:
        setattr(module, NOISE_TENSOR, noise)


def _function(module: nn.Module, name: str) -> Callable[..., Any] | None:
    return value if _is_function(value := _member(module, name)) else None


def _member(module: nn.Module, name: str) -> Any:
    return None if _is_its_own(module, name) else getattr(module, name, None)


def _is_its_own(module: nn.Module, name: str) -> bool:
    """What `forward` itself reads may only share the name. Naming the `states` says that it does not."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and name in code.co_names and declared_states(module) is None


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, nn.ParameterDict | nn.ParameterList)


def _described(value: object) -> str:
    return f"a tensor of {what_it_is(value)}" if isinstance(value, Tensor) else repr(value)[:60]


def _own_classes(module: nn.Module) -> list[type]:
    return [each for each in type(module).__mro__ if each not in nn.Module.__mro__]


def _attributes_read(module: nn.Module) -> set[str]:
    """Of any object, anywhere in the files that define the module's class."""
    found = set[str]()
    for each in _own_classes(module):
        try:
            nodes = ast.walk(ast.parse(Path(inspect.getfile(each)).read_bytes()))
            found |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load)}
        except (OSError, TypeError, SyntaxError):  # It was typed into a session, so only its code is left.
            codes = (value.__code__ for value in vars(each).values() if inspect.isfunction(value))
            found |= {name for code in codes if code.co_name != "__init__" for name in code.co_names}
    return found


_KINDS: dict[str, tuple[Callable[[nn.Module], object], str]] = {
    "states": (declared_states, 'Give a list of names, as in states = ["x", "v"].'),
    "initial": (declared_initial, 'Give a tensor, or a mapping such as {"v": 0.0}.'),
    "observe": (declared_observe, "Write a method observe(self, t, y)."),
    "penalty": (declared_penalty, "Write a method penalty(self)."),
}


def ignored_members(module: nn.Module, columns: int) -> Iterator[Diagnostic]:
    """Warnings and not errors, since a module may have such names for purposes of its own."""
    for found in _ignored(module, columns):
        yield replace(found.diagnostic, code=Code.IGNORED_MEMBER, severity="warning")


def _ignored(module: nn.Module, columns: int) -> Iterator[DiagnosticError]:
    read = _attributes_read(module)
    for name, (declared, fix) in _KINDS.items():
        value = getattr(module, name, None)
        is_count = name == "states" and isinstance(value, int) and value == columns
        if value is None or is_count or declared(module) is not None:
            continue
        if _is_its_own(module, name) and (name == "initial" or _is_function(value)):
            message = f"The module's `{name}` is left to `forward`, which reads it."
            yield bad_config(
                "model", message, f"To have it count too, define `states`. Else call it `_{name}`."
            )
        elif name not in read and name == "penalty" and _is_function(value):
            fix = "For a cost along the path, name it otherwise, and put integral(NAME) under loss.add."
            yield fault_in(value, "`penalty` takes arguments, so it is ignored.", fix)
        elif name not in read:
            yield bad_config("model", f"The module's `{name}` is {_described(value)}, so it is ignored.", fix)
    yield from _misspellings(module, read)


def _misspellings(module: nn.Module, read: set[str]) -> Iterator[DiagnosticError]:
    defined = {name for each in _own_classes(module) for name in vars(each)}
    held = (*module.named_parameters(recurse=False), *module.named_children())
    defined |= {*vars(module), *(name for name, _ in held)}
    for name in sorted(name for name in defined if name[0] != "_" and name not in _MEMBERS):
        alike = difflib.get_close_matches(name.lower(), _MEMBERS, 1, _ALIKE)
        meant = _SYNONYMS.get(name, alike[0] if alike else None)
        if meant and not hasattr(module, meant) and name not in read:
            yield _misspelt(module, name, meant)


def _misspelt(module: nn.Module, name: str, meant: str) -> DiagnosticError:
    message, fix = (
        f"Nothing uses the module's `{name}`.",
        f"Did you mean `{meant}`? If not, call it `_{name}`.",
    )
    value = getattr(module, name)
    return fault_in(value, message, fix) if inspect.ismethod(value) else bad_config("model", message, fix)
