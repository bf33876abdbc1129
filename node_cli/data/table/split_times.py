"""Columns that look like parts of one time, though `time` does not list them."""

from collections.abc import Iterable, Iterator

import numpy as np

from node_cli.data.dataset import Floats
from node_cli.data.table.numbers import NumberReader
from node_cli.data.table.raw import RawTable
from node_cli.data.table.time_parts import FINER, Parts, part_of, values_of

_MOST_COLUMNS = 40  # A time's parts stand near the front.


def likely_parts(numbers: NumberReader, columns: Iterable[int], known: Parts | None = None) -> Parts:
    """The longest chain of parts among these columns that has all the `known` ones."""
    # These columns are not in use, so nothing about them is noted or refused.
    quiet = NumberReader(numbers.raw, numbers.whole, numbers.decimal or ".", (), [])
    found: dict[str, int] = {}
    for column in [*columns][:_MOST_COLUMNS]:
        if part := part_of(quiet, column):
            found.setdefault(part, column)
    found |= known or {}
    chains = (chain for part in found if part != "month" for chain in _chains(quiet, [part], found))
    whole = (chain for chain in chains if set(chain) >= set(known or ()))
    return {part: found[part] for part in max(whole, key=len, default=[])}


def _chains(numbers: NumberReader, chain: list[str], found: Parts) -> Iterator[list[str]]:
    yield chain
    if not _is_count(numbers, chain[-1], found[chain[-1]]):
        return
    for part, most in FINER.get(chain[-1], {}).items():
        if part in found and (part == "clock" or _is_within(values_of(numbers, part, found[part]), most)):
            yield from _chains(numbers, [*chain, part], found)


def _is_count(numbers: NumberReader, part: str, column: int) -> bool:
    return part in ("date", "clock") or not (values_of(numbers, part, column) % 1 > 0).any()


def _is_within(values: Floats, most: int) -> bool:
    return bool(not np.isnan(values).all() and np.nanmin(values) >= 0 and np.nanmax(values) <= most)


def setting(raw: RawTable, parts: Parts, key: str, unnamed: str | None = None) -> str:
    """The override that reads them as one time. `unnamed` is a part that its header does not show."""
    names = {part: raw.headers[c] if raw.headers[c].isidentifier() else c for part, c in parts.items()}
    listing = ",".join(str(part if part == unnamed else name) for part, name in names.items())
    renaming = f" and {key}.columns.{unnamed}={names[unnamed]}" if unnamed else ""
    return f"'{key}.time=[{listing}]'{renaming}"
