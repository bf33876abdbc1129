"""How a problem is to be solved and differentiated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto

import numpy as np
import torch

from node_cli.diagnostic import bad_config, suggest
from node_cli.ode.accuracy import Accuracy, Refinement
from node_cli.ode.config import SolverConfig
from node_cli.ode.problem import Floats, Schedule
from node_cli.ode.tableau import Tableau
from node_cli.ode.tableaus import TABLEAUS, three_eighths_rule

# The last two are torchdiffeq's alone.
ADAPTIVE = ("dopri5", "tsit5", "bosh3", "dopri8", "stiff", "fehlberg2", "adaptive_heun")
SPARE_STEPS = 100_000
DEFAULT_TOLERANCES = {torch.float64: (1e-7, 1e-9), torch.float32: (1e-4, 1e-6)}


class Sensitivity(StrEnum):
    BACKPROP = "backprop"
    CHECKPOINT = "checkpoint"
    FORWARD = "forward"
    ADJOINT = "adjoint"
    INTERPOLATING = "interpolating"


class Perturbs(Enum):
    """Which adaptive solves carry the perturbation that holds a derivative to the tolerance."""

    NEVER = auto()
    DERIVATIVES = auto()  # Those that are differentiated.
    TRAINING = auto()  # Those, and a training task's plain solves: it makes this ALWAYS.
    ALWAYS = auto()  # So that a plain solve's values can be compared with a differentiated one's.

    def applies(self, differentiated: bool) -> bool:
        return self is Perturbs.ALWAYS or (differentiated and self is not Perturbs.NEVER)


@dataclass(frozen=True)
class Method:
    name: str = "dopri5"
    sensitivity: Sensitivity = Sensitivity.BACKPROP
    rtol: float = 1e-7
    atol: float = 1e-9  # In units of each state's size.
    step: float = math.inf  # For fixed steps.
    max_step: float = math.inf
    max_steps: int | None = None
    force_fixed: bool = False  # Run an adaptive tableau on the fixed grid, to measure its order.
    perturbs: Perturbs = Perturbs.TRAINING
    three_eighths: bool = False  # Whether rk4 is the 3/8 rule, as in torchdiffeq.
    time_scale: float = 1.0  # The unit of time in the rule for the first step.
    # Of the leading states; the error in any others is not controlled. By default every state's is 1.
    sizes: tuple[float, ...] = ()

    def atols(self, states: int) -> Floats:
        """The absolute tolerance of each state whose error is controlled."""
        return np.asarray(self.atol * np.array(self.sizes or [1.0] * states))

    def tightened(self, factor: float) -> Method:
        return replace(self, rtol=self.rtol / factor, atol=self.atol / factor)

    def refined(self, refinement: Refinement) -> Method:
        return replace(
            self.tightened(refinement.tightening), max_step=min(self.max_step, refinement.max_step)
        )

    def tolerances(self) -> str:
        low, high = f"{self.atols(1).min():.3g}", f"{self.atols(1).max():.3g}"
        return f"rtol {self.rtol:g} and atol {low if low == high else f'{low} to {high}'}"

    @property
    def automatic(self) -> bool:
        return self.name == "auto"

    @property
    def base(self) -> str:
        """The method that each solve begins with."""
        return "dopri5" if self.automatic else self.name

    @property
    def tableau(self) -> Tableau:
        return three_eighths_rule() if self.three_eighths and self.base == "rk4" else TABLEAUS[self.base]()

    @property
    def stiff_tableau(self) -> Tableau | None:
        """The one that a solve may go over to, if its engine can factorise a system of that size."""
        return TABLEAUS["stiff"]() if self.automatic and self.adaptive else None

    @property
    def has_tableau(self) -> bool:
        """False for the methods that only torchdiffeq has."""
        return self.base in TABLEAUS

    @property
    def implicit(self) -> bool:
        """Whether any step may be."""
        return self.automatic or (self.has_tableau and self.tableau.implicit)

    @property
    def adaptive(self) -> bool:
        return self.base in ADAPTIVE and not self.force_fixed

    @property
    def fixed_step(self) -> float:
        return min(self.step, self.max_step)

    @property
    def longest_step(self) -> float:
        return self.max_step if self.adaptive else self.fixed_step

    def budget(self, schedule: Schedule) -> int:
        """The steps that a trajectory may try: SPARE_STEPS more than its points and longest step force."""
        if self.max_steps is not None:
            return self.max_steps
        span, points = (schedule.end - schedule.start).max(), int(np.diff(schedule.offsets).max())
        return SPARE_STEPS + 2 * points + math.ceil(min(span / self.longest_step, 1e15))


def build_method(
    config: SolverConfig,
    sensitivity: str,
    dtype: torch.dtype,
    states: Sequence[str] = (),
    accuracy: Accuracy | None = None,
) -> Method:
    """`states` are the model's names for them."""
    accuracy = accuracy or Accuracy()
    for key in ("rtol", "step", "max_step", "max_steps"):
        _check_positive(key, getattr(config, key))
    if sensitivity not in list(Sensitivity):
        message = f"Unknown sensitivity '{sensitivity}'."
        raise bad_config("sensitivity.name", message, suggest(sensitivity, Sensitivity))
    rtol = DEFAULT_TOLERANCES[dtype][0] if config.rtol is None else config.rtol
    atol, sizes = _atol(config, rtol, dtype, states, accuracy.sizes)
    method = Method(
        name=config.name,
        sensitivity=Sensitivity(sensitivity),
        rtol=rtol,
        atol=atol,
        sizes=sizes,
        step=config.step or math.inf,
        max_step=config.max_step or math.inf,
        max_steps=config.max_steps,
        time_scale=accuracy.time_scale,
    )
    if method.implicit and not method.automatic and method.sensitivity == Sensitivity.ADJOINT:
        message = "sensitivity=adjoint cannot be used with solver=stiff: a stiff system is unstable backward."
        raise bad_config("sensitivity", message, "Use sensitivity=interpolating.")
    return method.refined(accuracy.refinement) if method.automatic else method


