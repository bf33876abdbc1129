"""Minus the log density of the priors, over the number of measurements, as a term of the loss."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.tensors import to_host, widened
from node_cli.training.least_squares import Jacobian
from node_cli.training.likelihood.distributions import KINK, rounded_abs
from node_cli.training.variables import Variables


class Priors:
    def __init__(self, variables: Variables, terms: int) -> None:
        priors = {i: each.prior for i, each in variables.scalars.items() if each.prior}
        # A uniform prior is a pair of bounds, and a constant.
        self.constant = sum(math.log(p.second - p.first) for p in priors.values() if p.family == "uniform")
        priors = {i: each for i, each in priors.items() if each.family != "uniform"}
        self.places, self.terms = np.array(list(priors), np.int64), terms
        self.centre, self.scale, self.base = (
            np.array([getattr(each, name) for each in priors.values()], np.float64)
            for name in ("first", "second", "log_of_base")
        )
        self.laplace = np.array([each.family == "laplace" for each in priors.values()], bool)
        self.of_value = np.array([each.of_value for each in priors.values()], bool) & (self.base > 0)

    def standardised(self, x: Tensor) -> tuple[Floats, Floats, Floats]:
        """Each z, its slope, and the value where the density has a factor of one over that (else 1)."""
        values, logarithmic = to_host(x)[self.places], self.base > 0
        with np.errstate(all="ignore"):
            z = (np.where(logarithmic, np.log(values) / self.base, values) - self.centre) / self.scale
            slopes = np.where(logarithmic, 1 / (values * self.base), 1) / self.scale
        return z, slopes, np.where(self.of_value & (values > 0), values, 1)

    def value(self, x: Tensor) -> float:
        z, _, values = self.standardised(x)
        corners = rounded_abs(torch.from_numpy(z)).numpy() + math.log(2)
        costs = np.where(self.laplace, corners, (z * z + math.log(2 * math.pi)) / 2)
        return float(self.constant + (costs + np.log(self.scale * values)).sum()) / self.terms

    def gradient(self, x: Tensor) -> Tensor:
        z, slopes, values = self.standardised(x)
        pulls = np.where(self.laplace, np.clip(z / KINK, -1, 1), z)
        return self.flat(pulls * slopes + self.of_value / values, x)

    def linearised(self, jacobian: Jacobian, x: Tensor, for_steps: bool) -> Jacobian:
        """A Laplace prior is reweighted for a step, and has its Fisher information for standard errors."""
        z, slopes, _ = self.standardised(x)
        weights = np.where(self.laplace & for_steps, 1 / np.maximum(np.abs(z), KINK), 1)
        offset = self.gradient(x) / 2 + (0 if jacobian.offset is None else jacobian.offset)
        return replace(jacobian, offset=offset, stiffness=self.flat(weights * slopes**2, x) / 2)

    def flat(self, values: Floats, x: Tensor) -> Tensor:
        whole = np.zeros(len(x))
        whole[self.places] = values / self.terms
        return widened(x).new_tensor(whole)
