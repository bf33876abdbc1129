"""A multilayer perceptron that standardises its inputs and scales its outputs, so data needs no scaling."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as functional
from torch import Tensor, nn

from node_cli.diagnostic import bad_config, suggest

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "swish": functional.silu,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "mish": functional.mish,
    "sin": torch.sin,
    "rbf": lambda x: torch.exp(-x * x),
    "identity": lambda x: x,
}
# Small, so that the known terms dominate at first; not zero, or earlier layers would get no gradient.
_LAST_LAYER_GAIN = 0.01


class Network(nn.Module):
    centre: Tensor
    gain: Tensor
    scale: Tensor

    def __init__(self, sizes: Sequence[int], activation: str, penalty: float | None, key: str) -> None:
        super().__init__()
        _check(sizes, activation, penalty, key)
        self.activation, self.penalty = activation, penalty
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.register_buffer("centre", torch.zeros(sizes[0]))
        self.register_buffer("gain", torch.ones(sizes[0]))
        self.register_buffer("scale", torch.ones(sizes[-1]))
        self.reset_parameters()

    @property
    def linear(self) -> list[nn.Linear]:
        return cast(list[nn.Linear], list(self.layers))

    def reset_parameters(self) -> None:
        with torch.no_grad():
            for layer in self.linear:
                layer.weight.normal_(0, layer.in_features**-0.5)
                layer.bias.uniform_(-0.1, 0.1)
            # Spreads the units' transitions over the range of the standardised inputs.
            self.linear[0].bias.uniform_(-1, 1)
            self.linear[-1].weight.mul_(_LAST_LAYER_GAIN)
            self.linear[-1].bias.zero_()

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self.linear
        x, activation = (inputs - self.centre) * self.gain, ACTIVATIONS[self.activation]
        for layer in hidden:
            x = activation(functional.linear(x, layer.weight, layer.bias))
        return functional.linear(x, last.weight, last.bias) * self.scale

    def fit_inputs(self, inputs: Tensor) -> None:
        """Centre and scale by the finite rows of a sample."""
        inputs = inputs.detach()[inputs.isfinite().all(1)]
        if len(inputs):
            centre, spread = inputs.mean(0), inputs.std(0, correction=0)
            size = torch.where(centre == 0, 1, centre.abs())
            self.centre.copy_(centre)
            self.gain.copy_(1 / torch.where(spread > 1e-6 * centre.abs(), spread, size))


def _check(sizes: Sequence[int], activation: str, penalty: float | None, key: str) -> None:
    if activation not in ACTIVATIONS:
        raise bad_config(
            f"{key}.activation", f"Unknown activation '{activation}'.", suggest(activation, ACTIVATIONS)
        )
    for name, part in (("inputs", sizes[:1]), ("hidden", sizes[1:-1]), ("outputs", sizes[-1:])):
        if min(part, default=1) < 1:
            raise bad_config(
                f"{key}.{name}", f"A network cannot have {min(part)} {name} units.", "Give one or more."
            )
    if penalty is not None and not penalty >= 0:
        raise bad_config(f"{key}.penalty", f"The penalty is {penalty}.", "Give 0 or more.")
