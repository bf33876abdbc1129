"""Sets the input and output scales of an equations model's networks."""

import torch
from torch import Tensor, nn

from node_cli.models.config import EquationsConfig
from node_cli.models.formulas import SymbolTable
from node_cli.models.network import Network
from node_cli.ode.system import Point


def calibrate_networks(
    config: EquationsConfig, symbols: SymbolTable, field: nn.Module, points: Point, rates: Tensor | None
) -> None:
    for (name, signature), network in zip(symbols.networks.items(), symbols.learned.networks, strict=True):
        assert isinstance(network, Network)
        with torch.no_grad():
            network.fit_inputs(symbols.function(signature.inputs, "any")(points))
        network.scale.fill_(config.networks[name].scale or 1.0)
        if rates is not None and not config.networks[name].scale:
            network.scale.copy_(_output_scale(network, field, points, rates))


def _output_scale(network: Network, field: nn.Module, points: Point, rates: Tensor) -> Tensor:
    """For each output, the least over the states of (typical rate) / rms(d rate / d output).

    An output of that size changes some state's rate by about 100%. It is 1 for an output with no effect.
    """
    perturbation = points.y.new_zeros((len(points.y), len(network.scale))).requires_grad_()
    with (
        network.register_forward_hook(lambda module, inputs, output: output + perturbation),
        torch.enable_grad(),
    ):
        slopes = field(points)
        scale = torch.full_like(network.scale, torch.inf)
        for state, rate in enumerate(rates if slopes.requires_grad else ()):
            (sensitivity,) = torch.autograd.grad(
                slopes[:, state].sum(), perturbation, retain_graph=True, allow_unused=True
            )
            if sensitivity is not None:
                scale = torch.fmin(scale, rate / sensitivity.nan_to_num(0, 0, 0).square().mean(0).sqrt())
    return torch.where(scale.isfinite() & (scale > 0), scale, 1)
