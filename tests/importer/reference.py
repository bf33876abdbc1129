"""A PEtab problem at its nominal values by libroadrunner, SymPy and SciPy, without the importer."""

import math
import re
from pathlib import Path

import libsbml
import numpy as np
import pandas as pd
import pytest
import sympy
import yaml
from scipy import stats

BEFORE, DURING = "preequilibrationConditionId", "simulationConditionId"
AT_REST = 1e9  # A time by which these models have come to rest.


def runner(sbml):
    found = pytest.importorskip("roadrunner").RoadRunner(sbml)
    large = found.model.getNumFloatingSpecies() > 100  # Its factors are dense, and tight tolerances slow.
    found.integrator.relative_tolerance = 1e-9 if large else 1e-11
    found.integrator.absolute_tolerance = 1e-12 if large else 1e-20
    found.integrator.maximum_num_steps = 1_000_000
    return found


def selections(model):
    """Each id as libroadrunner spells the value that it has in a formula."""
    found = {e.getId(): e.getId() for e in (*model.getListOfParameters(), *model.getListOfCompartments())}
    for species in model.getListOfSpecies():
        found[species.getId()] = (
            species.getId() if species.getHasOnlySubstanceUnits() else f"[{species.getId()}]"
        )
    return found


def values_at(solver, chosen, times):
    times = np.unique([0, *times])
    if len(times) == 1:
        return pd.DataFrame({name: [solver[each]] for name, each in chosen.items()}, index=times)
    values = solver.simulate(times=times.tolist(), selections=list(chosen.values()))
    return pd.DataFrame(np.array(values), index=times, columns=list(chosen))


def simulate_sbml(path, times):
    document = libsbml.readSBMLFromFile(str(path))
    return values_at(runner(Path(path).read_text()), selections(document.getModel()), times)


class Problem:
    def __init__(self, path):
        index, self.folder = yaml.safe_load(Path(path).read_text()), Path(path).parent
        files = index["problems"][0]
        self.sbml = (self.folder / files["sbml_files"][0]).read_text()
        self.measurements = self.table(files["measurement_files"]).reset_index(drop=True)
        self.conditions = self.table(files["condition_files"]).set_index("conditionId")
        self.observables = self.table(files["observable_files"]).set_index("observableId")
        parameters = self.table(index["parameter_file"]).set_index("parameterId")
        self.nominal = parameters["nominalValue"].astype(float).to_dict()
        self.measurements[BEFORE] = self.measurements.get(BEFORE, "")
        self.measurements["time"] = self.measurements["time"].astype(float)

    def table(self, names):
        names = [names] if isinstance(names, str) else names
        return pd.concat(
            pd.read_csv(self.folder / n, sep="\t", dtype=str, na_filter=False) for n in names
        ).fillna("")

    def number(self, cell):
        return self.nominal[cell] if cell in self.nominal else float(cell)

    def settings(self, condition):
        row = self.conditions.loc[condition].drop("conditionName", errors="ignore")
        return {name: self.number(cell) for name, cell in row.items() if cell.lower() not in ("", "nan")}

    def started(self, values):
        document = libsbml.readSBMLFromString(self.sbml)
        model = document.getModel()
        for name, value in values.items():
            model.removeInitialAssignment(name)
            if species := model.getSpecies(name):
                in_amounts = species.getHasOnlySubstanceUnits()
                species.unsetInitialAmount(), species.unsetInitialConcentration()
                (species.setInitialAmount if in_amounts else species.setInitialConcentration)(value)
            elif element := model.getCompartment(name) or model.getParameter(name):
                (element.setSize if model.getCompartment(name) else element.setValue)(value)
        return runner(libsbml.writeSBMLToString(document)), selections(model)

    def trajectory(self, before, during, times):
        """Every value of the model at these times."""
        values = self.nominal | self.settings(during)
        if before:
            values = self.nominal | self.at_rest(before) | self.settings(during)
        solver, chosen = self.started(values)
        found = values_at(solver, chosen, np.minimum(times, AT_REST))
        return found.rename(index={AT_REST: math.inf}).assign(
            **{k: v for k, v in values.items() if k not in chosen}
        )

    def at_rest(self, condition):
        solver, chosen = self.started(self.nominal | self.settings(condition))
        last = values_at(solver, chosen, [AT_REST]).iloc[-1]
        document = libsbml.readSBMLFromString(self.sbml)
        model = document.getModel()
        carried = [name for name in chosen if model.getSpecies(name) or model.getRateRule(name)]
        return {name: last[name] for name in carried if not model.getAssignmentRule(name)}

    def solve(self):
        """The trajectories, and the measurements with their `simulation`, `width` and `nll`."""
        groups = self.measurements.groupby([BEFORE, DURING], sort=False)
        paths = {key: self.trajectory(*key, rows["time"].to_numpy()) for key, rows in groups}
        rows = [self.scored(row, paths[row[BEFORE], row[DURING]]) for _, row in self.measurements.iterrows()]
        return paths, pd.concat([self.measurements, pd.DataFrame(rows)], axis=1)

    def scored(self, row, path):
        name, measured = row["observableId"], float(row["measurement"])
        definition, values = self.observables.loc[name], {"time": row["time"], **path.loc[row["time"]]}
        for kind in ("observable", "noise"):
            cells = filter(None, row.get(f"{kind}Parameters", "").split(";"))
            values |= {
                f"{kind}Parameter{i + 1}_{name}": self.number(cell.strip()) for i, cell in enumerate(cells)
            }
        simulation = evaluate(definition["observableFormula"], values)
        width = evaluate(definition["noiseFormula"], {name: simulation} | values)
        scale = definition.get("observableTransformation") or "lin"
        transform, slope = TRANSFORMS[scale]
        density = stats.laplace if definition.get("noiseDistribution") == "laplace" else stats.norm
        nll = -density.logpdf(transform(measured), transform(simulation), width) - math.log(slope(measured))
        return {"simulation": simulation, "width": width, "scale": scale, "nll": nll}


