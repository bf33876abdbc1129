"""Under loss=likelihood: how often 95% intervals and bands cover the truth, and a right model is doubted.

python -m benchmarks.likelihood_coverage [--fits 400] [--profiles 100] [CASE ...]

The data are the number ill over 80 days of an epidemic, from SciPy's solver with fresh noise for each fit.
"""

import argparse
import contextlib
import io
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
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
POPULATION, LAST_DAY = 200.0, 79.0
FORECAST = np.arange(0.0, 91, 10)  # The bands' times. The last two are beyond the data.
MODEL = {
    "states": {"well": POPULATION, "ill": "seed"},
    "equations": {"well": f"-beta*well*ill/{POPULATION}", "ill": f"beta*well*ill/{POPULATION} - gamma*ill"},
}


@dataclass(frozen=True)
class Case:
    noise: dict[str, object]
    draw: Callable[[np.random.Generator, Floats], object]
    parameters: tuple[str, ...] = ()  # Of the noise.
    days: Floats = field(default_factory=lambda: np.linspace(0, LAST_DAY, 80))


CASES = {
    "poisson": Case({"distribution": "poisson"}, lambda random, mean: random.poisson(mean)),
    "normal": Case({}, lambda random, mean: random.normal(mean, 3)),
    "few": Case({}, lambda random, mean: random.normal(mean, 1), days=np.linspace(0, LAST_DAY, 20)),
    "proportional": Case(
        {"sd": "sqrt(a^2 + (b*ill)^2)"},
        lambda random, mean: random.normal(mean, np.hypot(0.3, 0.1 * mean)),
        ("a", "b"),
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


def true_curve(days: Floats) -> Floats:
    def slopes(t: float, y: Floats) -> list[float]:
        infections = TRUTH["beta"] * y[0] * y[1] / POPULATION
        return [-infections, infections - TRUTH["gamma"] * y[1]]

    start = [POPULATION, TRUTH["seed"]]
    return np.asarray(solve_ivp(slopes, (0, days[-1]), start, t_eval=days, rtol=1e-11, atol=1e-11).y[1])


@contextlib.contextmanager
def fitted(case: Case, values: object) -> Iterator[node_cli.Result]:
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
        pd.DataFrame({"t": case.days, "ill": values}).to_csv(Path(folder, "data.csv"), index=False)
        (file := Path(folder, "model.yaml")).write_text(yaml.safe_dump(experiment, sort_keys=False))
        yield node_cli.train(file, [f"hydra.run.dir={folder}/run"])


def covered(result: node_cli.Result, curve: Floats, with_profiles: bool) -> dict[str, list[bool]]:
    """An interval that is missing, open or infinite counts as a miss."""
    trained, hits = node_cli.load(result.folder), defaultdict(list)
    for name, truth in TRUTH.items():
        value, error = (result.parameters[name][key] for key in ("value", "stderr"))
        hits["± 1.96 stderr"].append(error is not None and abs(value - truth) <= 1.96 * error)
    band = trained.simulate(times=FORECAST, bands=0.95)
    hits["bands"] = list(band["ill_low"].le(curve) & band["ill_high"].between(curve, np.inf, "left"))
    for name, each in trained.profile(list(TRUTH)).parameters.items() if with_profiles else ():
        hits["profiles"].append(each.shape == "closed" and each.low <= TRUTH[name] <= each.high)
    return hits


def summary(hits: list[list[bool]]) -> str:
    """One fit's intervals miss together, so the error is taken over fits."""
    table = np.array(hits)
    error, each = table.mean(1).std() / np.sqrt(len(table)), table.mean(0)
    return f"{table.mean():.1%} ± {error:.1%} in {len(table)} fits; each {each.min():.1%} to {each.max():.1%}"


def measure(case: Case, fits: int, profiles: int) -> None:
    mean, curve, hits, doubts = true_curve(case.days), true_curve(FORECAST), defaultdict(list), Counter[str]()
    for seed in range(fits):
        with fitted(case, case.draw(np.random.default_rng(seed), mean)) as result:
            doubts.update(result.doubts)
            for kind, found in covered(result, curve, seed < profiles).items():
                hits[kind].append(found)
        if (seed + 1) % 50 == 0 or seed + 1 == fits:
            for kind, found in hits.items():
                print(f"  {kind}: {summary(found)}")
            print(f"  doubts: {dict(doubts) or 'none'}\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=400)
    parser.add_argument("--profiles", type=int, default=100, help="how many of the fits are also profiled")
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    options = parser.parse_args()
    for title in options.cases or CASES:
        print(title)
        measure(CASES[title], options.fits, options.profiles)
