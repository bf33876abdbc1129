"""What a run folder needs, beside its config and a checkpoint, to predict wherever it is moved."""

from __future__ import annotations

import json
import zipfile
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from node_cli.data.dataset import Dataset, Trajectory, Units
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.runs.files import replacing

if TYPE_CHECKING:
    from node_cli.runner.build.assembly import Setup

DATASET, PYTHON = Path("model", "dataset.npz"), Path("model", "python")
_FORMAT = 1


@dataclass(frozen=True)
class SavedModel:
    dataset: Dataset
    dtype: str  # What `dtype: auto` resolved to in training.
    engine: str  # What `engine: auto` resolved to.


def save_model(folder: Path, setup: Setup) -> None:
    dtype = str(setup.backend.placement.dtype).removeprefix("torch.")
    save = np.savez_compressed if setup.dataset.arrays else np.savez  # A matrix may be nearly all zeros.
    with replacing(folder / DATASET, durable=True) as file:
        save(file, **_arrays(SavedModel(setup.dataset, dtype, setup.backend.engine.name)))


def read_saved_model(folder: Path) -> SavedModel:
    path = folder / DATASET
    if not path.is_file():
        message = f"{folder} holds no trained model: it has no {DATASET}."
        raise _bad_run(
            message, "Name the folder of a run that node-train started to train, and copy it whole."
        )
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        header = json.loads(arrays["header"].tobytes())
        if header["format"] != _FORMAT:
            message = f"{path} has format {header['format']}, and this version reads format {_FORMAT}."
            raise _bad_run(message, "Upgrade node-train.")
        return SavedModel(_dataset(header, arrays), header["dtype"], header.get("engine", "auto"))
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        fix = f"Copy the run folder again, or write the file anew with: node-train resume={folder}"
        raise _bad_run(f"{path} is damaged: {error}.", fix) from error


def _bad_run(message: str, fix: str) -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix))


def _arrays(saved: SavedModel) -> dict[str, Any]:
    """Numbers as arrays, and names as JSON: neither needs pickle, and both come back exactly."""
    dataset, trajectories = saved.dataset, saved.dataset.trajectories
    header = {
        "format": _FORMAT,
        "dtype": saved.dtype,
        "engine": saved.engine,
        "columns": dataset.columns,
        "inputs": dataset.inputs,
        "hold": dataset.hold,
        "covariates": dataset.covariates,
        "image_shape": dataset.image_shape,
        "units": asdict(dataset.units),
        "arrays": list(dataset.arrays),
        "trajectories": [
            {"id": each.id, "start": float(each.start), "skip": each.skip, "covariates": each.covariates}
            for each in trajectories
        ],
    }
    return {
        "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
        "offsets": np.cumsum([0, *map(len, trajectories)]),
        "t": np.concatenate([each.t for each in trajectories]),
        "split": np.concatenate([each.split for each in trajectories]),
        "values": np.array([dataset.stacked(name) for name in dataset.columns], np.float64),
        **{f"array_{i}": values for i, values in enumerate(dataset.arrays.values())},
    }


def _dataset(header: dict[str, Any], arrays: dict[str, Any]) -> Dataset:
    columns = dict(zip(header["columns"], arrays["values"], strict=True))
    trajectories = [
        Trajectory(
            t=arrays["t"][first:end],
            split=arrays["split"][first:end],
            columns={name: values[first:end] for name, values in columns.items()},
            **fields,
        )
        for fields, (first, end) in zip(header["trajectories"], pairwise(arrays["offsets"]), strict=True)
    ]
    shape = header["image_shape"] and tuple(header["image_shape"])
    files = {text: arrays[f"array_{i}"] for i, text in enumerate(header.get("arrays", []))}
    inputs, covariates = tuple(header["inputs"]), tuple(header["covariates"])
    units = Units(**header.get("units", {"recorded": False}))
    return Dataset(trajectories, inputs, header["hold"], covariates, (), shape, arrays=files, units=units)
