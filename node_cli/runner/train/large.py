"""What a run does in another way when its model has many states, and the lines that say so."""

from dataclasses import replace

import numpy as np

from node_cli.checks.probing import preserved, with_method
from node_cli.ode.method import Sensitivity
from node_cli.runner.build.assembly import Setup
from node_cli.runner.session import Session
from node_cli.training.cost import FEW_STATES, MOST_TAPE_BYTES, Way, gigabytes
from node_cli.training.loop import Trainer
from node_cli.training.quantities import observed_quantities
from node_cli.training.simulation import simulate, simulation_problem


def with_room_for_tape(session: Session, setup: Setup) -> Setup:
    """With checkpoints, which give the same gradient, if the first solve shows that its tape is too large."""
    model, backend, engine = setup.model, setup.backend, setup.backend.engine
    may_change = backend.method.sensitivity == Sensitivity.BACKPROP and not setup.config.train.segment
    if len(model.states) <= FEW_STATES or not (may_change and engine.capabilities.compiled):
        return setup
    with preserved(model, backend.placement):
        solution = simulate(model, setup.dataset.training(), with_method(backend)).solution
    assert solution is not None
    steps = int(np.sort(solution.counts[:, 1])[-engine.threads :].sum())  # A thread has one tape at a time.
    size = engine.tape_bytes(
        simulation_problem(setup.tasks.timeline, backend.placement), backend.method, steps
    )
    if size <= MOST_TAPE_BYTES:
        return setup
    session.say(f"The tape of a gradient would take {gigabytes(size)}, so sensitivity=checkpoint is used.")
    sensitivity = replace(setup.config.sensitivity, name=Sensitivity.CHECKPOINT.value)
    return replace(setup, config=replace(setup.config, sensitivity=sensitivity)).retuned()


def announce_size(session: Session, setup: Setup, trainer: Trainer) -> None:
    model, task = setup.model, trainer.final_task
    for name, columns, _ in () if model.written else observed_quantities(model):
        if len(columns) > 1:
            session.say(f"The {len(columns):,} columns of {name} are taken for one array, in one unit.")
    if not task.residuals or all(stage.optimizer != "lm" for stage in trainer.stages):
        return
    if (way := task.workload.way) != Way.EXACT:
        which = "for each direction that matters" if way == Way.SKETCH else "for each shared value"
        starts = ", and a few for the initial states" * task.workload.searches(way)
        session.say(f"With {len(model.states):,} states, a Jacobian takes one solve {which}{starts}.")
