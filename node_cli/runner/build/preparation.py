"""The part of a job that comes before its first step.

The rehearsal package is imported where it is used: only a rehearsed run or a user's module needs it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from node_cli.checks.availability import DTYPES, rehearsal_of
from node_cli.checks.groups import is_custom, is_users_module
from node_cli.checks.probing import observing
from node_cli.checks.tensor_list import tensor_rows
from node_cli.data.dataset import Dataset
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.registry import capabilities_of
from node_cli.models.custom import described_states
from node_cli.models.importing import rival_files
from node_cli.models.model import Model
from node_cli.ode.method import Method
from node_cli.ode.solver import Capabilities
from node_cli.runner.build.assembly import (
    Setup,
    assemble,
    build_model,
    load_dataset,
    member_findings,
    user_module,
)
from node_cli.runner.build.auto_device import settle_device
from node_cli.runner.build.devices import choose_placement, torch_settings
from node_cli.runner.findings import can_run, errors, logged, report
from node_cli.runner.session import Session
from node_cli.training.backend import Placement, Ranks
from node_cli.training.tasks.module import solve_defaults

if TYPE_CHECKING:
    from node_cli.checks.rehearsal.rehearse import Rehearsal


def prepare(session: Session, ranks: Ranks) -> Setup:
    dataset = settle_device(session)
    config, placement = session.config, _placement(session)
    rehearsing = config.device.rehearse and placement.device.type != "cpu"
    note_device(session, placement, "cpu" if rehearsing else placement.device.type, rehearsing)
    session.stack.enter_context(torch_settings(config, placement))
    rehearsal = _new_rehearsal(placement) if rehearsing else None
    with rehearsal or nullcontext():
        module = user_module(config, session.job.module_path)
    for note in rival_files(config.model, session.job.module_path) if module else ():
        session.say(note)
    # Outside the rehearsal: it is float64 on the CPU.
    dataset = dataset or load_dataset(config, module, session.job.module_path)
    session.read(dataset)
    if rehearsal:
        session.stack.enter_context(rehearsal)
    if not session.job.resuming:
        session.report(member_findings(config, module, dataset))
    model = build_model(config, dataset, module, placement)
    for note in described_states(model, dataset) if is_custom(model) else ():
        session.say(note)
    session.tensors = tensor_rows(model, dataset, placement)
    # Before tracing, which would turn an exception in the module into an engine fallback.
    suspected = _try_module(session, model, dataset, placement, rehearsal) if is_users_module(model) else []
    if rehearsal:
        session.stack.callback(_report_unconfirmed, session, suspected, rehearsal)
        session.stack.enter_context(_failing_early(session, rehearsal))
    setup = assemble(config, dataset, model, placement, ranks)
    session.report(setup.findings)
    announce(session, setup, "a rehearsal of " * rehearsing + str(placement.device))
    return setup


def _placement(session: Session) -> Placement:
    """A rehearsal that this torch cannot do becomes a plain run on the CPU, in the same dtype."""
    rehearse = session.config.device.rehearse
    placement = choose_placement(session.config, rehearse)
    kind = placement.device.type
    if rehearse and kind != "cpu" and not can_run(session, rehearsal_of(kind)):
        return Placement(torch.device("cpu"), placement.dtype)
    return placement


def _new_rehearsal(placement: Placement) -> Rehearsal:
    from node_cli.checks.rehearsal.rehearse import Rehearsal

    return Rehearsal(placement.device.type)


def _report_unconfirmed(session: Session, suspected: list[Diagnostic], rehearsal: Rehearsal) -> None:
    from node_cli.checks.rehearsal.inventory import unconfirmed

    report(session, unconfirmed(suspected, rehearsal.findings))


def note_device(session: Session, placement: Placement, used: str, rehearsed: bool) -> None:
    session.device |= {"used": used, "rehearsed": rehearsed}
    session.result.device, session.result.dtype = used, str(placement.dtype).removeprefix("torch.")


def announce(session: Session, setup: Setup, where: str) -> None:
    own, engine = setup.model.own_loss, setup.backend.engine.name
    if own:
        engine = solve_defaults(own, setup.backend.method, setup.backend.placement).engine
        engine = "native" if engine == "auto" else engine
    session.result.engine = engine
    parts = [f"{engine} engine on {where}", str(session.result.dtype)]
    if setup.model.dynamics is not None:
        session.result.solver = setup.config.solver.name
        backend, own_atol = setup.backend, setup.config.solver.atol is None
        parts.append(describe(backend.method, backend.engine.capabilities, own_atol))
    elif own:
        session.result.solver = setup.config.solver.name
        abilities = replace(capabilities_of(engine), classical_rk4=False)
        parts.append(f"odeint's default is {describe(setup.backend.method, abilities, own_atol=False)}")
    session.say(f"{setup.variables.size} trained values; {', '.join(parts)}.")


def _try_module(
    session: Session, model: Model, dataset: Dataset, placement: Placement, rehearsal: Rehearsal | None
) -> list[Diagnostic]:
    """Call a user's module once under the checks, and raise at an error.

    Returns the findings of the static check that the call did not confirm.
    """
    from node_cli.checks.rehearsal.first_call import FirstCall, watching_dtypes
    from node_cli.checks.rehearsal.inventory import misplaced, unconfirmed

    watched = can_run(session, DTYPES)
    suspected = misplaced(model.module, placement.device, placement.dtype) if watched else []
    call, raised = FirstCall(model, dataset, placement), None
    watch: AbstractContextManager[list[Diagnostic]]
    watch = watching_dtypes() if watched and not rehearsal else nullcontext([])
    with watch as observed:
        try:
            call.derivatives()
            if rehearsal:
                call.along_data()
        except Exception as error:
            raised = logged(session, error)
    if rehearsal:
        observed = rehearsal.findings
    elif raised and raised.code == Code.DEVICE_MISMATCH:
        again = _rehearsed_again(session, dataset, placement)
        if any(finding.severity == "error" for finding in again):
            observed, raised = again, None
    # A layer that never trains may be meant as a constant, so it is only a warning.
    suspected = [replace(f, severity="warning") if f.code == Code.NO_GRADIENT else f for f in suspected]
    session.report(observed)
    report(session, [raised])
    suspected = unconfirmed(suspected, observed)
    # In a rehearsal, hold warnings back: a later step may report the same tensor at the line that uses it.
    report(session, (f for f in suspected if not rehearsal or errors(session) or f.severity == "error"))
    for finding in errors(session):
        raise DiagnosticError(finding)
    return suspected


def _rehearsed_again(session: Session, dataset: Dataset, placement: Placement) -> list[Diagnostic]:
    """Repeat a failed call in a rehearsal, which names every misplaced tensor. Torch's error names none."""
    from node_cli.checks.rehearsal.first_call import FirstCall

    if not can_run(session, rehearsal_of(placement.device.type)):
        return []
    with _new_rehearsal(placement) as rehearsal, suppress(Exception):
        module = user_module(session.config, session.job.module_path)
        FirstCall(build_model(session.config, dataset, module, placement), dataset, placement).derivatives()
    return rehearsal.findings


