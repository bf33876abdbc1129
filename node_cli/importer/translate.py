"""From a PEtab problem or an SBML file to the texts of an experiment's files."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from node_cli.expressions.trees import name
from node_cli.importer import terms
from node_cli.importer.events import write_events
from node_cli.importer.experiment import Experiment, Names
from node_cli.importer.sbml import SbmlModel
from node_cli.importer.sbml_file import SbmlFile
from node_cli.importer.source import Source
from node_cli.importer.writing import EXPERIMENT, MEASUREMENTS, experiment_text, table_text


@dataclass(frozen=True)
class Imported:
    files: dict[str, str]  # Name -> text.
    summary: str
    notes: list[str]


def translate(path: Path, until: float) -> Imported:
    """`until` ends the simulation of a model that comes without data."""
    try:
        experiment = _problem(path) if is_problem(path) else _model(path)
        _complete(experiment)
        files = {EXPERIMENT: experiment_text(experiment, until)}
    except RecursionError:
        source = Source("The model", str(path))
        raise source.unsupported("a formula that is nested hundreds deep", "Split it into rules.") from None
    files |= {MEASUREMENTS: table_text(experiment.table)} if experiment.table else {}
    return Imported(files, _summary(experiment), experiment.notes)


def is_problem(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _model(path: Path) -> Experiment:
    file = SbmlFile(path)
    model = SbmlModel(file, Experiment(file.source, Names(file.ids)))
    write_events(model)
    model.finish({})
    species = [name(model.names[each]) for each in file.elements if model.is_species(each)]
    changing = {each.name: each for each in species if model.experiment.varies(each)}
    if not changing.keys() <= model.experiment.states.keys():  # Predictions have only states and observables.
        model.experiment.observe = changing
    model.experiment.notes.append(
        "It has no data, so it is only simulated, and every parameter is a constant."
    )
    return model.experiment


def _problem(path: Path) -> Experiment:
    from node_cli.importer.problem import read_problem  # The petab library takes a second to load.

    return read_problem(path)


def _complete(experiment: Experiment) -> None:
    used = experiment.used()
    for error in (error for unset, error in experiment.undefined.items() if unset in used):
        raise error
    try:
        TopologicalSorter({key: value.names() for key, value in experiment.define.items()}).prepare()
    except CycleError as error:
        raise experiment.source.invalid(f"defines a value by itself: {' -> '.join(error.args[1])}") from None
    if not experiment.states:
        state = experiment.names.fresh("idle")
        experiment.states[state] = experiment.equations[state] = terms.ZERO
        experiment.comments[state] = "The model has no states, and the equations need one."
    experiment.notes += [
        f"'{old}' is reserved, and is now '{new}'." for old, new in experiment.names.renamed.items()
    ]
    experiment.notes[:] = dict.fromkeys(experiment.notes)


def _summary(experiment: Experiment) -> str:
    counts = {
        "states": len(experiment.states),
        "trained parameters": sum(isinstance(each, dict) for each in experiment.parameters.values()),
        "events": len(experiment.events),
    }
    if table := experiment.table:
        counts["trajectories"] = len(set(table.columns[table.trajectory]))
        counts["measurements"] = sum(
            cell is not None for key in experiment.observe for cell in table.columns[key]
        )
    return ", ".join(f"{title}: {count:,}" for title, count in counts.items() if count)
