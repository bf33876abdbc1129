"""What a job ends with: the contents of result.json."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["completed", "interrupted", "failed"]


@dataclass
class Result:
    status: Status
    folder: str
    exit_status: int = 0
    reason: str | None = None  # Why the exit status is not 0, in one line.
    engine: str | None = None
    solver: str | None = None
    device: str | None = None
    dtype: str | None = None
    steps: int = 0
    seconds: float = 0.0
    loss: float | None = None
    validation_loss: float | None = None
    terms: dict[str, float] = field(default_factory=dict)  # The further ones, which `loss` includes.
    outcomes: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, dict[str, Any] | None] = field(
        default_factory=lambda: {"train": None, "validation": None, "test": None}
    )
    parameters: dict[str, dict[str, float | None]] = field(default_factory=dict)
    correlations: dict[str, dict[str, float | None]] | None = None
    converged: bool | None = None  # Whether the last stage met its own test.
    stop_reason: str | None = None  # What ended it.
    starts: int | None = None  # With those that `optimizer=auto` added.
    starts_at_best: int | None = None  # How many of them ended at the lowest loss.
    horizon: float | None = None  # On chaos, the length in time of the segments that the losses are of.
    doubts: list[str] = field(default_factory=list)  # The codes of the findings that put it in doubt.
    # Of a likelihood, on the training data.
    nll: float | None = None  # Minus the log density of the measurements, without the priors.
    aic: float | None = None
    bic: float | None = None
    measurements: int | None = None
    counts: int | None = None  # How many of them have a probability, and not a density.

    @property
    def standing(self) -> str:
        """The status in a word or two, which does not pass a doubtful result as simply completed."""
        return "in doubt" if self.status == "completed" and self.doubts else self.status
