"""Calls what each `_target_` names, by Hydra's rules.

Hydra finds each callable, but the walk over the config is made here. Hydra's own would interpolate text a
second time, and would not say at which key an argument is wrong.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from node_cli.diagnostic import DiagnosticError, bad_config, closest_match, suggest
from node_cli.target import TARGET

_ARGS, _PARTIAL, _RECURSIVE, _CONVERT = "_args_", "_partial_", "_recursive_", "_convert_"
_SETTINGS = (TARGET, _PARTIAL, _RECURSIVE, _CONVERT)
_CONVERSIONS = ("none", "partial", "object", "all")


@dataclass(frozen=True)
class _Inherited:
    recursive: bool = True
    convert: str = "all"  # Hydra's default is `none`, whose lists torch.tensor and isinstance refuse.

    def at(self, node: Mapping[str, Any], key: str) -> "_Inherited":
        convert = node.get(_CONVERT, self.convert)
        if convert not in _CONVERSIONS:
            message = f"There is no conversion '{convert}'."
            raise bad_config(f"{key}.{_CONVERT}", message, suggest(str(convert), _CONVERSIONS))
        return replace(self, recursive=_flag(node, _RECURSIVE, self.recursive, key), convert=convert)

    def container(self, items: Any) -> Any:
        if self.convert != "none" or not isinstance(items, dict | list):
            return items
        from omegaconf import OmegaConf

        return OmegaConf.create(items, flags={"allow_objects": True})


def call_targets(value: Any, key: str) -> Any:
    """Plain data, with each mapping that has a `_target_` replaced by the result of calling it."""
    return _built(value, key, _Inherited())


def _built(value: Any, key: str, rules: _Inherited) -> Any:
    if isinstance(value, list):
        return rules.container([_built(item, f"{key}.{i}", rules) for i, item in enumerate(value)])
    if not isinstance(value, Mapping):
        return value
    _check_spelling(value, key)
    rules = rules.at(value, key)
    if TARGET in value:
        return _called(value, key, rules)
    return rules.container({name: _built(item, f"{key}.{name}", rules) for name, item in value.items()})


def _called(node: Mapping[str, Any], key: str, rules: _Inherited) -> Any:
    target, deferred = node[TARGET], _flag(node, _PARTIAL, False, key)
    factory = _locate(target, f"{key}.{TARGET}")
    if not isinstance(node.get(_ARGS, []), list):
        raise bad_config(f"{key}.{_ARGS}", f"{_ARGS} must be a list.", f"Write {_ARGS}: [first, second].")

    def argument(value: Any, name: str) -> Any:
        return _built(value, f"{key}.{name}", rules) if rules.recursive else rules.container(value)

    args = [argument(item, f"{_ARGS}.{i}") for i, item in enumerate(node.get(_ARGS, []))]
    named = {str(n): argument(item, n) for n, item in node.items() if n not in (*_SETTINGS, _ARGS)}
    _check_arguments(factory, target, args, named, deferred, key)
    if deferred:
        return partial(factory, *args, **named)
    try:
        return factory(*args, **named)
    except DiagnosticError:
        raise
    except Exception as error:
        raise CallFailedError(target, key) from error


class CallFailedError(Exception):
    """Its cause is reported at the user's line if it passed through one, and else at this key."""

    def __init__(self, target: str, key: str) -> None:
        super().__init__(target, key)
        self.target, self.key = target, key


def _flag(node: Mapping[str, Any], name: str, default: bool, key: str) -> bool:
    if not isinstance(value := node.get(name, default), bool):
        raise bad_config(f"{key}.{name}", f"{name} is {value!r}.", "Give true or false.")
    return value


def _check_spelling(node: Mapping[Any, Any], key: str) -> None:
    """A misspelt `_target_` would pass a plain mapping on, and `**options` would swallow any other."""
    known = (*_SETTINGS, _ARGS)
    for name in map(str, node):
        meant = name.startswith("_") and name not in known and closest_match(name, known)
        if meant and (name.endswith("_") or f"{name}_" == meant):
            raise bad_config(f"{key}.{name}", f"There is no key '{name}'.", f"Did you mean '{meant}'?")


def _locate(target: Any, key: str) -> Callable[..., Any]:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    if not (isinstance(target, str) and "." in target and all(map(str.isidentifier, target.split(".")))):
        raise bad_config(key, f"'{target}' does not name a class.", "Write FILE.CLASS, as in field.MyField.")
    try:
        found: partial[Any] = instantiate({TARGET: target, _PARTIAL: True})
    except InstantiationException as error:
        raise _not_found(target, key, error) from None
    return found.func


def _not_found(target: str, key: str, error: BaseException) -> BaseException:
    lookup = error.__cause__
    if (cause := lookup and lookup.__cause__) is None:  # It was found, and refused.
        return bad_config(key, f"{target} cannot be called. {str(error).splitlines()[0]}")
    absent = isinstance(cause, ModuleNotFoundError) and f"{target}.".startswith(f"{cause.name}.")
    parts = target.split(".")
    if absent and cause.name == parts[0]:  # type: ignore[attr-defined]
        return _no_module(target.rpartition(".")[0], key)
    # An error that a module raised as it was imported has that module's frames below Hydra's.
    if absent or (cause.__traceback__ and cause.__traceback__.tb_next is None):
        return _no_attribute(parts, key)
    return cause


def _no_module(path: str, key: str) -> DiagnosticError:
    nearby = [file.stem for file in Path(sys.path[0]).glob("*.py")]
    fix = f"Put {path}.py beside the experiment file. {suggest(path, nearby) if nearby else ''}"
    return bad_config(key, f"There is no Python module '{path}'.", fix.strip())


def _no_attribute(parts: list[str], key: str) -> DiagnosticError:
    owner, found = sys.modules[parts[0]], 1
    while found < len(parts) - 1 and hasattr(owner, parts[found]):
        owner, found = getattr(owner, parts[found]), found + 1
    if found < len(parts) - 1 and hasattr(owner, "__path__"):
        return _no_module(".".join(parts[: found + 1]), key)
    choices = [name for name, value in vars(owner).items() if callable(value) and name[0] != "_"]
    where = vars(owner).get("__file__") or ".".join(parts[:found])
    return bad_config(key, f"{where} has no class '{parts[found]}'.", suggest(parts[found], choices))


def _check_arguments(
    factory: Any, target: str, args: list[Any], named: dict[str, Any], deferred: bool, key: str
) -> None:
    inherited = getattr(factory, "__init__", None) is nn.Module.__init__
    try:
        signature = inspect.Signature() if inherited else inspect.signature(factory)
    except ValueError:
        return  # It has no signature to check against.
    if not any(each.kind == each.VAR_KEYWORD for each in signature.parameters.values()):
        for name in (name for name in named if name not in signature.parameters):
            message = f"{target} takes no argument '{name}'."
            raise bad_config(f"{key}.{name}", message, suggest(name, signature.parameters))
    try:
        (signature.bind_partial if deferred else signature.bind)(*args, **named)
    except TypeError as error:
        if str(error).startswith("missing"):
            raise bad_config(key, f"{target} is {error}.", f"Add it under `{key}`.") from None
        takes = f"It takes ({', '.join(signature.parameters)})."
        raise bad_config(key, f"{target} cannot take these arguments: {error}.", takes) from None
