"""Diffrax and a plain lax.scan, each with its whole training step under jit."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix

from benchmarks.contenders.contender import Looping
from benchmarks.workloads import LEARNING_RATE, Array, Workload, field

ACTIVATIONS = {
    "tanh": jnp.tanh,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
Layers = list[tuple[Array, Array]]


def network(layers: Layers, activation: str, x: Array) -> Array:
    for weight, bias in layers[:-1]:
        x = ACTIVATIONS[activation](x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def convolve(layer: tuple[Array, Array], x: Array, form: str) -> Array:
    """Periodic, with three taps along each axis of the grid. Channels come last, but first for `rows`."""
    (weight, bias), rank = layer, x.ndim - 1
    kernel = weight.reshape(-1, 3**rank, len(bias))
    if form == "lax.conv":
        padded, axes = jnp.pad(x, [(1, 1)] * rank + [(0, 0)], "wrap"), "HW"[:rank]
        kernel, names = kernel.reshape(-1, *[3] * rank, len(bias)), (f"N{axes}C", f"I{axes}O", f"N{axes}C")
        return (
            jax.lax.conv_general_dilated(padded[None], kernel, [1] * rank, "VALID", None, None, names)[0]
            + bias
        )
    grid = tuple(range(form == "rows", rank + (form == "rows")))
    shifts = [partial(jnp.roll, shift=shift, axis=grid) for shift in product((1, 0, -1), repeat=rank)]
    points, channels = ("{}...", bias.reshape(-1, *[1] * rank)) if form == "rows" else ("...{}", bias)
    if len(kernel) <= len(bias):  # Whichever side has fewer channels is shifted.
        copies = jnp.stack([shift(x) for shift in shifts], 1 if form == "rows" else -1)
        return jnp.einsum(f"{points.format('it')},ito->{points.format('o')}", copies, kernel) + channels
    terms = jnp.einsum(f"{points.format('i')},ito->t{points.format('o')}", x, kernel)
    return sum(shift(term) for shift, term in zip(shifts, terms, strict=True)) + channels


def on_grid(work: Workload, layers: Layers, form: str, y: Array) -> Array:
    x = y.reshape(-1, *work.grid)
    x, activation = x if form == "rows" else jnp.moveaxis(x, 0, -1), ACTIVATIONS[work.activation]

    def dense(layer: tuple[Array, Array], x: Array) -> Array:
        return layer[0].T @ x + layer[1][:, None] if form == "rows" else x @ layer[0] + layer[1]

    line = work.physics == "line"
    step, (*hidden, last) = dense if line else partial(convolve, form=form), layers[: len(work.sizes) - 1]
    slope = step(last, reduce(lambda x, layer: activation(step(layer, x)), hidden, x))
    slope = slope + convolve(layers[-1], x, form) if line else slope
    return (slope if form == "rows" else jnp.moveaxis(slope, -1, 0)).ravel()


class Rk4(diffrax.AbstractERK):
    tableau: ClassVar = diffrax.ButcherTableau(
        a_lower=(np.array([0.5]), np.array([0, 0.5]), np.array([0, 0, 1.0])),
        b_sol=np.array([1 / 6, 1 / 3, 1 / 3, 1 / 6]),
        b_error=np.zeros(4),
        c=np.array([0.5, 0.5, 1]),
    )

    @staticmethod
    def interpolation_cls(*, k: Array, **ends: Array) -> diffrax.LocalLinearInterpolation:
        return diffrax.LocalLinearInterpolation(**ends)  # Every sample is a step's end.

    def order(self, terms: object) -> int:
        return 4


class JaxPeer(Looping):
    def __init__(self, workload: Workload, setting: str) -> None:
        super().__init__(workload, setting)
        jax.config.update("jax_enable_x64", workload.dtype == "float64")
        jax.config.update("jax_default_matmul_precision", "highest")  # A GPU's default has 10 bits.
        self.layers = [(jnp.asarray(weight.T), jnp.asarray(bias)) for weight, bias in workload.layers]
        self.start, self.targets, self.times = map(
            jnp.asarray, (workload.start, workload.targets, workload.times)
        )
        self.adam = optax.adam(LEARNING_RATE)
        self.state = self.adam.init(self.layers)
        self.update = jax.jit(self._update, donate_argnums=(0, 1))

    @abstractmethod
    def solve(self, layers: Layers) -> Array:
        """(times, trajectories, states)"""

    def slope(self, t: Array, y: Array, layers: Layers) -> Array:
        if self.workload.grid:  # The setting ends with the form of its convolutions.
            return on_grid(self.workload, layers, self.setting.split()[-1], y)
        return field(self.workload.physics, partial(network, layers, self.workload.activation), y, jnp)

    def loss(self, layers: Layers) -> Array:
        return jnp.mean((self.solve(layers) - self.targets) ** 2)

    def _update(self, layers: Layers, state: object) -> tuple[Layers, object, Array]:
        loss, gradient = jax.value_and_grad(self.loss)(layers)
        change, state = self.adam.update(gradient, state)
        return optax.apply_updates(layers, change), state, loss

    def loss_and_gradient(self) -> tuple[float, np.ndarray]:
        loss, gradient = jax.jit(jax.value_and_grad(self.loss))(self.layers)
        return float(loss), np.concatenate([np.ravel(part.T) for layer in gradient for part in layer])

    def step(self) -> float:
        self.layers, self.state, loss = self.update(self.layers, self.state)
        return float(loss)


def rk4_step(slope: Callable[[Array], Array], y: Array, h: float) -> Array:
    k1 = slope(y)
    k2 = slope(y + h / 2 * k1)
    k3 = slope(y + h / 2 * k2)
    return y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))


class Scan(JaxPeer):
    """The setting `remat` recomputes each step in the backward pass, which saves memory traffic."""

    def solve(self, layers: Layers) -> Array:
        work = self.workload

        def step(y: Array, _: None) -> tuple[Array, Array]:
            y = rk4_step(lambda y: self.slope(0, y, layers), y, work.step)
            return y, y

        start = self.start[0] if work.trajectories == 1 else self.start
        path = jax.lax.scan(
            jax.checkpoint(step) if "remat" in self.setting else step,
            start,
            length=(len(work.times) - 1) * work.substeps,
        )[1]
        return jnp.concatenate([start[None], path[work.substeps - 1 :: work.substeps]]).reshape(
            self.targets.shape
        )


class Diffrax(JaxPeer):
    """With a tight step budget and as many checkpoints as steps.

    The setting names the kind of loop over the stages, then any stiff method.
    """

    def __init__(self, workload: Workload, setting: str) -> None:
        super().__init__(workload, setting)
        self.budget = (len(workload.times) - 1) * workload.substeps
        if workload.solver != "rk4":
            self.budget = 4096
            self.budget = int(1.1 * self.solutions(self.layers).stats["num_steps"].max()) + 1

    def solve(self, layers: Layers) -> Array:
        states = self.solutions(layers).ys
        if self.workload.physics == "fall":
            return jnp.stack([self.start, states[:, 0]])
        if self.workload.trajectories > 1 and self.workload.solver != "rk4":
            return states.swapaxes(0, 1)
        return states[:: self.workload.substeps].reshape(self.targets.shape)

    def solutions(self, layers: Layers) -> diffrax.Solution:
        one = partial(self.solution, layers)
        if self.workload.trajectories > 1 and self.workload.solver != "rk4":  # Each with its own steps.
            return jax.vmap(one)(self.start)
        return one(self.start[0] if self.workload.trajectories == 1 else self.start)

    def solution(self, layers: Layers, start: Array) -> diffrax.Solution:
        work, (loop, *stiff) = (
            self.workload,
            self.setting.split()[:2] if self.workload.solver == "stiff" else self.setting.split()[:1],
        )
        name = {"dopri5": diffrax.Dopri5, "tsit5": diffrax.Tsit5, "rk4": Rk4}.get(work.solver) or getattr(
            diffrax, stiff[0]
        )
        control, saved, event = (
            diffrax.PIDController(work.rtol, work.atol),
            diffrax.SaveAt(ts=self.times),
            None,
        )
        if work.solver == "rk4":
            control, saved = (
                diffrax.StepTo(jnp.linspace(0, work.times[-1], self.budget + 1)),
                diffrax.SaveAt(t0=True, steps=True),
            )
        if work.physics == "fall":
            saved = diffrax.SaveAt(t1=True)
            event = diffrax.Event(lambda t, y, args, **_: y[1], optimistix.Newton(work.rtol, work.atol))
        return diffrax.diffeqsolve(
            diffrax.ODETerm(self.slope), name(scan_kind=loop), 0, work.times[-1], None, start, layers,
            saveat=saved, stepsize_controller=control, event=event, max_steps=self.budget, throw=False,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=self.budget),
        )  # fmt: skip
