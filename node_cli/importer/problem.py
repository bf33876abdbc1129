"""A PEtab problem as an experiment."""

from pathlib import Path

import libsbml
import petab

from node_cli.diagnostic import closest_match, summarised
from node_cli.expressions.parser import Node
from node_cli.expressions.trees import name
from node_cli.importer.carry_over import write_carry_over
from node_cli.importer.clock import let_time_pass, wait_for_events
from node_cli.importer.conditions import Conditions, targets_of
from node_cli.importer.events import write_events
from node_cli.importer.experiment import Experiment, Names
from node_cli.importer.layout import Layout
from node_cli.importer.observables import Observables
from node_cli.importer.parameters import write_parameters
from node_cli.importer.sbml import SbmlModel
from node_cli.importer.sbml_file import SbmlFile
from node_cli.importer.tables import ProblemFiles


def read_problem(path: Path) -> Experiment:
    files = ProblemFiles(path)
    file, targets = SbmlFile(files.model), targets_of(files)
    names = Names([*file.ids, *files.parameters, *files.observables, *targets])
    experiment = Experiment(files.source, names, notes=files.notes)
    write_parameters(files.parameters, experiment)
    layout = Layout(files, experiment)
    equilibrated = any(each.before for each in layout.protocols)
    model = SbmlModel(file, experiment, files.parameters, _carried(file, [*targets]) if equilibrated else ())
    write_events(model)
    conditions = Conditions(files, model, layout)
    Observables(conditions).write()
    conditions.write()
    model.finish(conditions.given | _from_parameter_table(files, model))
    wait_for_events(experiment, layout)
    let_time_pass(experiment, layout, [name(model.names[each]) for each in model.amounts])
    if equilibrated:
        write_carry_over(model, conditions.resets, conditions.always_reset)
    _note_unused(files, model)
    return experiment


def _carried(file: SbmlFile, targets: list[str]) -> list[str]:
    """Species keep the values that pre-equilibration leaves, even those that nothing changes."""
    given = {*targets, *(each.getSymbol() for each in file.model.getListOfInitialAssignments())}
    resizable = {*given, *(each.getVariable() for each in file.model.getListOfRules())}
    return [
        each.getId()
        for each in file.model.getListOfSpecies()
        if each.getId() in given
        or (
            each.getCompartment() in resizable
            and each.isSetInitialAmount() != each.getHasOnlySubstanceUnits()
        )
    ]


def _note_unused(files: ProblemFiles, model: SbmlModel) -> None:
    """A misspelt id would leave the model's own value in force."""
    experiment, used, unused = model.experiment, model.experiment.used(), []
    untabled = [each for each in model.elements if each not in files.parameters]
    for each in files.parameters:
        new, is_known = experiment.names.of(each), each in model.elements
        if new not in used and (not is_known or isinstance(experiment.parameters[new], dict)):
            meant = None if is_known else closest_match(each, untabled)
            unused.append(f"{each} (the model has '{meant}')" if meant else each)
    if unused:
        experiment.notes.append(
            f"These are in the parameter table, but nothing reads them: {summarised(unused)}."
        )


def _from_parameter_table(files: ProblemFiles, model: SbmlModel) -> dict[str, Node]:
    given = {}
    for each, row in ((each, row) for each, row in files.parameters.items() if each in model.elements):
        if each in model.assigned or not isinstance(
            model.elements[each], libsbml.Parameter | libsbml.Compartment
        ):
            problem = f"has '{each}', which in the model is no parameter, or has an assignment rule"
            raise row.at(petab.PARAMETER_ID).invalid(problem)
        if each in model.initial_assignments:
            model.experiment.notes.append(f"The parameter table replaces the initial assignment to '{each}'.")
        given[each] = name(model.experiment.names.of(each))
    return given
