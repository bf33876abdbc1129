"""The role of each column of a file (time, id, input, covariate or measurement), and its name."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from node_cli.data.config import Column, TableConfig
from node_cli.data.dataset import Dataset, Wanted
from node_cli.data.reading import quoted
from node_cli.data.table.headers import Headers
from node_cli.data.table.names import CALENDAR_WORD, PLAINEST, fold, time_rank, without_unit
from node_cli.data.table.numbers import NumberReader
from node_cli.data.table.parts import Parts, likely_parts, listed_parts, setting, week_date_parts
from node_cli.data.table.raw import listed
from node_cli.data.table.times import holds_stamps
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config

if TYPE_CHECKING:
    from node_cli.expressions.conditions import RowCondition

_ROW_LABEL = re.compile(r"|rownames?|row(?:id|no|num(?:ber)?)?|index|idx|unnamed:0|#|n[or]\.?|\.{3}1")
_OBSERVE = "model.observe."


@dataclass(frozen=True)
class Request:
    """A record's settings, and what is asked of its files."""

    config: TableConfig
    key: str  # `dataset` or `dataset.test`.
    wanted: Wanted
    conditions: dict[Column, RowCondition]  # Those of `ignore`.
    inputs: tuple[str, ...] | None = None  # The names given to them in an earlier file, in order.
    covariates: tuple[str, ...] | None = None
    reserved: tuple[Column, ...] = ()  # Columns of the same file that belong to the test record.
    estimate_start: int = 0
    trained: Dataset | None = None  # The data whose units these must have.


@dataclass
class Roles:
    time: int | None
    trajectory: int | None
    columns: dict[str, int] = field(default_factory=dict)  # Every column in use, by its name in the dataset.
    inputs: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    ignore: dict[str, Column] = field(default_factory=dict)  # Name -> its key under `ignore`.
    texts: dict[str, int] = field(default_factory=dict)  # The columns that its conditions compare with text.
    time_parts: Parts = field(default_factory=dict)  # If `time` lists several; `time` is then the shortest.
    groups: tuple[int, ...] = ()  # If `trajectory` lists several, those before the last.

    @property
    def ids(self) -> list[int]:
        return [] if self.trajectory is None else [*self.groups, self.trajectory]

    @property
    def clocks(self) -> list[int]:
        return [] if self.time is None else [*dict.fromkeys(self.time_parts.values())] or [self.time]

    @property
    def axes(self) -> set[int]:
        return {*self.clocks, *self.ids}


def assign_roles(numbers: NumberReader, request: Request) -> Roles:
    config, wanted = request.config, request.wanted
    headers = Headers(numbers.raw)
    reserved = {*headers.match(list(request.reserved)).values(), *numbers.raw.spare}
    headers.rename(config.columns, f"{request.key}.columns")
    required = _required(request)
    axes = dict.fromkeys(config.time_columns, "time")
    axes |= dict.fromkeys(config.id_columns, "trajectory")
    headers.name_elements(wanted.arrays, {*required, *wanted.optional, *axes})
    # Match all names in one call, so that a loose match cannot take a column that another name has exactly.
    guessed = _guess_time(headers, numbers, request, [*required, *wanted.optional])
    optional = [name for name in wanted.optional if name not in required]
    found = headers.match(
        [*axes, *required, *optional], barred=frozenset([] if guessed is None else [guessed])
    )
    found |= headers.positions([reference for reference in (*axes, *required) if reference not in found])
    for axis, key in axes.items():
        if axis not in found:
            found[axis] = headers.find(axis, f"{request.key}.{key}")
    for reference, key in required.items():
        if reference not in found:
            raise _absent(headers, reference, key, request, found, guessed)
    clocks = {each: found[each] for each in config.time_columns}
    parts = listed_parts(numbers, clocks, request.key) if isinstance(config.time, list) else {}
    time = [guessed, *clocks.values(), *parts.values()][-1]
    if time is not None and not parts:
        name = next((name for name, column in headers.names if column == time), "")
        parts = week_date_parts(numbers.raw, time, name)
    ids = [found[each] for each in config.id_columns]
    roles = Roles(time, ids[-1] if ids else numbers.raw.ids, time_parts=parts, groups=tuple(ids[:-1]))
    named = [name for name in wanted.required if name in found]
    named += [name for each in request.conditions.values() for name in each.numbers]
    roles.texts = {name: found[name] for each in request.conditions.values() for name in each.texts}
    named += [name for name in optional if name in found and found[name] not in roles.axes]
    roles.columns = {name: found[name] for name in named}
    _add_listed(roles, headers, found, request)
    if wanted.everything:
        _add_numeric(roles, headers, numbers, reserved)
        roles.columns = _as_states(roles.columns, headers.new_names)
    elif numbers.raw.no_header and wanted.optional and not roles.columns:
        raise headers.absent(wanted.optional[0], f"{request.key}.columns")
    return roles


