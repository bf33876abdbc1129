"""The resident memory of node-train over a long run: python -m benchmarks.long_run"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.kills import start, text_of
from tests.runs import problems

OVERRIDES = ("optimizer=adam", "train.batch_size=3", "dataset.validation=0.2", "train.checkpoint_seconds=1")
MOST_GROWTH = 5.0  # Megabytes.


def megabytes(process: int) -> float:
    size = subprocess.run(["ps", "-o", "rss=", "-p", str(process)], capture_output=True, check=False).stdout
    return int(size or 0) * 1024 / 1e6


def resident_megabytes(process: int) -> float:
    """Linux says it in /proc, where `ps` may not be installed."""
    for line in text_of(Path(f"/proc/{process}/status")).splitlines():
        if line.startswith("VmRSS:"):
            return int(line.split()[1]) * 1024 / 1e6
    return 0.0 if sys.platform == "linux" else megabytes(process)


def sample(steps: int, folder: Path) -> list[tuple[int, float]]:
    """Steps and megabytes while it trains. The report that follows is not part of this."""
    run, samples = folder / "run", []
    process = start([str(problems.spring(folder)), *OVERRIDES, f"train.steps={steps}"], run)
    while process.poll() is None:
        size, step = resident_megabytes(process.pid), text_of(run / "loss.csv").count("\n") - 1
        if 0 < step < steps:
            samples.append((step, size))
        time.sleep(0.25)
    if process.returncode:
        raise SystemExit(text_of(run.with_suffix(".err")))
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        samples = sample(steps, Path(folder))
    if len(samples) < 10:
        raise SystemExit("The run was too short to measure: give more steps.")
    print(f"{'step':>8} {'MB':>8}")
    for tenth in range(11):
        step, size = samples[tenth * (len(samples) - 1) // 10]
        print(f"{step:8} {size:8.1f}")
    settled = [size for step, size in samples if step >= steps // 10]
    growth = max(settled) - settled[0]
    print(f"Growth after the first tenth of the steps: {growth:.1f} MB")
    return int(growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
