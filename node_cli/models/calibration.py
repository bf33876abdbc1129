"""Sets the input and output scales of an equations model's networks."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.expressions.shapes import Shape
from node_cli.models.config import EquationsConfig
from node_cli.models.formulas import SymbolTable
from node_cli.models.network import Network
from node_cli.ode.system import Point


def calibrate_networks(
    config: EquationsConfig, symbols: SymbolTable, field: nn.Module, points: Point, rates: Tensor | None
) -> None:
    for name, network in zip(symbols.networks, symbols.learned.networks, strict=True):
        assert isinstance(network, Network)
        with torch.no_grad():
            network.fit_inputs(symbols.network_inputs(name, points))
        network.scale.fill_(config.networks[name].scale or 1.0)
        if rates is not None and not config.networks[name].scale:
            network.scale.copy_(_output_scale(network, field, points, rates, symbols.state_shapes))


def _output_scale(
    network: Network, field: nn.Module, points: Point, rates: Tensor, shapes: list[Shape]
) -> Tensor:
    """For each output, the least over the states of (typical rate) / rms(d rate / d output).

    An output of that size changes some state's rate by about 100%. It is 1 for an output with no effect.
    """
    perturbations: dict[torch.Size, Tensor] = {}  # For each shape that the network is called with.

    def perturbed(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output + perturbations.setdefault(output.shape, torch.zeros_like(output, requires_grad=True))

    sizes, scale = [math.prod(shape) for shape in shapes], torch.full_like(network.scale, torch.inf)
    with network.register_forward_hook(perturbed), torch.enable_grad():
        slopes = field(points)
        for slope, rate in zip(slopes.split(sizes, 1), rates.split(sizes), strict=True):
            if perturbations and slope.requires_grad:
                effect = _mean_square_effect(slope, list(perturbations.values()))
                scale = torch.fmin(
                    scale, (rate.square().mean() / effect).sqrt() if len(rate) > 1 else rate / effect.sqrt()
                )
    return torch.where(scale.isfinite() & (scale > 0), scale, 1)


def _mean_square_effect(slope: Tensor, perturbations: list[Tensor]) -> Tensor:
    """Of each output, on one state or one array of them, from a single backward pass.

    An array's elements are added with random signs (Hutchinson's estimator), or a stencil's would cancel.
    """
    rows, count = slope.shape
    if count > 1:
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (rows, count))
        slope = slope * torch.from_numpy(signs).to(slope)
    found = torch.autograd.grad(slope.sum(), perturbations, retain_graph=True, materialize_grads=True)
    effects = torch.cat([each.nan_to_num(0, 0, 0).reshape(rows, -1, each.shape[-1]) for each in found], 1)
    return (effects.sum(1).square() if count == 1 else effects.square().sum(1) / count).mean(0)
