"""One trajectory's rows as they were read, and their checks once they are all together."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from node_cli.data.dataset import TRAIN, Floats, Trajectory
from node_cli.data.reading import quoted
from node_cli.data.table.raw import Indices
from node_cli.data.table.roles import Request
from node_cli.diagnostic import bad_config, bad_data


@dataclass(frozen=True)
class Series:
    id: str
    who: str  # What messages call it.
    t: Floats
    columns: dict[str, Floats]
    file: str
    lines: Indices | None  # None if its rows come from several files.

    def take(self, rows: Indices) -> "Series":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(
            self, t=self.t[rows], columns=columns, lines=None if self.lines is None else self.lines[rows]
        )

    def line(self, row: int) -> int | None:
        return None if self.lines is None else int(self.lines[row])

    def merged(self, sources: Indices, shared: list[str]) -> "Series":
        """Rows of different sources become one if they agree in the time and in the shared columns.

        A source's second such row is a replicate, and joins the second of the others.
        """
        keys = pd.DataFrame(dict(enumerate([self.t + 0.0, *(self.columns[name] for name in shared)])))
        alike = keys.groupby(list(keys), dropna=False, sort=False).ngroup().to_numpy()
        turn = pd.Series(alike).groupby([alike, sources], sort=False).cumcount().to_numpy()
        places, _ = pd.factorize(alike * len(alike) + turn)
        merged = self.take(np.unique(places, return_index=True)[1].astype(np.int64))
        for name, values in self.columns.items():
            known = ~np.isnan(values)
            merged.columns[name][places[known]] = values[known]
        return merged

    def in_order(self) -> "Series":
        return self.take(np.argsort(self.t, kind="stable")) if (self.t[1:] < self.t[:-1]).any() else self


def trajectory_of(series: Series, request: Request) -> Trajectory:
    """`series` is in order of time, and the request has the names of the inputs and covariates."""
    config, count, columns = request.config, len(series.t), dict(series.columns)
    for column in (*(request.inputs or ()), *(request.covariates or ())):
        if column not in columns or np.isnan(columns[column]).all():
            message = f"Column {quoted(column)} has no value in {series.who}, and the equations need one."
            raise bad_data(message, "Fill in at least one.", series.file, series.line(0))
    covariates = {name: _constant(series, name) for name in request.covariates or ()}
    columns |= {name: np.full(count, value) for name, value in covariates.items()}
    for key, rows in (("skip", config.skip), ("estimate_start", request.estimate_start)):
        if rows >= count:
            message = f"Skipping {rows} samples leaves nothing of {series.who}, which has {count}."
            raise bad_config(f"{request.key}.{key}", message, "Skip fewer.")
    first = float(series.t[0]) if np.isfinite(series.t[0]) else 0.0
    start, split = first if config.start is None else float(config.start), np.full(count, TRAIN, np.int8)
    skip = max(config.skip, request.estimate_start)
    return Trajectory(series.id, start, series.t, split, columns, covariates, skip, series.file, series.lines)


def _constant(series: Series, name: str) -> float:
    values = series.columns[name]
    known = np.flatnonzero(~np.isnan(values))
    value = float(values[known[0]])
    if len(others := known[values[known] != value]):
        where = (
            f"at t = {series.t[known[0]]:g}" if series.lines is None else f"on line {series.line(known[0])}"
        )
        found = f"Column {quoted(name)} has '{values[others[0]]:.15g}'"
        message = f"{found}, but this covariate is {value!r} {where} of {series.who}."
        fix = "List a column that changes under dataset.inputs, or set dataset.trajectory to the id column."
        fix += " If ids begin again in each group, list both columns there, as in [Group, Mouse]."
        raise bad_data(message, fix, series.file, series.line(others[0]))
    return value