def _absent(
    headers: Headers,
    reference: Column,
    key: str,
    request: Request,
    found: dict[Column, int],
    time: int | None,
) -> DiagnosticError:
    if key.startswith(_OBSERVE):
        error = headers.absent(reference, key, {time, *found.values()})
        keys = [
            each
            for name, each in request.wanted.required.items()
            if name not in found and each.startswith(_OBSERVE)
        ]
        removals = " ".join(f"'~{each}'" for each in keys[:8]) + " ..." * (len(keys) > 8)
        fix = f"{error.diagnostic.fix} To leave out what was not measured, add {removals}"
        return DiagnosticError(replace(error.diagnostic, fix=fix))
    error = headers.absent(reference, key)
    is_cell = any(reference in each.numbers for each in request.conditions.values()) and any(
        reference in headers.raw.cells(column) for column in headers.raw.present()
    )
    fix = f'To compare a column with that text, put it in quotes: "{reference}".'
    return DiagnosticError(replace(error.diagnostic, fix=fix)) if is_cell else error


def _as_states(columns: dict[str, int], renamed: dict[str, int]) -> dict[str, int]:
    """Order the columns as the states: the file's order, but the renamed ones in the order written.

    The order matters because a module reads its states by position.
    """
    written = iter([name for name in renamed if name in columns])
    names = [next(written) if name in renamed else name for name in sorted(columns, key=columns.__getitem__)]
    return {name: columns[name] for name in names}


def _required(request: Request) -> dict[Column, str]:
    config, key = request.config, request.key
    required: dict[Column, str] = {}
    for column, condition in request.conditions.items():
        required |= dict.fromkeys([column, *condition.numbers, *condition.texts], f"{key}.ignore.{column}")
    required |= dict.fromkeys(config.covariates, f"{key}.covariates")
    required |= dict.fromkeys(config.inputs, f"{key}.inputs")
    # An input or covariate named by an earlier file is not required by name: this file may give its position.
    settled = (*(request.inputs or ()), *(request.covariates or ()))
    return required | {name: place for name, place in request.wanted.required.items() if name not in settled}


def _add_listed(roles: Roles, headers: Headers, found: dict[Column, int], request: Request) -> None:
    def name_of(reference: Column) -> str:
        column = found[reference]
        if isinstance(reference, str) and not (reference.isdigit() and int(reference) == column):
            return reference
        known = [name for name, other in roles.columns.items() if other == column]
        return known[0] if known else _default_names(headers)[column]

    def add(references: list[Column], settled: tuple[str, ...] | None, key: str) -> tuple[str, ...]:
        names = [name_of(reference) for reference in references]
        if settled is not None and len(settled) != len(names):
            message = f"This lists {len(names)} columns, but the training record has {len(settled)}."
            raise bad_config(f"{request.key}.{key}", message, "List the same ones, in the same order.")
        if settled is not None and set(names) != set(settled):
            names = list(settled)
        if len(set(names)) < len(names):
            raise bad_config(f"{request.key}.{key}", "A column is listed twice.", "List each once.")
        roles.columns.update(zip(names, (found[reference] for reference in references), strict=True))
        return settled or tuple(names)

    roles.inputs = add(request.config.inputs, request.inputs, "inputs")
    roles.covariates = add(request.config.covariates, request.covariates, "covariates")
    if both := set(roles.inputs) & set(roles.covariates):
        message = f"{quoted(min(both))} is both an input and a covariate."
        raise bad_config(
            f"{request.key}.covariates", message, "An input varies in time; a covariate does not."
        )
    for reference in request.conditions:
        roles.ignore[name_of(reference)] = reference
        roles.columns.setdefault(name_of(reference), found[reference])


