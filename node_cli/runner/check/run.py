"""`node-check`: rehearse one step for the device, solve the start, check the gradient. It trains nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from node_cli.checks.availability import rehearsal_of
from node_cli.checks.excerpt import coverage, excerpt
from node_cli.checks.groups import Group, groups_of, listing
from node_cli.checks.probing import is_sound, tasks_on, with_method
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.rules.wrong_gradient import GradientCheck, explain_mismatches
from node_cli.checks.tensor_list import tensor_rows
from node_cli.config.job import Job
from node_cli.data.dataset import Dataset
from node_cli.diagnostic import BAD_INPUT, Code, Diagnostic, DiagnosticError
from node_cli.models.custom import in_mode
from node_cli.ode.method import DEFAULT_TOLERANCES
from node_cli.phases import phase
from node_cli.runner.build.assembly import Setup, build_model, load_dataset, member_findings, user_module
from node_cli.runner.build.auto_device import settle_device
from node_cli.runner.build.devices import (
    choose_placement,
    default_dtype,
    is_present,
    torch_settings,
)
from node_cli.runner.build.preparation import announce, note_device
from node_cli.runner.check.compiled import on_faithful_engine
from node_cli.runner.check.diagnose import check_solution, check_start, explain_stuck, report_inaccuracy
from node_cli.runner.check.one_step import at_start, begin_training, fresh_setup, real_step, rehearse_step
from node_cli.runner.check.speed import check_for_gpu
from node_cli.runner.findings import can_run, errors, logged, report
from node_cli.runner.session import Session
from node_cli.runner.train.refining import first_point, refine
from node_cli.runner.train.side_effects import seeded_globals
from node_cli.runs.result import Result
from node_cli.tensors import to_host
from node_cli.training.backend import Placement
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.simulation import simulate

_CPU = torch.device("cpu")
_EXCERPTS = ((150, 32), (3000, 1024))  # Solver steps of each trajectory, and trajectories.


def run(job: Job) -> Result:
    return Session(job).run(_check)


def _check(session: Session) -> None:
    read = settle_device(session)
    config, placement = session.config, _placement(session)
    kind = placement.device.type
    rehearsal = Rehearsal(kind) if can_run(session, rehearsal_of(kind)) else None
    note_device(session, placement, "cpu", rehearsed=kind != "cpu" and rehearsal is not None)
    session.stack.enter_context(torch_settings(config, placement))
    session.stack.enter_context(seeded_globals(config.seed))
    with rehearsal or nullcontext():
        module = user_module(config, session.job.module_path)
    # Outside the rehearsal: it is float64 on the CPU.
    dataset = read or load_dataset(config, module, session.job.module_path)
    session.read(dataset)
    session.report(member_findings(config, module, dataset))
    with phase("Rehearsing a step"):
        rehearsed = _finishes(session, lambda: _rehearse(session, rehearsal, module, dataset, placement))
    if rehearsed:
        if kind != "cpu" and is_present(kind) and not config.device.rehearse and not errors(session):
            _finishes(session, lambda: real_step(session, dataset))
        with phase("Examining the gradient and the solver"):
            _finishes(session, lambda: _examine_somewhere(session, dataset, placement))
    if rehearsal and kind != "cpu" and session.device["used"] == "cpu":
        session.say(f"This was a rehearsal, not a run on {kind}. diagnostics.md lists what it cannot see.")
    if found := errors(session):
        session.fail(*found)
    else:
        session.say("The check found no error.")


def _placement(session: Session) -> Placement:
    config = session.config
    if config.device.name == "mps" and config.dtype == "float64":
        message, fix = "mps has no float64.", "Use dtype=float32, or device=cpu."
        session.report([Diagnostic(Code.UNSUPPORTED_DTYPE, message, fix, key="dtype")])
        config = replace(config, dtype="float32")  # So that the other faults show in this pass too.
    return choose_placement(config, rehearsing=True)


def _rehearse(
    session: Session,
    rehearsal: Rehearsal | None,
    module: nn.Module | None,
    dataset: Dataset,
    placement: Placement,
) -> None:
    """If the rehearsal is skipped, only list the model's tensors, on the CPU."""
    if rehearsal:
        rehearse_step(session, rehearsal, module, dataset, placement)
    else:
        on_cpu = Placement(_CPU, placement.dtype)
        session.tensors = tensor_rows(build_model(session.config, dataset, module, on_cpu), dataset, on_cpu)


def _finishes(session: Session, part: Callable[[], None]) -> bool:
    """Run one part of the check. An exception becomes a finding, unless it is about bad input."""
    try:
        part()
    except Exception as error:
        if isinstance(error, DiagnosticError) and error.diagnostic.code in BAD_INPUT:
            raise
        report(session, [logged(session, error)])
        return False
    return True


