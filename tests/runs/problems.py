"""Small synthetic problems, as files in a folder. The benchmarks use them too."""

import csv
import json
from pathlib import Path

import numpy as np
import torch

from node_cli.runs.checkpoint import read_checkpoint

HEAD = """
defaults:
  - override /model: {model}
  - override /dataset: table
dataset: {{path: measured.csv, time: t, trajectory: id}}
"""
# x is measured and v is hidden, so segments have variables of their own.
SPRING = """
model:
  states: {x: null, v: v0}
  parameters:
    k: {init: 3.0, min: 0.5, max: 9.0}
    v0: {init: 0.1, per_trajectory: true}
  networks:
    drag: {inputs: [v], hidden: [3], outputs: 1, penalty: 1e-6}
  equations:
    x: v
    v: -k*x + drag[0]
"""
CUSTOM = """
model: {_target_: field.Field}
solver: {step: 1.0}
"""
# It draws from every kind of generator, and its result depends on a buffer that it writes to.
NOISY_FIELD = """
import random

import numpy as np
import torch


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.5 + 0.1 * np.random.rand()))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("ones", torch.ones(()).expand(3))
        self.mine, self.other = torch.Generator().manual_seed(5), np.random.default_rng(6)

    def forward(self, t, y):
        self.calls += 1
        draws = np.random.rand() + random.random() + self.other.random() + 1e-3 * self.calls.item()
        noise = torch.randn_like(y) + torch.rand(y.shape, generator=self.mine) + draws
        return -self.rate * y + 1e-3 * noise * torch.cos(t)
"""


def write_data(folder, trajectories=5, samples=16):
    """A damped spring in closed form, with a little noise."""
    random, t = np.random.default_rng(0), np.linspace(0, 3, samples)
    lines = ["id,t,x"]
    for i in range(trajectories):
        x = np.exp(-0.2 * t) * ((1 + 0.2 * (i % 5)) * np.cos(2 * t) + 0.1 * (i % 7) * np.sin(2 * t))
        x += 0.01 * random.standard_normal(samples)
        lines += [f"s{i},{when:.6g},{value:.5f}" for when, value in zip(t, x, strict=True)]
    (folder / "measured.csv").write_text("\n".join(lines) + "\n")


def spring(folder, trajectories=5, samples=16, model=SPRING):
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder, trajectories, samples)
    (folder / "spring.yaml").write_text(HEAD.format(model="equations") + model)
    return folder / "spring.yaml"


def custom(folder, source=NOISY_FIELD):
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder, trajectories=3, samples=4)
    (folder / "field.py").write_text(source)
    head = HEAD.format(model="custom").replace("table\n", "table\n  - override /solver: euler\n")
    (folder / "custom.yaml").write_text(head + CUSTOM)
    return folder / "custom.yaml"


def log_of(run):
    with Path(run, "loss.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def result_of(run):
    return json.loads(Path(run, "result.json").read_text())


def findings_of(run):
    return json.loads(Path(run, "diagnostics.json").read_text())["findings"]


def record_of(run):
    """Every number that a run ends with, exactly, but for its timings."""
    record = {key: value for key, value in result_of(run).items() if key not in ("seconds", "folder")}
    record["log"] = [{**row, "seconds": None} for row in log_of(run)]
    record["predictions"] = Path(run, "predictions.csv").read_text()
    for name in ("last", "best"):
        model = read_checkpoint(Path(run), name)[0]["model"]
        tensors = {key: torch.Tensor.tolist(tensor) for key, tensor in model["tensors"].items()}
        record[name] = {**model, "tensors": tensors}
    return record


def seconds_carry_on(run):
    seconds = [*(float(row["seconds"]) for row in log_of(run)), result_of(run)["seconds"]]
    return seconds == sorted(seconds)
