"""The expressions of a loss, sorted by whether they need a solve, and the sizes of their integrals."""

import zlib
from dataclasses import replace

import numpy as np
import torch

from node_cli.expressions.parser import Node
from node_cli.models.model import Model
from node_cli.models.paths import PathExpressions, reads_path
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.config import LossConfig

Texts = list[tuple[object, str]]  # Each with its config key.


def added_texts(config: LossConfig) -> Texts:
    return [(text, f"loss.add.{index}") for index, text in enumerate(config.add)]


def path_texts(config: LossConfig, model: Model) -> Texts:
    own: Texts = [(config.minimize, "loss.minimize")] if config.minimize is not None else []
    return [*own, *(each for each in added_texts(config) if reads_path(*each, model))]


def _label(integrand: Node) -> str:
    """A resumed run may have other terms, so a size is kept under its integrand and not its position."""
    return f"{zlib.crc32(repr(integrand).encode()):08x}"


def measure_integrals(model: Model, config: LossConfig, points: Point) -> None:
    """From typical points. Where an integrand is zero at all of them, from points further out."""
    expressions = PathExpressions(model, points.y, path_texts(config, model))
    if not expressions.integrands:
        return
    noise = np.random.default_rng(0).standard_normal(points.y.shape) * np.array(model.state_sizes)
    rates, further = expressions.rates(), points._replace(y=points.y + torch.from_numpy(noise).to(points.y))
    with torch.no_grad():
        means = np.abs(np.nan_to_num(to_host(rates(points)), posinf=0, neginf=0)).mean(0)
        if not means.all():
            wider = np.abs(np.nan_to_num(to_host(rates(further)), posinf=0, neginf=0)).mean(0)
            means = np.where(means > 0, means, wider)
    sizes = np.where(means > 0, means, 1.0) * model.accuracy.time_scale
    model.accuracy = replace(
        model.accuracy, integrals=dict(zip(map(_label, expressions.integrands), sizes.tolist(), strict=True))
    )


def integral_sizes(expressions: PathExpressions) -> tuple[float, ...]:
    """What their absolute tolerances are shares of."""
    known = expressions.model.accuracy.integrals
    return tuple(known.get(_label(integrand), 1.0) for integrand in expressions.integrands)
