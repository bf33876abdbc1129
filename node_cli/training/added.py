"""Further terms of the training loss: those of `loss.add`, and a module's `penalty`."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import bad_config
from node_cli.engines.jacobians import gradients
from node_cli.models.naming import formulas_in
from node_cli.models.paths import check_constant_outside, function_with, reads_path
from node_cli.models.written import keyed
from node_cli.ode.problem import Ints
from node_cli.ode.system import Point
from node_cli.tensors import to_host, widened
from node_cli.training.backend import Backend
from node_cli.training.config import LossConfig
from node_cli.training.curvature import Hessian, Product, Rows, joined
from node_cli.training.least_squares import Jacobian
from node_cli.training.tasks.objective import AlongPaths
from node_cli.training.tasks.task import Evaluation, Task
from node_cli.training.terms import Texts, added_texts
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables

Function = Callable[[Point], Tensor]
_MOST_BY_AUTOGRAD, _MOST_BY_SOLVES = 128, 48  # Products with a Hessian, at each of Levenberg's steps.


class Terms(ABC):
    """Some that are computed together. Their vector is the variables' alone."""

    variables: Variables

    @abstractmethod
    def each(self, x: Tensor) -> dict[str, float]: ...

    @abstractmethod
    def evaluate(self, x: Tensor, task: Task, indices: Ints | None, with_gradient: bool) -> Evaluation: ...

    @abstractmethod
    def curvature(self, x: Tensor, gradient: Tensor, beside: Product) -> Rows: ...

    def sizes(self, x: Tensor) -> Floats:
        space, values, starts = self.variables.space, to_host(x), self.variables.start_sizes()
        sizes = np.where(space.low > 0, np.abs(values), np.maximum(np.abs(values), space.scale))
        inward = np.where(space.high - values < values - space.low, -1, 1)
        return np.minimum(np.where(starts > 0, starts, sizes), space.high - space.low) * inward

    def by_kind(self, places: Ints) -> tuple[Ints, Ints]:
        """The named ones, and the weights of networks."""
        named = self.variables.space.named[places]
        return places[named], places[~named]


class OfParameters(Terms):
    """One that reads a trajectory's own parameters or covariates is a mean over the training trajectories."""

    def __init__(
        self, variables: Variables, timeline: Timeline, functions: dict[str, Function], reads_args: bool
    ) -> None:
        self.variables, self.functions, tensor = variables, functions, variables.placement.tensor
        rows = [i for i, each in enumerate(timeline.trajectories) if each.split[0] == TRAIN]
        rows, count = rows if reads_args else rows[:1], len(variables.model.trajectory_parameters)
        places = [[variables.index[timeline.trajectories[i].id, j] for j in range(count)] for i in rows]
        self.own = np.array(places, np.int64).reshape(len(rows), count)
        self.places, self.fixed = tensor(self.own), tensor(timeline.args()[rows, count:])

    def values(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """With their graph, and its leaves."""
        weights, shared = self.variables.model.weights, self.variables.shared
        weights.load(x)
        own, zero = x[shared:].detach().clone().requires_grad_(), x.new_zeros(())
        args = torch.cat([own[self.places - shared], self.fixed], 1)
        y = x.new_zeros((len(args), len(self.variables.model.states)))
        point = Point(zero, zero, zero, y, args, y[:, :0])
        return torch.stack([f(point).mean().to(x) for f in self.functions.values()]), [*weights.tensors, own]

    def each(self, x: Tensor) -> dict[str, float]:
        with self.variables.model.weights.lock, torch.no_grad():
            return dict(zip(self.functions, self.values(x)[0].tolist(), strict=True))

    def evaluate(self, x: Tensor, task: Task, indices: Ints | None, with_gradient: bool) -> Evaluation:
        with self.variables.model.weights.lock, torch.set_grad_enabled(with_gradient):
            values, leaves = self.values(x)
            gradient = _flat(gradients(values.sum(), leaves)) if with_gradient else None
        return Evaluation(values.sum().item(), gradient)

    def curvature(self, x: Tensor, gradient: Tensor, beside: Product) -> Rows:
        with self.variables.model.weights.lock, torch.enable_grad():
            values, leaves = self.values(x)
            total = values.sum() + 0 * leaves[-1].sum()  # So that it has a graph.
            slope = _flat(torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True))

            def product(move: Floats) -> Floats:
                along = slope @ torch.from_numpy(move).to(slope.dtype).to(slope.device)
                return to_host(_flat(gradients(along, leaves, retain=True)))

            hessian = Hessian(
                product, self.sizes(x), 100 * torch.finfo(x.dtype).eps, _MOST_BY_AUTOGRAD, beside
            )
            felt = product(hessian.sizes * np.random.default_rng(0).uniform(0.5, 1, len(x))) != 0
            places = np.flatnonzero(felt[: self.variables.shared])
            own = self.own if felt[self.own].any() else self.own[:, :0]
            return hessian.rows(self.variables.shared, *self.by_kind(places), own, to_host(gradient))


