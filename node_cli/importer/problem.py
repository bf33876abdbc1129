"""A PEtab problem as an experiment."""

from pathlib import Path

import libsbml
import petab

from node_cli.expressions.parser import Node
from node_cli.expressions.trees import name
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
    return experiment


def _carried(file: SbmlFile, targets: list[str]) -> list[str]:
    """Species keep the values that pre-equilibration leaves, even those that nothing changes."""
    assigned = [each.getSymbol() for each in file.model.getListOfInitialAssignments()]
    return [each for each in (*targets, *assigned) if isinstance(file.elements.get(each), libsbml.Species)]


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
