"""The advice on a GPU job that would be faster on the CPU, and node-check's build of the CUDA kernel."""

import shlex
from dataclasses import replace

from node_cli.checks.availability import LAUNCHES, why_skipped
from node_cli.checks.probing import preserved
from node_cli.checks.rules.gpu_speed import JobSize, too_small_for_gpu
from node_cli.compiler import nvrtc
from node_cli.compiler.toolchain import ToolchainError
from node_cli.diagnostic import Code, Diagnostic
from node_cli.engines.native.cuda.source import Purpose
from node_cli.engines.native.engine import NativeEngine
from node_cli.engines.registry import capabilities_of
from node_cli.runner.build.assembly import Setup, fallback
from node_cli.runner.findings import report
from node_cli.runner.session import Session
from node_cli.training.loop import Trainer
from node_cli.training.simulation import as_solved, simulation_problem
from node_cli.training.tasks.task import Evaluation

_CHECKED_CAPABILITY = 80  # With no GPU at hand. Every NVRTC that torch ships has it.


def solver_steps(evaluation: Evaluation, trajectories: int) -> float:
    """Of a typical trajectory, or 1 if nothing is solved. The torch engine's launches follow them."""
    return max(1, (evaluation.accepted + evaluation.rejected) / trajectories)


def advise_before_training(session: Session, setup: Setup, trainer: Trainer) -> None:
    """It counts the launches of one gradient, if the job is too small and the torch engine has it."""
    device, backend = setup.backend.placement.device.type, setup.backend
    stands_in = device == "cuda" and session.device["rehearsed"] and _would_compile(session, setup)
    size = _size(setup, trainer, backend.engine.capabilities.compiled or stands_in)
    if device == "cpu" or size.suits_gpu:
        return
    launches = None
    if not size.has_kernel and setup.variables.size and why_skipped(LAUNCHES) is None:
        from node_cli.checks.rehearsal.launches import LaunchCounter  # Most runs need no rehearsal.

        with preserved(setup.model, backend.placement), LaunchCounter() as counter:
            trainer.optimizer.task.gradient(trainer.optimizer.x, trainer.minibatch())
        launches = counter.launches
    _advise(session, trainer, size, device, launches)


def check_for_gpu(session: Session, setup: Setup, trainer: Trainer, device: str) -> None:
    """For node-check. The setup is on the CPU, and the launches are scaled up from the rehearsed step's."""
    size = _size(
        setup, trainer, device == "cuda" and _would_compile(session, setup) and build_kernel(session, setup)
    )
    if size.suits_gpu:
        return
    launches = None
    if not size.has_kernel and session.launches_a_solver_step and setup.variables.size:
        evaluation = trainer.optimizer.task.gradient(trainer.optimizer.x, trainer.minibatch())
        launches = session.launches_a_solver_step * solver_steps(evaluation, size.rows)
    _advise(session, trainer, size, device, launches)


def build_kernel(session: Session, setup: Setup) -> bool:
    """Whether the job would have one. Without NVRTC that is only supposed."""
    if session.device["used"] == "cuda":  # The step on the GPU itself has shown it.
        return bool(session.kernels)
    try:
        nvrtc.installed()
    except ToolchainError as error:
        message, fix = (
            f"The CUDA kernel was not built: {error.reason}.",
            "Install this package's `cuda` extra.",
        )
        report(session, [Diagnostic(Code.CHECK_SKIPPED, message, fix, "advice")])
        return True
    backend = setup.backend
    engine = backend.engine if isinstance(backend.engine, NativeEngine) else NativeEngine()
    problem = as_solved(
        simulation_problem(setup.tasks.timeline, backend.placement), replace(backend, engine=engine)
    )
    refusals = engine.build_for_cuda(problem, backend.method, Purpose.REVERSE, _CHECKED_CAPABILITY)
    report(session, [fallback(session.config.engine, refusal) for refusal in refusals])
    for kernel in () if refusals else session.kernels[-1:]:
        session.say(
            f"Built the CUDA kernel for {kernel.architecture} in {kernel.compile_seconds:.1f} s, with "
            f"{kernel.registers} registers a thread and {kernel.spills} bytes spilled. It was not run. "
            "On a GPU, training uses it; the rehearsal above always uses the torch engine."
        )
    return not refusals


def _would_compile(session: Session, setup: Setup) -> bool:
    offered = capabilities_of(session.config.engine)
    solves = setup.model.dynamics is not None
    return solves and offered.compiled and setup.backend.method.sensitivity in offered.sensitivities


def _size(setup: Setup, trainer: Trainer, has_kernel: bool) -> JobSize:
    units = trainer.optimizer.task.units
    rows = min(units, trainer.stage.batch_size or units)
    return JobSize(rows, setup.variables.shared + len(setup.model.states), has_kernel)


def _advise(session: Session, trainer: Trainer, size: JobSize, device: str, launches: float | None) -> None:
    kept = [
        each
        for each in session.job.arguments
        if not each.startswith(("device=", "device.", "engine=", "hydra.run.dir="))
    ]
    command = shlex.join(["node-train", *kept, "device=cpu"])
    report(
        session,
        [too_small_for_gpu(size, device, launches, size.rows < trainer.optimizer.task.units, command)],
    )
