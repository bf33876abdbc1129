"""The orbit experiment as a Diffrax user would write it: Adam on short segments, then L-BFGS on longer ones.

python -m benchmarks.orbit_diffrax DATA.csv SECONDS

It is handed its data, which node-train has to simulate, and the time that it spends scoring is not counted.
"""

import time

BEGAN = time.perf_counter()

import sys  # noqa: E402
from collections.abc import Callable, Iterator  # noqa: E402
from itertools import pairwise  # noqa: E402

import diffrax  # noqa: E402
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402

from benchmarks.contenders.jax_peers import Layers, Rk4, network  # noqa: E402
from benchmarks.workloads import Array, field  # noqa: E402

TARGET, SAMPLES, GAP, SUBSTEPS = 1e-3, 853, 25.0, 5
STAGES = (("adam", 3, 1000), ("lbfgs", 3, 1000), ("lbfgs", 71, 500), ("lbfgs", 852, sys.maxsize))


def simulate(layers: Layers, starts: Array, intervals: int) -> Array:
    steps = intervals * SUBSTEPS
    term = diffrax.ODETerm(lambda t, y, layers: field("orbit", lambda c: network(layers, "tanh", c), y, jnp))
    return diffrax.diffeqsolve(
        term, Rk4(scan_kind="bounded"), 0, intervals * GAP, None, starts, layers, throw=False,
        stepsize_controller=diffrax.StepTo(jnp.linspace(0, intervals * GAP, steps + 1)), max_steps=steps,
        saveat=diffrax.SaveAt(steps=True), adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=steps),
    ).ys[SUBSTEPS - 1 :: SUBSTEPS]  # fmt: skip


def segment_loss(data: Array, intervals: int) -> Callable[[Layers], Array]:
    starts, targets = data[:-1:intervals], data[1:].reshape(-1, intervals, 2).swapaxes(0, 1)
    # The logarithm keeps the optimisers' steps and stopping rules independent of the loss's size.
    return lambda layers: jnp.log(jnp.mean((simulate(layers, starts, intervals) - targets) ** 2))


def descend(layers: Layers, loss: Callable[[Layers], Array], name: str, steps: int) -> Iterator[Layers]:
    optimizer = (
        optax.lbfgs(memory_size=30)
        if name == "lbfgs"
        else optax.adam(optax.cosine_decay_schedule(0.01, steps))
    )

    @jax.jit
    def step(layers: Layers, state: object) -> tuple[Layers, object]:
        if name == "adam":
            change, state = optimizer.update(jax.grad(loss)(layers), state)
        else:
            value, gradient = optax.value_and_grad_from_state(loss)(layers, state=state)
            change, state = optimizer.update(
                gradient, state, layers, value=value, grad=gradient, value_fn=loss
            )
        return optax.apply_updates(layers, change), state

    state = optimizer.init(layers)
    for _ in range(steps):
        layers, state = jax.block_until_ready(step(layers, state))
        yield layers


def main(path: str, limit: float) -> None:
    jax.config.update("jax_enable_x64", True)
    data, random = jnp.asarray(np.loadtxt(path, delimiter=",")), np.random.default_rng(0)
    layers = [
        (random.normal(0, a**-0.5, (a, b)), random.uniform(-1, 1, b) * (a == 1))
        for a, b in pairwise((1, 32, 32, 2))
    ]
    layers[-1] = (0.01 * layers[-1][0], layers[-1][1])
    forecast = jax.jit(
        lambda layers: simulate(layers, data[0], len(data) - 1)[SAMPLES - 1 :] - data[SAMPLES:]
    )
    best, scoring, due = np.inf, 0.0, 0.0
    for name, intervals, steps in STAGES:
        for layers in descend(layers, segment_loss(data[:SAMPLES], intervals), name, steps):  # noqa: B020
            if (seconds := time.perf_counter() - BEGAN - scoring) >= due:
                best = min(best, float(jnp.sqrt(jnp.mean(forecast(layers) ** 2, 0)).max()))
                scoring, due = time.perf_counter() - BEGAN - seconds, seconds + 1
                if best <= TARGET or seconds >= limit:
                    print(f"Diffrax: best forecast RMSE {best:.2g} after {seconds:.0f} s", end=", ")
                    print(f"in {name} on segments of {intervals} intervals")
                    return


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
