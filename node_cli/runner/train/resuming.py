"""Resuming from a checkpoint: what must be unchanged, and what may differ."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from node_cli.config.resume import check_same_problem
from node_cli.config.stored import from_plain, to_plain
from node_cli.data.dataset import Dataset
from node_cli.data.tabulate import NO_FILE, fingerprint
from node_cli.diagnostic import BAD_INPUT, Code, Diagnostic, DiagnosticError, bad_config, bad_data
from node_cli.models.config import CustomConfig
from node_cli.models.custom import in_mode
from node_cli.runner.behaviour import ANOTHER_MODEL, departs_from, record_behaviour
from node_cli.runner.build.assembly import Setup, load_dataset
from node_cli.runner.findings import logged
from node_cli.runner.saved_model import PYTHON
from node_cli.runner.session import Session
from node_cli.runner.sources import edited_sources
from node_cli.runner.train.transfer import names_of
from node_cli.runs.checkpoint import Checkpoint, has_checkpoint, read_checkpoint
from node_cli.training.loop import Trainer
from node_cli.training.restoring import restore
from node_cli.training.tasks.factory import Tasks

_MOST_NAMES = 5


def identity(setup: Setup) -> dict[str, Any]:
    """The parts of a checkpoint that say which problem it belongs to."""
    return {
        "data": fingerprint(setup.dataset),
        "settings": _settings(setup),
        "names": names_of(setup),
        "config": to_plain(setup.config),
        "behaviour": record_behaviour(setup.model, setup.dataset, setup.backend.placement),
    }


def _settings(setup: Setup) -> dict[str, Any]:
    """The settings that decide the loss and its gradient at a given point, and `train.init_from`."""
    config = to_plain(setup.config)
    settings = {key: config[key] for key in ("loss", "solver", "sensitivity")}
    if not settings["loss"]["add"]:  # As in the checkpoints from before that key.
        del settings["loss"]["add"]
    settings |= {"dtype": str(setup.backend.placement.dtype), "init_from": setup.config.train.init_from}
    return json.loads(json.dumps(settings))  # type: ignore[no-any-return]


def find_checkpoint(session: Session) -> Checkpoint | None:
    """None if the run is to start at its beginning."""
    folder = session.job.folder
    if not session.job.resuming:
        return None
    if not has_checkpoint(folder):
        if session.earlier.completed:
            message = f"{folder} holds a finished run, but its checkpoints are gone."
            fix = "Restore its checkpoints folder, or train a new run."
            raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix))
        session.say("The run stopped before its first checkpoint, so it starts from its beginning.")
        return None
    checkpoint, findings = read_checkpoint(folder, "last")
    session.report(findings)
    if "config" in checkpoint:  # The folder's own config may have been edited.
        check_same_problem(from_plain(checkpoint["config"]), session.config)
    if session.earlier.completed:
        session.stack.enter_context(_keeping_results(session))
    session.result.steps = checkpoint["step"]
    session.began -= max(0.0, checkpoint["seconds"] - session.earlier.seconds)
    return checkpoint


@contextmanager
def _keeping_results(session: Session) -> Iterator[None]:
    """An error before the resume has saved anything becomes a refusal, which leaves the folder as it was."""
    try:
        yield
    except Exception as error:
        refused = isinstance(error, DiagnosticError) and error.diagnostic.code in BAD_INPUT
        if refused or not session.earlier.current:
            raise
        cause = logged(session, error)
        message = f"The finished run is left as it was, since it cannot be resumed: {cause.message}"
        raise DiagnosticError(replace(cause, code=Code.BAD_RUN, message=message)) from error


def restore_model(setup: Setup, checkpoint: Checkpoint, now: dict[str, Any]) -> None:
    """`now` is this job's identity."""
    _check_data(setup, checkpoint, now["data"])
    if now["settings"]["init_from"] not in (None, checkpoint["settings"]["init_from"]):
        fix = "Leave it out, or leave out `resume` to start a new run."
        raise bad_config("train.init_from", "A resumed run carries on from its own weights.", fix)
    before, after = (
        {name: (tuple(tensor.shape), name in names["trained"]) for name, tensor in state["tensors"].items()}
        for state, names in ((checkpoint["model"], checkpoint["names"]), (setup.model.state(), now["names"]))
    )
    if changed := [name for name in before | after if before.get(name) != after.get(name)]:
        message = f"The model's tensors are not those of the checkpoint: {_listing(changed)}."
        fix = "Undo the change to the model's code, or start a new run."
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix, key="model"))
    setup.model.load_state(checkpoint["model"])


