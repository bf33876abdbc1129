"""What a user's module computes, recorded so that a later job can tell whether it still has the same model.

Its source and its tensors do not settle that: it may read files, installed packages or the environment.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from node_cli.checks.groups import is_custom
from node_cli.checks.probing import preserved
from node_cli.data.dataset import Dataset
from node_cli.diagnostic import Code, Diagnostic
from node_cli.models.members import declared_initial, declared_observe
from node_cli.models.model import Model
from node_cli.ode.system import Point
from node_cli.runs.checkpoint import Checkpoint
from node_cli.tensors import to_host
from node_cli.training.backend import Placement
from node_cli.training.probes import measured_states, points_along
from node_cli.training.timeline import Timeline

Behaviour = dict[str, Any]

ANOTHER_MODEL = (
    "The module no longer computes what it did in training: its code has changed, or a file, package or "
    "setting that it reads."
)
_POINTS = 64
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-3}


def record_behaviour(model: Model, dataset: Dataset, placement: Placement) -> Behaviour | None:
    """None unless it is a user's module that gives the same results twice."""
    if not is_custom(model):
        return None
    state = _moved(model)
    first, second = _results(model, state, dataset, placement, times=2)
    if first is None or not _agree(first, second, placement.dtype):
        return None
    return {"state": state, "dtype": str(placement.dtype), "results": first}


def departs_from(record: Behaviour | None, model: Model, dataset: Dataset, placement: Placement) -> bool:
    """False also if there is nothing to compare with: no record, or one in another dtype."""
    if record is None or record["dtype"] != str(placement.dtype):
        return False
    (found,) = _results(model, record["state"], dataset, placement, times=1)
    return not _agree(record["results"], found, placement.dtype)


def behaviour_findings(
    checkpoint: Checkpoint, model: Model, dataset: Dataset, placement: Placement
) -> list[Diagnostic]:
    """For a run that is loaded to be used."""
    if not departs_from(checkpoint.get("behaviour"), model, dataset, placement):
        return []
    fix = "Undo the change to get the run's own predictions. Only parameters and buffers are saved."
    return [Diagnostic(Code.BAD_RUN, ANOTHER_MODEL, fix, "warning")]


def _moved(model: Model) -> dict[str, Tensor]:
    """Its tensors, with the weights moved a little: one that starts at zero would hide its whole term."""
    tensors, random = model.state()["tensors"], np.random.default_rng(0)
    for name, weight in model.module.named_parameters(remove_duplicate=False):
        if weight.requires_grad and name in tensors:
            shares = torch.tensor(random.uniform(0.02, 0.05, weight.shape), dtype=weight.dtype)
            tensors[name] += shares * torch.where(tensors[name] == 0, 1.0, tensors[name])
    return tensors  # type: ignore[no-any-return]


def _results(
    model: Model, tensors: dict[str, Tensor], dataset: Dataset, placement: Placement, times: int
) -> list[Tensor | None]:
    timeline = Timeline(model, dataset)
    states = measured_states(timeline)
    states[:, [name not in dataset.columns for name in model.states]] = 1  # Zero would hide their terms.
    points = points_along(timeline, states, placement, _POINTS)
    assert points is not None
    with preserved(model, placement), torch.no_grad():
        own = model.state()["tensors"]
        model.module.load_state_dict(tensors)
        results = [_results_at(model, points) for _ in range(times)]
        model.module.load_state_dict(own)  # The module may work out attributes as it loads.
    return results


def _results_at(model: Model, points: Point) -> Tensor | None:
    """A column for each number that the user's functions give; None if one of them raises here."""
    system = model.system
    functions = [system.field, system.conditions, *(event.action for event in system.events)]
    try:
        parts = [function(points) for function in functions if function is not None]
        parts.append(system.start(points)[:, system.states * (not declared_initial(model.module)) :])
        parts += [model.observation.channels(points)] if declared_observe(model.module) else []
        parts += [model.penalty().expand(len(points.y), 1)] if model.penalty else []
    except Exception:
        return None
    kinds = [[event.trigger, event.direction, event.stop] for event in system.events]
    settings = np.tile(np.array(kinds, np.float64).ravel(), (len(points.y), 1))
    return torch.from_numpy(np.column_stack([*map(to_host, parts), settings]))


def _agree(before: Tensor, now: Tensor | None, dtype: torch.dtype) -> bool:
    if now is None or now.shape != before.shape:
        return False
    before, now = before.nan_to_num(0, 0, 0), now.nan_to_num(0, 0, 0)
    return bool(((now - before).abs() <= _TOLERANCE[dtype] * before.abs().amax(0)).all())