@contextmanager
def _failing_early(session: Session, rehearsal: Rehearsal) -> Iterator[None]:
    """Report each finding as it comes, and end the run at an error, as the device would."""
    known = len(rehearsal.findings)

    def catch_up(*_: object) -> None:
        nonlocal known
        new = rehearsal.findings[known:]
        known += len(new)
        session.report(new)
        for finding in (finding for finding in new if finding.severity == "error"):
            raise DiagnosticError(finding)

    try:
        with observing(catch_up):
            yield
    except Exception:
        session.report(rehearsal.findings)
        raise
    catch_up()


def describe(method: Method, engine: Capabilities, own_atol: bool) -> str:
    rule = (" (classical)" if engine.classical_rk4 else " (the 3/8 rule)") if method.name == "rk4" else ""
    if method.adaptive:
        unused = (
            "; it chooses its own steps, so solver.step is not used" if method.step < float("inf") else ""
        )
        name = "dopri5 or stiff, as needed," if method.automatic and engine.implicit else method.base
        tolerances = (
            f"rtol {method.rtol:g} and an atol from each state's size" if own_atol else method.tolerances()
        )
        return f"{name} at {tolerances}{unused}"
    longest = method.fixed_step
    return f"{method.name}{rule} " + (
        f"in steps of at most {longest:g}" if longest < float("inf") else "in one step a sample"
    )
