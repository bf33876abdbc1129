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

TRUTH = {"alpha": 1.3, "beta": 0.9, "gamma": 0.8, "delta": 1.8, "x0": 3.146, "y0": 1.542}
SETTINGS = [
    "model=equations",
    "dataset=lotka_volterra",
    "dataset.samples=61",
    "dataset.relative_noise=0",
    "dataset.noise=0.1",
    "loss.scale=none",
    "model.states={x: x0, y: y0}",
    "model.equations={x: alpha*x - beta*x*y, y: gamma*x*y - delta*y}",
    "model.parameters={" + ", ".join(f"{name}: {{init: 1}}" for name in TRUTH) + "}",
]


def covered(seed: int) -> list[bool]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch("node_cli.runner.train.run.write_report"),
    ):
        found = node_cli.train(None, [*SETTINGS, f"seed={seed}", f"hydra.run.dir={folder}"]).parameters
    return [
        abs(found[name]["value"] - value) <= 1.96 * found[name]["stderr"] for name, value in TRUTH.items()
    ]


if __name__ == "__main__":
    hits = np.array([covered(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 400)])
    shares = ", ".join(f"{name} {share:.1%}" for name, share in zip(TRUTH, hits.mean(0), strict=True))
    print(f"{hits.mean():.1%} of {hits.size} intervals from {len(hits)} fits: {shares}")
