"""The `model` config group. `kind` is the option's name."""

from dataclasses import dataclass, field
from typing import Any

from node_cli.data.config import ArrayValue
from node_cli.target import TargetConfig

Expression = Any  # Text, or a number that YAML has already read.


@dataclass
class ParameterConfig:
    init: float | ArrayValue
    min: float | None = None
    max: float | None = None
    per_trajectory: bool = False
    shape: list[int] | None = field(default=None, metadata={"omit_default": True})
    scale: str = field(default="linear", metadata={"omit_default": True})  # Or `log`.
    prior: str | None = field(default=None, metadata={"omit_default": True})
    prior_scale: str = field(default="linear", metadata={"omit_default": True})  # Or `log` or `log10`.


@dataclass
class NetworkConfig:
    inputs: list[Expression] = field(default_factory=list)
    hidden: list[int] = field(default_factory=lambda: [16, 16])
    outputs: int = 1
    activation: str = "tanh"
    penalty: float | None = None  # null lets optimizer=auto set it from the noise.
    scale: float | None = None  # The outputs' typical size; null works it out from the data.


@dataclass
class EventConfig:
    when: Expression = None
    direction: str = "both"
    at: list[Expression] | None = None
    rows: str | None = None
    every_step: bool = False
    set: dict[str, Expression] = field(default_factory=dict)
    stop: bool = False


@dataclass
class EquationsConfig:
    kind: str = "equations"
    # An initial value; for an array a list, a file, or a mapping with `shape` and `init`.
    states: dict[str, Expression] = field(default_factory=dict)
    parameters: dict[str, float | ArrayValue | ParameterConfig] = field(default_factory=dict)
    networks: dict[str, NetworkConfig] = field(default_factory=dict)
    define: dict[str, Expression] = field(default_factory=dict)
    equations: dict[str, Expression] = field(default_factory=dict)
    observe: dict[str, Expression] = field(default_factory=dict)
    events: dict[str, EventConfig] = field(default_factory=dict)
    # The values in force while the system comes to the rest that it starts from; null for no such start.
    steady_state: dict[str, Expression] | None = field(default=None, metadata={"omit_default": True})
    steady_state_where: Expression = field(default=None, metadata={"omit_default": True})


@dataclass
class MlpConfig:
    kind: str = "mlp"
    hidden: list[int] = field(default_factory=lambda: [32, 32])
    activation: str = "tanh"
    latent: int = 0
    penalty: float | None = None  # null lets optimizer=auto set it from the noise.


@dataclass
class HamiltonianConfig:
    kind: str = "hamiltonian"
    hidden: list[int] = field(default_factory=lambda: [32, 32])
    activation: str = "tanh"
    penalty: float | None = None  # null lets optimizer=auto set it from the noise.


@dataclass
class CustomConfig(TargetConfig):
    kind: str = "custom"


@dataclass
class ModuleConfig(TargetConfig):
    kind: str = "module"


@dataclass
class CoordinateMlpConfig:
    kind: str = "coordinate_mlp"
    inputs: list[Expression] = field(default_factory=lambda: ["x", "y"])
    outputs: list[str] = field(default_factory=lambda: ["red", "green", "blue"])
    hidden: list[int] = field(default_factory=lambda: [256, 256, 256])
    activation: str = "relu"
    output: str = "sigmoid"  # Or `linear`.
    fourier_features: int = 0
    fourier_scale: float = 10.0
    init: str = "random"  # Or `zeros`.
    penalty: float = 0.0


ModelConfig = (
    EquationsConfig | MlpConfig | HamiltonianConfig | CustomConfig | ModuleConfig | CoordinateMlpConfig
)
