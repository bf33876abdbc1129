"""What a large model costs after training: python -m benchmarks.outputs

A pointwise network and diffusion on a ring, with 21 samples. Each job has a process of its own. The times are
CPU seconds, with a C compiler's, and leave out the import of torch. The memory is the process' peak, with
the job's rise in it.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.memory import peak_megabytes

RUN = """
defaults: [{override /model: equations}, {override /dataset: table}, {override /solver: rk4}]
dataset: {path: data.npz}
solver: {step: 0.1}
optimizer: {name: adam}
train: {steps: 1}
model:
  states: {u: {shape: [%d], init: null}}
  parameters: {D: {init: 1}}
  networks: {r: {inputs: [u], hidden: [8]}}
  equations: {u: "r[0] + D*laplacian(u, periodic)"}
"""
JOBS = {
    "tables and report": [],
    "predict": ["predict", "--initial", "u=start.npy", "--out", "out.csv"],
    "predict from a CSV file": ["predict", "--data", "run/data.csv", "--out", "out.csv"],
    "export to C": ["export", "--format", "c", "--out", "c"],
    "export to torch": ["export", "--format", "torch", "--out", "torch"],
}


def write_problem(folder: Path, states: int) -> None:
    import numpy as np

    t, x = np.linspace(0, 2, 21), np.linspace(0, 2 * np.pi, states, endpoint=False)
    u = 1 / (1 + (1 / (0.3 + 0.2 * np.sin(x)) - 1) * np.exp(-t)[:, None])
    np.savez(folder / "data.npz", t=t, u=u)
    np.save(folder / "start.npy", u[0, ::-1])
    (folder / "run.yaml").write_text(RUN % states)


@contextmanager
def measured() -> Iterator[None]:
    before, began = peak_megabytes(), sum(os.times()[:4])
    yield
    cost = [sum(os.times()[:4]) - began, peak_megabytes(), peak_megabytes() - before]
    Path("cost.json").write_text(json.dumps(cost))


def work(job: str) -> None:
    import importlib

    import node_cli
    from node_cli.runner.train import run

    if JOBS[job]:
        command, *options = JOBS[job]
        with measured():
            assert importlib.import_module(f"node_cli.cli.{command}").main(["run", *options]) == 0
        return
    write = run._write_outputs

    def write_measured(*arguments: Any) -> None:
        with measured():
            write(*arguments)

    with patch.object(run, "_write_outputs", write_measured):
        assert node_cli.train("run.yaml", ["hydra.run.dir=run"]).status == "completed"


def row(states: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        write_problem(folder := Path(name), states)
        cells = []
        for job in JOBS:
            subprocess.run([sys.executable, "-m", "benchmarks.outputs", "--child", job, name], check=True)
            cells.append(
                "{:.1f} s, {:.0f} MB (+{:.0f})".format(*json.loads((folder / "cost.json").read_text()))
            )
        return [f"{states:,}", *cells, f"{(folder / 'run' / 'report.html').stat().st_size / 1000:.0f} kB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", nargs="+", type=int, default=[100, 1_000, 10_000])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        os.chdir(options.child[1])
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            work(options.child[0])
        return
    print("| states |", " | ".join(JOBS), "| report.html |\n" + "|---" * (len(JOBS) + 2) + "|")
    for states in options.states:
        print("|", " | ".join(row(states)), "|", flush=True)


if __name__ == "__main__":
    main()
