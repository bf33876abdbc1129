"""The root schema. Importing it does not import torch."""

from dataclasses import dataclass, field

from node_cli.data.config import DatasetConfig, SimulatedConfig
from node_cli.models.config import MlpConfig, ModelConfig, ModuleConfig
from node_cli.ode.config import SensitivityConfig, SolverConfig
from node_cli.training.config import LossConfig, OptimizerConfig, TrainConfig


@dataclass
class DeviceConfig:
    name: str = "cpu"
    index: int | None = None  # Which GPU; null is the first, or this rank's under torchrun.
    rehearse: bool = False


@dataclass
class Config:
    model: ModelConfig = field(default_factory=MlpConfig)
    dataset: DatasetConfig = field(default_factory=SimulatedConfig)
    solver: SolverConfig = field(default_factory=SolverConfig)
    sensitivity: SensitivityConfig = field(default_factory=SensitivityConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    seed: int = 0
    dtype: str = "auto"
    engine: str = "auto"
    threads: int | None = None  # null uses this job's share of the cores.
    resume: str | None = None

    @property
    def loss_name(self) -> str:
        return "the module's own" if isinstance(self.model, ModuleConfig) else self.loss.name
