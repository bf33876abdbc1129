"""no-gradient: trained values that can never move, because they are detached, unused or stuck at zero.

A model with none costs one gradient. Every evaluation uses the run's own task at values that all ranks share,
so that the ranks' sums stay in step.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from node_cli.checks.groups import (
    Group,
    groups_of,
    inward,
    is_custom,
    is_users_module,
    listing,
    only,
    place_of_group,
    random_move,
)
from node_cli.checks.probing import is_sound, same_random_numbers
from node_cli.data.dataset import Dataset, Floats
from node_cli.diagnostic import Code, Diagnostic, Severity
from node_cli.models.model import Model
from node_cli.tensors import to_host
from node_cli.training.tasks.task import Task

if TYPE_CHECKING:
    from node_cli.checks.rules.gradient_cuts import Cut

_NUDGE, _MOST_LAYERS = 0.01, 12
_SMOOTH_STEP = (
    "A comparison or a rounding has no slope. Use a smooth step, such as sigmoid((L - x)/width) for x < L. "
    "A switch at a time, or at a level of a state, can be an event."
)


class DeadCause(Enum):
    DETACHED = (
        "The loss depends on {names}, but no gradient gets there",
        "Keep it a tensor that autograd follows: no .detach(), .item(), NumPy or torch.tensor(...). "
        "A threshold or a switching time needs an event.",
    )
    UNUSED = (
        "The loss does not depend on {names} near the start, so training cannot change that",
        "Use it in the model or make it a constant; or start where its branch or event is reached.",
    )
    STUCK = (
        "The start is a dead point for {names}: the gradient is zero, and stays zero as the rest learns",
        "Start from values that are not zero, such as small random weights.",
    )


def unpenalised(task: Task) -> Task:
    """The task without its penalties, which would give even an unused weight a gradient."""
    unpenalised_task = copy.copy(task)
    unpenalised_task.ridge, unpenalised_task.added = None, task.added and task.added.without_penalty()
    return unpenalised_task


class _Probe:
    def __init__(self, task: Task, x: Floats, batch_size: int | None) -> None:
        self.task, self.variables, self.size = unpenalised(task), task.variables, task.variables.size
        self.x, self.rest = x[: self.size], x[self.size :]
        every = np.arange(task.units)
        self.batches = np.split(every, every[batch_size::batch_size]) if batch_size else [None]
        self.move = _NUDGE * random_move(self.variables, self.x, seed=0)

    def loss(self, x: Floats) -> float:
        with same_random_numbers(self.variables.placement):
            return self.task.value(self.variables.placement.tensor(np.append(x, self.rest))).loss

    def gradient_sizes(self, x: Floats) -> Floats:
        """|gradient| summed over the batches. NaN if it is not finite, so that no value counts as zero."""
        whole, total = self.variables.placement.tensor(np.append(x, self.rest)), np.zeros(self.size)
        for indices in self.batches:
            evaluation = self.task.gradient(whole, indices)
            if evaluation.gradient is None or not is_sound(evaluation):
                return total + np.nan
            total += np.abs(to_host(evaluation.gradient)[: self.size])
        return total

    def still_without_gradient(self, suspects: list[Group]) -> list[Group]:
        """The suspects whose gradient stays zero as the values that have one are moved, round after round.

        A layer before a zero layer has no gradient until that layer has moved.
        """
        moving = np.zeros(self.size, bool)
        for _ in range(_MOST_LAYERS):
            newly_moving = (
                self.gradient_sizes(inward(self.variables, self.x, self.move * moving)) != 0
            ) & ~moving
            moving |= newly_moving
            suspects = [group for group in suspects if not moving[group.positions].any()]
            if not suspects or not newly_moving.any():
                break
        return suspects

    def causes(self, groups: list[Group]) -> Iterator[tuple[Group, DeadCause]]:
        elsewhere = inward(self.variables, self.x, self.move)
        sizes, here, there = self.gradient_sizes(elsewhere), self.loss(self.x), self.loss(elsewhere)
        rounding = 16 * torch.finfo(self.variables.placement.dtype).eps
        flat = [group for group in groups if not sizes[group.positions].any()]
        # A large model has many unused values, and one solve can show that none of them matters.
        joint = 10 * sum((only(group.positions, self.move) for group in flat), np.zeros(self.size))
        inert = len(flat) > 1 and self.loss(inward(self.variables, elsewhere, joint)) == there
        for group in groups:
            move = only(group.positions, self.move)
            if not sizes[group.positions].any():
                further = inward(self.variables, elsewhere, 10 * move)
                changed = not inert and rounding * abs(there) < abs(self.loss(further) - there) < np.inf
                # If it has a gradient there, the move only entered a branch that uses it.
                detached = changed and not self.gradient_sizes(further)[group.positions].any()
                yield group, DeadCause.DETACHED if detached else DeadCause.UNUSED
            elif here != 0 and not all(
                self.loss(inward(self.variables, self.x, way)) > here for way in (move, -move)
            ):
                yield group, DeadCause.STUCK  # Not at a minimum, or the loss would rise both ways.


def without_gradient(groups: list[Group], gradient: Floats) -> list[Group]:
    return [group for group in groups if len(group.positions) and not gradient[group.positions].any()]


def outdated(findings: list[Diagnostic], task: Task, x: Tensor) -> list[Diagnostic]:
    """The warnings on values that have a gradient at `x`, such as a limit that the start never reached."""
    warnings = [each for each in findings if each.code == Code.NO_GRADIENT and each.key]
    model = task.variables.model
    if is_users_module(model) or not warnings or (gradient := unpenalised(task).gradient(x).gradient) is None:
        return []
    dead = without_gradient(groups_of(task.variables), to_host(gradient))
    keys = {key for _, _, key in (place_of_group(model, group) for group in dead)}
    return [each for each in warnings if each.key not in keys]


def dead_groups(
    task: Task, x: Floats, batch_size: int | None, suspects: list[Group]
) -> dict[Group, DeadCause]:
    probe = _Probe(task, x, batch_size)
    dead = probe.still_without_gradient(suspects)
    return dict(probe.causes(dead)) if dead else {}


def _harmful(dead: dict[Group, DeadCause], model: Model) -> dict[Group, DeadCause]:
    """Leave out an unused bias whose weight does learn.

    The last bias of a Hamiltonian network is one: the field is a gradient, so it drops out.
    """
    live = set(model.weights.named) - {group.tensor for group in dead}
    harmless_biases = {name.removesuffix("weight") + "bias" for name in live}
    return {
        g: cause
        for g, cause in dead.items()
        if not (cause is DeadCause.UNUSED and g.tensor in harmless_biases)
    }


def _cuts(task: Task, dataset: Dataset) -> list[Cut]:
    from node_cli.checks.rehearsal.first_call import FirstCall
    from node_cli.checks.rules.gradient_cuts import Cut, find_cuts, wrong_function

    model = task.variables.model
    cuts = find_cuts(call := FirstCall(model, dataset, task.backend.placement))
    if function := wrong_function(call):
        name, place = function
        cuts.append(Cut(place, f"{name}.backward", frozenset(map(id, model.weights.tensors))))
    return cuts


def explain_dead(
    task: Task, dataset: Dataset, dead: dict[Group, DeadCause], detached: Severity
) -> list[Diagnostic]:
    """One finding for each cause and place."""
    model = task.variables.model
    cuts = _cuts(task, dataset) if is_users_module(model) and DeadCause.DETACHED in dead.values() else []
    together: dict[tuple[DeadCause, object], list[tuple[Group, Cut | None]]] = defaultdict(list)
    for group, cause in _harmful(dead, model).items():
        leaf = id(model.weights.named.get(group.tensor, group))
        cut = next((cut for cut in cuts if leaf in cut.leaves and cause is DeadCause.DETACHED), None)
        place = None if cause is DeadCause.STUCK else cut.place if cut else place_of_group(model, group)
        together[cause, place].append((group, cut))
    findings = []
    for (cause, _), entries in together.items():
        (first, cut), (message, fix) = entries[0], cause.value
        file, line, key = cut.place if cut else place_of_group(model, first)
        message = message.format(names=listing([group for group, _ in entries]))
        if cause is DeadCause.DETACHED and model.dynamics is not None and not is_custom(model):
            fix = _SMOOTH_STEP
        message += f": {cut.operation} cuts it off." if cut else "."
        severity: Severity = detached if cause is DeadCause.DETACHED else "warning"
        if model.own_loss and cause is DeadCause.UNUSED:  # Such as a spare head, or a branch seldom taken.
            message = f"The loss of the first batches does not depend on {listing([g for g, _ in entries])}."
            fix, severity = (
                "If that is meant, there is nothing to do: a step leaves such values as they are.",
                "advice",
            )
        findings.append(
            Diagnostic(Code.NO_GRADIENT, message, fix, severity, file, line, key, tensor=first.name)
        )
    return findings
