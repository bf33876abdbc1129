"""Leaves the native engine when its code turns out to differ from the modules."""

from dataclasses import replace

from torch import Tensor

from node_cli.checks.groups import is_custom
from node_cli.checks.rules.compiled_code import departures
from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.eager.engine import TorchEngine
from node_cli.models.custom import in_mode
from node_cli.phases import phase
from node_cli.runner.build.assembly import Setup
from node_cli.runner.session import Session
from node_cli.training.backend import Ranks
from node_cli.training.simulation import Simulation, simulate, simulation_problem
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.objective import AlongPaths
from node_cli.training.terms import path_texts


def on_faithful_engine(session: Session, setup: Setup, x: Tensor | None = None) -> Setup:
    """The same setup, unless compiled code departs from the model at `x`, or else at its present values.

    Every rank must call it.
    """
    if x is not None:
        setup.variables.write(x)
    with phase("Comparing the compiled code with the model"):
        own = _reasons(setup) if setup.backend.engine.capabilities.compiled else []
    reasons = [reason for each in setup.backend.ranks.gather(own) for reason in each]
    if not reasons:
        return setup
    if session.config.engine != "auto":
        message = f"The {setup.backend.engine.name} engine cannot do this job: {reasons[0].message}."
        raise DiagnosticError(replace(reasons[0], code=Code.BAD_CONFIG, message=message, key="engine"))
    message = f"The torch engine takes over from the much faster native engine: {reasons[0].message}."
    session.report([replace(reasons[0], message=message, severity="warning")])
    backend = replace(setup.backend, engine=TorchEngine())
    session.result.engine = backend.engine.name
    return replace(
        setup, backend=backend, tasks=Tasks(setup.variables, setup.dataset, backend, setup.config.loss)
    )


def _reasons(setup: Setup) -> list[Diagnostic]:
    backend, problem = setup.backend, simulation_problem(setup.tasks.timeline, setup.backend.placement)
    if refusals := backend.engine.refusals(problem, backend.method):
        return refusals
    simulation = simulate(setup.model, setup.dataset, backend)
    if found := departures(simulation, backend):
        return found
    if not is_custom(setup.model):
        return []
    with in_mode(setup.model, training=True):
        return departures(simulation, backend) or _along_paths(setup, simulation)


def _along_paths(setup: Setup, simulation: Simulation) -> list[Diagnostic]:
    """The loss may name methods of the module that a simulation never calls."""
    if not (texts := path_texts(setup.config.loss, setup.model)):
        return []
    task = AlongPaths(
        setup.variables, setup.tasks.timeline, replace(setup.backend, ranks=Ranks()), texts, TRAIN
    )
    return departures(simulation, setup.backend, task.problem(task.readout, len(texts)))
