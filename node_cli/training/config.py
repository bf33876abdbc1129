"""The `optimizer` and `loss` config groups, and the `train` keys."""

from dataclasses import dataclass, field
from typing import Any

LOSSES_WITH_ERRORS = ("mse", "log", "likelihood")


@dataclass
class OptimizerConfig:
    name: str = "auto"
    # These three are for adam, adamw and sgd.
    lr: float | None = None  # null is 0.01.
    weight_decay: float | None = None  # null is torch's default: 0.01 for adamw, and none for the others.
    clip: float | None = None  # A gradient with a greater norm is scaled down to it.


@dataclass
class NoiseConfig:
    """Each but the first is an expression. A parameter of the distribution that has none is estimated."""

    distribution: str = "normal"
    sd: Any = None
    scale: Any = None  # In place of sd: the distribution's own scale parameter.
    df: Any = None
    dispersion: Any = None
    size: Any = None  # One over the dispersion.
    censored_below: Any = None
    censored_above: Any = None


@dataclass
class LossConfig:
    name: str = "mse"
    scale: str | None = None  # `std`, `column` or `none`; null is `std` for mse, mae and huber.
    sigma: dict[str, Any] = field(default_factory=dict)
    delta: float = 1.0  # Where huber turns from square to linear, in scaled units.
    noise: dict[str, NoiseConfig] = field(default_factory=dict, metadata={"omit_default": True})
    minimize: Any = None
    # Further terms: of the parameters, final(...) and integral(...).
    add: list[Any] = field(default_factory=list)


@dataclass
class StageConfig:
    optimizer: str
    steps: int
    segment: int | None = None
    lr: float | None = None
    final_lr: float | None = None  # The rate falls to this along a cosine; null keeps it constant.
    window: float | None = None  # Only this leading share of each trajectory's samples is fitted.


@dataclass
class TrainConfig:
    steps: int | None = None  # null lets the optimiser choose.
    segment: int | None = None
    batch_size: int | None = None
    stages: list[StageConfig] | None = None
    starts: int = 1
    estimate_start: bool | None = None  # Fit the states that start from a first sample; null lets it choose.
    init_from: str | None = None
    patience: int | None = None  # Validation checks without a new best before stopping.
    checkpoint_seconds: float = 30.0
    tensorboard: bool = False
    strict: bool = False  # Any warning makes the exit status 1.
