"""A parameter's `prior`, as it is written."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.evaluate import evaluate
from node_cli.expressions.parser import parse
from node_cli.expressions.program import Program
from node_cli.expressions.scope import Scope
from node_cli.models.config import ParameterConfig

_NAMES = ("normal", "lognormal", "laplace", "loglaplace", "uniform")
_BASES = {"linear": 0.0, "log": 1.0, "log10": math.log(10)}


@dataclass(frozen=True)
class Prior:
    family: str  # normal, laplace or uniform: the distribution of the value, or of its logarithm.
    first: float  # The centre, or the lower end.
    second: float  # The scale, or the upper end.
    log_of_base: float = 0.0  # Of that logarithm; zero if there is none.
    of_value: bool = True  # The density is per unit of the value, and not of its logarithm.

    @property
    def support(self) -> tuple[float, float]:
        ends = np.array([self.first, self.second] if self.family == "uniform" else [-np.inf, np.inf])
        with np.errstate(over="ignore"):
            low, high = {0.0: ends, 1.0: np.exp(ends)}.get(self.log_of_base, 10**ends).tolist()
        return low, high


def prior_of(parameter: ParameterConfig, key: str) -> Prior | None:
    """`key` is the parameter's."""
    if (scale := parameter.prior_scale) not in _BASES:
        raise bad_config(f"{key}.prior_scale", f"Unknown scale '{scale}'.", suggest(scale, _BASES))
    if parameter.prior is None:
        if scale != "linear":
            raise bad_config(f"{key}.prior_scale", "The parameter has no prior.", "Give one, or remove this.")
        return None
    name, first, second = _call(parameter.prior, key := f"{key}.prior")
    if not (second > (first if name == "uniform" else 0) and math.isfinite(second - first)):
        fix = (
            "Write uniform(low, high)."
            if name == "uniform"
            else "Its second number is its width, above zero."
        )
        raise bad_config(key, f"{name}({first:g}, {second:g}) is no distribution.", fix)
    if not name.startswith("log"):
        return Prior(name, first, second, _BASES[scale], of_value=scale == "linear")
    if scale != "linear":
        raise bad_config(
            key, f"{name} is of a logarithm already.", f"Use {name[3:]}, or leave out prior_scale."
        )
    return Prior(name[3:], first, second, 1.0)


def within_support(
    prior: Prior | None, low: float, high: float, values: list[float], key: str
) -> tuple[float, float]:
    """The bounds, narrowed to where the prior is not zero."""
    if prior is None:
        return low, high
    least, most = prior.support
    slack = 1e-12 * bool(prior.log_of_base)  # A power of ten may round to just inside the guess.
    for value in values:
        if not least * (1 - slack) <= value <= most * (1 + slack) or (prior.log_of_base and not value):
            raise bad_config(key, f"It starts at {value:g}, where its prior is zero.", "Move `init`.")
    low, high = max(low, min(least, *values)), min(high, max(most, *values))
    if not low < high:
        raise bad_config(key, "Its prior and its bounds leave it only one value.", "Widen one of them.")
    return low, high


def _call(text: str, key: str) -> tuple[str, float, float]:
    node = parse(text, key)
    if node.op == "call" and node.name not in _NAMES:
        raise bad_config(key, f"Unknown prior '{node.name}'.", suggest(node.name, _NAMES))
    if node.op != "call" or len(node.args) != 2:
        fix = 'Write it in quotes, with two numbers: "lognormal(-2, 1)".'
        raise bad_config(key, f"'{text}' is not a prior.", fix)
    program = Program([(each, key) for each in node.args], Scope(()), [(), ()])
    first, second = evaluate(program, {}, torch.from_numpy(np.zeros(1)), {})[0].tolist()
    return node.name, first, second
