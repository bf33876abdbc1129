"""The part of a job that comes before its first step."""

from node_cli.checks.inventory import list_tensors, misplaced
from node_cli.checks.rehearsal import Rehearsal
from node_cli.ode.method import Method
from node_cli.runner.assembly import Setup, assemble, build_model, load_dataset, user_module
from node_cli.runner.devices import choose_placement, torch_settings
from node_cli.runner.session import Session
from node_cli.training.backend import Ranks


def prepare(session: Session, ranks: Ranks) -> Setup:
    config, rehearsing = session.config, session.config.device.rehearse
    placement = choose_placement(config, rehearsing)
    session.device |= {"used": "cpu" if rehearsing else placement.device.type, "rehearsed": rehearsing}
    session.result.device, session.result.dtype = (
        session.device["used"],
        str(placement.dtype).removeprefix("torch."),
    )
    session.stack.enter_context(torch_settings(config, placement))
    if rehearsing:
        rehearsal = session.stack.enter_context(Rehearsal(placement.device.type))
        session.stack.callback(lambda: session.report(rehearsal.findings))
    module = user_module(config, session.job.module_path)
    dataset = load_dataset(config, module)
    for note in dataset.notes:
        session.say(note)
    model = build_model(config, dataset, module, placement)
    session.tensors = list_tensors(model.module, {})
    session.report(misplaced(model.module, placement.device, placement.dtype))
    setup = assemble(config, dataset, model, placement, ranks)
    session.report(setup.findings)
    session.result.engine = engine = setup.backend.engine.name
    solver = ""
    if model.dynamics is not None:
        session.result.solver = config.solver.name
        solver = f", {describe(setup.backend.method, engine)}"
    session.say(
        f"{setup.variables.size} trained values; {engine} engine on {placement.device}, {session.result.dtype}{solver}."
    )
    return setup


def describe(method: Method, engine: str) -> str:
    rule = {"torchdiffeq": " (the 3/8 rule)"}.get(engine, " (classical)") if method.name == "rk4" else ""
    if method.adaptive:
        unused = (
            "; it chooses its own steps, so solver.step is not used" if method.step < float("inf") else ""
        )
        return f"{method.name} at rtol {method.rtol:g} and atol {method.atol:g}{unused}"
    longest = method.fixed_step
    return f"{method.name}{rule} " + (
        f"in steps of at most {longest:g}" if longest < float("inf") else "in one step a sample"
    )
