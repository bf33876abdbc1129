"""Small runs of every kind, each trained once for all the tests that read it."""

import atexit
import io
import shutil
import tempfile
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import node_cli
from tests.predict.array_runs import ARRAYS

TABLE = "defaults: [{override /model: %s}, {override /dataset: table}, {override /solver: %s}]\n"
EQUATIONS = TABLE % ("equations", "dopri5")
WAVE = "t,x,v\n" + "".join(f"{t},{np.cos(t)},{-np.sin(t)}\n" for t in np.arange(13) / 2)
DRIVEN = "t,x,u\n0,1,0\n0.5,0.8,1\n1.5,0.9,\n2,1.1,3\n3,1.5,1\n4,1.2,2\n"

FILES = {
    # Doses, an input, a covariate, a parameter for each subject, renamed columns and a late origin.
    "dosed": {
        "run.yaml": EQUATIONS
        + """
dataset: {path: data.csv, time: Hour, trajectory: Who, columns: {level: Conc},
  inputs: [drip], covariates: [kg]}
solver: {rtol: 1e-10, atol: 1e-12}
train: {steps: 0}
model:
  states: {level: null}
  parameters: {k: {init: 0.5}, boost: {init: 1, per_trajectory: true}, lambda: 1}
  equations: {level: -k*level + lambda*boost*drip/kg}
  events: {dose: {rows: mg, set: {level: level + mg/kg}}}
""",
        "data.csv": "Who;Hour;Conc;drip;kg;mg\n"
        "a;100;1;0;2;\na;101;0,6;0;2;\na;101;;0;2;4\na;102;1,6;1;2;\na;103;1,4;1;2;\n"
        '"=b"",*/??/";100;2;0;4;\n"=b"",*/??/";102;0,7;0;4;\n',
    },
    # A map, not a flow: one Euler step to each sample, and a count of the steps.
    "counted": {
        "run.yaml": TABLE % ("equations", "euler")
        + """
dataset: {path: data.csv}
solver: {step: null}
train: {steps: 0}
model:
  states: {x: 1, steps: 0}
  parameters: {k: {init: 1}}
  equations: {x: -k*x, steps: 0}
  events: {tick: {every_step: true, set: {steps: steps + 1}}}
""",
        "data.csv": "t,x\n" + "".join(f"{i / 10},{0.9**i}\n" for i in range(11)),
    },
    "dropped": {
        "run.yaml": """
defaults: [{override /model: equations}, {override /dataset: scenarios}, {override /loss: objective}]
dataset: {until: 4, each: {h0: [1, 5, 500]}}
loss: {minimize: t}
train: {steps: 0}
model:
  states: {h: h0, v: 0, bounces: 0}
  parameters: {g: {init: 10}}
  equations: {h: v, v: -g, bounces: 0}
  events:
    bounce: {when: h, direction: down, set: {v: -0.5*v, bounces: bounces + 1}}
    rest: {when: h + (bounces < 1), direction: down, stop: true}
    gust: {at: [3.5], set: {v: v + 1}}
""",
    },
    # At a loose tolerance two solvers agree closely only if they take the same steps.
    "bouncing": {
        "run.yaml": """
defaults: [{override /model: equations}, {override /dataset: scenarios}, {override /loss: objective}]
dataset: {until: 1, each: {h0: [1, 1.3, 1.7, 2, 2.6, 3, 4, 5]}}
solver: {rtol: 1e-4}
loss: {minimize: h}
train: {steps: 0}
model:
  states: {h: h0, v: 0}
  parameters: {g: {init: 10}}
  equations: {h: v, v: -g - 0.2*v*abs(v)}
  events: {bounce: {when: h, direction: down, set: {v: -0.6*v}}}
""",
    },
    "exploding": {
        "run.yaml": EQUATIONS
        + """
dataset: {path: data.csv}
train: {steps: 0}
model: {states: {y: 1}, parameters: {a: {init: 1}}, equations: {y: a*y^2}}
""",
        "data.csv": "t,y\n0,1\n0.15,1.2\n0.3,1.4\n0.45,1.8\n",
    },
    "differenced": {
        "run.yaml": TABLE % ("equations", "rk4")
        + """
dataset: {path: data.csv}
solver: {step: 0.2}
train: {steps: 0}
model:
  states: {q: 0, p: 1}
  parameters: {w: {init: 1}}
  networks: {drag: {inputs: [p], hidden: [6], activation: gelu}}
  define: {torch: -w*q}
  equations: {q: p, p: "torch + where(p > 0, drag[0]*sqrt(p), max(drag(2*q)[0], 0)) + 0.1*(t > 2)"}
  observe: {x: diff(q), v: 2*diff2(q) + q}
""",
        "data.csv": WAVE,
    },
    "stiff": {
        "run.yaml": TABLE % ("equations", "stiff")
        + """
dataset: {path: data.csv, inputs: [u], hold: cubic, start: -1}
train: {steps: 0}
model: {states: {x: 0, z: 1}, parameters: {k: {init: 1000}}, equations: {x: k*(z - x^3), z: u - z*x}}
""",
        "data.csv": DRIVEN,
    },
    "switching": {
        "run.yaml": TABLE % ("equations", "auto")
        + """
dataset: {path: data.csv, inputs: [u], hold: cubic, start: -1}
train: {steps: 0}
model: {states: {x: 0, z: 1}, parameters: {k: {init: 1e7}}, equations: {x: k*(z - x), z: u - z*x}}
""",
        "data.csv": DRIVEN,
    },
    "black_box": {
        "run.yaml": TABLE % ("mlp", "tsit5")
        + """
dataset: {path: data.csv, inputs: [u], hold: linear, validation: 0.3}
model: {hidden: [7], latent: 1}
optimizer: {name: adam, lr: 0.05}
train: {steps: 10}
""",
        "data.csv": DRIVEN,
    },
    "hamiltonian": {
        "run.yaml": TABLE % ("hamiltonian", "midpoint")
        + "dataset: {path: data.csv}\nmodel: {hidden: [8]}\ndtype: float32\ntrain: {steps: 3}\n",
        "data.csv": WAVE,
    },
    "coordinates": {
        "run.yaml": TABLE % ("coordinate_mlp", "dopri5")
        + """
dataset: {path: data.csv}
model: {inputs: [x^2], outputs: [v], hidden: [8], output: linear, fourier_features: 3}
train: {steps: 0}
""",
        "data.csv": WAVE,
    },
    "custom": {
        "run.yaml": TABLE % ("custom", "dopri5")
        + "dataset: {path: data.csv}\nmodel: {_target_: model.Spring, start: 0.8}\ntrain: {steps: 3}\n",
        "data.csv": WAVE,
        "model.py": """
import torch
from parts.forces import pull

class Spring(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        print("building")
        self.k = torch.nn.Parameter(torch.tensor(start))

    def forward(self, t, y):
        return torch.stack([pull(self.k, y[:, 1]), y[:, 0] * torch.tensor(1.1)], 1)
""",
        "parts/forces.py": "def pull(k, x):\n    return -k * x\n",
    },
}


@cache
def scratch():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def train(file, folder, *overrides):
    with patch("node_cli.runner.train.run.write_report"), redirect_stdout(io.StringIO()):
        result = node_cli.train(file, [f"hydra.run.dir={folder}", *overrides])
    assert result.status == "completed", result.reason
    return result


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / "run.yaml"


@cache
def moved_run(name, *overrides):
    """A run folder that is no longer where it was made, and whose data and Python are gone."""
    home = Path(tempfile.mkdtemp(dir=scratch()))
    train(write_files(home / "project", (FILES | ARRAYS)[name]), home / "project" / "run", *overrides)
    shutil.move(home / "project" / "run", home / name)
    shutil.rmtree(home / "project")
    return home / name


def read_table(text):
    return pd.read_csv(io.StringIO(text), dtype={"trajectory": str})
