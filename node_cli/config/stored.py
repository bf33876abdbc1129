"""The .hydra/ folder of a run: its config, its overrides and Hydra's settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from node_cli.config import hints, yaml_text
from node_cli.config.build import build_config
from node_cli.config.job import Job
from node_cli.config.schema import Config
from node_cli.config.tree import Tree
from node_cli.config.yaml_text import Document
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.runs.files import replacing
from node_cli.runs.folder import SETTINGS

CONFIG, JOB, HYDRA, OVERRIDES = "config.yaml", "job.yaml", "hydra.yaml", "overrides.yaml"


def to_plain(config: Config) -> dict[str, Any]:
    """The config as mappings, lists and scalars, in the form that a config file has."""
    data: dict[str, Any] = hints.plain(config)
    return data


def from_plain(data: Mapping[str, Any]) -> Config:
    return build_config(data)


def read_config(folder: str | Path) -> Config:
    document = read_document(Path(folder))
    try:
        return from_plain(document.data)
    except DiagnosticError as error:
        raise Tree(places=document.places).locate(error) from None


def read_job(folder: str | Path) -> Job:
    """The job as it was last started in this folder. It does not claim the folder."""
    config, path = read_config(folder), Path(folder, SETTINGS, JOB)
    data = yaml_text.read(path).data if path.is_file() else {}
    places = {str(key): (file, line) for key, (file, line) in data.get("places", {}).items()}
    modules = tuple(map(Path, data.get("module_path", [])))
    return Job(config, Path(folder).resolve(), modules, places, name=str(data.get("name", "")))


def read_overrides(folder: Path) -> list[str]:
    path = folder / SETTINGS / OVERRIDES
    return list(yaml.safe_load(path.read_bytes()) or []) if path.is_file() else []


def read_document(folder: Path) -> Document:
    path = folder / SETTINGS / CONFIG
    if not path.is_file():
        reason = f"it has no {SETTINGS}/{CONFIG}" if folder.exists() else "it does not exist"
        fix = "Name the folder that node-train printed; in a sweep, that of one job."
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, f"{folder} is not a run folder: {reason}.", fix))
    document = yaml_text.read(path)
    if isinstance(train := document.data.get("train"), dict):
        train.setdefault("estimate_start", False)  # A run from before that key took first samples as exact.
    dataset = document.data.get("dataset")
    if isinstance(dataset, dict) and dataset.get("kind") == "table" and "block" not in dataset:
        dataset["from_first_row"] = True  # A run from before `block` read all of h:mm:ss as times of day.
    return document


def write_job(job: Job, hydra: Mapping[str, Any], overrides: Sequence[str]) -> None:
    """config.yaml is written last, so a folder that has it has the other files and can be resumed."""
    places = {key: list(place) for key, place in job.places.items()}
    files = {
        JOB: {"module_path": [str(folder) for folder in job.module_path], "places": places, "name": job.name},
        HYDRA: {"hydra": hydra},
        OVERRIDES: list(overrides),
        CONFIG: to_plain(job.config),
    }
    for name, data in files.items():
        with replacing(job.folder / SETTINGS / name, durable=True) as file:
            file.write(yaml_text.dump(data).encode())
