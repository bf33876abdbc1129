"""The fine solve at the start and the end of training, and what solver=auto does about it."""

from dataclasses import replace

from torch import Tensor

from node_cli.checks.fine_solve import applies, reads_time
from node_cli.checks.probing import preserved, with_method
from node_cli.checks.rules.inaccurate_solve import examine
from node_cli.checks.rules.rough_derivative import rough_derivative
from node_cli.diagnostic import Diagnostic
from node_cli.phases import phase
from node_cli.runner.build.assembly import Setup
from node_cli.runner.session import Session
from node_cli.training.loop import Trainer
from node_cli.training.review import Review
from node_cli.training.simulation import simulate
from node_cli.training.tasks.task import Task


def refine(
    session: Session, setup: Setup, task: Task, x: Tensor, may_tighten: bool = True, end: Review | None = None
) -> tuple[Setup, Diagnostic | None]:
    """A new setup if solver=auto has had to tighten; else the same one, with any finding.

    At the `end` of training, the standard errors are checked too.
    """
    with preserved(setup.model, setup.backend.placement), phase("Comparing with a finer solve"):
        finding, cure = examine(setup.tasks, task, x) or (None, None)
        if finding is None and end is not None:
            finding, cure = rough_derivative(setup.tasks, end) or (None, None)
    if cure is None or not (may_tighten and setup.backend.method.automatic):
        return setup, finding
    session.save_now()  # Or a signal could save the new settings beside a stage that converged by the old.
    accuracy = setup.model.accuracy
    setup.model.accuracy = replace(accuracy, refinement=accuracy.refinement.then(cure))
    setup = setup.retuned()
    method = setup.backend.method
    steps = f", in steps of at most {method.max_step:.3g}" * (method.max_step < float("inf"))
    session.say(f"A finer solve gave other results, so solver=auto goes on at rtol {method.rtol:.2g}{steps}.")
    return setup, None


def first_point(setup: Setup, trainer: Trainer) -> tuple[Task, Tensor]:
    """Where to check before training. Steps on short segments may meet a pulse that whole solves miss."""
    with preserved(setup.model, setup.backend.placement):
        whole = applies(setup.tasks) and reads_time(setup.tasks)
        return (
            (trainer.final_task, trainer.end_point())
            if whole
            else (trainer.optimizer.task, trainer.optimizer.x)
        )


def note_stiffness(setup: Setup, x: Tensor) -> None:
    """For an export that has to choose one method."""
    model = setup.model
    if model.dynamics is None or not setup.backend.method.automatic:
        return
    with preserved(model, setup.backend.placement):
        setup.variables.write(x)
        solution = simulate(model, setup.dataset, with_method(setup.backend)).solution
    model.accuracy = replace(model.accuracy, stiff=bool(solution and solution.stiff_steps))
