"""`dataset.long`: tables with a measurement on each row, whose name is in another column."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import overload

import numpy as np
import pandas as pd

from node_cli.data.config import TableConfig
from node_cli.data.reading import quoted
from node_cli.data.table.cells import MISSING_WORDS
from node_cli.data.table.headers import Headers
from node_cli.data.table.ids import plain_ids
from node_cli.data.table.names import fold, tidy, without_unit
from node_cli.data.table.numbers import NumberReader
from node_cli.data.table.raw import Indices, RawTable, listed
from node_cli.diagnostic import bad_config

OF_VALUES = re.compile(
    r"values?|val|dv|measurements?|result|reading|conc(?:entration)?|(?:mess)?wert|ergebnis"
)
_MOST_NAMES = 100_000


@dataclass(frozen=True)
class Long:
    """The table gains a column for each name, with the values of that name's rows."""

    name: int
    value: int
    names: list[str]
    first: int  # The column of the first name.

    @classmethod
    def of(cls, raw: RawTable, config: TableConfig, key: str) -> "Long":
        assert config.long is not None
        headers = Headers(raw)
        name, value = (headers.find(config.long[part], f"{key}.long.{part}") for part in ("name", "value"))
        if name == value:
            raise bad_config(f"{key}.long", "The names and the values are one column.", "Give two columns.")
        names = [each for each in dict.fromkeys(_names(raw, name)) if each]
        if not 0 < len(names) <= _MOST_NAMES:
            message = f"Column {quoted(raw.title(name))} has {len(names):,} different names."
            raise bad_config(f"{key}.long.name", message, "Give the column that says what each row measures.")
        return cls(name, value, names, len(raw.headers))

    @property
    def columns(self) -> range:
        return range(self.first, self.first + len(self.names))

    def codes(self, raw: RawTable) -> Indices:
        """Each row's position among the names; -1 for a row with none, such as a dose."""
        return np.asarray(pd.Index(self.names).get_indexer(pd.Index(_names(raw, self.name))), np.int64)

    def refuse_nameless(self, raw: RawTable, gaps: Collection[str]) -> None:
        values = raw.cells(self.value)
        for row in np.flatnonzero(self.codes(raw) < 0).tolist():
            if values[row].lower() not in gaps:
                raise raw.bad_cell(row, self.name, "so the row's value has no name", "Fill it in.")

    def spread(self, raw: RawTable) -> RawTable:
        texts = _SpreadTexts(raw.texts, raw.cells(self.value), self.codes(raw), len(self.names))
        note = (
            f"a column for each name in {quoted(raw.title(self.name))}: {listed([*map(quoted, self.names)])}"
        )
        return replace(
            raw,
            headers=[*raw.headers, *self.names],
            texts=texts,
            notes=[*raw.notes, note],
            spare=raw.spare | {self.name, self.value},
        )

    def by_name(self, config: TableConfig) -> TableConfig:
        """A name such as 1 is that name, and not a position."""
        named = {new: str(old) for new, old in config.columns.items() if str(old) in self.names}
        return replace(config, columns=config.columns | named)


def _names(raw: RawTable, column: int) -> list[str]:
    cells = raw.labels(column)
    written = [cell for cell in dict.fromkeys(cells) if cell not in ("", ".", "NA", "NaN", "nan")]
    names = dict(zip(written, map(tidy, plain_ids(written)), strict=True))
    return [names.get(cell, "") for cell in cells]


class _SpreadTexts(Sequence[str]):
    """A name's column is written out only when it is read, since a model may need few of many."""

    def __init__(self, own: Sequence[str], values: list[str], codes: Indices, count: int) -> None:
        self.own, self.values, self.codes, self.names = own, values, codes, count

    def __len__(self) -> int:
        return len(self.own) + self.names

    @overload
    def __getitem__(self, column: int) -> str: ...
    @overload
    def __getitem__(self, column: slice) -> Sequence[str]: ...
    def __getitem__(self, column: int | slice) -> str | Sequence[str]:
        if isinstance(column, slice):
            return [self[each] for each in range(len(self))[column]]
        if (code := range(len(self))[column] - len(self.own)) < 0:
            return self.own[column]
        cells = [""] * len(self.values)
        for row in np.flatnonzero(self.codes == code).tolist():
            cells[row] = self.values[row]
        return "\n".join(cells)


def long_keys(raw: RawTable, wanted: Collection[str], key: str) -> str | None:
    """Advice, if names that the model wants are the cells of a column and not headers."""
    if raw.numbers is not None:
        return None
    folded = {fold(name) for name in wanted} - {*map(fold, raw.headers)} - MISSING_WORDS
    for column in raw.present() if folded else ():
        cells = raw.texts[column].split("\n")
        found = [x for x in dict.fromkeys(cells) if x[:1].isalpha() and fold(without_unit(x)) in folded]
        if found and len(set(cells)) < len(cells):
            names = f"{listed([*map(quoted, found)], 3)} {'are cells' if found[1:] else 'is a cell'}"
            return f"{names} of column {quoted(raw.title(column))}: set {long_setting(raw, column, key)}."
    return None


def long_setting(raw: RawTable, name: int, key: str) -> str:
    numbers = NumberReader(raw, raw, None, (), [])
    named = [
        column for column, title in enumerate(raw.headers) if OF_VALUES.fullmatch(fold(without_unit(title)))
    ]
    value = (named or [column for column in raw.present() if numbers.is_numeric(column)] or [name])[-1]
    return f"'{key}.long={{name: {raw.as_key(name)}, value: {raw.as_key(value)}}}'"
