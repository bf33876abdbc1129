"""Imports PEtab problems, and checks each at its nominal values.

    python -m benchmarks.petab_problems FOLDER [NAME ...]

Every problem under FOLDER is compared with libroadrunner. A case of PEtab's test suite is also compared with
its solution, and a problem of the benchmark collection with the likelihood that AMICI's tests record.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import node_cli
from node_cli.cli.import_ import main as node_import
from node_cli.diagnostic import DiagnosticError
from tests.importer import reference

# AMICI also lists 115700.119 for Chen_MSB2009, but does not check it, and the files give 130591.75.
RECORDED = {
    "Bachmann_MSB2011": -418.405733,
    "Boehm_JProteomeRes2014": 138.221997,
    "Brannmark_JBC2010": 141.889114,
    "Bruno_JExpBot2016": -46.688177,
    "Elowitz_Nature2000": -63.202800,
    "Fujita_SciSignal2010": -53.083777,
    "Zheng_PNAS2012": -278.333533,
}
TOLERANCE = 1e-4


def errors_of(problem: Path, folder: Path) -> tuple[float, dict[str, tuple[float, float]]]:
    """The nll, and each error with its tolerance."""
    if node_import([str(problem), "--out", str(folder)]):
        raise LookupError("refused")
    result = node_cli.train(folder / "experiment.yaml", ["train.steps=0", f"hydra.run.dir={folder / 'run'}"])
    if result.nll is None:
        raise LookupError(f"the run {result.status}")
    predictions = pd.read_csv(folder / "run/predictions.csv", dtype={"trajectory": str})
    paths, scored = reference.Problem(problem).solve()
    errors = {
        "states against libroadrunner": (reference.state_error(paths, predictions), TOLERANCE),
        "nll against libroadrunner": (abs(result.nll / scored["nll"].sum() - 1), TOLERANCE),
    }
    if problem.parent.name in RECORDED:
        errors["nll against the record"] = abs(result.nll / RECORDED[problem.parent.name] - 1), TOLERANCE
    if (solution := problem.with_name(f"{problem.stem}_solution.yaml")).exists():
        errors |= against_solution(solution, result.nll, scored, reference.predicted(scored, predictions))
    return result.nll, errors


def against_solution(
    path: Path, nll: float, scored: pd.DataFrame, ours: np.ndarray
) -> dict[str, tuple[float, float]]:
    solution = yaml.safe_load(path.read_text())
    simulated = pd.concat(pd.read_csv(path.parent / name, sep="\t") for name in solution["simulation_files"])
    transforms = [reference.TRANSFORMS[scale][0] for scale in scored["scale"]]
    residuals = [f(float(y)) - f(x) for f, y, x in zip(transforms, scored["measurement"], ours, strict=True)]
    return {
        "llh": (abs(nll + solution["llh"]), solution["tol_llh"]),
        "chi2": (abs(((residuals / scored["width"]) ** 2).sum() - solution["chi2"]), solution["tol_chi2"]),
        "simulations": (np.abs(ours - simulated["simulation"].to_numpy()).max(), solution["tol_simulations"]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only the problems whose path has one of these")
    options = parser.parse_args()
    problems = [
        path for path in sorted(options.folder.rglob("*.yaml")) if "format_version" in path.read_text()
    ]
    problems = [path for path in problems if any(name in str(path) for name in options.names or [""])]
    passed = 0
    for problem in problems:
        start = time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as folder:
                nll, errors = errors_of(problem, Path(folder))
        except (LookupError, DiagnosticError) as error:
            print(f"FAIL {problem.parent.name}: {error}", flush=True)
            continue
        passed += (good := all(error <= tolerance for error, tolerance in errors.values()))
        listed = ", ".join(f"{name} {error:.1e}" for name, (error, _) in errors.items())
        seconds = time.perf_counter() - start
        print(
            f"{'ok  ' if good else 'FAIL'} {problem.parent.name}: nll {nll:.6f}; {listed} ({seconds:.0f} s)",
            flush=True,
        )
    print(f"{passed} of {len(problems)} problems are within their tolerances.")
    return 0 if problems and passed == len(problems) else 1


if __name__ == "__main__":
    sys.exit(main())
