"""The timed problems, as plain arrays, so that every library gets the same weights, data and tolerances."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtr

Array = Any  # NumPy's, torch's or JAX's.
ACTIVATIONS = {"tanh": np.tanh, "gelu": lambda x: x * ndtr(x)}
LEARNING_RATE = 1e-12  # Small, so that the problem stays the same however many steps a library takes.


@dataclass(frozen=True)
class Workload:
    name: str
    physics: str  # A key of EQUATIONS, or on a grid, line or plane.
    sizes: tuple[int, ...]
    solver: str
    dtype: str
    times: tuple[float, ...]
    trajectories: int = 1
    substeps: int = 1  # Fixed steps from one sample to the next.
    rtol: float = 1e-5
    atol: float = 1e-7
    activation: str = "tanh"
    as_module: bool = False  # Give node-train a Python module rather than equations.
    grid: tuple[int, ...] = ()  # Periodic.
    device: str = "cpu"

    @property
    def states(self) -> int:
        return self.start.shape[1]

    @property
    def step(self) -> float:
        return (self.times[1] - self.times[0]) / self.substeps

    @cached_property
    def start(self) -> np.ndarray:
        fixed = {"spiral": [2.0, 0], "orbit": [np.pi, 0], "stiff": [1.0, 0, 0]}
        if self.physics in fixed:
            return np.tile(fixed[self.physics], (self.trajectories, 1))
        states = 4 if self.physics == "fall" else self.sizes[0] * math.prod(self.grid)
        values = np.random.default_rng(1).uniform(-1, 1, (self.trajectories, states))
        return values + np.array([0, 3, 2, 0]) if self.physics == "fall" else values

    @cached_property
    def targets(self) -> np.ndarray:
        """(times, trajectories, states), from the start. Their values do not affect a step's cost."""
        progress = np.array(self.times)[:, None, None] / self.times[-1]
        return self.start + np.sin(progress * (1 + np.arange(self.states)))

    @cached_property
    def layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each matrix and bias. A convolution's matrix has a column for each channel and tap."""
        random, taps = np.random.default_rng(0), 9 if self.physics == "plane" else 1
        shapes = [(b, a * taps) for a, b in pairwise(self.sizes)]
        layers = [(random.normal(0, a**-0.5, (b, a)), random.uniform(-0.1, 0.1, b)) for b, a in shapes]
        if self.physics == "line":
            return [*layers, (np.array([[1.1, -2.5, 1.0]]), np.zeros(1))]
        if self.physics == "spiral":
            layers[0] = (0.1 * layers[0][0], layers[0][1])  # Its inputs reach 8.
        if self.physics in ("spiral", "orbit"):  # Near the truth, so that the solver meets a trained model.
            hidden, truth = _truth(self.physics, random.uniform(-1, 1, (500, self.sizes[0])))
            for weight, bias in layers[:-1]:
                hidden = ACTIVATIONS[self.activation](hidden @ weight.T + bias)
            layers[-1] = (np.linalg.lstsq(hidden, truth, rcond=1e-3)[0].T, np.zeros(2))
        elif self.physics != "free":
            layers[-1] = (0.1 * layers[-1][0], layers[-1][1])
        return layers

    def refined(self) -> "Workload":
        """Where libraries use different rules of the same order, they agree only at a finer step."""
        return replace(self, substeps=8 * self.substeps) if self.physics == "orbit" else self