def _examine_somewhere(session: Session, dataset: Dataset, placement: Placement) -> None:
    """Examine on the CPU, which has the native engine. If that raises, examine in a rehearsal."""
    try:
        _examine(session, dataset, Placement(_CPU, placement.dtype), nullcontext())
    except Exception as error:
        kind = placement.device.type
        if kind == "cpu" or isinstance(error, DiagnosticError) or not can_run(session, rehearsal_of(kind)):
            raise
        # The model may hard-code the requested device, which is no fault. Any other error is raised again.
        _examine(session, dataset, placement, Rehearsal(kind))


def _examine(
    session: Session, dataset: Dataset, placement: Placement, rules: AbstractContextManager[object]
) -> None:
    """Check the loss on all the data at the start, then the gradient, then the first training step."""
    with rules:
        setup = on_faithful_engine(session, at_start(session, fresh_setup(session, dataset, placement)))
        trainer = begin_training(setup)
        refined, inaccuracy = refine(session, setup, *first_point(setup, trainer))
        if refined is not setup:
            setup.variables.write(trainer.values)
            trainer = begin_training(setup := refined)
        if session.config.device.name == "cpu":
            announce(session, setup, "cpu")
        task, x = trainer.final_task, trainer.end_point()
        evaluation = task.gradient(x)
        if session.config.device.name == "cpu":
            report(session, setup.findings)
        if not is_sound(evaluation):
            return explain_stuck(session, setup, Stuck(task, x, evaluation))
        session.result.loss = evaluation.loss
        report(session, evaluation.findings)
        with in_mode(setup.model, training=bool(setup.model.own_loss)):
            dead = check_start(session, setup, trainer, detached="error")
        setup.variables.write(x)
        simulation = simulate(setup.model, dataset, setup.backend)
        check_solution(session, setup, x, simulation, trainer.stages[-1].segment)
        if inaccuracy and session.config.solver.rtol is not None:  # It was chosen, and has done no harm yet.
            inaccuracy = replace(inaccuracy, severity="advice")
        report_inaccuracy(session, inaccuracy)
        _check_gradient(session, setup, dead)
        if (device := session.config.device.name) != "cpu":
            check_for_gpu(session, setup, trainer, device)
        try:
            next(trainer.run(), None)
        except Stuck as stuck:
            explain_stuck(session, setup, stuck)
        return None


def _check_gradient(session: Session, setup: Setup, dead: list[Group]) -> None:
    """In float64, where finite differences are accurate, unless the model raises in that dtype."""
    if setup.backend.placement == Placement(_CPU, torch.float32):
        try:
            with default_dtype(torch.float64):
                wide = fresh_setup(session, setup.dataset, Placement(_CPU, torch.float64), like=setup)
                wide.model.load_state(setup.model.state())
                return _compare(session, wide.retuned(), dead)
        except RuntimeError as error:
            logged(session, error)
    return _compare(session, setup, dead)


def _compare(session: Session, setup: Setup, dead: list[Group]) -> None:
    if setup.model.own_loss:  # Its solves cannot be held to their steps, so their error is made small.
        finest = DEFAULT_TOLERANCES[setup.backend.placement.dtype][0] / 10
        setup = replace(setup, backend=with_method(setup.backend, rtol=finest, atol=finest / 100))
    names, model, start = {group.name for group in dead}, setup.model, to_host(setup.variables.read())
    everything = [group for group in groups_of(setup.variables) if group.positions.size]
    groups = [group for group in everything if group.name not in names]
    if not groups:
        return
    # A parameter may act only at an event, or late. Then more of the data is needed.
    for steps, trajectories in _EXCERPTS:
        part = excerpt(model, setup.dataset, setup.backend, steps, trajectories)
        check = GradientCheck(tasks := tasks_on(setup.tasks, setup.backend, part), start)
        if all(map(check.has_gradient, groups)):
            break
    verdict = check.against_differences([group for group in groups if check.has_gradient(group)])
    report(session, [explain_mismatches(tasks, verdict.wrong)] if verdict.wrong else check.against_backprop())
    if verdict.agreed:
        which = "all trained values" if len(verdict.agreed) == len(everything) else listing(verdict.agreed)
        where = coverage(part, setup.dataset)
        session.say(f"The gradient agrees with finite differences for {which}, on {where}.")
    if verdict.undecided:
        session.say(f"The loss is too rough for finite differences to judge {listing(verdict.undecided)}.")
    if without_effect := [group for group in groups if not check.has_gradient(group)]:
        session.say(f"Not compared, having no effect on those rows: {listing(without_effect)}.")
