"""Whole runs of a reaction and diffusion on 100, 1,000 and 10,000 points, from the command to its exit.

python -m benchmarks.sizes [--points 1000] [--models module] [OVERRIDE ...]

Each run has the default settings and an empty compile cache. The data are SciPy's, with noise.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from scipy.integrate import solve_ivp

from benchmarks.command import node_train

DIFFUSION, GROWTH, TIMES = 1.0, 0.8, np.linspace(0, 5, 21)
_WAVES = 8  # Points in half a typical wave of the first state.
_MODULE = """
import torch
from torch import nn


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.D = nn.Parameter(torch.tensor(0.5))
        layers = nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
        self.reaction = nn.Sequential(*layers)

    def forward(self, t, u):
        return self.D * (u.roll(1, 1) - 2 * u + u.roll(-1, 1)) + self.reaction(u[..., None])[..., 0]
"""
MODELS = ("physics", "network", "module")


def measurements(points: int, noise: float, seed: int = 0) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    smooth = np.exp(-((_WAVES * np.fft.rfftfreq(points)) ** 2))
    waves = np.fft.irfft(np.fft.rfft(random.standard_normal(points)) * smooth, points)
    start = 1 / (1 + np.exp(2 - 2 * waves / waves.std()))

    def slope(_: float, u: np.ndarray) -> np.ndarray:
        return DIFFUSION * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + GROWTH * u * (1 - u)

    values = solve_ivp(slope, TIMES[[0, -1]], start, t_eval=TIMES, rtol=1e-10, atol=1e-12).y.T
    values = np.column_stack([TIMES, values + noise * random.standard_normal(values.shape)])
    return pd.DataFrame(values, columns=["t", *(f"u{i}" for i in range(points))])


def experiment(folder: Path, kind: str, points: int, noise: float, seed: int = 0) -> Path:
    measurements(points, noise, seed).to_csv(folder / "data.csv", index=False)
    model: dict[str, Any] = {"states": {"u": {"shape": [points], "init": None}}}
    model["parameters"] = {"D": {"init": 0.5, "min": 0}}
    if kind == "physics":
        model["parameters"]["r"] = {"init": 0.4}
        model["equations"] = {"u": "D*laplacian(u, periodic) + r*u*(1 - u)"}
    elif kind == "network":
        model["networks"] = {"r": {"inputs": ["u"], "hidden": [16, 16]}}
        model["equations"] = {"u": "D*laplacian(u, periodic) + r[0]"}
    else:
        (folder / "field.py").write_text(_MODULE)
        model = {"_target_": "field.Field"}
    groups = [
        {"override /model": "custom" if kind == "module" else "equations"},
        {"override /dataset": "table"},
    ]
    settings = {"defaults": groups, "dataset": {"path": "data.csv"}, "model": model}
    (folder / "job.yaml").write_text(yaml.safe_dump(settings))
    return folder / "job.yaml"


def row(kind: str, points: int, noise: float, overrides: list[str], echo: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder, job = Path(scratch, "run"), experiment(Path(scratch), kind, points, noise)
        run = node_train([str(job), f"hydra.run.dir={folder}", *overrides], cache=scratch, echo=echo)
        result, log = json.loads((folder / "result.json").read_bytes()), pd.read_csv(folder / "loss.csv")
    found = result["parameters"]["D"]
    return [
        f"{kind}, {points:,}",
        f"{run.first_step:.1f} s",
        f"{1e3 * log['seconds'].diff().median():.0f} ms",
        str(result["steps"]),
        f"{run.seconds:.1f} s",
        f"{run.longest_silence:.1f} s",
        f"{run.megabytes:,.0f} MB",
        f"{found['value']:.4f}" + (f" ± {found['stderr']:.4f}" if found["stderr"] else ""),
        ", ".join(result["doubts"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--points", type=int, action="append")
    parser.add_argument("--models", choices=MODELS, action="append")
    parser.add_argument("--noise", type=float, default=0.01)
    parser.add_argument("--echo", action="store_true", help="show what each run prints, and when")
    options = parser.parse_args()
    columns = "model, states|first step|a step|steps|whole run|longest silence|peak memory|D (is 1)|doubts"
    print(f"| {columns.replace('|', ' | ')} |\n{'|---' * 9}|")
    for kind in options.models or MODELS:
        for points in options.points or (100, 1000, 10_000):
            print(
                f"| {' | '.join(row(kind, points, options.noise, options.overrides, options.echo))} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