def _truth(physics: str, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A network's inputs over their range, and what it should give there."""
    if physics == "spiral":
        return 8 * unit, 8 * unit @ np.array([[-0.1, 2], [-2, -0.1]])
    turning = (6 - 1.8 * unit) / np.sqrt(36 - 4 * 0.81)
    return unit, np.hstack([turning * np.sqrt((2 - 1.8 * unit) / 8), turning]) - 1


def field(physics: str, network: Callable[[Array], Array], y: Array, xp: Any) -> Array:
    """The slope of the states along the last axis. `xp` is torch or jax.numpy."""
    if physics == "free":
        return network(y)
    if physics == "spiral":
        return network(y**3)
    if physics == "orbit":
        c = xp.cos(y[..., :1])
        return (1 + 0.9 * c) ** 2 / 8**1.5 * (1 + network(c))
    if physics == "fall":
        push = network(y)
        return xp.stack([y[..., 2], y[..., 3], push[..., 0], push[..., 1] - 9.81], -1)
    a, b, c = y[..., 0], y[..., 1], y[..., 2]
    net, made = 0.04 * a - 1e4 * b * c * (1 + network(y)[..., 0]), 3e7 * b * b
    return xp.stack([-net, net - made, made], -1)


# The same fields for node-train: the network's inputs, and the equations of y0, y1, ...
_NEWTON, _NET = "(1 + 0.9*cos(y0))^2 / 8^1.5", "(0.04*y0 - 1e4*y1*y2*(1 + n[0]))"
EQUATIONS = {
    "free": None,
    "spiral": (["y0^3", "y1^3"], ["n[0]", "n[1]"]),
    "orbit": (["cos(y0)"], [f"{_NEWTON} * (1 + n[0])", f"{_NEWTON} * (1 + n[1])"]),
    "fall": (["y0", "y1", "y2", "y3"], ["y2", "y3", "n[0]", "n[1] - 9.81"]),  # Stops where y1 reaches zero.
    "stiff": (["y0", "y1", "y2"], [f"-{_NET}", f"{_NET} - 3e7*y1*y1", "3e7*y1*y1"]),
}


def even(until: float, samples: int) -> tuple[float, ...]:
    return tuple(np.linspace(0, until, samples).tolist())


_BATCH = Workload("batch", "free", (4, 64, 64, 4), "rk4", "float32", even(1, 51), 256)
_ORBIT = Workload("orbit", "orbit", (1, 32, 32, 2), "rk4", "float64", even(21300, 853))
_STIFF_TIMES = (0.0, *np.geomspace(1e-3, 100, 20).tolist())
_LINE = Workload(
    "line",
    "line",
    (1, 10, 20, 10, 1),
    "rk4",
    "float64",
    even(1, 11),
    substeps=10,
    as_module=True,
    grid=(1024,),
)
_PLANE = Workload(
    "plane", "plane", (2, 16, 2), "rk4", "float64", even(1, 11), substeps=4, as_module=True, grid=(32, 32)
)
MAIN = [
    Workload("spiral", "spiral", (2, 50, 2), "dopri5", "float32", even(1.5, 30)),
    _ORBIT,
    _BATCH,
    Workload("events", "fall", (4, 32, 32, 2), "tsit5", "float64", (0.0, 5.0), 64, rtol=1e-7, atol=1e-9),
    Workload("stiff", "stiff", (3, 16, 16, 1), "stiff", "float64", _STIFF_TIMES, rtol=1e-6, atol=1e-10),
    replace(_BATCH, name="adaptive-batch", solver="dopri5"),
    _LINE,
    _PLANE,
]
VARIATIONS = [
    replace(MAIN[0], name="spiral-module", as_module=True),
    replace(_ORBIT, name="orbit-module", as_module=True),
    replace(_ORBIT, name="orbit-deep-gelu", sizes=(1, 21, 21, 21, 21, 2), activation="gelu"),
    replace(_BATCH, name="batch-module", as_module=True),
    replace(_BATCH, name="batch-narrow", sizes=(4, 10, 10, 4)),
    replace(_BATCH, name="batch-odd-silu", sizes=(7, 45, 45, 45, 7), activation="silu"),
    replace(_BATCH, name="batch-states-relu", sizes=(30, 100, 30), activation="relu"),
    replace(_BATCH, name="batch-wide", sizes=(4, 150, 150, 4)),
    *(replace(_LINE, name=f"line-{points}", grid=(points,)) for points in (100, 10_000)),
    *(replace(_PLANE, name=f"plane-{side}", grid=(side, side)) for side in (15, 70)),
]
# The same 50 steps with fewer samples, so that the largest table is still quick to read.
ENSEMBLES = [
    replace(_BATCH, name=f"batch-{count}", trajectories=count, times=even(1, 11), substeps=5)
    for count in (1, 16, 256, 4096, 65536)
]
WORKLOADS = {workload.name: workload for workload in (*MAIN, *VARIATIONS, *ENSEMBLES)}
