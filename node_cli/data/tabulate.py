"""A dataset as one table, and as hashes that tell whether it has changed."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from node_cli.data.dataset import CENSORING_MARKS, SPLITS, Dataset, Trajectory, censoring_column

NO_FILE = "dataset"


def to_frame(dataset: Dataset) -> pd.DataFrame:
    """The form of data.csv. The measured columns come first, then inputs, then covariates."""
    trajectories = dataset.trajectories
    ids = np.array([trajectory.id for trajectory in trajectories], dtype=object)
    splits = np.concatenate([trajectory.split for trajectory in trajectories])
    rows = {
        "trajectory": np.repeat(ids, [len(trajectory) for trajectory in trajectories]),
        "split": np.array(SPLITS, dtype=object)[splits],
        "t": np.concatenate([trajectory.t for trajectory in trajectories]),
    }
    names = (*dataset.measured, *dataset.inputs, *dataset.covariates)
    values = {name: _cells(dataset, name) for name in names}
    # Joined rather than merged, so that a column of the user's called `split` replaces nothing.
    return pd.concat([pd.DataFrame(rows), pd.DataFrame(values)], axis=1)


def _cells(dataset: Dataset, name: str) -> NDArray[Any]:
    values = dataset.stacked(name)
    if (column := censoring_column(name)) in dataset.trajectories[0].columns:
        signs = {code: sign for sign, code in CENSORING_MARKS.items()}
        cells = zip(values.tolist(), dataset.stacked(column).tolist(), strict=True)
        return np.array(["" if np.isnan(v) else f"{signs.get(mark, '')}{v!r}" for v, mark in cells], object)
    if name not in dataset.levels:
        return values
    return np.array([*dataset.levels[name], ""], object)[np.nan_to_num(values, nan=-1).astype(np.int64)]


def fingerprint(dataset: Dataset) -> dict[str, str]:
    """A hash of the parsed values for each file name; data from no file is under "dataset"."""
    digests: dict[str, hashlib._Hash] = {}
    for trajectory in dataset.trajectories:
        name = Path(trajectory.file).name if trajectory.file else NO_FILE
        digests.setdefault(name, hashlib.sha256()).update(_digest(trajectory))
    for items in dataset.items.values():
        digests[items.key + ".items"] = hashlib.sha256(items.digest)
    for text, values in dataset.arrays.items():
        digests.setdefault(Path(text).name, hashlib.sha256()).update(values.astype("<f8").tobytes())
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _digest(trajectory: Trajectory) -> bytes:
    names = sorted(trajectory.columns)
    head = [trajectory.id, float(trajectory.start), trajectory.skip, len(trajectory), names]
    digest = hashlib.sha256(json.dumps(head).encode())
    digest.update(trajectory.split.tobytes())
    for values in (trajectory.t, *(trajectory.columns[name] for name in names)):
        # Equal values must have equal bytes: one NaN, one zero, one byte order.
        digest.update(np.where(np.isnan(values), np.nan, values + 0.0).astype("<f8").tobytes())
    return digest.digest()