TRANSFORMS = {
    "lin": (lambda x: x, lambda x: 1),
    "log": (np.log, lambda x: 1 / x),
    "log10": (np.log10, lambda x: 1 / (x * math.log(10))),
}


def evaluate(formula, values):
    def value(found):
        return f"({float(values[found[0]])!r})" if found[0] in values else found[0]

    numbers = re.sub(r"\b[A-Za-z_]\w*\b(?!\s*\()", value, formula)
    return float(sympy.sympify(numbers, {"log10": lambda x: sympy.log(x, 10), "pow": sympy.Pow}))


def predicted(measurements, predictions):
    """For each measurement, its value in a run's predictions.csv."""
    found, seen = [], {}
    for _, row in measurements.iterrows():
        title = trajectory_of(row[BEFORE], row[DURING], predictions)
        rows = predictions[(predictions["trajectory"] == title) & (predictions["t"] == row["time"])]
        replicate = seen[key] = seen.get(key := (title, row["time"], row["observableId"]), -1) + 1
        found.append(rows[row["observableId"]].iloc[replicate])
    return np.array(found)


def trajectory_of(before, during, predictions):
    return f"{during}/{before}" if f"{during}/{before}" in set(predictions["trajectory"]) else during


def state_error(paths, predictions):
    """The largest error of any state, as a share of that state's largest value on any trajectory."""
    errors, sizes = [], []
    for key, path in paths.items():
        ours = predictions[predictions["trajectory"] == trajectory_of(*key, predictions)]
        states = [name for name in path.columns if name in ours.columns and name != "t"]
        errors.append((ours[states] - path.loc[ours["t"], states].to_numpy()).abs().max(skipna=False))
        sizes.append(path[states].abs().max())
    size = pd.DataFrame(sizes).max()
    return float(
        (pd.DataFrame(errors).max(skipna=False) / size.clip(lower=1e-12 * size.max())).max(skipna=False)
    )
