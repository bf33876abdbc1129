"""The jobs of a sweep as an ensemble: their median, and their quantiles as its band."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.runner.inference.bands import with_bands
from node_cli.runner.inference.prediction import Prediction
from node_cli.runner.tables import LEADING
from node_cli.runs.folder import SETTINGS

_ROW = ["trajectory", "t", "replicate"]


def is_sweep(folder: Path) -> bool:
    return not (folder / SETTINGS / "config.yaml").is_file() and bool(_jobs(folder))


def _jobs(folder: Path) -> list[Path]:
    found = [each.parent for each in folder.glob(f"*/{SETTINGS}")]
    return sorted(found, key=lambda job: (len(job.name), job.name))


def members(folder: Path) -> tuple[list[Path], list[str]]:
    """The jobs that completed, and notes. One that is in doubt would bend the band, unless most are."""
    results = {}
    for job in _jobs(folder):
        with suppress(OSError, ValueError):
            results[job] = json.loads((job / "result.json").read_bytes())
    completed = [job for job, result in results.items() if result["status"] == "completed"]
    sound = [job for job in completed if not results[job].get("doubts")]
    chosen = sound if len(sound) > max(1, len(completed) / 2) else completed
    if len(chosen) < 2:
        message = f"An ensemble needs two completed jobs, and {folder} has {len(chosen)}."
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, "Sweep over seed, or name one job's folder."))
    left_out, doubtful = (
        [job.name for job in some if job not in others]
        for some, others in ((_jobs(folder), chosen), (chosen, sound))
    )
    notes = [f"Left out, as unfinished or in doubt: the jobs {', '.join(left_out)}."] * bool(left_out)
    return chosen, notes + [f"These jobs of the ensemble are in doubt: {', '.join(doubtful)}."] * bool(
        doubtful
    )


def combined(predictions: Sequence[Prediction], level: float) -> Prediction:
    """On the rows and columns that all members have. Events and outcomes are those of the first."""
    first, tables = predictions[0], [_by_row(each.table) for each in predictions]
    names = [name for name in first.table.columns[len(LEADING) :] if all(name in each for each in tables)]
    shared = np.logical_and.reduce([tables[0].index.isin(each.index) for each in tables])
    if not shared.any() or not names:
        message = "The sweep's jobs predict different things, so they are no ensemble."
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, "Give all the same rows with --data."))
    values = np.stack([each.loc[tables[0].index[shared], names].to_numpy(float) for each in tables])
    leading = first.table.loc[shared, list(LEADING)].reset_index(drop=True)
    middle, low, high = (
        pd.concat([leading, pd.DataFrame(each, columns=names)], axis=1)
        for each in np.quantile(values, [0.5, (1 - level) / 2, (1 + level) / 2], axis=0)
    )
    notes = [*first.notes, _what_it_means(len(tables), level)]
    notes += [f"{(~shared).sum():,} rows that some members lack are left out."] * (not shared.all())
    failure = next((each.failure for each in predictions if each.failure), None)
    return replace(first, table=with_bands(middle, low, high), notes=tuple(notes), failure=failure)


def _by_row(table: pd.DataFrame) -> pd.DataFrame:
    keys = table["trajectory"], table["t"], table.groupby(["trajectory", "t"]).cumcount()
    return table.set_index(pd.MultiIndex.from_arrays(keys, names=_ROW))


def _what_it_means(count: int, level: float) -> str:
    needed = math.ceil(2 / (1 - level) - 1e-9)
    few = f" With fewer than {needed} it is little more than their range." * (count < needed)
    return f"This is the median of {count} jobs. The band shows how they differ, which is no confidence.{few}"
