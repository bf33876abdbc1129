"""Small SBML models and PEtab problems, from Python values."""

import libsbml
import pandas as pd
import yaml

from node_cli.cli.import_ import main as node_import
from tests.fitting import train


def math_of(formula):
    found = (
        libsbml.readMathMLFromString(formula)
        if str(formula).startswith("<")
        else libsbml.parseL3Formula(str(formula))
    )
    assert found is not None, formula
    return found


def fill(element, **attributes):
    for name, value in attributes.items():
        if value is not None:
            getattr(element, f"set{name[0].upper()}{name[1:]}")(math_of(value) if name == "math" else value)
    return element


def sbml(level=(3, 2), compartments=None, species=None, parameters=None, reactions=None, **more):
    """A value is a number, or a mapping of SBML's own attributes."""
    document = libsbml.SBMLDocument(*level)
    model = fill(document.createModel(), conversionFactor=more.get("conversion"))
    events = more.get("events", {})
    changed = {
        *more.get("assign", {}),
        *more.get("rates", {}),
        *(n for e in events.values() for n in e["set"]),
    }
    for name, formula in more.get("functions", {}).items():
        fill(model.createFunctionDefinition(), id=name, math=formula)
    for name, size in (compartments or {"cell": 1}).items():
        fill(model.createCompartment(), id=name, size=size, constant=name not in changed, spatialDimensions=3)
    for name, given in (species or {}).items():
        plain = {
            "compartment": "cell",
            "hasOnlySubstanceUnits": False,
            "boundaryCondition": False,
            "constant": False,
        }
        fill(
            model.createSpecies(),
            id=name,
            **plain | (given if isinstance(given, dict) else {"initialConcentration": given}),
        )
    for name, given in (parameters or {}).items():
        fill(
            model.createParameter(),
            id=name,
            constant=name not in changed,
            **given if isinstance(given, dict) else {"value": given},
        )
    for name, formula in more.get("initial", {}).items():
        fill(model.createInitialAssignment(), symbol=name, math=formula)
    for name, formula in more.get("assign", {}).items():
        fill(model.createAssignmentRule(), variable=name, math=formula)
    for name, formula in more.get("rates", {}).items():
        fill(model.createRateRule(), variable=name, math=formula)
    for name, parts in (reactions or {}).items():
        _reaction(fill(model.createReaction(), id=name, reversible=False, fast=False), changed, *parts)
    for name, given in events.items():
        _event(fill(model.createEvent(), id=name, useValuesFromTriggerTime=True), given)
    return document


def _reaction(reaction, changed, reactants, products, rate, local=None):
    for side, create in ((reactants, reaction.createReactant), (products, reaction.createProduct)):
        for name, count in (dict.fromkeys(side.split(), 1) if isinstance(side, str) else side).items():
            reference = fill(create(), species=name, constant=count not in changed)
            if not isinstance(count, str):
                reference.setStoichiometry(count)
            elif reaction.getLevel() > 2:
                fill(reference, id=count, stoichiometry=1)
            else:
                fill(reference.createStoichiometryMath(), math=count)
    law = fill(reaction.createKineticLaw(), math=rate)
    for name, value in (local or {}).items():
        fill(
            law.createLocalParameter() if law.getLevel() > 2 else law.createParameter(), id=name, value=value
        )


def _event(event, given):
    fill(event.createTrigger(), math=given["when"], persistent=True, initialValue=given.get("initial", True))
    for name, formula in given["set"].items():
        fill(event.createEventAssignment(), variable=name, math=formula)
    for part in ("delay", "priority"):
        if part in given:
            fill(getattr(event, f"create{part.title()}")(), math=given[part])


def write_sbml(folder, document):
    path = folder / "model.xml"
    path.write_text(document if isinstance(document, str) else libsbml.writeSBMLToString(document), "utf-8")
    return path


def write_problem(folder, document, index=None, **tables):
    """Each table is text with `|` for its tabs."""
    write_sbml(folder, document)
    for name, text in tables.items():
        lines = ("\t".join(map(str.strip, line.split("|"))) for line in text.strip().splitlines())
        (folder / f"{name}.tsv").write_text("\n".join(lines) + "\n", "utf-8")
    files = {f"{name}_files": [f"{name}s.tsv"] for name in ("condition", "measurement", "observable")}
    problem = {
        "format_version": 1,
        "parameter_file": "parameters.tsv",
        "problems": [files | {"sbml_files": ["model.xml"]}],
    }
    (path := folder / "problem.yaml").write_text(yaml.safe_dump(problem | (index or {})))
    return path


def imported(path, *options):
    assert node_import([str(path), "--out", str(path.parent / "out"), "--overwrite", *options]) == 0
    return path.parent / "out/experiment.yaml"


def run_at_start(path, *overrides):
    run = train(path.parent, imported(path), "train.steps=0", *overrides)
    assert run.result.status == "completed", run.findings
    return run


def predictions_of(run):
    return pd.read_csv(f"{run.result.folder}/predictions.csv", dtype={"trajectory": str}, na_filter=False)
