"""Several tables in one file: one under another, parted by text or empty lines, or side by side."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from node_cli.data.reading import quoted
from node_cli.data.table.cells import Kind
from node_cli.data.table.layout import is_keyed
from node_cli.data.table.names import PLAINEST, repeats_time, tidy, time_rank
from node_cli.data.table.raw import RawTable, Row, listed

_RUN_WORD = re.compile(
    r"(?:step|run|trial|sweep|experiment|replicate|subject|patient|trajectory|versuch|messung|lauf)(?![a-z])",
    re.IGNORECASE,
)
_SETTING = re.compile(r"([^\W\d]\w*) ?= ?([^\s;()]+?),?(?=[\s;)]|$)")
# As circuit simulators write numbers. M is left out: they read it as milli, and everyone else as mega.
_PREFIXES = {"T": 12, "G": 9, "Meg": 6, "K": 3, "k": 3, "m": -3, "u": -6, "µ": -6, "n": -9, "p": -12}


@dataclass(frozen=True)
class Block:
    above: list[Row]  # The text between it and the table before.
    rows: list[Row]
    shared: list[Row]  # The first table's header, if this one has none.

    @property
    def lines(self) -> list[int]:
        return [row.line for row in (*self.shared, *self.above, *self.rows)]

    @property
    def heading(self) -> list[Row]:
        """The rows of names and units that lie together, nearest to the data."""
        rows: list[Row] = []
        for row in reversed([*self.shared, *self.above]):
            if _names_columns(row, self.rows[0]):
                if rows and row.line < rows[0].line - 1:
                    break
                rows.insert(0, row)
            elif rows:
                break
        return rows

    @property
    def header(self) -> Row | None:
        return next((row for row in self.heading if len(row.filled) >= len(self.rows[0].filled)), None)

    @property
    def title(self) -> str:
        """The nearest line above it that is no header."""
        titles = (row for row in reversed(self.above) if not _names_columns(row, self.rows[0]))
        return next((tidy(" ".join(row.filled)) for row in titles), "")

    def __str__(self) -> str:
        about = self.title and quoted(self.title)
        if self.header is not None and not self.shared:
            about += f"{': ' * bool(about)}{listed([*map(quoted, self.header.filled)], 4)}"
        return f"lines {self.rows[0].line}-{self.rows[-1].line}" + f" ({about})" * bool(about)


def find_blocks(rows: list[Row]) -> list[Block]:
    """`rows` are all that are not blank. Empty lines part tables only where no text does."""
    least = min(2, max((row.values for row in rows if not row.comment), default=0))
    runs = _runs(rows, least) if least else []
    starts = [0, *(now for before, now in pairwise(runs) if _is_parted(rows, before, now))]
    if len(starts) == 1:
        starts += [now for before, now in pairwise(runs) if now.start == before.stop]
    ends = [run.stop for run, following in pairwise(runs) if following in starts] + [len(rows)]
    firsts = [run.start for run in runs if run is runs[0] or run in starts]
    blocks = [
        Block(rows[top:first], rows[first:end], [])
        for top, first, end in zip([0, *ends], firsts, ends, strict=False)
    ]
    return _with_shared_header(_without_settings(blocks))


def _runs(rows: list[Row], least: int) -> list[range]:
    """Rows of data on consecutive lines. Each run starts with one that has `least` values."""
    runs: list[range] = []
    for index, row in enumerate(rows):
        follows = bool(runs) and runs[-1].stop == index and row.line == rows[index - 1].next_line
        if row.comment or (runs and _is_numbered_header(row, rows[runs[-1].stop - 1])):
            continue
        if follows and (row.values or Kind.TEXT not in row.kinds):
            runs[-1] = range(runs[-1].start, index + 1)
        elif _begins_run(rows, index, least, runs):
            runs.append(range(index, index + 1))
    return runs


def _begins_run(rows: list[Row], index: int, least: int, runs: list[range]) -> bool:
    """Under the first table's header, a time is enough: the cells beside it may be gaps, or misspelt."""
    row = rows[index]
    if row.values < least:
        header = rows[runs[0].start - 1] if runs and runs[0].start else None
        return bool(row.values and header and not header.values and rows[index - 1].filled == header.filled)
    return not any(_is_numbered_header(row, below) for below in rows[index + 1 : index + 2])


def _is_numbered_header(row: Row, data: Row) -> bool:
    """As in `Time,1,2,3` over the wells of a plate."""
    return any(
        kind is Kind.TEXT and below is Kind.VALUE and time_rank(tidy(cell)) == PLAINEST
        for cell, kind, below in zip(row.cells, row.kinds, data.kinds, strict=False)
    )


