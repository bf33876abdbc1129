"""How residuals are scaled and what each one costs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import bad_config, bad_data, suggest
from node_cli.expressions import columns as expressions
from node_cli.expressions.shapes import element_names
from node_cli.training.config import LossConfig
from node_cli.training.likelihood.measurements import read_measurements
from node_cli.training.quantities import Quantity, observed_quantities, singles
from node_cli.training.timeline import Flags, Timeline

_SCALED_BY_DEFAULT, _SCALES = ("mse", "mae", "huber", "likelihood"), ("std", "column", "none")


def _length(residuals: Tensor) -> Tensor:
    """Each row's length, with a slope of zero at zero."""
    square = (residuals * residuals).sum(1, keepdim=True)
    return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=1e-6 * sizes.mean() + torch.finfo(sizes.dtype).tiny ** 0.25)


@dataclass(frozen=True)
class Loss:
    cost: Callable[[Tensor], Tensor]  # Of rows of residuals; the loss is its sum over the count.
    # cost'(r) / 2r, with which least squares has the same gradient. None where the cost is the square.
    weight: Callable[[Tensor], Tensor] | None = None
    by_row: bool = False
    logarithmic: bool = False

    def counts(self, scored: Flags) -> Floats:
        """How many terms each row adds to the mean."""
        return np.asarray(scored.any(1) if self.by_row else scored.sum(1), np.float64)


def build_loss(config: LossConfig) -> Loss:
    delta = config.delta
    if not delta > 0:
        raise bad_config("loss.delta", f"loss.delta is {delta}.", "Give a number above zero.")
    losses = {
        "mse": Loss(lambda r: r * r),
        "likelihood": Loss(lambda r: r * r),  # Of its warm-up.
        "log": Loss(lambda r: r * r, logarithmic=True),
        "mae": Loss(torch.abs, lambda r: 0.5 / _floored(r.abs())),
        "huber": Loss(
            lambda r: torch.where(r.abs() <= delta, 0.5 * r * r, delta * (r.abs() - 0.5 * delta)),
            lambda r: 0.5 * delta / r.abs().clamp(min=delta),
        ),
        "norm": Loss(_length, lambda r: (0.5 / _floored(_length(r))).expand_as(r), by_row=True),
    }
    if config.name not in losses:
        raise bad_config(
            "loss.name", f"Unknown loss '{config.name}'.", suggest(config.name, [*losses, "objective"])
        )
    return losses[config.name]


@dataclass(frozen=True)
class Targets:
    """A residual is (prediction - value) * weight, with the logarithm of both where the loss says so."""

    values: Floats
    weights: Floats  # Zero where a cell is not scored.

    @property
    def scored(self) -> Flags:
        return self.weights != 0  # type: ignore[no-any-return]


def residuals(predicted: Tensor, values: Tensor, weights: Tensor, logarithmic: bool) -> Tensor:
    predicted = torch.where(weights != 0, predicted, 1)
    return ((predicted.log() if logarithmic else predicted) - values) * weights


def root_weights(errors: Tensor, loss: Loss, observed: int, terms: int) -> Tensor:
    """Factors that give these errors' sum of squares the loss's gradient. Later columns are plain squares."""
    weights = torch.full_like(errors, 1 / terms)
    if loss.weight is not None:
        weights[:, :observed] *= loss.weight(errors[:, :observed])
    return weights.sqrt()


def plain_residuals(errors: Tensor, loss: Loss, used: Flags, terms: int) -> Tensor | None:
    """The errors in use, scaled so that their squares sum to the loss; None if the loss is not that."""
    if loss.weight is not None:
        return None
    return errors.flatten()[torch.from_numpy(np.flatnonzero(used))] / math.sqrt(terms)


