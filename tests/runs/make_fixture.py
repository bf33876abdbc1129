"""Write the small run folders of the present format: python -m tests.runs.make_fixture [KIND ...]

Run it once for each new format. The folders of earlier formats stay as they are, and are all tested.
"""

import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import node_cli
from node_cli.runs.files import FORMAT
from node_cli.training.loop import Trainer
from tests.runs import problems

FIXTURES = Path(__file__).with_name("fixtures")
HERE = b"RUN_FOLDER"  # Stands for wherever the folder is unpacked: a config has absolute paths.
KEPT = (".hydra/config.yaml", ".hydra/job.yaml", "checkpoints/[lb]*.pt", "model/**/*.*", "*.csv", "*.json")
STEPS = 6
ADAM = ("optimizer=adam", f"train.steps={STEPS}")

EVENTS = """
defaults: [{override /model: equations}, {override /dataset: table}]
dataset: {path: measured.csv, time: t, trajectory: id, inputs: [wind]}
model:
  states: {h: null, v: v0, steps: 0}
  parameters:
    g: {init: 9.0}
    e: {init: 0.7, min: 0, max: 1}
    gust: {init: 0.42}
    v0: {init: 0.1, per_trajectory: true}
  equations: {h: v, v: wind - g, steps: 0}
  events:
    bounce: {when: h, direction: down, set: {v: -e*v}}
    gust: {at: [gust], set: {v: v + 0.5}}
    push: {rows: push, set: {v: v + push}}
    count: {every_step: true, set: {steps: steps + dt}}
    away: {when: h - 50, stop: true}
"""
MODULE = """
import torch


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
        self.rate = torch.nn.Parameter(torch.tensor(0.5))
        self.register_buffer("gain", torch.tensor(0.3))

    def forward(self, t, y):
        return self.gain * self.net(y) - self.rate * torch.cos(t) * y

    def events(self):
        return {"halve": {"at": [1.5], "set": lambda t, y: y / 2}}
""".lstrip()


def plain(folder):
    return problems.spring(folder, trajectories=2, samples=6), ADAM


def events(folder):
    t = np.arange(8) / 4
    rows = [
        f"{name},{when},{abs(height * np.cos(2 * when)):.4f},{int(when >= 1)},{'0.3' * (when == 0.75)}"
        for name, height in (("a", 2), ("b", 3))
        for when in t.tolist()
    ]
    (folder / "measured.csv").write_text("\n".join(["id,t,h,wind,push", *rows, ""]))
    (folder / "events.yaml").write_text(EVENTS)
    return folder / "events.yaml", ADAM


def custom(folder):
    return problems.custom(folder, MODULE), (*ADAM, "solver=tsit5")


def starts(folder):
    """Stopped by a signal in the second of three starts of the default plan."""
    return problems.spring(folder, trajectories=2, samples=16), ("train.starts=3",)


KINDS = {kind.__name__: kind for kind in (plain, events, custom, starts)}


def folder_of(version, kind):
    return FIXTURES / (f"format{version}" if kind == "plain" else f"format{version}-{kind}")


def stopping_in_the_second_start(step):
    def stopping(trainer):
        row = step(trainer)
        if (row.start, trainer.at.start_step) == (2, 3):
            signal.raise_signal(signal.SIGTERM)
        return row

    return stopping


def train(kind, folder):
    file, overrides = KINDS[kind](folder)
    if kind != "starts":
        node_cli.train(file, [f"hydra.run.dir={folder / 'run'}", *overrides])
        return
    node_cli.train(file, [f"hydra.run.dir={folder / 'unbroken'}", *overrides])
    with mock.patch.object(Trainer, "step", stopping_in_the_second_start(Trainer.step)):
        node_cli.train(file, [f"hydra.run.dir={folder / 'run'}", *overrides])
    shutil.copy(folder / "unbroken" / "result.json", folder / "run" / "unbroken.json")
    # A stopped run has no predictions of its own.
    node_cli.load(folder / "run").simulate().to_csv(folder / "run" / "predicted.csv", index=False)


def make(kind, target):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        train(kind, folder)
        shutil.rmtree(target, ignore_errors=True)
        for path in (path for pattern in KEPT for path in (folder / "run").glob(pattern)):
            if "__pycache__" in path.parts:
                continue
            copy, content = target / path.relative_to(folder / "run"), path.read_bytes()
            if path.suffix in (".yaml", ".json"):
                for place in (folder / "run", folder / "unbroken", folder, FIXTURES.parents[2]):
                    content = content.replace(bytes(place), HERE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        for source in (folder / "measured.csv", *folder.glob("*.py")):
            shutil.copy(source, target)


def unpack(version, target, kind="plain"):
    for file in shutil.copytree(folder_of(version, kind), target).glob(".hydra/*.yaml"):
        file.write_bytes(file.read_bytes().replace(HERE, bytes(target)))
    return target


if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:
        make(kind, folder_of(FORMAT, kind))
