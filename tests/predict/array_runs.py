"""Small runs of models with arrays, in the form of those in runs.py."""

import io

import numpy as np

HEAD = "defaults: [{override /model: %s}, {override /dataset: table}, {override /solver: %s}]\n"
TIMES = np.array([0, 0.2, 0.5, 0.6, 1])


def saved(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def heat(points, t=TIMES, diffusion=1.0, wave=1):
    """u' = D (u₋ - 2u + u₊) on a ring, from 2 + cos: a row for each time."""
    angle = 2 * np.pi * wave / points
    decay = np.exp(diffusion * (2 * np.cos(angle) - 2) * np.asarray(t))
    return 2 + decay[:, None] * np.cos(angle * np.arange(points))


def wide(values, t=TIMES, header="u{}"):
    lines = [["t", *map(header.format, range(values.shape[1]))], *np.column_stack([t, values]).tolist()]
    return "".join(",".join(map(str, line)).replace("nan", "") + "\n" for line in lines)


ARRAYS = {
    "ring": {
        "run.yaml": HEAD % ("equations", "dopri5")
        + """
dataset: {path: data.csv}
solver: {rtol: 1e-10, atol: 1e-12}
train: {steps: 0}
model:
  states: {u: {shape: [16], init: null}}
  parameters: {w: {init: [1, -2, 1]}, source: "fields.npz:source"}
  equations: {u: "conv(u, w, periodic) + source"}
""",
        "data.csv": wide(heat(16)),
        "fields.npz": saved(source=np.zeros(16)),
    },
    # Nearly every operation on arrays, beside single numbers, an input, a covariate and a switch.
    "mixed": {
        "run.yaml": HEAD % ("equations", "rk4")
        + """
dataset: {path: data.npz, inputs: [drive], covariates: [size], hold: linear,
  axes: {u: [trajectory, time, x], drive: [time]}}
solver: {step: 0.1}
optimizer: {name: adam, lr: 0.02}
train: {steps: 2}
model:
  states:
    c: 0.5
    u: {shape: [14], init: null}
    v: {shape: [3, 14], init: 0.1*first(u)}
  parameters:
    gain: {init: [1, 2, 3], per_trajectory: true}
    A: {init: [[-1, 0.2, 0], [0.1, -1, 0.3], [0, 0.4, -1]]}
    k: {init: 0.3}
    ys: {init: [0, 0.4, 0.1]}
  networks: {roll_: {inputs: [u, c, k], hidden: [5], outputs: 2}}
  define: {flip: "u[::-1]", total: "linspace(0, 1, 14)"}
  equations:
    c: where(c > 0.6, 0.2, 1)*mean(u)/size - k*c + v[1, 2]*drive
    u: laplacian(u, c, reflect) + roll_[0] + k*(flip - roll(u, 2)) + sum(v, 0)*total*drive - max(u - 2.5, 0)
    v: matmul(A, v) + gain[:, None]*roll_[1] + interp(u, [1, 2, 3], ys) + concat(u[[3, 1]], u[2:])*0.1
""",
        "data.npz": saved(
            t=TIMES, u=np.stack([heat(14), heat(14, wave=2)]), drive=TIMES**2, size=np.array([2.0, 3.0])
        ),
    },
    "sheet": {
        "run.yaml": HEAD % ("equations", "stiff")
        + """
dataset: {path: data.npz}
train: {steps: 0}
model:
  states: {u: {shape: [4, 6], init: null}, v: "fields.npz:v"}
  parameters: {D: {init: 50}, K: {init: [[0, 1, 0], [1, -4, 1], [0, 2, 0]]}}
  networks: {r: {inputs: [u, v], hidden: [4], outputs: 2}}
  equations: {u: "D*laplacian(u, reflect) + r[0] - v", v: "conv(v, K, periodic) + r[1]"}
""",
        "data.npz": saved(t=TIMES, u=heat(24).reshape(5, 4, 6)),
        "fields.npz": saved(v=np.arange(24).reshape(4, 6) / 24),
    },
    # Its Jacobian is sparse but for the mean, and its factors have supernodes.
    "coupled": {
        "run.yaml": HEAD % ("equations", "stiff")
        + """
dataset: {path: data.npz}
train: {steps: 0}
model:
  states: {u: {shape: [12, 12], init: null}}
  parameters: {D: {init: 50}}
  equations: {u: "D*laplacian(u, periodic) + 1000*u*(3 - mean(u^2))"}
""",
        "data.npz": saved(t=TIMES, u=heat(144).reshape(5, 12, 12)),
    },
    "convolved": {
        "run.yaml": HEAD % ("custom", "rk4")
        + "dataset: {path: data.csv}\nsolver: {step: 0.1}\nmodel: {_target_: model.Net}\ntrain: {steps: 0}\n",
        "data.csv": wide(heat(32)),
        "model.py": """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular")
        self.each = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))
        self.plane = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Softplus(), nn.Conv2d(4, 2, 3, padding=1)
        )

    def forward(self, t, y):
        parts = self.line(y[:, None]), self.each(y[..., None]), self.plane(y.view(-1, 2, 4, 4))
        return sum(part.flatten(1) for part in parts)
""",
    },
}