def _default_names(headers: Headers) -> list[str]:
    """Each header less its unit, so that `x (m)` and `x` give one dataset, unless names would clash."""
    titles = [headers.raw.title(column) for column in range(len(headers.raw.headers))]
    titles = [headers.renamed.get(column, title) for column, title in enumerate(titles)]
    bare, whole = Counter(map(without_unit, titles)), Counter(titles)
    names = [without_unit(title) if bare[without_unit(title)] == 1 else title for title in titles]
    return [
        headers.renamed.get(column) or (name if whole[titles[column]] == 1 else f"{name}_{column}")
        for column, name in enumerate(names)
    ]


def _add_numeric(roles: Roles, headers: Headers, numbers: NumberReader, reserved: set[int]) -> None:
    used = {*roles.axes, numbers.raw.ids, *roles.columns.values()}
    for column, name in enumerate(_default_names(headers)):
        if column in used or name in roles.columns:
            continue
        spare = column in reserved or time_rank(name) in (PLAINEST, CALENDAR_WORD)
        if column in headers.renamed or (
            not spare and numbers.is_numeric(column) and not _is_row_number(numbers, column)
        ):
            roles.columns[name] = column


def _is_row_number(numbers: NumberReader, column: int) -> bool:
    """Whether it has distinct whole numbers under a name like `index`, or counts up with no header."""
    if numbers.raw.numbers is not None:
        return False
    if re.search(r"[.,]0*[1-9]\d*$", numbers.whole.texts[column][:1000].rpartition("\n")[0], re.MULTILINE):
        return False  # A fraction near the top settles it without parsing the column.
    parsed = NumberReader(numbers.whole, numbers.whole, numbers.decimal or ".", (), []).parse(column)
    values = np.sort(parsed.values)
    if not ((values % 1 == 0).all() and (np.diff(values) > 0).all()):
        return False
    raw = numbers.raw
    labelled = not raw.no_header and _ROW_LABEL.fullmatch(fold(raw.headers[column]))
    counts = len(values) >= 10 and values[0] in (0, 1) and values[-1] - values[0] < len(values)
    return bool(labelled or (counts and raw.no_header))


def _guess_time(
    headers: Headers, numbers: NumberReader, request: Request, others: list[Column]
) -> int | None:
    config, raw = request.config, numbers.raw
    if config.time is not None or config.dt is not None:
        return None
    # A state called T or a covariate called day is not the time.
    claimed = {str(name) for name in (*others, *config.id_columns)}
    ranks: dict[int, list[int]] = {}
    titled = any(time_rank(name) is not None for name, _ in headers.names)
    for name, column in headers.names if titled else raw.aliases:
        rank = time_rank(name)
        if rank == PLAINEST or (rank is not None and not {name, without_unit(name), str(column)} & claimed):
            ranks.setdefault(-1 if rank == PLAINEST and column in headers.renamed else rank, []).append(
                column
            )
    if ranks:
        columns = ranks[min(ranks)]
    else:
        columns = [column for column in range(len(raw.headers)) if _holds_instants(numbers, column)]
        if raw.no_header and len(columns) == 2 and columns[0] + 1 == columns[1]:
            columns = columns[1:] if ":" not in raw.texts[columns[0]] else columns  # A date, then its time.
    if len(columns) != 1:
        raise _no_time(headers, numbers, columns, request.key)
    return columns[0]


def _holds_instants(numbers: NumberReader, column: int) -> bool:
    raw = numbers.raw
    return column in raw.instants or holds_stamps(numbers, column) or bool(week_date_parts(raw, column))


def _no_time(headers: Headers, numbers: NumberReader, candidates: list[int], key: str) -> DiagnosticError:
    raw = headers.raw
    titles = listed([quoted(raw.title(column)) for column in candidates or raw.present()])
    message = (
        f"Several columns could be the time: {titles}." if candidates else "No column is plainly the time."
    )
    fix = f"Set {key}.time to its name or its position from 0, or {key}.dt to the time between rows."
    if not candidates:
        fix += f" {headers.by_position('x')}" if raw.no_header else f" The columns are {titles}."
    if len(parts := likely_parts(numbers, raw.present())) > 1:
        fix = f"If the time is in several parts, set {setting(raw, parts, key)}. Otherwise: {fix}"
    return DiagnosticError(Diagnostic(Code.BAD_DATA, message, fix, file=raw.file, key=f"{key}.time"))
