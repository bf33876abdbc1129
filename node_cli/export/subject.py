"""What both formats export: a trained model, with the trajectories that it was run on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from node_cli.config.schema import Config
from node_cli.data.dataset import Dataset
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.registry import capabilities_of
from node_cli.models.model import Model
from node_cli.ode.method import Method
from node_cli.training.backend import Placement
from node_cli.training.timeline import Timeline

Files = dict[str, str | bytes]  # By their paths in the exported folder.


@dataclass(frozen=True)
class Subject:
    config: Config
    model: Model
    dataset: Dataset
    placement: Placement
    method: Method
    columns: dict[str, int]  # Those of predictions.csv, by position among the states and then observables.
    spacings: list[float]  # Each trajectory's usual time between rows; 0 if it has none.
    python: Path  # The folder of the user's modules.

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.model, self.dataset)

    @property
    def atol(self) -> list[float]:
        return [*map(float, self.method.atols(len(self.model.states)))]

    @property
    def three_eighths_rule(self) -> bool:
        return capabilities_of(self.config.engine).takes_three_eighths_rule(self.method)

    @property
    def constants(self) -> list[str]:
        """A name for each number that is constant along a trajectory."""
        layout = self.model.layout
        starts = [*(f"initial({c})" for c in layout.initial), *(f"first({c})" for c in layout.firsts)]
        return [*layout.trajectory_parameters, *layout.covariates, *starts]


def cannot_export(message: str, fix: str, place: tuple[str, int] | None = None) -> DiagnosticError:
    file, line = place or (None, None)
    return DiagnosticError(Diagnostic(Code.BAD_CONFIG, message, fix, file=file, line=line, key="--format"))
