"""What the loss knows of each measurement: whether it is only a limit, and how uncertain it is."""

from dataclasses import dataclass

import numpy as np
import torch

from node_cli.data.dataset import Floats
from node_cli.report.fields import drawable
from node_cli.report.view import View
from node_cli.tensors import to_host
from node_cli.training.likelihood import distributions
from node_cli.training.likelihood.measurements import read_measurements
from node_cli.training.likelihood.noise import NoiseParameters
from node_cli.training.losses import build_targets
from node_cli.training.quantities import observed_quantities, singles
from node_cli.training.simulation import row_points

_TAIL, _NORMAL_QUANTILE = 0.025, 1.959963984540054
SIGMA_BARS, NOISE_BARS = "± loss.sigma", "95% of the noise"


@dataclass(frozen=True)
class Noise:
    """Of one column, with a value for each row, or NaN."""

    low: Floats  # The ends of a bar: about the data for `loss.sigma`, and about the model for a likelihood.
    high: Floats
    residuals: Floats  # Data minus model, in units of the noise.


def limits(view: View) -> tuple[Floats, Floats]:
    """The fitted columns with censored cells at their limits, and the side that each lies on: -1, 0 or 1."""
    timeline = view.simulation.timeline
    values = timeline.columns(timeline.model.observation.names)
    if view.config.loss.name != "likelihood" or timeline.model.own_loss:
        return values, np.broadcast_to(0.0, values.shape)
    read = read_measurements(view.config.loss.noise, timeline)
    return np.where(read.sides != 0, read.values, values), read.sides


def has_log_noise(view: View, name: str) -> bool:
    loss = view.config.loss
    given = loss.noise.get(name)
    return distributions.DISTRIBUTIONS[given.distribution].logarithmic if given else loss.name == "log"


def known_noise(view: View) -> dict[str, Noise]:
    """For the columns that have any."""
    if view.config.loss.name == "likelihood":
        return _of_likelihood(view)
    return _of_sigma(view) if view.config.loss.sigma else {}


def _of_sigma(view: View) -> dict[str, Noise]:
    timeline, loss = view.simulation.timeline, view.config.loss
    names, model = timeline.model.observation.names, view.simulation.observables
    weights = sum(build_targets(loss, timeline, split).weights for split in np.unique(timeline.split))
    sigma, data = 1 / np.where(weights == 0, np.nan, weights), timeline.columns(names)
    if loss.name == "log":
        parts = data / np.exp(sigma), data * np.exp(sigma), np.log(data / model) / sigma
    else:
        parts = data - sigma, data + sigma, (data - model) / sigma
    given = (q for q in (*singles(names), *observed_quantities(timeline.model)) if q.name in loss.sigma)
    return {names[i]: Noise(*(drawable(x[:, i]) for x in parts)) for each in given for i in each.columns}


def _of_likelihood(view: View) -> dict[str, Noise]:
    timeline, found = view.simulation.timeline, {}
    read, model = read_measurements(view.config.loss.noise, timeline), timeline.model
    noise = model.readout("noise", lambda: NoiseParameters(model, read.entries, timeline.dataset))
    assert isinstance(noise, NoiseParameters)
    outputs, working = _noise_parameters(view, noise), read.working
    for entry in read.entries:
        distribution = entry.distribution
        for column in entry.quantity.columns:
            rows, table = ~np.isnan(working[:, column]), np.full((3, len(timeline)), np.nan)
            centre = view.simulation.observables[rows, column]
            centre = np.log(centre) if distribution.logarithmic else centre
            further = outputs[rows][:, noise.positions[column, : len(distribution.keys)]]
            low, high, unit = interval(distribution, centre, *further.T)
            table[:2, rows] = np.exp([low, high]) if distribution.logarithmic else (low, high)
            exact = read.sides[rows, column] == 0
            table[2, rows] = np.where(exact, (working[rows, column] - centre) / unit, np.nan)
            found[model.observation.names[column]] = Noise(*drawable(table))
    return found


def _noise_parameters(view: View, noise: NoiseParameters) -> Floats:
    """At every row, from the states that are already solved."""
    simulation, timeline, placement = view.simulation, view.simulation.timeline, view.backend.placement
    if not noise.width:
        return np.zeros((len(timeline), 0))
    wanted = np.ones((len(timeline), simulation.observables.shape[1] + noise.width))
    table = timeline.table(np.nan_to_num(timeline.columns(noise.cells), nan=1), wanted)[: len(timeline)]
    point = row_points(timeline, placement, simulation.states)._replace(row=placement.tensor(table))
    with torch.no_grad():
        return to_host(noise(point, placement.tensor(simulation.observables)))


def interval(
    distribution: distributions.Distribution, centre: Floats, *further: Floats
) -> tuple[Floats, Floats, Floats]:
    """The central 95% of the noise, and its sd or scale; of the logarithm, where the distribution is."""
    if distribution.discrete:
        return _interval_of_counts(np.abs(centre), *further)
    reach: Floats | float = _NORMAL_QUANTILE
    if isinstance(distribution, distributions.Laplace):
        reach = -np.log(2 * _TAIL)
    elif isinstance(distribution, distributions.Student):
        from scipy.special import stdtrit  # An ordinary run imports no SciPy.

        reach = stdtrit(further[1], 1 - _TAIL)
    return centre - reach * further[0], centre + reach * further[0], further[0]


def _interval_of_counts(mean: Floats, dispersion: Floats | None = None) -> tuple[Floats, Floats, Floats]:
    from scipy.special import nbdtrik, pdtrik

    tails = np.array([[_TAIL], [1 - _TAIL]])
    excess = 0 * mean if dispersion is None else dispersion * mean
    ends, wider = pdtrik(tails, mean), excess > 1e-6
    ends[:, wider] = nbdtrik(tails, mean[wider] / excess[wider], 1 / (1 + excess[wider]))
    low, high = np.where(mean == 0, 0, np.ceil(ends - 1e-9).clip(min=0))
    return low, high, np.sqrt(mean * (1 + excess))
