"""`node-export`: from a run folder to a folder that works without this package."""

from pathlib import Path

from node_cli.diagnostic import bad_config
from node_cli.export.c_format import c_files
from node_cli.export.subject import Subject
from node_cli.export.torch_format import torch_files
from node_cli.runner.build.devices import torch_settings
from node_cli.runner.inference.destinations import refuse_run_files
from node_cli.runner.inference.grid import usual_gap
from node_cli.runner.saved_model import PYTHON
from node_cli.runner.tables import column_positions
from node_cli.runner.trained import TrainedModel
from node_cli.runs.files import write_bytes


def export(trained: TrainedModel, form: str, out: Path, without_events: bool, overwrite: bool) -> list[str]:
    """Writes nothing unless it can write everything. Returns what the user should know of the result."""
    subject, remarks = _subject(trained), list[str]()
    with torch_settings(trained.config, trained.placement):
        files, remarks = (c_files(subject), remarks) if form == "c" else torch_files(subject, without_events)
    contents = {out / name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    if out.exists() and not out.is_dir():
        raise bad_config("--out", f"{out} is a file.", "Name a folder.")
    for path, content in contents.items():
        refuse_run_files(path, "--out")
        if path.is_file() and not overwrite and path.read_bytes() != content:
            raise bad_config("--out", f"{path} already exists.", "Name a new folder, or add --overwrite.")
    for path, content in contents.items():
        write_bytes(path, content)
    return remarks


def _subject(trained: TrainedModel) -> Subject:
    trajectories = trained.dataset.trajectories
    usual = usual_gap(trajectories) or 0.0
    return Subject(
        trained.config,
        trained.model,
        trained.dataset,
        trained.placement,
        trained.bounded_method,
        column_positions(trained.model),
        [usual_gap([each]) or usual for each in trajectories],
        trained.folder / PYTHON,
    )
