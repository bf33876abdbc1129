"""The trained values in groups that the user can name: a parameter, or one tensor of a network."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from node_cli.checks.stack import Place
from node_cli.checks.tensor_names import Held, assignment_of, source_file
from node_cli.data.dataset import Floats
from node_cli.models.formulas import Learned
from node_cli.models.model import NOISE_TENSOR, Model
from node_cli.models.user_function import UserFunction
from node_cli.ode.problem import Ints
from node_cli.training.variables import Variables

_MOST_NAMES = 6


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    positions: Ints  # In the flat vector of trained values.
    tensor: str = ""  # The module's parameter that holds it; empty for trajectory parameters.


def is_custom(model: Model) -> bool:
    return model.dynamics is not None and isinstance(model.dynamics.field, UserFunction)


def is_users_module(model: Model) -> bool:
    return is_custom(model) or model.own_loss is not None


def public_name(model: Model, path: str) -> str:
    """A tensor's path with the network's name in place of its position, as the user wrote it."""
    if isinstance(model.module, Learned) and path.startswith("networks."):
        _, position, rest = path.split(".", 2)
        return f"{list(model.networks)[int(position)]}.{rest}"
    return path


def groups_of(variables: Variables) -> list[Group]:
    per_trajectory: dict[str, list[int]] = defaultdict(list)
    for position, each in enumerate(variables.per_trajectory, variables.shared):
        per_trajectory[each.scalar.name.partition("[")[0] or "the unmeasured starts"].append(position)
    return [
        *_shared(variables.model),
        *(Group(name, np.array(found)) for name, found in per_trajectory.items()),
    ]


def _shared(model: Model) -> Iterator[Group]:
    for path, span in model.weights.spans():
        scalars = [scalar for scalar in model.scalars if scalar.tensor == path]
        if scalars and model.weights.named[path].dim() < 2:
            # A matrix stays one group, since a model may leave some of its elements unused by design.
            yield from (Group(each.name, np.array([span.start + each.element]), path) for each in scalars)
        else:
            yield Group(public_name(model, path), np.arange(span.start, span.stop), path)


def place_of_group(model: Model, group: Group) -> Place:
    """The config key, or the line of the user's module, that declares the group."""
    if group.tensor == NOISE_TENSOR:
        return Place(key="loss.noise")
    if is_users_module(model):
        return _assignment(model, group.tensor) if group.tensor else Place(key="model")
    if not isinstance(model.module, Learned):
        return Place(key="model")
    section = "networks" if group.tensor.startswith("networks.") else "parameters"
    return Place(key=f"model.{section}.{group.name.partition('.')[0]}")


def _assignment(model: Model, path: str) -> Place:
    parts, tensor = path.split("."), model.weights.named[path]
    for depth in reversed(range(len(parts))):
        holder, name = type(model.module.get_submodule(".".join(parts[:depth]))), f"self.{parts[depth]}"
        if source_file(holder) and (place := assignment_of(Held(name, tensor, "parameter", name, holder))):
            return place
    return Place(key="model")


def listing(groups: Sequence[Group]) -> str:
    more = f" and {len(groups) - _MOST_NAMES} more" if len(groups) > _MOST_NAMES else ""
    return ", ".join(group.name for group in groups[:_MOST_NAMES]) + more


def random_move(variables: Variables, x: Floats, seed: int) -> Floats:
    """A random displacement of each value, about as large as the value. It leaves torch's generator alone."""
    random, space = np.random.default_rng(seed), variables.space
    sizes = np.where(x == 0, space.scale, np.abs(x))
    for _, span in variables.model.weights.spans():
        if not space.named[span].any() and x[span].size:
            sizes[span] = np.sqrt(np.mean(x[span] ** 2)) or 1.0
    sizes = np.minimum(sizes, space.high - space.low)
    move: Floats = sizes * random.choice([-1.0, 1.0], len(x)) * random.uniform(0.5, 1, len(x))
    return move


def inward(variables: Variables, x: Floats, move: Floats) -> Floats:
    """`x + move`, but `x - move` in each component that would reach a bound."""
    space = variables.space
    return np.where((x + move <= space.low) | (x + move >= space.high), x - move, x + move)


def only(positions: Ints, move: Floats) -> Floats:
    """`move` with zeros everywhere but at `positions`."""
    part = np.zeros_like(move)
    part[positions] = move[positions]
    return part
