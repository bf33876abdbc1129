"""Plain data to config dataclasses, with every name and type checked."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from node_cli.config import hints
from node_cli.config.schema import Config
from node_cli.config.yaml_text import join
from node_cli.data.config import ARRAY_FILE, ArrayValue
from node_cli.diagnostic import DiagnosticError, bad_config, suggest
from node_cli.target import TARGET

T = TypeVar("T")

DTYPES = ("auto", "float32", "float64")
ENGINES = ("auto", "native", "torchdiffeq", "torch")
MAX_SEED = 2**32 - 1  # The largest that every random generator in use takes.

_NOTHING = object()
_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", type(None): "null"}


def build(schema: type[T], mapping: Any, key: str = "") -> T:
    """An instance of a config dataclass. `key` is the mapping's dotted key, for messages."""
    if not isinstance(mapping, Mapping):
        raise _wrong_type(schema, mapping, key)
    built: T = _convert(schema, mapping, key)
    return built


def build_config(mapping: Mapping[str, Any]) -> Config:
    config = build(Config, mapping)
    for key, value, choices in (("dtype", config.dtype, DTYPES), ("engine", config.engine, ENGINES)):
        if value not in choices:
            raise bad_config(key, f"There is no {key} '{value}'.", suggest(value, choices))
    if not 0 <= config.seed <= MAX_SEED:
        raise bad_config("seed", f"The seed {config.seed} is out of range.", f"Use 0 to {MAX_SEED}.")
    if config.threads is not None and config.threads < 1:
        raise bad_config("threads", "A job needs at least one thread.", "Use 1 or more, or null for all.")
    return config


def _convert(hint: Any, value: Any, key: str) -> Any:
    is_array = isinstance(value, list | tuple) or (isinstance(value, str) and ARRAY_FILE.fullmatch(value))
    if hint is Any or (is_array and ArrayValue in hints.members(hint)):
        return hints.plain(value)
    if isinstance(value, Mapping):
        converted = _mapping(hint, value, key)
    elif isinstance(value, list | tuple):
        return _list(hint, value, key)
    else:
        converted = _scalar(hint, value)
    if converted is not _NOTHING:
        return converted
    if hints.member(hint, list):
        return _list(hint, [] if value is None else [value], key)
    if value is None and hints.member(hint, dict):
        return {}
    raise _wrong_type(hint, value, key)


def _list(hint: Any, items: Any, key: str) -> list[Any]:
    if not (sequence := hints.member(hint, list)):
        raise _wrong_type(hint, items, key)
    item_hint = typing.get_args(sequence)[0]
    return [_convert(item_hint, item, join(key, index)) for index, item in enumerate(items)]


def _mapping(hint: Any, mapping: Mapping[Any, Any], key: str) -> Any:
    schema, entries = hints.schema_of(hint, mapping, key), hints.member(hint, dict)
    if not schema and not entries:
        return _NOTHING
    child_hints = {name: hints.child_hint(hint, mapping, name, key) for name in mapping}
    values = {name: _convert(child_hints[name], item, join(key, name)) for name, item in mapping.items()}
    if hints.names_target(schema):
        return _target(schema, values, key)
    if schema:
        return _instance(schema, values, key)
    by_name = typing.get_args(entries)[0] is str
    return {str(name) if by_name else name: item for name, item in values.items()}


def _instance(schema: Any, values: dict[str, Any], key: str) -> Any:
    optional = hints.defaults(schema)
    for name in hints.field_hints(schema):
        if name not in values and name not in optional:
            raise bad_config(key, f"'{key}' needs a value for '{name}'.", f"Set {join(key, name)}.")
    return schema(**values)


def _target(schema: Any, values: dict[Any, Any], key: str) -> Any:
    if not values.get(TARGET):
        fix = f"Set {join(key, TARGET)} to its module and class, as in my_file.MyClass."
        raise bad_config(key, f"{key}={schema.kind} needs the name of a Python class.", fix)
    keys = hints.field_hints(schema)
    own = {name: item for name, item in values.items() if name in keys and name != TARGET}
    arguments = {str(name): item for name, item in values.items() if name not in keys}
    return schema(**own, target=values[TARGET], arguments=arguments)


def _scalar(hint: Any, value: Any) -> Any:
    allowed = hints.members(hint)
    if isinstance(value, float) and math.isnan(value):
        return _NOTHING
    if type(value) in allowed or any(value in _literals(each) for each in allowed):
        return value
    if float in allowed and (type(value) is int or value in ("inf", "+inf", "-inf")):
        return float(value)
    if int in allowed and isinstance(value, float) and value.is_integer():
        return int(value)  # As in `steps: 1e4`.
    return _NOTHING


def _literals(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) is Literal else ()


def _describe(hint: Any) -> str:
    if dataclasses.is_dataclass(hint) or typing.get_origin(hint) is dict:
        return "a mapping"
    if choices := _literals(hint):
        return " or ".join(map(str, choices))
    return "a list or a .npy, .npz, .mat or HDF5 file" if hint is ArrayValue else _NAMES.get(hint, "a list")


def _wrong_type(hint: Any, value: Any, key: str) -> DiagnosticError:
    allowed = hints.members(hint)
    wanted = " or ".join(dict.fromkeys(_describe(each) for each in allowed))
    if isinstance(value, Mapping | list | tuple):
        found = "a mapping" if isinstance(value, Mapping) else "a list"
    else:
        found = f"'{value}'" if isinstance(value, str) else str("null" if value is None else value).lower()
    fix = ""
    if str in allowed and isinstance(value, int | float):
        fix = "Put it in quotes if it is a name."
    elif key == "dataset.start":
        fix = (
            "Timestamps count from the first row, so give the time from there: "
            "an hour before it is dataset.start=-1 with dataset.time_unit=hour."
        )
    elif key in hints.field_hints(Config) and dataclasses.is_dataclass(allowed[0]) and isinstance(value, str):
        fix = f"To choose an option, put `- override /{key}: {value}` in the file's `defaults` list."
    return bad_config(key, f"'{key}' must be {wanted}, not {found}.", fix)
