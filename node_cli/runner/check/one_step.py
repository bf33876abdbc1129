"""One complete training step on the beginning of the data, in a rehearsal or on the real device."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from node_cli.checks.availability import LAUNCHES, why_skipped
from node_cli.checks.excerpt import coverage, excerpt
from node_cli.checks.groups import is_users_module
from node_cli.checks.probing import tasks_on
from node_cli.checks.rehearsal.first_call import FirstCall
from node_cli.checks.rehearsal.inventory import misplaced, unconfirmed
from node_cli.checks.rehearsal.launches import LaunchCounter
from node_cli.checks.rehearsal.module_call import solves_for_checks
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.tensor_list import tensor_rows
from node_cli.data.dataset import Dataset
from node_cli.engines.registry import capabilities_of
from node_cli.models.custom import in_mode
from node_cli.runner.build.assembly import Setup, assemble, build_model, user_module
from node_cli.runner.build.devices import choose_placement, current_device
from node_cli.runner.build.preparation import announce, note_device
from node_cli.runner.check.diagnose import check_settings
from node_cli.runner.check.speed import solver_steps
from node_cli.runner.findings import report
from node_cli.runner.session import Session
from node_cli.runner.train.transfer import take_weights
from node_cli.runs.checkpoint import read_checkpoint, write_checkpoints
from node_cli.training.backend import Placement, Ranks
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.plan import plan
from node_cli.training.planner import Planner
from node_cli.training.restoring import restore
from node_cli.training.tasks.task import Task

_STEPS, _TRAJECTORIES = 24, 32  # Further solver steps and trajectories would repeat the same operations.


def fresh_setup(session: Session, dataset: Dataset, placement: Placement, like: Setup | None = None) -> Setup:
    """Imports the user's file again, so that nothing is left of an earlier device or dtype."""
    config = session.config
    if like is not None:  # The default tolerances follow the dtype.
        method = like.backend.method
        config = replace(
            config,
            solver=replace(
                config.solver, rtol=method.rtol, atol=method.atols(len(like.model.states)).tolist()
            ),
        )
    torch.manual_seed(config.seed)
    model = build_model(config, dataset, user_module(config, session.job.module_path), placement)
    return assemble(config, dataset, model, placement, Ranks())


def at_start(session: Session, setup: Setup) -> Setup:
    """With the scales and the values that training would begin from."""
    setup.calibrate()
    if setup.config.train.init_from:
        take_weights(session, setup, setup.config.train.init_from)
    return setup.retuned()


def begin_training(setup: Setup) -> Trainer:
    config = setup.config
    planner = plan(config.optimizer, config.train, setup.tasks, config.seed)
    train = replace(config.train, steps=None, starts=1)
    return Trainer(
        Planner(setup.tasks, list(planner.outline)), train, config.seed, config.optimizer.name == "auto"
    )


def rehearse_step(
    session: Session, rehearsal: Rehearsal, module: nn.Module | None, dataset: Dataset, placement: Placement
) -> None:
    """If the model raises, the findings until then are still reported, with those of the static check."""
    config, kind, suspected = session.config, placement.device.type, []
    # Compiled code has no operations to watch.
    if kind != "mps" and capabilities_of(config.engine).compiled and not dataset.items:
        config = replace(config, engine="torch")
    try:
        with rehearsal:
            model = build_model(config, dataset, module, placement)
            session.tensors = tensor_rows(model, dataset, placement)
            suspected = misplaced(model.module, placement.device, placement.dtype)
            if is_users_module(model):
                call = FirstCall(model, dataset, placement)
                call.derivatives()
                call.along_data()
            setup = assemble(config, dataset, model, placement, Ranks())
            if kind != "cpu":
                announce(session, setup, f"a rehearsal of {kind}")
            with solves_for_checks(model):
                part = _take_step(session, setup)
    finally:
        session.report(rehearsal.findings)
        report(session, unconfirmed(suspected, rehearsal.findings))
    session.say(f"Took one step under the rules of {kind}, on {part}.")


def real_step(session: Session, dataset: Dataset) -> None:
    placement = choose_placement(session.config, rehearsing=False)
    note_device(session, placement, placement.device.type, rehearsed=True)
    with current_device(placement):
        part = _take_step(session, fresh_setup(session, dataset, placement))
    session.say(f"Took one step on {placement.device} itself, on {part}.")


def _take_step(session: Session, whole: Setup) -> str:
    """Take a step of each kind of stage planned for the whole data. Returns the data covered, in words."""
    config, part = whole.config, excerpt(whole.model, whole.dataset, whole.backend, _STEPS, _TRAJECTORIES)
    whole.calibrate(part)
    whole = whole.retuned()
    stages, tasks = (
        plan(config.optimizer, config.train, whole.tasks, config.seed).outline,
        tasks_on(whole.tasks, whole.backend, part),
    )
    check_settings(session, whole, stages)
    kinds = {(stage.optimizer, bool(stage.segment)): stage for stage in reversed(stages)}
    for stage in kinds.values():
        trainer = Trainer(Planner(tasks, [replace(stage, warm_up=False)]), config.train, config.seed, False)
        with suppress(Stuck):  # The later check on all the data reports that.
            if whole.variables.size:
                with in_mode(whole.model, training=bool(whole.model.own_loss)):
                    trainer.step()
            # A Levenberg-Marquardt step runs no backward pass, but the end of its run does.
            _count_launches(session, tasks.get(), trainer.values)
        _save_and_load(whole, trainer)
    return coverage(part, whole.dataset)


def _count_launches(session: Session, task: Task, x: torch.Tensor) -> None:
    """Takes a gradient. Only the torch engine's launches on a GPU are worth counting."""
    if (
        task.backend.placement.device.type == "cpu"
        or task.backend.engine.capabilities.compiled
        or why_skipped(LAUNCHES)
    ):
        task.gradient(x)
        return
    with LaunchCounter() as counter:
        evaluation = task.gradient(x)
    session.launches_a_solver_step = counter.launches / solver_steps(evaluation, task.units)


def _save_and_load(setup: Setup, trainer: Trainer) -> None:
    state = setup.model.state()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoints(Path(folder), {"step": trainer.at.step, "trainer": trainer.state()}, state, state)
        checkpoint, _ = read_checkpoint(Path(folder), "last")
    setup.model.load_state(checkpoint["model"])
    restore(trainer, checkpoint["trainer"])
