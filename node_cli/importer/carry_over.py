"""What the simulation condition takes over from pre-equilibration.

Each state keeps the value that it has in formulas, unless the condition sets it. Its initial value is that
from which pre-equilibration began. Parameters follow the condition that is in force.
"""

from collections.abc import Callable, Mapping
from functools import cache

from node_cli.diagnostic import summarised
from node_cli.expressions.parser import Node
from node_cli.expressions.trees import name, rewritten, substituted
from node_cli.importer import terms
from node_cli.importer.experiment import Experiment
from node_cli.importer.sbml import SbmlModel


def write_carry_over(model: SbmlModel, resets: Mapping[str, Node], always_reset: set[str]) -> None:
    experiment, where = model.experiment, model.experiment.steady_state_where or terms.TRUE
    changes = {
        key: value for key, value in (experiment.steady_state or {}).items() if key not in experiment.states
    }
    states = {model.names[each]: each for each in model.elements if model.is_state(each)}
    initials = [new for varying, new in model.initials.items() if varying in states]
    _note_initial_values(model, set(changes), always_reset, set(initials))
    replaced = {key: terms.where(where, value, name(key)) for key, value in changes.items()}
    before = _rewriter(experiment, replaced | {each: name(each) for each in initials}, "before")
    for each in initials:
        if each in experiment.define:
            experiment.define[each] = before(experiment.define[each])
    if assignments := _new_states(model, resets, before, set(changes)):
        reset = {"at": [terms.ZERO], "set": assignments}
        experiment.events = {experiment.names.fresh("new_condition"): reset, **experiment.events}


def _rewriter(experiment: Experiment, values: Mapping[str, Node], suffix: str) -> Callable[[Node], Node]:
    """Puts these values in place of their names. A definition that reads one gets a twin."""

    @cache
    def twin(key: str) -> Node:
        if key in values or key not in experiment.define:
            return values.get(key, name(key))
        if (new := rewrite(experiment.define[key])) == experiment.define[key]:
            return name(key)
        return experiment.declare(experiment.names.fresh(f"{key}_{suffix}"), new)

    def rewrite(value: Node) -> Node:
        return rewritten(value, lambda node: twin(node.name) if node.op == "name" else None)

    return rewrite


def _new_states(
    model: SbmlModel, resets: Mapping[str, Node], before: Callable[[Node], Node], changed: set[str]
) -> dict[str, Node]:
    """A species whose state is its amount keeps its concentration too, so that state follows the size."""
    experiment, changed = model.experiment, changed | {model.names[each] for each in resets}
    sizes = {each: size for each in filter(model.is_species, model.elements) if (size := model.size_of(each))}
    resized = {each: size for each, size in sizes.items() if experiment.reads(size) & changed}
    if resized:
        compartments = summarised(list(dict.fromkeys(size.name for size in resized.values())))
        experiment.notes.append(
            "Species keep their concentrations, or with hasOnlySubstanceUnits their amounts, "
            f"where these change size after pre-equilibration: {compartments}."
        )
    values = dict(resets)
    for each in (each for each in model.amounts if each in resized):
        now = name(model.names[each])
        values[each] = substituted(resets.get(each, now), {now: before(now)})
    after = _rewriter(experiment, {model.names[each]: value for each, value in values.items()}, "after")
    return {
        model.state_of(each): terms.times(value, after(sizes[each])) if each in model.amounts else value
        for each, value in values.items()
    }


def _note_initial_values(
    model: SbmlModel, changed: set[str], always_reset: set[str], initials: set[str]
) -> None:
    experiment, kept, early, anew = model.experiment, list[str](), list[str](), list[str]()
    for each in model.initial_assignments:
        if model.is_state(each):
            follows = experiment.reads(experiment.states[model.state_of(each)]) & changed
            kept += [each] if follows and each not in always_reset else []
        elif (value := experiment.define.get(model.names[each])) is not None:
            read = experiment.reads(value)
            (early if read & initials else anew).extend([each] if read & (initials | changed) else [])
    remarks = {
        "These start where pre-equilibration leaves them, although the simulation condition changes what "
        "their initial assignments read. To set one anew, give it a column in the condition table": kept,
        "The initial assignments to these read the states as they were before pre-equilibration": early,
        "The initial assignments to these are computed again for the simulation condition": anew,
    }
    experiment.notes += [f"{remark}: {summarised(names)}." for remark, names in remarks.items() if names]
