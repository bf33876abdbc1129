"""The `solver` and `sensitivity` config groups."""

from dataclasses import dataclass


@dataclass
class SolverConfig:
    name: str = "auto"  # With engine=torchdiffeq, any of that library's methods.
    rtol: float | None = None  # null: 1e-7 in float64, 1e-4 in float32.
    # One number, or one for each state. null: 1e-9 of each state's size in float64, 1e-6 in float32.
    atol: float | list[float] | dict[str, float] | None = None
    step: float | None = None  # Fixed-step methods; null takes one step from each sample to the next.
    max_step: float | None = None
    max_steps: int | None = None  # null: 100,000 more than the samples and a fixed step call for.


@dataclass
class SensitivityConfig:
    name: str = "backprop"