class Penalty(OfParameters):
    def __init__(self, variables: Variables, timeline: Timeline, penalty: Callable[[], Tensor]) -> None:
        super().__init__(variables, timeline, {"penalty": lambda point: penalty()}, reads_args=False)


def _of_parameters(variables: Variables, timeline: Timeline, texts: Texts) -> OfParameters:
    model, functions, kinds = variables.model, dict[str, Function](), set[str]()
    for text, key in texts:
        functions[key] = function = function_with(model, variables.placement.tensor(0.0), [keyed(text, key)])
        formulas, own = formulas_in(function), len(model.trajectory_parameters)
        trained = (kind == "scalar" or place < own for _, kind, place in formulas.leaves)
        if not (any(trained) or formulas.program.uses("network")):
            raise bad_config(key, "This term is not an expression of trained parameters.", "Remove it.")
        kinds |= formulas.kinds
    return OfParameters(variables, timeline, functions, "args" in kinds)


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


class OfPaths(Terms):
    def __init__(self, paths: AlongPaths) -> None:
        self.variables, self.paths = paths.variables, paths
        paths.ridge = paths.hooks = None  # The task that they are added to has those.

    def each(self, x: Tensor) -> dict[str, float]:
        return {
            key: value for (_, key), value in zip(self.paths.texts, self.paths.each(x).tolist(), strict=True)
        }

    def beside(self, task: Task) -> AlongPaths:
        """With the budget of steps that the task has, for a trial."""
        paths, own = copy.copy(self.paths), self.paths.backend
        budget = task.backend.method.max_steps
        if budget != own.method.max_steps:  # An integral may need more steps than the states do.
            paths.backend = replace(own, method=replace(own.method, max_steps=10 * (budget or 0) or None))
        return paths

    def evaluate(self, x: Tensor, task: Task, indices: Ints | None, with_gradient: bool) -> Evaluation:
        """A minibatch serves only if the two draw from the same trajectories."""
        if not with_gradient:
            return self.beside(task).value(x)
        return self.paths.gradient(x, indices if task.units == self.paths.units else None)

    def curvature(self, x: Tensor, gradient: Tensor, beside: Product) -> Rows:
        """From differences of the exact gradient, with a step that balances its noise against their bias."""
        method, here, slope = self.paths.backend.method, to_host(x), to_host(gradient)
        step = math.sqrt(max(torch.finfo(x.dtype).eps, method.rtol * method.adaptive, 1e-12))

        def product(move: Floats) -> Floats:
            there = self.paths.gradient(self.variables.placement.tensor(here + step * move))
            assert there.gradient is not None
            return (to_host(there.gradient) - slope) / step if there.finite else 0 * slope

        hessian, shared = (
            Hessian(product, self.sizes(x), 3 * step, _MOST_BY_SOLVES, beside),
            self.variables.shared,
        )
        return hessian.rows(
            shared, *self.by_kind(np.arange(shared)), self.paths.on_all_ranks.positions, slope
        )


