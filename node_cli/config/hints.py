"""What the config dataclasses say about a key: whether it exists, its type and its default."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from node_cli.config.schema import Config
from node_cli.config.yaml_text import join
from node_cli.data.config import TableConfig
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config, closest_match, suggest
from node_cli.target import TARGET, TargetConfig

KIND = "kind"
TEST_RECORD = "dataset.test"  # A mapping here holds any keys of a table, and only those that were given.


class UnknownKeyError(DiagnosticError):
    """A misspelt key, as opposed to a bad value: it stops a sweep before any job."""


def unknown_key(key: str, message: str, fix: str) -> UnknownKeyError:
    return UnknownKeyError(Diagnostic(Code.BAD_CONFIG, message, fix, key=key))


def members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint) if is_union else (hint,)


def member(hint: Any, origin: type) -> Any:
    """The `list[...]` or `dict[...]` among the hint's alternatives, or None."""
    return next((each for each in members(hint) if typing.get_origin(each) is origin), None)


def field_hints(schema: Any) -> dict[str, Any]:
    return _field_hints(schema)


@functools.cache
def _field_hints(schema: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(schema)
    keys = {each.name: hints[each.name] for each in _fields(schema) if each.init}
    return {KIND: str, TARGET: str} | keys if names_target(schema) else keys


def names_target(schema: Any) -> bool:
    return isinstance(schema, type) and issubclass(schema, TargetConfig)


def takes_any_key(group: str, section: Mapping[Any, Any]) -> bool:
    """Whether the section's keys are a user's arguments, which mean nothing to us."""
    return names_target(kinds(field_hints(Config)[group]).get(str(section.get(KIND))))


def _fields(schema: Any) -> list[dataclasses.Field[Any]]:
    """Those that are keys under their own names."""
    spelt_otherwise = dataclasses.fields(TargetConfig) if names_target(schema) else ()
    names = {each.name for each in spelt_otherwise}
    return [each for each in dataclasses.fields(schema) if each.name not in names]


def test_record_hints() -> dict[str, Any]:
    hints = {name: hint for name, hint in field_hints(TableConfig).items() if name not in (KIND, "test")}
    return hints | {"estimate_start": int | None}


def kinds(hint: Any) -> dict[str, Any]:
    """The dataclasses of a group such as `model`, by their `kind`."""
    return {each.kind: each for each in members(hint) if hasattr(each, KIND)}


def schema_of(hint: Any, node: Any, key: str) -> Any:
    """The dataclass that a mapping at this key must fit, or None."""
    schemas = [each for each in members(hint) if dataclasses.is_dataclass(each)]
    if len(schemas) < 2:
        return schemas[0] if schemas else None
    choices = kinds(hint)
    kind = node.get(KIND) if isinstance(node, Mapping) else None
    if kind is None:
        fix = f"Give the option's file a line `kind: NAME`, with one of: {', '.join(choices)}."
        raise bad_config(key, f"This {key} does not say what kind it is.", fix)
    if str(kind) not in choices:
        raise bad_config(join(key, KIND), f"There is no {key} of kind '{kind}'.", suggest(str(kind), choices))
    return choices[kind]


def child_hint(hint: Any, node: Any, name: Any, key: str) -> Any:
    """The type of `key.name`, where `hint` and `node` are the type and the value of `key`."""
    if hint is Any:
        return Any
    if key == TEST_RECORD and hint == field_hints(TableConfig)["test"]:
        return _lookup(test_record_hints(), name, key)
    if schema := schema_of(hint, node, key):
        if names_target(schema):
            return field_hints(schema).get(name, Any)
        return _lookup(field_hints(schema), name, key, _other_kinds(hint, name, key))
    if mapping := member(hint, dict):
        return typing.get_args(mapping)[1]
    if (items := member(hint, list)) and str(name).isdecimal():
        return typing.get_args(items)[0]
    raise unknown_key(join(key, name), f"'{key}' has no keys inside it.", f"Set it whole: {key}=...")


def defaults(schema: Any) -> dict[str, Any]:
    """The plain default of each field that has one."""
    values = {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in _fields(schema)
    }
    return {name: plain(value) for name, value in values.items() if value is not dataclasses.MISSING}


def plain(value: Any) -> Any:
    """Dataclasses as mappings, in the form that a config file has."""
    if isinstance(value, TargetConfig):
        own = {each.name: getattr(value, each.name) for each in _fields(type(value))}
        return plain({KIND: value.kind, **value.call, **own})
    if dataclasses.is_dataclass(value):
        rare = {each.name for each in dataclasses.fields(value) if each.metadata.get("omit_default")}
        items = ((name, getattr(value, name)) for name in field_hints(type(value)))
        return {name: plain(item) for name, item in items if item or name not in rare}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _lookup(hints: dict[str, Any], name: Any, key: str, other_fix: str = "") -> Any:
    if name in hints:
        return hints[name]
    valid = [each for each in hints if each != KIND] + ([] if key else ["experiment", "hydra"])
    fix = other_fix or _suggest_key(str(name), key, valid)
    raise unknown_key(join(key, name), f"There is no key '{join(key, name)}'.", fix)


def _other_kinds(hint: Any, name: Any, key: str) -> str:
    owners = [kind for kind, schema in kinds(hint).items() if name in field_hints(schema)]
    if not owners:
        return ""
    return (
        f"It belongs to {key}={owners[0]}. Type that, or put `- override /{key}: {owners[0]}` "
        "in the file's `defaults` list."
    )


def _suggest_key(name: str, key: str, valid: Iterable[str]) -> str:
    """The fix for an unknown key: a near match in this section, or else the same name in another."""
    if "." in name:
        return "In a file, write each part of a dotted key on its own line, indented under the one before."
    valid = list(valid)
    sections = field_hints(Config)
    matches = [name] if name in sections else []
    for section, hint in sections.items():
        schemas = [each for each in members(hint) if dataclasses.is_dataclass(each)]
        matches += [join(section, name) for schema in schemas if name in field_hints(schema)]
    if matches and not (key and closest_match(name, valid)):
        return f"Did you mean '{matches[0]}'?"
    return suggest(name, valid)
