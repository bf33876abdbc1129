"""Under loss=likelihood: how often value ± 1.96 stderr covers the truth, and a right model is doubted.

python -m benchmarks.likelihood_coverage [FITS [CASE ...]]

The data are an epidemic's 80 daily numbers, from SciPy's solver with fresh noise for each fit.
"""

import contextlib
import io
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import yaml
from scipy.integrate import solve_ivp

import node_cli
from node_cli.data.dataset import Floats

TRUTH = {"beta": 0.45, "gamma": 0.15, "seed": 2.0}
POPULATION, DAYS = 200.0, np.arange(80.0)
MODEL = {
    "states": {"well": POPULATION, "ill": "seed"},
    "equations": {"well": f"-beta*well*ill/{POPULATION}", "ill": f"beta*well*ill/{POPULATION} - gamma*ill"},
}


@dataclass(frozen=True)
class Case:
    noise: dict[str, object]
    draw: Callable[[np.random.Generator, Floats], object]
    parameters: dict[str, float] = field(default_factory=dict)  # Of the noise, with their true values.


CASES = {
    "poisson": Case({"distribution": "poisson"}, lambda random, mean: random.poisson(mean)),
    "normal": Case({}, lambda random, mean: random.normal(mean, 3)),
    "proportional": Case(
        {"sd": "sqrt(a^2 + (b*ill)^2)"},
        lambda random, mean: random.normal(mean, np.hypot(0.3, 0.1 * mean)),
        {"a": 0.3, "b": 0.1},
    ),
    "censored": Case(
        {"distribution": "lognormal", "censored_below": 0.5},
        lambda random, mean: mean * random.lognormal(0, 0.2, len(mean)),
    ),
    "negative_binomial": Case(
        {"distribution": "negative_binomial"},
        lambda random, mean: random.negative_binomial(8, 8 / (8 + mean)),
    ),
}


def true_curve() -> Floats:
    def slopes(t: float, y: Floats) -> list[float]:
        infections = TRUTH["beta"] * y[0] * y[1] / POPULATION
        return [-infections, infections - TRUTH["gamma"] * y[1]]

    span, start = (DAYS[0], DAYS[-1]), [POPULATION, TRUTH["seed"]]
    return np.asarray(solve_ivp(slopes, span, start, t_eval=DAYS, rtol=1e-11, atol=1e-11).y[1])


def fitted(case: Case, values: object) -> node_cli.Result:
    guesses = {"beta": 0.6, "gamma": 0.3, "seed": 1} | dict.fromkeys(case.parameters, 1)
    experiment = {
        "defaults": [
            {"override /model": "equations"},
            {"override /dataset": "table"},
            {"override /loss": "likelihood"},
        ],
        "dataset": {"path": "data.csv"},
        "model": MODEL | {"parameters": {name: {"init": x, "scale": "log"} for name, x in guesses.items()}},
        "loss": {"noise": {"ill": case.noise}},
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch("node_cli.runner.train.run.write_report"),
    ):
        pd.DataFrame({"t": DAYS, "ill": values}).to_csv(Path(folder, "data.csv"), index=False)
        (file := Path(folder, "model.yaml")).write_text(yaml.safe_dump(experiment, sort_keys=False))
        return node_cli.train(file, [f"hydra.run.dir={folder}/run"])


def covers(result: node_cli.Result, name: str, truth: float) -> bool:
    """A missing standard error counts as a miss."""
    value, error = (result.parameters[name][key] for key in ("value", "stderr"))
    return value is not None and error is not None and abs(value - truth) <= 1.96 * error


if __name__ == "__main__":
    fits, mean = int(sys.argv[1]) if sys.argv[1:] else 400, true_curve()
    for title in sys.argv[2:] or CASES:
        case = CASES[title]
        results = [fitted(case, case.draw(np.random.default_rng(seed), mean)) for seed in range(fits)]
        hits = np.array([[covers(each, *pair) for pair in TRUTH.items()] for each in results])
        shares = ", ".join(f"{name} {share:.1%}" for name, share in zip(TRUTH, hits.mean(0), strict=True))
        doubts = dict(Counter(code for each in results for code in each.doubts))
        print(
            f"{title}: {hits.mean():.1%} of {hits.size} intervals: {shares}. Doubts: {doubts or 'none'}",
            flush=True,
        )
