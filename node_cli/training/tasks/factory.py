"""Which task a model, a dataset and a loss make."""

from node_cli.data.dataset import TRAIN, Dataset
from node_cli.diagnostic import bad_config
from node_cli.training.added import AddedTerms
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.tasks.differenced import DifferencedFit
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.module import ModuleTask
from node_cli.training.tasks.objective import Objective
from node_cli.training.tasks.regression import Regression
from node_cli.training.tasks.task import WHOLE, Scope, Task
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables


class Tasks:
    """Builds each task once. Networks must be scaled before the first is evaluated."""

    def __init__(self, variables: Variables, dataset: Dataset, backend: Backend, loss: LossConfig) -> None:
        self.variables, self.dataset, self.backend, self.loss = variables, dataset, backend, loss
        self.timeline = Timeline(variables.model, dataset)
        self._built: dict[tuple[int, Scope], Task] = {}

    def get(self, split: int = TRAIN, scope: Scope = WHOLE) -> Task:
        if (split, scope) not in self._built:
            task = self._kind()(self.variables, self.timeline, self.backend, self.loss, split, scope)
            if self.loss.add and split == TRAIN:
                task.added = AddedTerms(self.variables.model, self.loss.add)
            task.scope, self._built[split, scope] = scope, task
        return self._built[split, scope]

    def _kind(self) -> type[Fit | DifferencedFit | Objective | Regression | ModuleTask]:
        model = self.variables.model
        if model.own_loss:
            return ModuleTask
        if self.loss.name == "objective":
            return Objective
        if self.loss.minimize is not None:
            raise bad_config(
                "loss.minimize", f"loss={self.loss.name} minimises no expression.", "Use loss=objective."
            )
        if not self.dataset.measured and not self.dataset.trajectories[0].file:
            raise bad_config(
                "loss", "This dataset has no observations to fit.", "Use loss=objective with loss.minimize."
            )
        if model.dynamics is None:
            return Regression
        return Fit if model.observation.combine is None else DifferencedFit
