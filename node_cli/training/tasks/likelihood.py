"""Fits trajectories by maximum likelihood, and by the least squares that bring them near it first."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import Floats
from node_cli.diagnostic import Diagnostic
from node_cli.ode.problem import SAMPLE, Ints, Schedule
from node_cli.ode.solution import Solution
from node_cli.tensors import to_host, widened
from node_cli.training.auto.noise import column_noises
from node_cli.training.config import LossConfig
from node_cli.training.least_squares import Jacobian
from node_cli.training.likelihood.density import Density, Rows
from node_cli.training.likelihood.impossible import refuse_blank_cells, why_impossible
from node_cli.training.likelihood.measurements import read_measurements
from node_cli.training.likelihood.noise import NoiseParameters
from node_cli.training.likelihood.readouts import Predictions, WarmUpResiduals
from node_cli.training.misfit import Errors
from node_cli.training.tasks.fit import Fit, errors_of
from node_cli.training.tasks.readouts import Cost
from node_cli.training.tasks.task import Evaluation
from node_cli.training.timeline import Flags

_LEAST_NOISE = 1e-3  # As a share of a state's size. A jump between segments is weighed as noise is.


class SquaresFit(Fit):
    """As loss=mse, but of the logarithms where the distribution is. It needs no noise parameters."""

    def lay_out(self, config: LossConfig, jump_weights: Floats) -> tuple[list[Floats], Flags]:
        model, measurements, jumps = (
            self.timeline.model,
            read_measurements(config.noise, self.timeline),
            bool(jump_weights.size),
        )
        self.cost = model.readout(
            ("squares", jumps), lambda: Cost(WarmUpResiduals(model, self.loss, jumps), self.loss)
        )
        logarithmic = np.broadcast_to(measurements.where("logarithmic"), measurements.sides.shape).astype(
            np.float64
        )
        table = [self.targets.values, self.targets.weights, measurements.sides, logarithmic, jump_weights]
        return table, self.targets.scored


@dataclass(frozen=True)
class Standardised:
    """A row for each of the data's, with NaN where a cell is not scored."""

    quantiles: Floats  # Standard normal, if the model and its noise are right.
    predictions: Floats
    errors: Errors


