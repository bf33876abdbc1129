"""Special functions that torch lacks, differentiable in every argument. An ordinary run imports no SciPy."""

import torch
from torch import Tensor

_MOST_TERMS, _SPARE_TERMS, _CONVERGED = 2000, 6, 1e-15
_STIRLING = 1e3


def log_rising(r: Tensor, n: Tensor) -> Tensor:
    """log(Gamma(r + n) / Gamma(r) / r^n). For a large r the two lgammas would cancel, so it is Stirling's."""
    large = r.clamp(min=_STIRLING)
    series = (large + n - 0.5) * (n / large).log1p() - n + (1 / (large + n) - 1 / large) / 12
    return torch.where(r > _STIRLING, series, (r + n).lgamma() - r.lgamma() - n * r.log())


def log_beta_cdf(a: Tensor, b: Tensor, odds: Tensor) -> Tensor:
    """The log of the regularised incomplete beta function I_x(a, b), at x / (1 - x) = odds."""
    swapped = odds > (a + 1) / (b + 1)  # The continued fraction converges quickly on one side of the mean.
    a, b, odds = torch.where(swapped, b, a), torch.where(swapped, a, b), torch.where(swapped, 1 / odds, odds)
    small, large = a.minimum(b), a.maximum(b)
    log_beta = small.lgamma() - log_rising(large, small) - small * large.log()
    front = -a * (1 / odds).log1p() - b * odds.log1p() - a.log() - log_beta
    direct = front + _continued_fraction(a, b, odds / (1 + odds)).log()
    return torch.where(swapped, (-torch.where(swapped, direct, -1).exp()).log1p(), direct)


def _continued_fraction(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """DLMF 8.17.22, by Lentz's method. Its value can end at a whole b, where its slope needs more terms."""
    c, d = torch.ones_like(x), 1 / (1 - (a + b) * x / (a + 1))
    value, spare = d, _SPARE_TERMS
    for m in range(1, _MOST_TERMS):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even, odd):
            c, d = 1 + term / c, 1 / (1 + term * d)
            value = value * c * d
        if not ((c * d - 1).abs() > _CONVERGED).any() and (spare := spare - 1) < 0:
            break
    return value
