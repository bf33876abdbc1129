"""How a problem is to be solved and differentiated."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch

from node_cli.diagnostic import bad_config, suggest
from node_cli.ode.config import SolverConfig
from node_cli.ode.problem import Schedule
from node_cli.ode.tableau import Tableau
from node_cli.ode.tableaus import TABLEAUS

# The last two are torchdiffeq's alone.
ADAPTIVE = ("dopri5", "tsit5", "bosh3", "dopri8", "stiff", "fehlberg2", "adaptive_heun")
SPARE_STEPS = 100_000
_DEFAULT_TOLERANCES = {torch.float64: (1e-7, 1e-9), torch.float32: (1e-4, 1e-6)}


class Sensitivity(StrEnum):
    BACKPROP = "backprop"
    CHECKPOINT = "checkpoint"
    FORWARD = "forward"
    ADJOINT = "adjoint"
    INTERPOLATING = "interpolating"


@dataclass(frozen=True)
class Method:
    name: str = "dopri5"
    sensitivity: Sensitivity = Sensitivity.BACKPROP
    rtol: float = 1e-7
    atol: float = 1e-9
    step: float = math.inf  # For fixed steps.
    max_step: float = math.inf
    max_steps: int | None = None
    force_fixed: bool = False  # Run an adaptive tableau on the fixed grid, to measure its order.

    @property
    def tableau(self) -> Tableau:
        return TABLEAUS[self.name]()

    @property
    def has_tableau(self) -> bool:
        """False for the methods that only torchdiffeq has."""
        return self.name in TABLEAUS

    @property
    def implicit(self) -> bool:
        return self.has_tableau and self.tableau.implicit

    @property
    def adaptive(self) -> bool:
        return self.name in ADAPTIVE and not self.force_fixed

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


def build_method(config: SolverConfig, sensitivity: str, dtype: torch.dtype) -> Method:
    for key in ("rtol", "atol", "step", "max_step", "max_steps"):
        value = getattr(config, key)
        if key.endswith("tol") and value == math.inf:
            raise bad_config(f"solver.{key}", f"solver.{key} is infinite.", "Give a number such as 1e-6.")
        if value is not None and not (value > 0 or (key == "rtol" and value == 0)):
            raise bad_config(f"solver.{key}", f"solver.{key} is {value}.", "Give a number above zero.")
    if sensitivity not in list(Sensitivity):
        message = f"Unknown sensitivity '{sensitivity}'."
        raise bad_config("sensitivity.name", message, suggest(sensitivity, Sensitivity))
    rtol, atol = _DEFAULT_TOLERANCES[dtype]
    method = Method(
        name=config.name,
        sensitivity=Sensitivity(sensitivity),
        rtol=rtol if config.rtol is None else config.rtol,
        atol=config.atol or atol,
        step=config.step or math.inf,
        max_step=config.max_step or math.inf,
        max_steps=config.max_steps,
    )
    if method.implicit and method.sensitivity == Sensitivity.ADJOINT:
        message = "sensitivity=adjoint cannot be used with solver=stiff: a stiff system is unstable backward."
        raise bad_config("sensitivity", message, "Use sensitivity=interpolating.")
    return method