def share_of_size(rtol: float, dtype: torch.dtype) -> float:
    """The default atol over a state's size. It keeps below a tight rtol, as far as rounding allows."""
    usual = DEFAULT_TOLERANCES[dtype][1]
    return min(usual, max(rtol / 100, 8 * torch.finfo(dtype).eps)) if rtol else usual


def _atol(
    config: SolverConfig, rtol: float, dtype: torch.dtype, states: Sequence[str], sizes: Sequence[float]
) -> tuple[float, tuple[float, ...]]:
    """A method's `atol` and `sizes`."""
    own = share_of_size(rtol, dtype) if sizes else DEFAULT_TOLERANCES[dtype][1]
    ones = (1.0,) * len(states)
    if isinstance(config.atol, list | dict):
        given = _by_state(config.atol, states)
        pairs = zip(states, sizes or ones, strict=True)
        return own, tuple(given[name] / own if name in given else size for name, size in pairs)
    _check_positive("atol", config.atol)
    return (config.atol, ones) if config.atol else (own, tuple(sizes or ones))


def _by_state(given: list[float] | dict[str, float], states: Sequence[str]) -> dict[str, float]:
    if isinstance(given, list) and len(given) != len(states):
        message = f"solver.atol has {len(given)} numbers, and the states are: {', '.join(states) or 'none'}."
        raise bad_config("solver.atol", message, "Give one number, one for each state, or a mapping by name.")
    arrays = [state.partition("[")[0] for state in states]  # An array's name stands for all its elements.
    for name, value in enumerate(given) if isinstance(given, list) else given.items():
        _check_positive(f"atol.{name}", value)
        if isinstance(name, str) and name not in states and name not in arrays:
            raise bad_config(
                f"solver.atol.{name}", f"'{name}' is not a state.", suggest(name, dict.fromkeys(arrays))
            )
    if isinstance(given, list):
        return dict(zip(states, given, strict=True))
    return {state: given[name] for state, name in zip(states, arrays, strict=True) if name in given} | given


def _check_positive(key: str, value: float | None) -> None:
    if "tol" in key and value == math.inf:
        raise bad_config(f"solver.{key}", f"solver.{key} is infinite.", "Give a number such as 1e-6.")
    if value is not None and not (value > 0 or (key == "rtol" and value == 0)):
        raise bad_config(f"solver.{key}", f"solver.{key} is {value}.", "Give a number above zero.")