class LikelihoodFit(Fit):
    """Its loss is minus the log density, over the number of measurements."""

    def lay_out(self, config: LossConfig, jump_weights: Floats) -> tuple[list[Floats], Flags]:
        timeline, model, scored = self.timeline, self.timeline.model, self.targets.scored
        self.measurements = measurements = read_measurements(config.noise, timeline)
        self.noise = noise = model.readout(
            "noise", lambda: NoiseParameters(model, measurements.entries, timeline.dataset)
        )
        refuse_blank_cells(noise, measurements, scored, timeline)
        self.has_factors = not noise.reads_states
        count, jumps = scored.shape[1], bool(jump_weights.size)
        self.readout = model.readout(("likelihood", jumps), lambda: Predictions(model, noise, jumps))
        self.places = np.column_stack(
            [np.arange(count), np.where(noise.positions < 0, -1, count + noise.positions)]
        )
        scales, used = self.output_scales(count + noise.width)
        if jumps:
            noises = column_noises(self)
            jump_weights = jump_weights / max(float(np.median(noises)), _LEAST_NOISE)
        self.scales = np.column_stack([scales, jump_weights != 0])
        return [np.nan_to_num(timeline.columns(noise.cells), nan=1), scales, jump_weights], used

    def output_scales(self, width: int) -> tuple[Floats, Flags]:
        """They bring the outputs near 1, which finite differences rely on. Also which outputs have a row."""
        measurements, scored = self.measurements, self.targets.scored
        scales, used = np.zeros((len(scored), width)), np.zeros((len(scored), width), bool)
        logarithmic = measurements.where("logarithmic")
        plain = logarithmic | measurements.where("discrete")  # Their further parameters have no unit.
        sizes = np.where(
            logarithmic, np.exp(-self.targets.values * logarithmic) * scored, self.targets.weights
        )
        for index, places in enumerate(self.places.T):
            own = sizes if index == 0 else np.where(plain | (index > 1), scored, sizes)
            scales[:, places[places >= 0]] = own[:, places >= 0]
            used[:, places[places >= 0]] = (scored & ((measurements.sides == 0) | (index == 0)))[
                :, places >= 0
            ]
        return scales, used

    def density_of(self, rows: Ints) -> Density:
        return Density(self.measurements, self.targets.scored, self.places, self.scales, rows)

    @cached_property
    def density(self) -> Density:
        return self.density_of(_sampled_rows(self.trajectories.schedule))

    @cached_property
    def whole_density(self) -> Density:
        """For outputs at every data row, from all ranks."""
        return self.density_of(np.arange(len(self.timeline)))

    @property
    def differentiated(self) -> tuple[nn.Module, int]:
        return self.readout, self.used.shape[1]

    @property
    def residual_variance(self) -> float:
        return 0.5 / self.terms

    @property
    def share_of_trained_noise(self) -> float:
        counts = [self.targets.scored[:, each.quantity.columns].sum() for each in self.measurements.entries]
        return float(np.average(self.noise.is_estimated, weights=counts))

    @property
    def variance(self) -> float:
        return 0.0

    @property
    def twice_differentiable(self) -> bool:
        corners = any(entry.distribution.power == 1 for entry in self.measurements.entries)
        return not (corners or (self.priors is not None and self.priors.laplace.any()))

    def magnitude(self, loss: float) -> float:
        return 0.5

    def indifference(self, loss: float) -> float:
        return 0.1 * self.residual_variance

    def jump_costs(self, outputs: Tensor) -> float:
        return float(outputs[:, self.readout.measured :].square().sum()) / 2

    def evaluated(self, solution: Solution, x: Tensor) -> Evaluation:
        """Its `errors` are the outputs in the distributions' own coordinates."""
        outputs = _on_host(solution.outputs)
        total, working = (math.inf, None) if solution.failed else self.density.total(outputs)
        evaluation = self.evaluation(
            solution, outputs.new_tensor(total + self.jump_costs(outputs)), self.terms, x
        )
        evaluation.errors = working
        return evaluation

    def _value(self, x: Tensor) -> Evaluation:
        return self.evaluated(self.solver(*self.differentiated).solve(x, self.parameters(x)), x)

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        mine, schedule = self.on_this_rank(indices), self.trajectories.schedule
        if mine is not None and not len(mine):
            return self.across_ranks(Evaluation(0.0, torch.zeros_like(x)), x)
        solution = self.solver(*self.differentiated).record(x, self.parameters(x), mine)
        outputs, total = _on_host(solution.outputs), math.inf
        if solution.tape is not None:
            density = self.density if mine is None else self.density_of(_sampled_rows(schedule.select(mine)))
            total, cotangent = density.gradient(outputs)
            cotangent[:, self.readout.measured :] = outputs[:, self.readout.measured :]
            cotangent = cotangent if total < math.inf else torch.zeros_like(cotangent)
            found = solution.tape.vjp(cotangent.to(x.dtype).to(x.device))
            solution.grad_weights, solution.grad_parameters, solution.findings = found
        terms = self.terms if indices is None else float(self.terms_of[indices].sum())
        whole = outputs.new_tensor(total + self.jump_costs(outputs))
        return self.evaluation(solution, whole, terms, x, mine, with_gradient=True)

    def jacobian(self, x: Tensor, damping: float | None = None) -> Evaluation:
        """With no damping, J'J is the information, over twice the number of measurements."""
        _ = self.density, self.workload  # So that the copy does not work them out again.
        task = copy.copy(self)
        task.for_steps = damping is not None
        return Fit.jacobian(task, x, damping)

    def rows(self, outputs: Tensor) -> Rows:
        used = torch.from_numpy(np.flatnonzero(self.used))
        return self.density.rows(_on_host(outputs), used, self.for_steps, self.noise.by_factors)

    def linearised(self, solution: Solution, x: Tensor) -> Evaluation:
        evaluation = self.evaluated(solution, x)
        if not evaluation.finite or (here := evaluation.errors) is None:
            return evaluation
        assert solution.grad_weights is not None and solution.grad_parameters is not None
        rows, factor, like = self.rows(solution.outputs), math.sqrt(self.residual_variance), widened(x)
        sources, coefficients = rows.sources.to(like.device), (rows.coefficients * factor).to(like.device)

        def mixed(derivatives: Tensor) -> Tensor:
            flat = widened(derivatives.flatten(0, 1))
            result = flat[sources[:, 0]].mul_(coefficients[:, :1])
            for index in range(1, sources.shape[1]):
                if coefficients[:, index].any():
                    result.addcmul_(flat[sources[:, index]], coefficients[:, index, None])
            return result

        def residuals_at(there: Tensor) -> Tensor:
            change = (rows.roots * (there - here)[rows.sources]).sum(1)
            return ((rows.residuals + change) * factor).to(like.device)

        own = mixed(solution.grad_parameters)
        owners = self.trajectories.schedule.sample_owner[np.nonzero(self.used)[0]]
        positions = self.trajectories.positions[:, self.columns[: own.shape[1]]][owners]
        jacobian = Jacobian(residuals_at(here), mixed(solution.grad_weights), own, positions)
        evaluation.jacobian = replace(jacobian, residuals_at=residuals_at)
        return evaluation

    def factors(self, outputs: Tensor) -> Tensor:
        """Right for derivatives by the initial states, on which only the predictions depend."""
        factors, own = np.zeros(self.used.shape), to_host(self.rows(outputs).coefficients[:, 0])
        factors[self.used] = np.where(np.abs(own) < 1e-30, 1e-30, own) * math.sqrt(self.residual_variance)
        return self.backend.placement.tensor(factors)

    def outputs_by_row(self, x: Tensor) -> Tensor | None:
        values = self.by_row(
            self.solver(*self.differentiated).solve(x, self.parameters(x)), len(self.timeline)
        )
        return None if values is None else torch.from_numpy(values)

    def nll(self, x: Tensor) -> float:
        """Of the measurements as they were given, with every constant and with no priors or penalties."""
        outputs = self.outputs_by_row(x)
        return math.inf if outputs is None else self.whole_density.total(outputs, exact=True)[0]

    def impossibility(self, x: Tensor) -> Diagnostic | None:
        """The first measurement on this rank that has no density, if the solve itself gets through."""
        solution = self.solver(*self.differentiated).solve(x, self.parameters(x))
        rows = _sampled_rows(self.trajectories.schedule)
        raw = () if solution.failed else self.density.raw(_on_host(solution.outputs))
        return why_impossible(raw, self.measurements, self.timeline, rows)

    def errors(self, x: Tensor) -> Errors | None:
        found = self.standardised(x)
        return None if found is None else found.errors

    def standardised(self, x: Tensor) -> Standardised | None:
        """Patterns are judged by the quantile residuals, and shares of the variance by the plain ones."""
        outputs = self.outputs_by_row(x)
        if outputs is None or self.whole_density.total(outputs)[0] == math.inf:
            return None
        scored = self.targets.scored
        quantiles, predictions, plain = (np.full(scored.shape, np.nan) for _ in range(3))
        weights, uniform = np.zeros(scored.shape), np.random.default_rng(0).uniform(size=scored.shape)
        for group, raw in self.whole_density.raw(outputs):
            cells, theta = (group.samples, group.columns), group.coordinates(raw)[0]
            quantiles[cells] = group.quantile_residuals(theta, torch.from_numpy(uniform[cells])).numpy()
            predictions[cells], weights[cells] = (
                raw[:, 0].numpy(),
                1 / group.distribution.spread(theta).numpy(),
            )
            gaps = (theta[:, 0] - group.y).numpy()
            plain[cells] = gaps * (group.side * gaps <= 0) * weights[cells]
        errors = errors_of(plain, replace(self.targets, weights=weights), self.timeline, self.inflation)
        shown = quantiles.copy()
        for each in errors.quantities or ():
            squares = [np.nansum(table[:, each.columns] ** 2) for table in (plain, quantiles)]
            shown[:, each.columns] *= math.sqrt(squares[0] / (squares[1] or 1))
        return Standardised(quantiles, predictions, replace(errors, values=shown))


def _sampled_rows(schedule: Schedule) -> Ints:
    return schedule.row[schedule.kind == SAMPLE]  # type: ignore[no-any-return]


def _on_host(outputs: Tensor) -> Tensor:
    return torch.from_numpy(to_host(outputs))
