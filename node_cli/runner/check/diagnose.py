"""The checks around a run: before its first step, when it is stuck, and after its last.

They run on every rank. The run's tasks sum over ranks, so all ranks must evaluate them in the same order.
Every other evaluation uses a single-rank backend.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from node_cli.checks.availability import REPLAY
from node_cli.checks.excerpt import some_items
from node_cli.checks.groups import Group, groups_of
from node_cli.checks.probing import is_sound, preserved, tasks_on, with_method
from node_cli.checks.rules import coarse_step, stiff
from node_cli.checks.rules.module_figures import broadcast_losses
from node_cli.checks.rules.no_gradient import (
    DeadCause,
    dead_groups,
    explain_dead,
    outdated,
    unpenalised,
    without_gradient,
)
from node_cli.checks.rules.penalty_gradient import cut_penalty
from node_cli.checks.rules.root_at_zero import root_findings
from node_cli.checks.rules.settings import tolerance_too_fine
from node_cli.checks.rules.untracked_jump import untracked_jumps
from node_cli.checks.rules.written_parameters import parameter_values, written_parameters
from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import Code, Diagnostic, FailedSolve, Severity
from node_cli.ode.solution import Status
from node_cli.runner.build.assembly import Setup
from node_cli.runner.check.speed import advise_before_training
from node_cli.runner.findings import can_run, report
from node_cli.runner.session import Session
from node_cli.runner.train.conclusion import Conclusion
from node_cli.tensors import to_host
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.review import StopReason
from node_cli.training.simulation import Simulation
from node_cli.training.stages import Stage
from node_cli.training.tasks.likelihood import LikelihoodFit
from node_cli.training.tasks.module import ModuleTask
from node_cli.training.tasks.solving import SolvingTask

_PROBED_BATCHES = 4


def before_training(session: Session, setup: Setup, trainer: Trainer) -> None:
    check_settings(session, setup, trainer.stages)
    advise_before_training(session, setup, trainer)
    check_start(session, setup, trainer, detached="warning")


def check_settings(session: Session, setup: Setup, stages: Sequence[Stage]) -> None:
    task = setup.tasks.get(TRAIN, stages[-1].scope)
    report(session, [tolerance_too_fine(task)])


def check_start(session: Session, setup: Setup, trainer: Trainer, detached: Severity) -> list[Group]:
    """Check for jumps, stiffness and values with no gradient, and return the groups that cannot learn.

    It costs one gradient unless that gradient shows a problem.
    """
    task, x, indices = trainer.optimizer.task, trainer.optimizer.x, trainer.minibatch()
    report(session, untracked_jumps(setup.tasks.timeline, setup.backend))
    if not setup.variables.size:
        return []
    with preserved(setup.model, setup.backend.placement):
        report(session, [cut_penalty(setup.model)])
    batch_size = trainer.stage.batch_size
    if setup.model.own_loss:  # The probes take many passes, so they get a few batches only.
        part = some_items(setup.model, setup.dataset, _PROBED_BATCHES)
        task, indices, batch_size = tasks_on(setup.tasks, with_method(setup.backend), part).get(), None, None
    with preserved(setup.model, setup.backend.placement):
        setup.variables.write(x)
        before = parameter_values(setup.model)
        with broadcast_losses() as broadcasts:
            evaluation = unpenalised(task).gradient(x, indices)
        report(session, [written_parameters(setup.model, before), *broadcasts])
        if evaluation.gradient is None or not is_sound(evaluation):
            return []  # Training may recover from that, and `explain_stuck` runs if it does not.
        if indices is None and setup.model.dynamics is not None:
            setup.variables.write(x)
            steps = evaluation.accepted + evaluation.rejected
            report(session, [stiff.when_slow(setup.tasks, setup.dataset.training(), steps)])
        suspects = without_gradient(groups_of(setup.variables), to_host(evaluation.gradient))
        dead: dict[Group, DeadCause] = {}
        if (
            suspects and not trainer.stage.squares
        ):  # Squares leave out the noise, so only the last task can tell.
            suspects = list(dead := dead_groups(task, to_host(x), batch_size, suspects))
        if suspects and (task.scope != (last := trainer.final_task).scope or trainer.stage.squares):
            # Short segments may all miss an event that whole trajectories meet.
            dead = dead_groups(last, to_host(last.start_from(trainer.values)), None, suspects)
        report(session, explain_dead(task, setup.dataset, dead, detached))
    return list(dead)


def explain_stuck(session: Session, setup: Setup, stuck: Stuck) -> None:
    with preserved(setup.model, setup.backend.placement):
        session.fail(*_reasons(session, setup, stuck))


def _reasons(session: Session, setup: Setup, stuck: Stuck) -> list[Diagnostic]:
    failure = stuck.evaluation.failure
    if isinstance(stuck.task, ModuleTask):
        return _module_reasons(session, stuck.task)
    if stuck.task.ranks.count > 1:  # The trajectory that failed may be another rank's.
        alone = tasks_on(setup.tasks, with_method(setup.backend)).get(TRAIN, stuck.task.scope)
        failure = alone.gradient(stuck.x, stuck.indices).failure
    if isinstance(stuck.task, LikelihoodFit) and (impossible := stuck.task.impossibility(stuck.x)):
        return [impossible]
    if failure and failure.cause in (
        FailedSolve(Status.EVENTS_PILED_UP),
        FailedSolve(Status.NO_STEADY_STATE),
    ):
        return [failure]
    if failure and failure.cause == FailedSolve(Status.STEP_BUDGET):
        return _spent_budget(setup, stuck, failure)
    if drifts := [each for each in stuck.evaluation.findings if each.code == Code.ADJOINT_DRIFT]:
        return [replace(drifts[0], severity="error")]
    if can_run(session, REPLAY) and (found := _replayed(session, setup, stuck, failure)):
        return [found]
    if not failure:
        fix = "Run node-check on this job, or shorten the data with dataset.rows, to find the operation."
        return [Diagnostic(Code.NON_FINITE, "The loss or its gradient is not finite.", fix)]
    setup.variables.write(stuck.x)
    unstable = None if setup.backend.method.adaptive else stiff.after_unstable_steps(setup.tasks, failure)
    return [failure, *filter(None, [unstable])]


def _module_reasons(session: Session, task: ModuleTask) -> list[Diagnostic]:
    """For its latest loss or gradient that was not finite."""
    from node_cli.checks.rules.module_replay import replay_batch

    own = (replay_batch(task) if can_run(session, REPLAY) else None, task.unsound and task.unsound.failure)
    found = (next(filter(None, each), None) for each in zip(*task.ranks.gather(own), strict=True))
    fix = (
        "Look in the module's loss(batch) for a NaN or an infinity. If the run diverged, lower optimizer.lr."
    )
    unknown = Diagnostic(Code.NON_FINITE, "The loss or its gradient is not finite.", fix, key="model")
    return [*filter(None, found)] or [unknown]


def _replayed(session: Session, setup: Setup, stuck: Stuck, failure: Diagnostic | None) -> Diagnostic | None:
    from node_cli.checks.rules import replay

    replayed = replay.replay(setup.tasks, stuck.task.scope, stuck.x, stuck.indices, failure)
    if not replayed.finished:
        session.say(f"The replay of the failing step was given up after {replay.SECONDS:g} s.")
    return replayed.finding


def _spent_budget(setup: Setup, stuck: Stuck, failure: Diagnostic) -> list[Diagnostic]:
    assert isinstance(stuck.task, SolvingTask)
    setup.variables.write(stuck.x)
    budget = setup.backend.method.budget(stuck.task.trajectories.schedule)
    if advice := stiff.after_spent_budget(setup.tasks, failure, budget):
        return [replace(failure, fix=advice.fix), advice]
    looser = "loosen solver.rtol" if setup.backend.method.adaptive else "lengthen solver.step"
    return [replace(failure, fix=f"Raise solver.max_steps above {budget}, or {looser}.")]


def after_training(
    session: Session, setup: Setup, trainer: Trainer, conclusion: Conclusion, inaccuracy: Diagnostic | None
) -> None:
    report(session, conclusion.findings)
    if refused := trainer.at.refused + trainer.optimizer.refused:
        points = "1 trial point was" if refused == 1 else f"{refused} trial points were"
        session.say(f"{points} refused, since the solve failed or the loss was not finite there.")
    if conclusion.stuck is None:
        if isinstance(conclusion.task, ModuleTask) and session.result.stop_reason == StopReason.FAILED_SOLVES:
            with preserved(setup.model, setup.backend.placement):
                reasons = _module_reasons(session, conclusion.task)
            report(session, (replace(each, severity="warning") for each in reasons))
        if trainer.at.failed_starts:  # One of the user's own, that is. `auto` expects some of its own to.
            failed = sum(math.isinf(each.loss) for each in trainer.finishes) + trainer.at.abandoned
            session.say(
                f"{failed} of {trainer.at.start + 1} starts failed, and the best of the rest is kept."
            )
        with preserved(setup.model, setup.backend.placement):
            for finding in (
                outdated(session.findings, conclusion.task, conclusion.x) if trainer.at.step else ()
            ):
                session.findings.remove(finding)
                session.say(f"{finding.tensor} has a gradient by now, so the warning about it is withdrawn.")
        check_solution(session, setup, conclusion.x, conclusion.simulation, trainer.stages[-1].segment)
        report_inaccuracy(session, inaccuracy)


def report_inaccuracy(session: Session, finding: Diagnostic | None) -> None:
    """After `check_solution`, since coarse-step says the same with a better fix."""
    if not any(each.code == Code.COARSE_STEP for each in session.findings):
        report(session, [finding])


def check_solution(
    session: Session, setup: Setup, x: Tensor, simulation: Simulation, segment: int | None
) -> None:
    """`simulation` is of the whole dataset at `x`."""
    solution = simulation.solution
    if solution is None:
        return
    with preserved(setup.model, setup.backend.placement):
        setup.variables.write(x)
        for finding in root_findings(simulation, setup.backend.placement):
            if finding.severity == "error":
                session.fail(finding)
            report(session, [finding])
        if coarse_step.applies(setup.tasks):
            report(session, [coarse_step.coarse_step(setup.tasks, simulation, segment)])
        elif not solution.failed and not any(each.code == Code.STIFF for each in session.findings):
            steps = float(np.sum(solution.counts[:, 1:]))
            report(session, [stiff.when_slow(setup.tasks, setup.dataset, steps)])
