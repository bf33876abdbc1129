"""`node-export`: from a run folder to a folder that works without this package."""

from dataclasses import replace
from pathlib import Path

from node_cli.checks.rules.compiled_code import departures
from node_cli.diagnostic import bad_config
from node_cli.engines.native.engine import NativeEngine
from node_cli.export.c_format import c_files
from node_cli.export.subject import Subject, cannot_export
from node_cli.export.torch_format import torch_files
from node_cli.ode.method import Sensitivity
from node_cli.phases import phase
from node_cli.runner.build.devices import torch_settings
from node_cli.runner.inference.destinations import refuse_run_files
from node_cli.runner.inference.grid import usual_gap, without_rests
from node_cli.runner.saved_model import PYTHON
from node_cli.runner.tables import column_positions
from node_cli.runner.trained import TrainedModel
from node_cli.runs.files import write_bytes
from node_cli.training.backend import Backend
from node_cli.training.simulation import simulate, simulation_problem
from node_cli.training.timeline import Timeline


@phase("Exporting")
def export(trained: TrainedModel, form: str, out: Path, without_events: bool, overwrite: bool) -> list[str]:
    """Writes nothing unless it can write everything. Returns what the user should know of the result."""
    if trained.model.dynamics is not None and trained.model.dynamics.steady_start is not None:
        message = "The model starts from `model.steady_state`, and exported code cannot find a steady state."
        raise cannot_export(message, "Use node-predict, or node_cli.load in Python.")
    if any(each.begin < each.start for each in trained.dataset.trajectories):
        message = "The data have rows before `dataset.start`, and exported code only solves forward."
        raise cannot_export(message, "Use node-predict, or node_cli.load in Python.")
    subject, remarks = _subject(trained), list[str]()
    with torch_settings(trained.config, trained.placement):
        if form == "c":
            _check_compiled(trained)
        files, remarks = (c_files(subject), remarks) if form == "c" else torch_files(subject, without_events)
    if any(each.t[-1] > each.end for each in trained.dataset.trajectories):
        remarks = [*remarks, "The rows at t = inf are left out: exported code cannot find a steady state."]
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


def _check_compiled(trained: TrainedModel) -> None:
    """Compare compiled code with the model along the run's trajectories, if this machine can compile it."""
    if trained.model.dynamics is None:
        return
    backend = Backend(
        trained.placement, NativeEngine(), replace(trained.method, sensitivity=Sensitivity.BACKPROP)
    )
    problem = simulation_problem(Timeline(trained.model, trained.dataset), trained.placement)
    if backend.engine.refusals(problem, backend.method):
        return
    for found in departures(simulate(trained.model, trained.dataset, backend), backend):
        place = (found.file, found.line or 0) if found.file else None
        raise cannot_export(f"There is no C for it, as {found.message}.", "Use --format torch.", place)


def _subject(trained: TrainedModel) -> Subject:
    trajectories = list(map(without_rests, trained.dataset.trajectories))
    usual = usual_gap(trajectories) or 0.0
    return Subject(
        trained.config,
        trained.model,
        replace(trained.dataset, trajectories=trajectories),
        trained.placement,
        trained.bounded_method,
        column_positions(trained.model),
        [usual_gap([each]) or usual for each in trajectories],
        trained.folder / PYTHON,
    )
