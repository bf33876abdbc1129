"""The speed-up of two processes over one, with one thread each: python -m benchmarks.ranks

A step's time is the median in loss.csv, so start-up and the report are left out. It needs two idle cores.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from tests.runs import problems

WORKLOADS = {
    "adam": ["optimizer=adam", "model.networks.drag.hidden=[64,64]"],
    "lm": ["optimizer=lm", "model.networks.drag.hidden=[12,12]"],
}


def torchrun(processes: int) -> list[str]:
    """On the loopback address alone."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}"]


def loopback_environment() -> dict[str, str]:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": interface}


def measure(processes: int, arguments: list[str], run: Path) -> tuple[float, float]:
    """Seconds a step, and the final loss."""
    launcher = [sys.executable] if processes == 1 else torchrun(processes)
    command = [*launcher, "-m", "node_cli.cli.train", *arguments, "threads=1", f"hydra.run.dir={run}"]
    done = subprocess.run(command, env=loopback_environment(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr)
    seconds = [float(row["seconds"]) for row in problems.log_of(run)]
    return statistics.median(b - a for a, b in pairwise(seconds)), problems.result_of(run)["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=256)
    parser.add_argument("--steps", type=int, default=15)
    arguments = parser.parse_args()
    print(f"{'optimiser':10}{'1 process':>12}{'2 processes':>14}{'speed-up':>10}{'losses differ by':>18}")
    with tempfile.TemporaryDirectory() as folder:
        file = problems.spring(Path(folder), arguments.trajectories, samples=50)
        for name, overrides in WORKLOADS.items():
            job = [str(file), *overrides, f"train.steps={arguments.steps}"]
            (one, loss), (two, other) = (measure(n, job, Path(folder, f"{name}{n}")) for n in (1, 2))
            difference = abs(other - loss) / loss
            print(f"{name:10}{1e3 * one:9.1f} ms{1e3 * two:11.1f} ms{one / two:10.2f}{difference:18.1e}")


if __name__ == "__main__":
    main()
