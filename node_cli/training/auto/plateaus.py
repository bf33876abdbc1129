"""Values on a log scale that have run so far that they have no effect, and so no slope to come back by."""

import zlib

import numpy as np
from torch import Tensor

from node_cli.tensors import to_host
from node_cli.training.linearisation import Linearisation
from node_cli.training.tasks.task import Task
from node_cli.training.variables import scatter

_NO_EFFECT = 0.01  # A share of the loss, for a change by a factor of e. Also at most one residual's share.


def redrawn(task: Task, x: Tensor, of_noise: set[str], seed: int) -> Tensor | None:
    """With those drawn anew, or None if there are none. A prior brings its value back by itself.

    `of_noise` names the parameters that a likelihood's noise reads, which least squares may not see.
    """
    here, scalars = task.jacobian(x, damping=_NO_EFFECT), task.variables.scalars
    if here.jacobian is None:
        return None
    values = to_host(x)
    effects = to_host(Linearisation(here.jacobian, task.space, task.ranks).diagonal) * values**2
    least = min(_NO_EFFECT, 1 / task.residuals) * here.loss
    idle = [i for i in task.space.logarithmic.tolist() if effects[i] < least and not scalars[i].prior]
    idle = [i for i in idle if effects[i] or scalars[i].name.partition("[")[0] not in of_noise]
    if not idle:
        return None
    random = np.random.default_rng([seed, zlib.crc32(values.tobytes())])
    values[idle] = [scatter(scalars[i], random) for i in idle]
    return task.backend.placement.tensor(values)
