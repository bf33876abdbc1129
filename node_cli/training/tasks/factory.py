"""Which task a model, a dataset and a loss make."""

from node_cli.data.dataset import TRAIN, Dataset
from node_cli.diagnostic import bad_config
from node_cli.training.added import added_terms
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.likelihood.priors import Priors
from node_cli.training.tasks.differenced import DifferencedFit
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.likelihood import LikelihoodFit, SquaresFit
from node_cli.training.tasks.module import ModuleTask
from node_cli.training.tasks.objective import Objective
from node_cli.training.tasks.regression import Regression
from node_cli.training.tasks.task import WHOLE, Scope, Task
from node_cli.training.terms import path_texts
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables


class Tasks:
    """Builds each task once. Networks must be scaled before the first is evaluated."""

    def __init__(self, variables: Variables, dataset: Dataset, backend: Backend, loss: LossConfig) -> None:
        self.variables, self.dataset, self.backend, self.loss = variables, dataset, backend, loss
        self.timeline = Timeline(variables.model, dataset)
        self._built: dict[tuple[int, Scope, bool], Task] = {}

    def get(self, split: int = TRAIN, scope: Scope = WHOLE, squares: bool = False) -> Task:
        """With `squares`, a likelihood gives way to least squares. Any other loss stays as it is."""
        squares &= self.loss.name == "likelihood"
        if (key := (split, scope, squares)) not in self._built:
            kind = SquaresFit if squares else self._kind()
            task = kind(self.variables, self.timeline, self.backend, self.loss, split, scope)
            if split == TRAIN:
                task.added = added_terms(
                    self.variables, self.timeline, self.backend, self.loss, scope == WHOLE
                )
            if isinstance(task, LikelihoodFit) and split == TRAIN and _with_priors(self.variables):
                task.priors = Priors(self.variables, task.terms)
            task.scope, self._built[key] = scope, task
        return self._built[key]

    @property
    def needs_whole(self) -> bool:
        """Whether the loss has terms that only whole trajectories give."""
        return bool(path_texts(self.loss, self.variables.model))

    def _kind(self) -> type[Fit | DifferencedFit | Objective | Regression | ModuleTask]:
        model = self.variables.model
        if model.own_loss:
            return ModuleTask
        _check_likelihood_keys(self.loss, self.variables)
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
        if self.loss.name == "likelihood":
            return LikelihoodFit
        return Fit if model.observation.combine is None else DifferencedFit


def _with_priors(variables: Variables) -> list[str]:
    return [each.name.partition("[")[0] for each in variables.scalars.values() if each.prior]


def _check_likelihood_keys(loss: LossConfig, variables: Variables) -> None:
    if loss.name == "likelihood":
        for key in (key for key in ("sigma", "scale") if getattr(loss, key)):
            fix = "Give each column's `sd` under loss.noise, and remove this."
            raise bad_config(f"loss.{key}", f"loss=likelihood has no use for loss.{key}.", fix)
        return
    if loss.noise:
        fix = "Use loss=likelihood, or set loss.noise=null."
        raise bad_config("loss.noise", f"loss={loss.name} has no model of the noise.", fix)
    for name in _with_priors(variables):
        key = f"model.parameters.{name}.prior"
        message = f"A prior needs a likelihood to be weighed against, and loss={loss.name} is none."
        raise bad_config(key, message, f"Use loss=likelihood, or set {key}=null.")
