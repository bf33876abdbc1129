"""Everything that the plots and the report show."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from node_cli.config.schema import Config
from node_cli.diagnostic import Diagnostic
from node_cli.runs.result import Result
from node_cli.training.backend import Backend
from node_cli.training.simulation import Simulation
from node_cli.training.stages import Stage
from node_cli.training.tasks.task import Task
from node_cli.training.variables import Variables


@dataclass(frozen=True)
class View:
    folder: Path  # loss.csv and the other tables are already in it.
    config: Config
    result: Result
    findings: list[Diagnostic]  # The report adds a warning for any plot that it cannot draw.
    backend: Backend
    # At the data's rows. Its timeline has the dataset, and the model at the reported values.
    simulation: Simulation
    variables: Variables
    stages: Sequence[Stage] = ()
    shown: Task | None = None  # For `model=module`: of the items that its own plot is given.
    name: str = ""  # The experiment's.
