"""Trains each built-in experiment and real-data example with its defaults, and prints its figure of merit.

python -m benchmarks.targets [NAME ...] [--data FOLDER] [--seeds N]
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import torch
from scipy.integrate import solve_ivp

import node_cli
from node_cli.runs.result import Result

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
Train = Callable[..., Result]  # Of further overrides.


def read(result: Result, name: str) -> pd.DataFrame:
    return pd.read_csv(Path(result.folder, name))


def metric(result: Result, split: str, name: str) -> float:
    value = (result.metrics[split] or {})[name]
    return max(value.values()) if isinstance(value, dict) else value


def forecast_error(train: Train) -> float:
    return metric(train("dataset.forecast=852"), "test", "rmse")


def sum_of_squares(train: Train) -> float:
    return metric(train(), "train", "sse")


def held_out_error(train: Train) -> float:
    result = train()
    return metric(result, "test" if result.metrics["test"] else "validation", "rmse")


def held_out_psnr(train: Train) -> float:
    return metric(train(), "validation", "psnr")


def relative_rate_error(train: Train) -> float:
    result = train()
    rates = read(result, "data.csv")[["chi_rate", "phi_rate"]].to_numpy()
    return float(np.sqrt(metric(result, "train", "sse") / (rates**2).sum()))


def loss_ratio(train: Train) -> float:
    return (train().loss or 0) / (train("train.steps=0").loss or 0)


def distance_ratio(train: Train) -> float:
    """On fresh starts: neither trained on, nor used to choose the best weights."""
    weights = [train("train.steps=0").folder, train().folder]
    fresh = [train("train.steps=0", "seed=1000", f"train.init_from={folder}") for folder in weights]
    before, after = (read(result, "predictions.csv")["distance"].mean() for result in fresh)
    return float(after / before)


def lorenz_errors(run: Path | str) -> tuple[float, float]:
    """The field's relative error on the attractor, and the worst of the states' long-run spreads."""

    def lorenz(t: float, state: np.ndarray) -> np.ndarray:
        x, y, z = state
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    times, model = np.arange(0, 1000, 0.02), node_cli.load(run)
    path = solve_ivp(lorenz, (0, 1000), [-8, 7, 27], "DOP853", times, rtol=1e-8).y
    with torch.no_grad():
        learned = model.field(torch.tensor(0.0), torch.from_numpy(path.T)).numpy()
    field_error = np.linalg.norm(learned - lorenz(0, path).T) / np.linalg.norm(lorenz(0, path))
    spreads = model.simulate(times=times)[["x", "y", "z"]].to_numpy().std(0)
    return float(field_error), float(np.abs(spreads / path.std(1) - 1).max())


def reaction_error(train: Train) -> float:
    model, levels = node_cli.load(train().folder), torch.linspace(0, 1, 101, dtype=torch.float64)
    network = model.networks["r"]
    with torch.no_grad():
        return float((network(levels[:, None])[:, 0] - levels * (1 - levels)).abs().max())


def worst_error_of(**truth: float) -> Callable[[Train], float]:
    def measure(train: Train) -> float:
        found = train().parameters
        return max(abs((found[name]["value"] or 0) / value - 1) for name, value in truth.items())

    return measure


@dataclass(frozen=True)
class Case:
    figure: str
    measure: Callable[[Train], float]
    overrides: tuple[str, ...] = ()
    data: str | None = None  # The file of a real-data example.
    random: bool = True  # Whether to try several seeds.


def _orbit(*overrides: str) -> Case:
    return Case("RMSE over the next 852 samples", forecast_error, overrides)


_PHOTOGRAPH = f"dataset.path={Path(matplotlib.get_data_path(), 'sample_data', 'grace_hopper.jpg')}"
_LYNX = worst_error_of(alpha=0.5402, beta=0.02717, gamma=0.7964, delta=0.02369)
_THEOPHYLLINE = {
    "lKe[1]": -2.92,
    "lKa[1]": 0.575,
    "lCl[1]": -3.92,
    "lKe[9]": -2.45,
    "lKa[9]": 2.182,
    "lCl[9]": -3.42,
}
CASES = {
    "orbit": _orbit(),
    "orbit p=10 e=0.5": _orbit("dataset.parameters.p=10", "dataset.parameters.e=0.5"),
    "orbit p=20 e=0.7": _orbit("dataset.parameters.p=20", "dataset.parameters.e=0.7"),
    "orbit_waveform": Case("sum of squares", sum_of_squares),
    "orbit_rates": Case("relative L2 error", relative_rate_error),
    "spiral": Case("sum of squares", sum_of_squares),
    "spiral float32": Case("sum of squares", sum_of_squares, ("dtype=float32",)),
    "spiral mps": Case(
        "sum of squares", sum_of_squares, ("device=mps", "device.rehearse=true"), random=False
    ),
    "kicks": Case("loss, after over before", loss_ratio),
    "kicks tsit5": Case("loss, after over before", loss_ratio, ("solver=tsit5",), random=False),
    "ball": Case("relative error of g and e", worst_error_of(g=9.81, e=0.8)),
    "landing": Case("mean distance, after over before", distance_ratio),
    "robertson": Case("relative error of k1 and k2", worst_error_of(k1=0.04, k2=3e7)),
    "pendulum": Case("held-out RMSE", held_out_error),
    "lorenz": Case("relative error of the field", lambda train: lorenz_errors(train().folder)[0]),
    "lorenz spread": Case("error of the long-run spread", lambda train: lorenz_errors(train().folder)[1]),
    "fisher_kpp": Case("largest error of the reaction on [0, 1]", reaction_error),
    "fisher_kpp 1024": Case(
        "largest error of the reaction on [0, 1]", reaction_error, ("dataset.parameters.points=1024",)
    ),
    "reaction_diffusion": Case("relative error of Du and Dv", worst_error_of(Du=0.5, Dv=1)),
    "latent": Case("test paths' RMS distance from the truth", lambda train: metric(train(), "test", "error")),
    "flow": Case("test negative log density", lambda train: metric(train(), "test", "loss")),
    "classifier": Case("test accuracy", lambda train: metric(train(), "test", "accuracy")),
    "image": Case("held-out PSNR in dB", held_out_psnr),
    "image photograph": Case("held-out PSNR in dB", held_out_psnr, (_PHOTOGRAPH,), random=False),
    "image photograph fourier": Case(
        "held-out PSNR in dB", held_out_psnr, (_PHOTOGRAPH, "model.fourier_features=256"), random=False
    ),
    "lynx_hare": Case("relative error of the rates", _LYNX, data="hudson-bay-lynx-hare.csv", random=False),
    "alpha_pinene": Case("sum of squares", sum_of_squares, data="alpha_pinene.csv", random=False),
    "theophylline": Case("relative error", worst_error_of(**_THEOPHYLLINE), data="Theoph.csv", random=False),
    "phenobarbital": Case("sum of squares", sum_of_squares, data="Phenobarb.csv", random=False),
    "cascaded_tanks": Case("test RMSE", held_out_error, data="cascaded_tanks.csv"),
    "silverbox": Case("test RMSE", held_out_error, data="SNLS80mV.csv", random=False),
}


def figures(name: str, case: Case, seeds: int, data: Path | None, scratch: str) -> Iterator[float]:
    source = name.split()[0]
    file = EXAMPLES / f"{source}.yaml" if case.data else None
    first = f"dataset.path={data / case.data}" if case.data and data else f"+experiment={source}"
    for seed in range(seeds if case.random else 1):

        def train(*more: str, seed: int = seed) -> Result:
            folder = f"hydra.run.dir={tempfile.mkdtemp(dir=scratch)}"
            with contextlib.redirect_stdout(io.StringIO()):
                return node_cli.train(file, [first, *case.overrides, f"seed={seed}", *more, folder])

        yield case.measure(train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--data", type=Path, help="a folder with the public files that examples/ names")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.names or [name for name, case in CASES.items() if arguments.data or not case.data]:
        with tempfile.TemporaryDirectory() as scratch:
            values = list(figures(name, CASES[name], arguments.seeds, arguments.data, scratch))
        listed = " ".join(f"{value:.6g}" for value in values)
        print(f"{name}: {CASES[name].figure}: median {statistics.median(values):.6g} of {listed}", flush=True)


if __name__ == "__main__":
    main()