def _names_columns(row: Row, data: Row) -> bool:
    over = sum(a is Kind.TEXT and b for a, b in zip(row.kinds, data.are_values, strict=False))
    named = over >= min(2, data.values) and not row.values and len(row.filled) <= len(data.cells) + 1
    return (named and not _RUN_WORD.fullmatch(row.filled[0].rstrip(":"))) or _is_numbered_header(row, data)


def _is_parted(rows: list[Row], before: range, now: range) -> bool:
    """By a header, or by other text if the rows then begin again. A remark among the rows parts nothing."""
    between, first = rows[before.stop : now.start], rows[now.start]
    if not between:
        return False
    if any(_names_columns(row, first) and not row.comment for row in between):
        return True
    after_gap = between[0].line > rows[before.stop - 1].line + 1 and not between[0].comment
    like_the_last = before.start > 0 and _first_word(rows[before.start - 1]) == _first_word(between[-1])
    return after_gap or like_the_last


def _first_word(row: Row) -> str:
    return re.split(r"[\W\d]|(?<=..)_", "".join(row.filled[:1]))[0].lower()  # X_Value is one word.


def _without_settings(blocks: list[Block]) -> list[Block]:
    """A lone row, or a list of settings, above the first table is part of its preamble."""
    while len(blocks) > 1:
        settings, first, *others = blocks
        if len(settings.rows) > 1 and (is_keyed(blocks[-1].rows) or not is_keyed(settings.rows)):
            break
        if _first_word((settings.above or settings.rows)[-1]) == _first_word((first.above or first.rows)[-1]):
            break
        blocks = [replace(first, above=[*settings.above, *settings.rows, *first.above]), *others]
    return blocks


def _with_shared_header(blocks: list[Block]) -> list[Block]:
    if not blocks or blocks[0].header is None:
        return blocks
    width = len(blocks[0].rows[0].cells)
    alike = [each.header is None and len(each.rows[0].cells) == width for each in blocks]
    return [
        replace(each, shared=blocks[0].heading * shares) for each, shares in zip(blocks, alike, strict=True)
    ]


def are_runs(blocks: Sequence[Block]) -> bool:
    """Whether their titles say that they are runs of one experiment, and not, say, its channels."""
    headers = {tuple(block.header.filled) if block.header else () for block in blocks}
    titles = [block.title for block in blocks]
    words = {re.split(r"[\W\d_]", title)[0].lower() for title in titles}
    are_named = all(_RUN_WORD.match(title) for title in titles)
    if words == {"step"} and len({_first_value(block) for block in blocks}) > 1:
        return False  # The steps of a protocol, one after another.
    return len(blocks) > 1 and len(headers) == len(words) == 1 and are_named


def _first_value(block: Block) -> str:
    row = block.rows[0]
    return row.cells[row.are_values.index(True)].strip()


def labels_of(blocks: Sequence[Block]) -> list[str]:
    """The settings in their titles, or else the titles, or else their numbers: whichever tells them apart."""
    settings = [" ".join(f"{a}={b}" for a, b in _SETTING.findall(block.title)) for block in blocks]
    for labels in (settings, [block.title for block in blocks]):
        if all(labels) and len(set(labels)) == len(blocks) and max(map(len, labels)) <= 40:
            return labels
    return [str(number) for number in range(len(blocks))]


def with_settings(raw: RawTable, title: str, asked: frozenset[str]) -> RawTable:
    """With a column for each setting such as `R=1K` in the title that is asked for."""
    found = {name: value for name, value in _SETTING.findall(title) if name in asked - set(raw.headers)}
    texts = ["\n".join([_plain_number(value)] * len(raw)) for value in found.values()]
    return replace(raw, headers=[*raw.headers, *found], texts=[*raw.texts, *texts]) if found else raw


def _plain_number(text: str) -> str:
    match = re.fullmatch(rf"([-+]?[0-9.]+)({'|'.join(_PREFIXES)})", text)
    return f"{match[1]}e{_PREFIXES[match[2]]}" if match else text


def side_by_side(raw: RawTable) -> list[RawTable]:
    """The tables that empty columns part, or that each begin with their own times."""
    present = raw.present()
    headers = list(raw.headers)
    starts = {c for c in present if repeats_time(headers[present[0]], headers[c])}
    groups: list[list[int]] = []
    for column in present:
        if not groups or column in starts or column > groups[-1][-1] + 1:
            groups.append([])
        groups[-1].append(column)
        headers[column] = headers[present[0] if column in starts else column]
    tables = [replace(raw, headers=headers).of_columns(columns) for columns in groups if len(columns) > 1]
    return tables if len(tables) > 1 else [raw]
