"""From typing the command to the orbit's target accuracy, for node-train and for a Diffrax script.

python -m benchmarks.time_to_target
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

_PATIENCE = 10  # The script is cut off after this many times node-train's time.


def command(folder: Path, cache: str, *overrides: str) -> tuple[float, float]:
    """Wall seconds and peak megabytes."""
    arguments = [
        Path(sys.executable).with_name("node-train"),
        "+experiment=orbit",
        f"hydra.run.dir={folder}",
        *overrides,
    ]
    began = time.perf_counter()
    process = subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": cache}
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        cold, warm = (command(Path(scratch, name), scratch) for name in ("cold", "warm"))
        print(
            "node-train, first run: {:.1f} s, {:.0f} MB; with its caches: {:.1f} s, {:.0f} MB".format(
                *cold, *warm
            )
        )
        scored = Path(scratch, "scored")  # The same run, with the next 852 samples as a test record.
        command(scored, scratch, "dataset.forecast=852")
        errors = json.loads((scored / "result.json").read_bytes())["metrics"]["test"]["rmse"]
        print(f"node-train: forecast RMSE {max(errors.values()):.2g}", flush=True)
        pd.read_csv(scored / "data.csv")[["chi", "phi"]].to_csv(
            scored / "plain.csv", header=False, index=False
        )
        script = [
            sys.executable,
            "-m",
            "benchmarks.orbit_diffrax",
            scored / "plain.csv",
            str(_PATIENCE * cold[0]),
        ]
        subprocess.run(script, check=True)


if __name__ == "__main__":
    main()
