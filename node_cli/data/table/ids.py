"""Trajectories' ids: as the user wrote them, unique, and sorted independently of the rows' order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from node_cli.data.compressed import inner_path
from node_cli.data.dataset import Floats, Trajectory
from node_cli.data.reading import quoted
from node_cli.data.table.files import natural_order
from node_cli.data.table.numbers import Mask
from node_cli.data.table.raw import Indices, RawTable

Ids = NDArray[np.object_]
ONLY_ID = "0"
_NUMBER = re.compile(r"[+-]?\d{1,15}(?:[.,]\d+)?(?:[eE][+-]\d{1,3})?", re.ASCII)


def id_cells(raw: RawTable, column: int, groups: Sequence[int] = ()) -> list[str]:
    """If each id is written once in its group, it holds for the empty cells right under it, as if merged."""
    cells = raw.labels(column)
    if column in raw.merged or "" not in cells:
        return cells
    within = id_parts(raw, groups)
    # Where time runs along the rows, a row's label recurs at each of its times.
    places = range(len(raw)) if column in raw.cell_lines else raw.lines.tolist()
    written = {place: (group, cell) for place, group, cell in zip(places, within, cells, strict=True) if cell}
    if len(set(written.values())) == len(written):
        for row in (np.flatnonzero(np.diff(raw.lines) <= 1) + 1).tolist():
            cells[row] = cells[row] or (cells[row - 1] if within[row] == within[row - 1] else "")
    return cells


def id_parts(raw: RawTable, columns: Sequence[int]) -> list[tuple[str, ...]]:
    """For each row."""
    parts = [id_cells(raw, column, columns[:place]) for place, column in enumerate(columns)]
    return [*zip(*parts, strict=True)] if parts else [()] * len(raw)


def group_rows(
    raw: RawTable, columns: list[int], rows: Indices, times: Floats | None, notes: list[str]
) -> dict[str, Indices]:
    """The given rows by id, each in file order. The parts of an id are joined as in `Drug/1`."""
    if not columns:
        return {ONLY_ID: rows}
    names, filled = _last_part(raw, columns, rows, notes)
    for count in reversed(range(1, len(columns))):
        names = _last_part(raw, columns[:count], rows, notes)[0] + "/" + names
    if filled.any() and times is not None and columns[-1] not in raw.merged:  # An id may have been left out.
        lost = filled & (_turns_back(times[rows], filled) | _leaps(times[rows], names))
        _refuse_lost(raw, columns[-1], rows[lost])
    codes, ids = pd.factorize(names)
    parts = np.split(rows[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(ids, parts, strict=True))


def _last_part(raw: RawTable, columns: list[int], rows: Indices, notes: list[str]) -> tuple[Ids, Mask]:
    """Of each row's id, and where it was filled in."""
    *groups, column = columns
    cells = np.array(id_cells(raw, column, groups), dtype=object)[rows]
    _refuse_lost(raw, column, rows[cells == ""])
    if (filled := cells != np.array(raw.cells(column), dtype=object)[rows]).any():
        notes.append(f"an empty cell of {quoted(raw.title(column))} has the id above it")
    codes, written = pd.factorize(cells)
    return np.array(plain_ids(list(written)), dtype=object)[codes], filled


def _refuse_lost(raw: RawTable, column: int, rows: Indices) -> None:
    if len(rows):
        fix = (
            "Give every row its trajectory's id. If ids begin again in each group, list both: [Group, Mouse]."
        )
        raise raw.bad_cell(int(rows[0]), column, "so this row belongs to no trajectory", fix)


def _turns_back(times: Floats, among: Mask) -> Mask:
    """The rows that step against most of those that are marked."""
    rises, falls = (np.append(False, order(times[1:], times[:-1])) for order in (np.greater, np.less))
    return falls if falls[among].sum() <= rises[among].sum() else rises


def _leaps(times: Floats, ids: Ids) -> Mask:
    """Steps that are longer than every other trajectory, as between the dates of two subjects."""
    by_id = pd.Series(np.where(np.isinf(times), np.nan, times)).groupby(ids)
    steps, spans = by_id.diff().abs().to_numpy(), by_id.max() - by_id.min()
    second, start_apart = spans.nlargest(2).iloc[-1], by_id.first().nunique() > 1
    return np.asarray((steps > second) & (second > 0) & start_apart)


def name_by_table(groups: dict[str, list[Trajectory]], has_ids: bool) -> list[Trajectory]:
    """The trajectories of all tables in order, named after their tables' labels where they need it."""
    trajectories = [one for group in groups.values() for one in group]
    if len(groups) > 1 and (not has_ids or len({one.id for one in trajectories}) < len(trajectories)):
        trajectories = [
            replace(one, id=f"{label}/{one.id}" if has_ids else label)
            for label, group in groups.items()
            for one in group
        ]
    if all(_NUMBER.fullmatch(one.id) for one in trajectories):
        return sorted(trajectories, key=lambda one: (_value(one.id), one.id))
    return sorted(trajectories, key=lambda one: natural_order(one.id))


def set_apart(test: list[Trajectory], training: list[Trajectory]) -> list[Trajectory]:
    taken = {one.id for one in training}
    while any(one.id in taken for one in test):
        test = [replace(one, id=f"test-{one.id}") for one in test]
    return test


def plain_ids(written: list[str]) -> list[str]:
    """Ids written as 1.0 or 1E+00 become 1, but 007 and 1.10 stay as they are."""
    if not all(map(_NUMBER.fullmatch, written)) or any(
        re.fullmatch(r"[1-9]\d*,\d{3}", one) for one in written
    ):
        return written
    if all(_value(one).is_integer() for one in written):
        return [one if one.isdigit() else str(int(_value(one))) for one in written]
    return [one.replace(",", ".") for one in written]


def _value(number: str) -> float:
    return float(number.replace(",", "."))


def table_labels(tables: Sequence[RawTable]) -> list[str]:
    files = _file_labels(list(dict.fromkeys(raw.file for raw in tables)))
    if len(files) == 1:
        return [raw.label or files[raw.file] for raw in tables]
    return [files[raw.file] + f"/{raw.label}" * bool(raw.label) for raw in tables]


def _file_labels(files: list[str]) -> dict[str, str]:
    """The shortest of the stem, the name and the last parts of the path that tells all of them apart."""
    paths = [Path(file) for file in files]
    labels, depth = [inner_path(file).stem for file in files], 0
    while len(set(labels)) < len(labels):
        depth += 1
        labels = [Path(*path.parts[-depth:]).as_posix() for path in paths]
    return dict(zip(files, labels, strict=True))