class AddedTerms:
    def __init__(self, parts: list[Terms]) -> None:
        self.parts = parts

    def each(self, x: Tensor) -> dict[str, float]:
        """By config key."""
        return {k: v for part in self.parts for k, v in part.each(x[: part.variables.size]).items()}

    @property
    def along_paths(self) -> bool:
        return any(isinstance(part, OfPaths) for part in self.parts)

    def without_penalty(self) -> AddedTerms:
        """Only those of `loss.add`, which may be all that a parameter is for."""
        return AddedTerms([part for part in self.parts if not isinstance(part, Penalty)])

    def add_to(self, evaluation: Evaluation, task: Task, x: Tensor, indices: Ints | None) -> None:
        wanted, curvatures = evaluation.gradient is not None or evaluation.jacobian is not None, list[Rows]()
        slope = torch.zeros_like(x)
        for part in self.parts if evaluation.finite else ():
            own = part.evaluate(values := x[: part.variables.size], task, indices, wanted)
            evaluation.loss += own.loss
            evaluation.accepted, evaluation.rejected = (
                evaluation.accepted + own.accepted,
                evaluation.rejected + own.rejected,
            )
            evaluation.failure, evaluation.findings = own.failure, [*evaluation.findings, *own.findings]
            evaluation.most_steps = max(evaluation.most_steps, own.most_steps)
            if not evaluation.finite:
                evaluation.jacobian = None
            if own.gradient is not None:
                slope[: len(values)] += own.gradient
                if evaluation.jacobian is not None:
                    curvatures.append(
                        part.curvature(values, own.gradient, partial(_gram, evaluation.jacobian, task))
                    )
        if evaluation.gradient is not None:
            evaluation.gradient.add_(slope)
        if evaluation.jacobian is not None and curvatures:
            rows, like = joined(curvatures), widened(slope)
            evaluation.jacobian = replace(
                evaluation.jacobian,
                offset=like / 2,
                curvature=like.new_tensor(rows.shared),
                own_curvature=(like.new_tensor(rows.own), rows.positions),
            )


def _gram(jacobian: Jacobian, task: Task, moves: Floats) -> Floats:
    columns = widened(jacobian.shared)
    along = columns.new_tensor(moves.T)
    images = columns @ (along if jacobian.basis is None else widened(jacobian.basis) @ along)
    return np.nan_to_num(to_host(task.ranks.sum(images.T @ images)[0]), posinf=0, neginf=0)


def further_terms(task: Task, x: Tensor) -> dict[str, float]:
    """The value of each, by config key."""
    terms = task.added.each(x) if task.added else {}
    if isinstance(task, AlongPaths) and (keys := [key for _, key in task.texts]) != ["loss.minimize"]:
        terms |= zip(keys, task.each(x).tolist(), strict=True)
    return {
        key: terms[key] for key in sorted(terms, key=lambda key: (len(key), key)) if key != "loss.minimize"
    }


def added_terms(
    variables: Variables, timeline: Timeline, backend: Backend, config: LossConfig, whole: bool
) -> AddedTerms | None:
    """Those that need a solve are left out unless the trajectories are fitted `whole`.

    An objective has them in its own solve.
    """
    model, texts = variables.model, added_texts(config)
    if texts and model.dynamics is None:
        raise bad_config("loss.add", "This model has no states or named parameters.", "Use model.penalty.")
    for text, key in texts:
        check_constant_outside(text, key, model, backend.placement.tensor(0.0))
    along = [each for each in texts if reads_path(*each, model)]
    parts: list[Terms] = [Penalty(variables, timeline, model.penalty)] if model.penalty else []
    if plain := [each for each in texts if each not in along]:
        parts.append(_of_parameters(variables, timeline, plain))
    if along and whole and config.name != "objective":
        parts.append(OfPaths(AlongPaths(variables, timeline, backend, along, TRAIN)))
    return AddedTerms(parts) if parts else None
