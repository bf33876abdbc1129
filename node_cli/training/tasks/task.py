"""All that the training loop knows of a problem."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from torch import Tensor

from node_cli.data.dataset import Floats
from node_cli.diagnostic import Diagnostic
from node_cli.models.custom import gradient_hooks
from node_cli.ode.problem import Ints
from node_cli.tensors import to_host, widened
from node_cli.training.backend import Backend, Ranks
from node_cli.training.cost import Workload
from node_cli.training.least_squares import Jacobian
from node_cli.training.likelihood.priors import Priors
from node_cli.training.misfit import SOLVER_ERROR, Errors
from node_cli.training.timeline import Flags
from node_cli.training.variables import ParameterSpace, Variables

if TYPE_CHECKING:
    from node_cli.training.added import AddedTerms

_SAME_OBJECTIVE = 1e-4


class Scope(NamedTuple):
    """How much of each trajectory is solved in one piece."""

    segment: int | None = None  # Samples in a segment.
    window: float | None = None  # Only this leading share of the samples is fitted.
    free_starts: bool = False  # Segments start from trained values, also where the data has some.

    def __str__(self) -> str:
        window = f"the first {self.window:.0%} of the data" if self.window else "all the data"
        segments = f"segments of {self.segment} samples" + " with fitted starts" * self.free_starts
        return window if not self.segment else segments + f" in {window}" * bool(self.window)


WHOLE = Scope()


@dataclass(slots=True)
class Evaluation:
    loss: float  # Not finite where a solve failed: a trajectory is never dropped from the loss.
    gradient: Tensor | None = None
    jacobian: Jacobian | None = (
        None  # Of residuals whose squares sum to the loss near here, less the penalty.
    )
    accepted: int = 0
    rejected: int = 0
    failure: Diagnostic | None = None
    findings: Sequence[Diagnostic] = ()
    errors: Tensor | None = None  # Of a value: the Jacobian's residuals, where the loss is their squares.
    most_steps: int = 0  # The most that the solver tried on one trajectory. A gradient does not count them.
    metrics: Mapping[str, float] = field(default_factory=dict)  # A module's own.
    idle: Tensor | None = None  # The variables that autograd did not reach, which a step leaves as they are.

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss)


class Task(ABC):
    """Its vector is the variables', followed by any of its own."""

    units: int  # How many trajectories, segments or rows a minibatch is drawn from.
    terms: int  # How many the loss is the mean of.
    residuals = 0  # How many rows its Jacobian has; none if it is not least squares.
    least_batch = 1  # Fewer units than this at the end of an epoch join the minibatch before.
    scope = WHOLE
    added: AddedTerms | None = None
    priors: Priors | None = None
    for_steps = False  # Whether its Jacobian is weighted for a step, and not for standard errors.

    def __init__(
        self, variables: Variables, backend: Backend, space: ParameterSpace, penalised: bool
    ) -> None:
        self.variables, self.backend, self.space = variables, backend, space
        self.hooks = gradient_hooks(variables.model)
        self.ranks = Ranks()  # Those that share this task's work.
        self.ridge = backend.placement.tensor(space.ridge) if penalised and space.ridge.any() else None

    def with_penalty(self, penalty: float) -> Self:
        """With this ridge on the weights of the networks that have no penalty of their own."""
        if not penalty:
            return self
        task, ridge = copy.copy(self), self.space.ridge.copy()
        ridge[self.variables.unpenalised] = penalty
        task.space, task.ridge = replace(self.space, ridge=ridge), self.backend.placement.tensor(ridge)
        return task

    def holding(self, positions: Sequence[int], x: Tensor) -> Self:
        """With both bounds of these variables at their values in x."""
        task, low, high, places = (
            copy.copy(self),
            self.space.low.copy(),
            self.space.high.copy(),
            list(positions),
        )
        low[places] = high[places] = to_host(x)[places]
        task.space = replace(self.space, low=low, high=high)
        return task

    def for_trials(self, here: Evaluation) -> Self:
        """For points near one whose Jacobian is known. It gives up on any that is far dearer to solve."""
        return self

    def longest_move(self, direction: Tensor) -> float:
        """The largest multiple of a direction that a line search may try."""
        return math.inf

    def start_from(self, values: Tensor, path: Floats | None = None) -> Tensor:
        """The variables' values, then a first guess at its own. `path` has the states at each data row."""
        return values

    def errors(self, x: Tensor) -> Errors | None:
        """None if there are no measurements in time, or if the solve fails."""
        return None

    @property
    def cells(self) -> tuple[Flags, Ints] | None:
        """For samples in time on this rank: which outputs of each are residuals, and its trajectory."""
        return None

    def value(self, x: Tensor) -> Evaluation:
        return self._penalised(self._value(x), x)

    def gradient(self, x: Tensor, indices: Ints | None = None) -> Evaluation:
        evaluation = self._penalised(self._gradient(x, indices), x, indices)
        if self.hooks and evaluation.gradient is not None and evaluation.finite:
            self.hooks.apply(self.variables.model.weights, x, evaluation.gradient)
        return evaluation

    def jacobian(self, x: Tensor, damping: float | None = None) -> Evaluation:
        """With the `damping` of a step, it may be rough, and leave out what that would not let move."""
        return self._penalised(self._jacobian(x), x)

    @property
    def workload(self) -> Workload:
        return Workload(self.residuals, self.variables.shared)

    @property
    def variance(self) -> float:
        """For a sum of squares over measurements in time, the loss of the data's own means. Else zero."""
        return 0.0

    @property
    def residual_variance(self) -> float | None:
        """Of each of its Jacobian's residuals, if it is known. Least squares estimates it from them."""
        return None

    @property
    def twice_differentiable(self) -> bool:
        """Whether it is a likelihood with no corner, whose curvature at one point means something."""
        return False

    @property
    def share_of_trained_noise(self) -> float:
        """Of a likelihood's measurements: those whose noise is estimated with the model."""
        return 0.0

    def magnitude(self, loss: float) -> float:
        """What a change of this loss is compared with. A likelihood's has no natural zero."""
        return abs(loss)

    def indifference(self, loss: float) -> float:
        """Fits whose losses differ by less are one: a tenth of a residual variance, or the solver's error."""
        share = 0.1 / self.residuals if self.residuals else _SAME_OBJECTIVE
        return share * abs(self.magnitude(loss)) + SOLVER_ERROR * self.variance

    def on_this_rank(self, indices: Ints | None) -> Ints | None:
        """This rank's part of a minibatch."""
        if indices is None or self.ranks.count == 1:
            return indices
        on_this_rank: Ints = indices[indices % self.ranks.count == self.ranks.rank] // self.ranks.count
        return on_this_rank

    def across_ranks(self, part: Evaluation, x: Tensor) -> Evaluation:
        if self.ranks.count == 1:
            return part
        gradient = widened(x[:0] if part.gradient is None else part.gradient)
        numbers, gradient = self.ranks.sum(
            gradient.new_tensor([part.loss, part.accepted, part.rejected]), gradient
        )
        loss, accepted, rejected = numbers.tolist()
        whole = None if part.gradient is None else gradient.to(x)
        return replace(part, loss=loss, gradient=whole, accepted=int(accepted), rejected=int(rejected))

    def _penalised(self, evaluation: Evaluation, x: Tensor, indices: Ints | None = None) -> Evaluation:
        if self.ridge is not None:
            pull = self.ridge * x
            evaluation.loss += float(pull @ x)
            if evaluation.gradient is not None:
                evaluation.gradient.add_(pull, alpha=2)
        if self.added is not None:
            self.added.add_to(evaluation, self, x, indices)
        if self.priors is not None:
            evaluation.loss += self.priors.value(x)
            if evaluation.gradient is not None:
                evaluation.gradient.add_(self.priors.gradient(x).to(evaluation.gradient))
            if evaluation.jacobian is not None:
                evaluation.jacobian = self.priors.linearised(evaluation.jacobian, x, self.for_steps)
        return evaluation

    @abstractmethod
    def _value(self, x: Tensor) -> Evaluation: ...

    @abstractmethod
    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation: ...

    def _jacobian(self, x: Tensor) -> Evaluation:
        raise TypeError(f"{type(self).__name__} has no residuals")
