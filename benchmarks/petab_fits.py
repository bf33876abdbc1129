"""How many random starts reach the likelihood of a PEtab problem's nominal values, and in what time.

    python -m benchmarks.petab_fits PROBLEM.yaml [--starts 100] [OVERRIDE ...]

A run's first start is at the nominal values, so it has one more than is counted.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd

SAME = 0.01  # In nll.


def command(name: str, *arguments: str) -> None:
    subprocess.run(
        [sys.executable, "-m", f"node_cli.cli.{name}", *arguments], check=True, capture_output=True
    )


def trained(folder: Path, name: str, *overrides: str) -> dict[str, Any]:
    command("train", str(folder / "experiment.yaml"), *overrides, f"hydra.run.dir={folder / name}")
    return dict(json.loads((folder / name / "result.json").read_bytes()))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem")
    parser.add_argument("--starts", type=int, default=100)
    options, overrides = parser.parse_known_args()
    command("import_", options.problem, "--out", str(folder))
    nominal = trained(folder, "nominal", "train.steps=0")  # It also compiles the model.
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    result = trained(folder, "fit", f"train.starts={options.starts + 1}", *overrides)
    print(f"{time.perf_counter() - start:.1f} s, {sum(os.times()[:4]) - cpu:.1f} s of CPU")
    losses = pd.read_csv(folder / "fit/starts.csv")["loss"][1 : options.starts + 1]
    reached = ((losses - nominal["loss"]) * nominal["measurements"] < SAME).sum()
    print(
        f"{reached} of {len(losses)} random starts reached {nominal['nll']:.3f}; the best {result['nll']:.3f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
