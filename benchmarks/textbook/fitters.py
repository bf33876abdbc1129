"""The gauntlet's contenders: a checkout of node-train, and SciPy's least squares."""

import json
import os
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.textbook.cases import Case, KnownEquations
from benchmarks.textbook.reference import DIFFERENCE_STEP

TIME_LIMIT = "time-limit"


@dataclass
class Fit:
    status: str  # "completed", or how else it ended.
    seconds: float  # Of CPU time, without the C compiler's.
    steps: int = 0
    parameters: dict[str, float] = field(default_factory=dict)  # In the case's units.
    predictions: pd.DataFrame | None = None
    findings: list[tuple[str, str]] = field(default_factory=list)  # The severity and the code of each.
    converged: bool | None = None
    stop_reason: str | None = None


class Checkout:
    """Many cases share one process, which is replaced if a case ends it."""

    def __init__(self, root: Path, overrides: Sequence[str], limit: float) -> None:
        self.root, self.overrides, self.limit = root.resolve(), overrides, limit
        self.worker: subprocess.Popen[str] | None = None

    def fit(self, case: Case, folder: Path) -> Fit:
        self.worker = self.worker or self._start()
        overrides = [*self.overrides, f"hydra.run.dir={folder / 'run'}"]
        request = {"file": str(case.write(folder)), "overrides": overrides, "limit": self.limit}
        print(json.dumps(request), file=self.worker.stdin, flush=True)
        if not (line := self.worker.stdout.readline()):
            return Fit(TIME_LIMIT, self.limit) if self.close() == -signal.SIGPROF else Fit("crashed", 0.0)
        reply, predictions = json.loads(line), folder / "run" / "predictions.csv"
        return Fit(
            reply["status"],
            reply["seconds"],
            reply.get("steps", 0),
            {name: entry["value"] for name, entry in reply.get("parameters", {}).items()},
            pd.read_csv(predictions) if predictions.is_file() else None,
            [(finding["severity"], finding["code"]) for finding in reply["findings"]],
            reply.get("converged"),
            reply.get("stop_reason"),
        )

    def _start(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": str(self.root)}
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, cwd=self.root
        )

    def close(self) -> int | None:
        worker, self.worker = self.worker, None
        if worker is None:
            return None
        worker.communicate()
        return worker.returncode


class SciPy:
    """`least_squares` from the same guesses and bounds.

    It is given the reference solver, which knows the natural units and where the equations jump, so that only
    the optimiser is tried. `success=False` counts as its warning. Its defaults assume parameters of order 1,
    so if `scaled`, each is divided by its guess and the difference step suits the solver's tolerance.
    """

    def __init__(self, limit: float, scaled: bool = True) -> None:
        self.limit, self.scaled = limit, scaled

    def fit(self, case: KnownEquations, folder: Path) -> Fit:
        began, names = time.process_time(), list(case.guess)
        guess = np.array(list(case.guess.values()))
        unit, step = (guess, DIFFERENCE_STEP) if self.scaled else (np.ones(len(names)), None)

        def residuals(x: np.ndarray) -> np.ndarray:
            if time.process_time() - began > self.limit:
                raise TimeoutError
            return case.residuals(case.natural(dict(zip(names, x * unit, strict=True))))

        ends = [("min", -np.inf), ("max", np.inf)]
        bounds = np.array([[case.bounds(name).get(end, default) for name in names] for end, default in ends])
        try:
            with warnings.catch_warnings(action="ignore"):
                found = least_squares(residuals, guess / unit, bounds=bounds / unit, diff_step=step)
        except TimeoutError:
            return Fit(TIME_LIMIT, self.limit)
        except ValueError:  # The residuals at the guess, or a Jacobian, are not finite.
            return Fit("failed", time.process_time() - began)
        return Fit(
            "completed",
            time.process_time() - began,
            int(found.njev),
            dict(zip(names, (found.x * unit).tolist(), strict=True)),
            findings=[] if found.success else [("warning", "not-converged")],
            converged=bool(found.success),
        )

    def close(self) -> None:
        pass