def restore_trainer(session: Session, trainer: Trainer, checkpoint: Checkpoint, now: dict[str, Any]) -> None:
    if session.writes:  # Only that rank knows how the run ended. Its refusal ends the others too.
        _check_module(session, trainer.tasks, checkpoint)
    before, after = checkpoint["settings"], now["settings"]
    changed = [key for key in after if key != "init_from" and after[key] != before[key]]
    session.say(f"Resuming after step {checkpoint['step']}.")
    if changed:
        session.say(f"Changed since then: {', '.join(changed)}. Earlier losses may not be comparable.")
    notes = restore(trainer, checkpoint["trainer"], same_loss=not changed)
    if notes and trainer.out_of_steps():
        notes = [f"All {session.config.train.steps} steps are taken: raise train.steps to train further."]
    for note in notes:
        session.say(note)
    if trainer.effects is not None and trainer.at.step:
        # A module's first calls probe how to pass it the time, and draw extra random numbers. Make them now,
        # so that the next step draws what an uninterrupted run would.
        with in_mode(trainer.variables.model, training=True):
            trainer.optimizer.task.gradient(trainer.optimizer.x, trainer.minibatch())


def _check_module(session: Session, tasks: Tasks, checkpoint: Checkpoint) -> None:
    """Refuse a user's module that has changed. After a failure it may be mended, if its results stay."""
    run, record, failed = session.job.folder, checkpoint.get("behaviour"), session.earlier.failed
    if failed and not checkpoint["step"]:
        return  # Nothing was learned.
    edited, anew = _listing(list(map(str, edited_sources(session.job)))), f"train.init_from={run}"
    if edited and not (failed and (record or not (run / "predictions.csv").exists())):
        message = f"The model's code is not what the run was trained with. Changed or missing: {edited}."
        fix = f"Copy it back from {run / PYTHON}, or train the new code with {anew}"
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix, key="model"))
    if departs_from(record, tasks.variables.model, tasks.dataset, tasks.backend.placement):
        fix = f"Undo the change, or start a new run from these weights with {anew}"
        raise DiagnosticError(Diagnostic(Code.BAD_RUN, ANOTHER_MODEL, fix, key="model"))
    if edited:
        session.say(f"Edited since the run failed: {edited}.")


def _check_data(setup: Setup, checkpoint: Checkpoint, now: dict[str, str]) -> None:
    """Refuse data files that have changed.

    Generated data are not compared: the config fixes them, and they may round differently on another machine.
    """
    before, sigma = checkpoint["data"], checkpoint["settings"]["loss"]["sigma"]
    if before != now and sigma != setup.config.loss.sigma:
        now = fingerprint(_as_read_with(setup, sigma))
    changes = [
        f"{name} {'is new' if name not in before else 'has changed' if name in now else 'is missing'}"
        for name in before | now
        if name != NO_FILE and before.get(name) != now.get(name)
    ]
    if not changes and list(before) != list(now):
        changes = ["the files come in another order"]
    if changes:
        run = setup.config.resume or "RUN"
        fix = f"Put the data back, or start a new run from these weights with train.init_from={run}"
        raise bad_data(f"The data are not those that the run was trained on: {_listing(changes)}.", fix)


def _as_read_with(setup: Setup, sigma: dict[str, Any]) -> Dataset:
    """The dataset under another `loss.sigma`, whose expressions may add columns to those read."""
    config = replace(setup.config, loss=replace(setup.config.loss, sigma=sigma))
    return load_dataset(config, setup.model.module if isinstance(config.model, CustomConfig) else None)


def _listing(items: list[str]) -> str:
    more = f", and {len(items) - _MOST_NAMES} more" if len(items) > _MOST_NAMES else ""
    return ", ".join(items[:_MOST_NAMES]) + more
