"""Checking a table's keys, and deriving those of its test record."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from node_cli.data.config import ESTIMATE_START, TableConfig
from node_cli.data.table.durations import SECONDS
from node_cli.data.table.levels import are_levels
from node_cli.data.table.raw import Reading
from node_cli.data.table.separators import SEPARATORS
from node_cli.diagnostic import bad_config, suggest

DECIMAL_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}
_SEPARATOR_NAMES = {**SEPARATORS, "\\t": "\t"}


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_column(value: Any) -> bool:
    return isinstance(value, str) or _is_count(value)


def _is_list_of(value: Any, check: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(check, value))


def _is_parts(value: Any) -> bool:
    return _is_column(value) or (_is_list_of(value, _is_column) and len(set(value)) == len(value) > 0)


def _is_range(value: Any) -> bool:
    if not _is_list_of(value, lambda end: end is None or _is_count(end)) or len(value) != 2:
        return False
    return bool(value[1] is None or (value[0] or 0) < value[1])


def _is_axes(value: Any) -> bool:
    return _is_list_of(value, lambda word: isinstance(word, str)) and len(set(value)) == len(value)


def _is_separator(value: Any) -> bool:
    single = isinstance(value, str) and len(value) == 1 and not value.isalnum() and value not in '".-+\n\r\0'
    return single or str(value) in _SEPARATOR_NAMES


def _is_encoding(value: Any) -> bool:
    try:
        "a".encode(value)
    except (LookupError, TypeError, ValueError):
        return False
    return True


_COLUMN = "a header, or a position from 0"
# The keys that a test record may have. Types are checked too, because no schema covers `test`.
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "path": (
        lambda v: isinstance(v, str) or _is_list_of(v, lambda p: isinstance(p, str)),
        "a file or a list",
    ),
    "time": (_is_parts, f"{_COLUMN}; or a list of different ones, such as [Year, Month]"),
    "dt": (lambda v: _is_finite(v) and v > 0, "a positive number"),
    "start": (_is_finite, "a number; timestamps count from the first row, in dataset.time_unit"),
    "trajectory": (_is_parts, f"{_COLUMN}; or a list of different ones, such as [Group, Mouse]"),
    "columns": (lambda v: isinstance(v, dict) and all(map(_is_column, v.values())), "{name: header, ...}"),
    "long": (
        lambda v: isinstance(v, dict) and set(v) == {"name", "value"} and all(map(_is_column, v.values())),
        "{name: COLUMN, value: COLUMN}",
    ),
    "transpose": (lambda v: isinstance(v, bool), "true or false"),
    "block": (lambda v: _is_count(v) or v == "all", "a table's position from 0, or all"),
    "join": (lambda v: isinstance(v, bool), "true or false"),
    "time_unit": (
        lambda v: isinstance(v, str) and v.removesuffix("s") in SECONDS,
        f"one of {', '.join(SECONDS)}",
    ),
    "inputs": (lambda v: _is_list_of(v, _is_column), "a list of headers or positions from 0"),
    "hold": (lambda v: v in ("previous", "linear", "cubic"), "previous, linear or cubic"),
    "covariates": (lambda v: _is_list_of(v, _is_column), "a list of headers or positions from 0"),
    "levels": (
        lambda v: isinstance(v, dict) and all(map(are_levels, v.values())),
        "{column: [word, ...]}, with each word once, and quotes around true, false and null",
    ),
    "rows": (_is_range, "[first, end], counted from 0, with first less than end"),
    "skip": (_is_count, "a whole number from 0"),
    "ignore": (lambda v: isinstance(v, dict) and all(map(_is_column, v)), "{column: condition, ...}"),
    "separator": (_is_separator, f"one character, or one of {', '.join(SEPARATORS)}"),
    "decimal": (lambda v: str(v) in DECIMAL_MARKS, "point or comma"),
    "day_first": (lambda v: isinstance(v, bool), "true or false"),
    "clock": (lambda v: v in ("hours", "minutes", "elapsed", "of_day"), "hours, minutes, elapsed or of_day"),
    "from_first_row": (lambda v: isinstance(v, bool), "true or false"),
    "encoding": (_is_encoding, "an encoding's name, such as utf-8, cp1252 or shift_jis"),
    "sheet": (_is_column, "a sheet's name, or its position from 0"),
    "axes": (
        lambda v: all(map(_is_axes, v.values())) if isinstance(v, dict) else _is_axes(v),
        "a different word for each axis, as in [trajectory, time, x] or {u: [x, time]}",
    ),
    "header": (_is_count, "the header's line from 1, or 0 for none"),
    "missing": (lambda v: isinstance(v, list), "a list of words or numbers"),
}


def check_settings(config: TableConfig, key: str) -> None:
    defaults = TableConfig()
    for name, (holds, form) in _RULES.items():
        value = getattr(config, name)
        if value != getattr(defaults, name) and not holds(value):
            raise bad_config(f"{key}.{name}", f"{value!r} is not a valid `{name}`.", f"Give {form}.")
    if config.time is not None and config.dt is not None:
        raise bad_config(f"{key}.dt", "Both `time` and `dt` are set.", "Keep the one that gives the times.")
    if config.transpose and len(config.time_columns) > 1:
        raise bad_config(f"{key}.time", "A transposed table has one row of times.", "Give its label alone.")
    if config.long is not None and config.dt is not None:
        raise bad_config(f"{key}.dt", "A long table needs a column of times.", f"Name it with {key}.time.")


def leading_rows(config: TableConfig) -> int:
    """`test.estimate_start`."""
    rows = config.test_start_rows
    if rows is not None and not _is_count(rows):
        message = f"{rows!r} is not a valid `{ESTIMATE_START}`."
        raise bad_config(f"dataset.test.{ESTIMATE_START}", message, "Give a number of rows.")
    return rows or 0


def inherit_for_test(config: TableConfig) -> TableConfig | None:
    if config.test is None:
        return None
    given: dict[str, Any] = dict(config.test) if isinstance(config.test, dict) else {"path": config.test}
    given.pop(ESTIMATE_START, None)
    for name in given:
        if name not in _RULES:
            fix = suggest(str(name), [*_RULES, ESTIMATE_START])
            raise bad_config(f"dataset.test.{name}", f"A test record has no key '{name}'.", fix)
    if given.get("time_unit", config.time_unit) != config.time_unit:
        message = "The test record counts time as training does."
        raise bad_config("dataset.test.time_unit", message, "Set dataset.time_unit instead.")
    if given.get("hold", config.hold) != config.hold:
        raise bad_config(
            "dataset.test.hold", "The test record must hold inputs as training does.", "Remove it."
        )
    if given.get("levels", config.levels) != config.levels:
        raise bad_config(
            "dataset.test.levels", "The test record shares the levels of training.", "Remove it."
        )
    if isinstance(given.get("columns"), dict):
        given["columns"] = config.columns | given["columns"]
    reset: dict[str, Any] = {"rows": None, "skip": 0, "start": None, "validation": 0.0, "test": None}
    if given.get("time") is not None or given.get("dt") is not None:
        reset |= {"time": None, "dt": None}
    test = replace(config, **(reset | given))
    check_settings(test, "dataset.test")
    return test


def reading_of(config: TableConfig, asked: Reading) -> Reading:
    """`asked` has what the model asks of the file."""
    separator = _SEPARATOR_NAMES.get(config.separator or "", config.separator)
    decimal = DECIMAL_MARKS.get(config.decimal or "")
    missing = frozenset(str(word).strip().lower() for word in config.missing)
    time, ids = next(iter(config.time_columns), None), next(reversed(config.id_columns), None)
    by_array = config.axes.items() if isinstance(config.axes, dict) else [(None, config.axes or [])]
    return Reading(
        separator,
        decimal,
        config.encoding,
        config.sheet,
        config.header,
        missing,
        asked.expected,
        config.transpose,
        config.block,
        frozenset(str(config.columns.get(str(name), name)) for name in (*config.inputs, *config.covariates)),
        config.columns.get(str(ids), ids),
        config.rows is not None,
        axes=tuple((name, tuple(words)) for name, words in by_array if words),
        time=config.columns.get(str(time or "t"), time),
        has_dt=config.dt is not None,
        renamed=tuple((str(header), name) for name, header in config.columns.items()),
        everything=asked.everything,
    )
