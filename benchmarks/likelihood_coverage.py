"""Under loss=likelihood: how often 95% intervals and bands cover the truth.

python -m benchmarks.likelihood_coverage [--fits 800] [--profiles 200] [CASE ...]

The data are the number ill over 80 days of an epidemic, from SciPy's solver with fresh noise for each fit.
One run sets up each case. Every further data set is fitted from there by its optimiser, which is far cheaper.
"""

import argparse
import contextlib
import io
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.integrate import solve_ivp

import node_cli
from node_cli.data.dataset import Floats
from node_cli.runner.inference.reopened import Reopened, reopened
from node_cli.runner.trained import TrainedModel
from node_cli.training.estimate import Estimate
from node_cli.training.refit import refitted
from node_cli.training.review import Review, StopReason
from node_cli.training.tasks.factory import Tasks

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
def fitted(case: Case, values: object) -> Iterator[TrainedModel]:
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
    ):
        pd.DataFrame({"t": case.days, "ill": values}).to_csv(Path(folder, "data.csv"), index=False)
        (file := Path(folder, "model.yaml")).write_text(yaml.safe_dump(experiment, sort_keys=False))
        yield node_cli.load(node_cli.train(file, [f"hydra.run.dir={folder}/run"]).folder)


def fit_again(trained: TrainedModel, first: Estimate, values: object) -> Review:
    """Leaves `trained` as if it had been fitted to these values."""
    (record,), variables = trained.dataset.trajectories, first.task.variables
    record = replace(record, columns={"ill": np.asarray(values, np.float64)})
    dataset = replace(trained.dataset, trajectories=[record])
    task = Tasks(variables, dataset, first.task.backend, trained.config.loss).get()
    variables.write(x := refitted(task, first.x, first.noise)[1])
    trained._fit = Reopened(Estimate.at(task, x), [])
    return Review(task, x, StopReason.CONVERGED)


def covered(trained: TrainedModel, review: Review, curve: Floats, profiled: str) -> dict[str, list[bool]]:
    """An interval that is missing, open or infinite counts as a miss."""
    values, errors, hits = trained.parameters, review.reported_uncertainty.stderr, defaultdict(list)
    for name, truth in TRUTH.items():
        hits["± 1.96 stderr"].append(abs(values[name] - truth) <= 1.96 * errors.get(name, np.nan))
    band = trained.simulate(times=FORECAST, bands=0.95)
    hits["bands"] = list(band["ill_low"].le(curve) & band["ill_high"].between(curve, np.inf, "left"))
    if profiled:
        each = trained.profile(profiled).parameters[profiled]
        hits["profiles"] = [each.shape == "closed" and each.low <= TRUTH[profiled] <= each.high]
    return hits


def summary(hits: list[list[bool]]) -> str:
    """One fit's intervals miss together, so the error is taken over fits."""
    table = np.array(hits)
    error, each = table.mean(1).std() / np.sqrt(len(table)), table.mean(0)
    return f"{table.mean():.1%} ± {error:.1%} in {len(table)} fits; each {each.min():.1%} to {each.max():.1%}"


def measure(case: Case, fits: int, profiles: int) -> None:
    mean, curve, hits = true_curve(case.days), true_curve(FORECAST), defaultdict(list)
    with fitted(case, case.draw(np.random.default_rng(10**6), mean)) as trained:
        first = reopened(trained.folder, trained.config, trained.dataset, trained.model, trained.placement)
        for seed in range(fits):
            review = fit_again(trained, first.estimate, case.draw(np.random.default_rng(seed), mean))
            profiled = list(TRUTH)[seed % len(TRUTH)] if seed < profiles else ""
            for kind, found in covered(trained, review, curve, profiled).items():
                hits[kind].append(found)
    for kind, found in hits.items():
        print(f"  {kind}: {summary(found)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=800)
    parser.add_argument("--profiles", type=int, default=200, help="how many fits have a parameter profiled")
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    options = parser.parse_args()
    for title in options.cases or CASES:
        print(title)
        measure(CASES[title], options.fits, options.profiles)