def build_targets(config: LossConfig, timeline: Timeline, split: int) -> Targets:
    names = timeline.model.observation.names
    likelihood = config.name == "likelihood"
    values = read_measurements(config.noise, timeline).working if likelihood else timeline.columns(names)
    present = ~np.isnan(values) & ~timeline.skipped[:, None]
    scored, training = (present & (timeline.split == each)[:, None] for each in (split, TRAIN))
    if config.name == "log":
        _require_positive(
            values,
            scored | training,
            timeline,
            names,
            "loss=log",
            "Use loss=mse, or leave it out with dataset.ignore.",
        )
        values = np.log(np.where(values > 0, values, 1))
    sigma = np.tile(_scales(config, values, training, timeline), (len(values), 1))
    fitted = {each.name: each for each in (*singles(names), *observed_quantities(timeline.model))}
    for name, text in config.sigma.items():
        if name not in fitted:
            raise bad_config(f"loss.sigma.{name}", f"'{name}' is not a fitted column.", suggest(name, fitted))
        sigma[:, fitted[name].columns] = _sigma(text, fitted[name], fitted, timeline)
    labels = [f"the uncertainty of {name}" for name in names]
    _require_positive(sigma, scored, timeline, labels, "loss.sigma", "Add a floor, as in 0.1*y + 0.01.")
    return Targets(np.where(scored, values, 0), np.where(scored, 1 / np.where(scored, sigma, 1), 0))


def _sigma(text: object, quantity: Quantity, fitted: dict[str, Quantity], timeline: Timeline) -> Floats:
    """For each row and element. A name is a column, or else an array of them with the quantity's shape."""
    key, shape = f"loss.sigma.{quantity.name}", (len(timeline), len(quantity.columns))
    known, grid = set(timeline.dataset.columns), quantity.grid

    def cells(name: str) -> Floats:
        if name == "t" or name in known:
            return np.repeat(timeline.t if name == "t" else timeline.column(name), shape[1])
        if name == quantity.name:
            return timeline.columns([timeline.model.observation.names[i] for i in quantity.columns]).ravel()
        if grid is None or known.isdisjoint(elements := element_names(name, grid.shape)):
            message = f"The data has no column '{name}', and no array of columns by that name."
            raise bad_config(key, message, suggest(name, [quantity.name, *sorted(known - set(fitted))]))
        if (other := fitted.get(name)) and other.grid is not None and other.grid.shape != grid.shape:
            message = f"'{name}' and '{quantity.name}' differ in shape."
            raise bad_config(key, message, "Use single columns, or arrays of the same shape.")
        return timeline.columns([elements[i] for i in np.flatnonzero(grid >= 0)]).ravel()

    columns = {name: cells(name) for name in ("t", *expressions.names_in(text, key))}
    return expressions.evaluate(text, key, columns).reshape(shape)


def _scales(config: LossConfig, values: Floats, training: Flags, timeline: Timeline) -> Floats:
    scale, model = config.scale or ("std" if config.name in _SCALED_BY_DEFAULT else "none"), timeline.model
    if scale not in _SCALES:
        raise bad_config("loss.scale", f"Unknown scale '{scale}'.", suggest(scale, _SCALES))
    scales, values = np.ones(values.shape[1]), np.where(training, values, np.nan)
    if scale != "none":
        for each in observed_quantities(model) if scale == "std" else singles(model.observation.names):
            cells = each.of(values)
            scales[each.columns] = _spread(known) if len(known := cells[~np.isnan(cells)]) else 1.0
    return scales


def _spread(values: Floats) -> float:
    size = float(np.abs(values).max())
    return float(values.std()) if values.std() > 1e-12 * size else size or 1.0


def _require_positive(
    values: Floats, used: Flags, timeline: Timeline, names: list[str], who: str, fix: str
) -> None:
    for row, column in np.argwhere(used & ~((values > 0) & np.isfinite(values))):
        trajectory, line = timeline.locate(row)
        found = f"{names[column]} is {values[row, column]:g} at t = {timeline.t[row]:g}"
        raise bad_data(f"{who} needs positive values, and {found}.", fix, trajectory.file, line)
