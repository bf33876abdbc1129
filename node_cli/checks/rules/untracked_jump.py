"""untracked-jump: a jump whose time the gradient leaves out."""

from node_cli.diagnostic import Code, Diagnostic
from node_cli.expressions.algebra import Term
from node_cli.expressions.switches import JUMPS, Finder
from node_cli.models.formulas import Formulas
from node_cli.models.switches import Field
from node_cli.training.backend import Backend
from node_cli.training.simulation import as_solved, simulation_problem
from node_cli.training.timeline import Timeline

_MISSED = "Steps may pass over it, and the gradient leaves out its time."


def untracked_jumps(timeline: Timeline, backend: Backend) -> list[Diagnostic]:
    model = timeline.model
    if model.dynamics is None or not isinstance(field := model.dynamics.field, Field):
        return []
    return [*_in_field(field, timeline, backend), *_in_observables(model.observation.channels)]


def _in_field(field: Field, timeline: Timeline, backend: Backend) -> list[Diagnostic]:
    if field.modes is None:
        return []
    findings = [_untracked(jump) for jump in field.modes.untracked]
    problem = simulation_problem(timeline, backend.placement)
    if field.modes.keys and as_solved(problem, backend) is problem:
        message = f"The equations have a switch, which engine={backend.engine.name} cannot follow. {_MISSED}"
        key = field.modes.keys[0]
        findings.append(Diagnostic(Code.UNTRACKED_JUMP, message, "Use engine=torch.", "warning", key=key))
    return findings


def _untracked(jump: Term) -> Diagnostic:
    if any(part.op in JUMPS and part.shape for part in jump.graph.below([jump])):
        message = f"The equations jump where an element of an array crosses a threshold. {_MISSED}"
        fix = "Use a smooth step such as sigmoid(u/width) or tanh(u/width), or give each element a state."
    else:
        message = f"The equations jump where a network's output crosses a threshold. {_MISSED}"
        fix = "Use a smooth step such as sigmoid(x/width), or a `when` event that sets a mode."
    return Diagnostic(Code.UNTRACKED_JUMP, message, fix, "warning", key=jump.step.key)


def _in_observables(channels: object) -> list[Diagnostic]:
    if not isinstance(channels, Formulas) or not any(step.op in JUMPS for _, step in channels.program.live):
        return []
    flow = channels.symbols.flow()
    finder, terms = Finder(flow, ["t", *channels.layout.inputs]), channels.terms(flow)
    jumps = [term for term in flow.graph.below(terms) if term.op in JUMPS and finder.matters(term, terms)]
    message = (
        "A prediction jumps as this condition changes, so the loss has a step wherever a sample changes "
        "sides. The gradient and the standard errors see only the slope between those steps."
    )
    fix = "Try train.starts=8, or a smooth step such as sigmoid(x/width)."
    return [
        Diagnostic(Code.UNTRACKED_JUMP, message, fix, "advice", key=jump.step.key)
        for jump in jumps
        if flow.moves(jump) or flow.is_trained(jump)
    ]
