"""How often value ± 1.96 stderr covers the truth, over repeated fits to freshly simulated noise.

python -m benchmarks.coverage [FITS]
"""

import contextlib
import io
import sys
import tempfile
from unittest import mock

import numpy as np

import node_cli

RATES = {"alpha": 1.3, "beta": 0.9, "gamma": 0.8, "delta": 1.8}
CASES = {
    "starts as parameters": (RATES | {"x0": 3.146, "y0": 1.542}, "{x: x0, y: y0}"),
    "starts from the data": (RATES, "{x: null, y: null}"),
}
SETTINGS = [
    "model=equations",
    "dataset=lotka_volterra",
    "dataset.samples=61",
    "dataset.relative_noise=0",
    "dataset.noise=0.1",
    "loss.scale=none",
    "model.equations={x: alpha*x - beta*x*y, y: gamma*x*y - delta*y}",
]


def covered(truth: dict[str, float], states: str, seed: int) -> list[bool]:
    guesses = ", ".join(f"{name}: {{init: 1}}" for name in truth)
    case = [f"model.states={states}", f"model.parameters={{{guesses}}}", f"seed={seed}"]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch("node_cli.runner.train.run.write_report"),
    ):
        found = node_cli.train(None, [*SETTINGS, *case, f"hydra.run.dir={folder}"]).parameters
    return [
        abs(found[name]["value"] - value) <= 1.96 * found[name]["stderr"] for name, value in truth.items()
    ]


if __name__ == "__main__":
    fits = int(sys.argv[1]) if sys.argv[1:] else 400
    for title, (truth, states) in CASES.items():
        hits = np.array([covered(truth, states, seed) for seed in range(fits)])
        shares = ", ".join(f"{name} {share:.1%}" for name, share in zip(truth, hits.mean(0), strict=True))
        print(f"{title}: {hits.mean():.1%} of {hits.size} intervals from {fits} fits: {shares}")
