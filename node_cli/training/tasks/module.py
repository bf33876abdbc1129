"""The task of `model=module`: the mean of a module's own loss over the items of one split."""

from __future__ import annotations

import math
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from node_cli import interrupt, notices
from node_cli.compiler.unsupported import is_users_file
from node_cli.data.dataset import SPLITS, TRAIN, Dataset
from node_cli.data.items import Items, mapped
from node_cli.diagnostic import Code, Diagnostic, bad_config, summarised
from node_cli.dropin.defaults import Defaults, Solves, running, setting
from node_cli.dropin.function import SolveError
from node_cli.engines.native.engine import runs_on
from node_cli.engines.overwrites import naming_overwrites
from node_cli.models.own_loss import OwnLoss
from node_cli.ode.method import Method
from node_cli.ode.problem import Ints
from node_cli.runs.loss_log import COLUMNS, VALIDATION_PREFIX
from node_cli.tensors import widened
from node_cli.training.backend import Backend, Placement
from node_cli.training.config import LossConfig
from node_cli.training.tasks.task import Evaluation, Scope, Task
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables

_TORCHDIFFEQ_FAILURES = ("underflow in dt", "non-finite values in state", "max_num_steps exceeded")


def solve_defaults(own: OwnLoss, method: Method, placement: Placement) -> Defaults:
    """odeint's one solver in plain torch operations is torchdiffeq's."""
    theirs = own.engine == "torch"
    if own.engine == "auto" and method.name not in ("tsit5", "stiff"):  # On mps that is no fault to report.
        theirs = not runs_on(placement.tensor(0.0))
    engine = "torchdiffeq" if theirs else own.engine
    return Defaults(method, engine, only_float32=placement.device.type == "mps")


def items_of(dataset: Dataset, split: int) -> tuple[Items, Ints]:
    """The set that holds the split's items, and their indices in it."""
    (each,) = (each for each in dataset.trajectories if (each.split == split).any())
    return dataset.items[each.id], each.t[each.split == split].astype(np.int64)


def placed(batch: Any, placement: Placement) -> Any:
    """Real numbers take the run's dtype; integers and truth values keep theirs."""

    def place(tensor: Tensor) -> Tensor:
        return (tensor.to(placement.dtype) if tensor.is_floating_point() else tensor).to(placement.device)

    return mapped(batch, place)


@dataclass(frozen=True)
class Batch:
    """All that is needed to evaluate it again with the same random numbers."""

    indices: Ints  # In the set.
    draws: tuple[int, ...]
    training: bool


@dataclass(frozen=True)
class Unsound:
    """Where a loss or a gradient was not finite."""

    x: Tensor
    batch: Batch
    failure: Diagnostic | None  # Of a solve.


@dataclass
class _Sums:
    """Of each batch's figures, times its items."""

    totals: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    items: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    accepted: int = 0
    rejected: int = 0
    failure: Diagnostic | None = None
    reached: list[bool] = field(default_factory=list)  # Whether each weight got a gradient.

    def add(self, figures: dict[str, float], items: int) -> None:
        for name, value in figures.items():
            self.totals[name] += items * value
            self.items[name] += items

    @classmethod
    def joined(cls, parts: list[_Sums]) -> _Sums:
        whole = cls(accepted=sum(p.accepted for p in parts), rejected=sum(p.rejected for p in parts))
        whole.failure = next((part.failure for part in parts if part.failure), None)
        whole.reached = [any(flags) for flags in zip(*(part.reached for part in parts), strict=True)]
        for part in parts:
            for name, total in part.totals.items():
                whole.totals[name] += total
                whole.items[name] += part.items[name]
        return whole


class ModuleTask(Task):
    """A gradient draws the random numbers of its step. A value always draws the same, so values compare."""

    def __init__(
        self,
        variables: Variables,
        timeline: Timeline,
        backend: Backend,
        config: LossConfig,
        split: int,
        scope: Scope,
    ) -> None:
        if scope.segment or scope.window:
            key = "train.segment" if scope.segment else "train.stages"
            raise bad_config(key, "A module's items have no segments or windows.", "Leave it out.")
        super().__init__(variables, backend, variables.space, penalised=False)
        assert variables.model.own_loss is not None
        self.own, self.weights, self.split = variables.model.own_loss, variables.model.weights, split
        self.items, self.indices = items_of(timeline.dataset, split)
        self.units = self.terms = len(self.indices)
        self.ranks = backend.ranks if split == TRAIN else self.ranks
        self.defaults = solve_defaults(self.own, backend.method, backend.placement)
        norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
        if any(isinstance(part, norms) for part in self.own.module.modules()):
            self.least_batch = 2 * self.ranks.count
        self.unsound: Unsound | None = None  # The latest on this rank.
        self._known: tuple[Tensor, object, bool, Evaluation] | None = None

    def batch(self, indices: Ints) -> Any:
        return placed(self.items.batch(indices.tolist()), self.backend.placement)

    def batches(self, indices: Ints) -> list[Ints]:
        """This rank's share of each. A large set does not fit in memory at once."""
        size = self.own.batch_size or len(indices)
        parts = np.split(indices, np.arange(size, len(indices) - self.least_batch + 1, size))
        return [part[self.ranks.rank :: self.ranks.count] for part in parts]

    @contextmanager
    def solving(self) -> Iterator[Solves]:
        """The module's solves take the job's settings, and each fallback is reported once."""
        solves = Solves(self.defaults)
        try:
            with setting(running, solves):
                yield solves
        finally:
            for finding in solves.fallbacks:
                if finding not in self.own.reported:
                    self.own.reported.add(finding)
                    notices.post(notices.EngineReplaced("torchdiffeq", finding))

    def loss_of(self, batch: Batch) -> tuple[Tensor | float, dict[str, float]]:
        self.own.effects.draw_as(*batch.draws)
        loss, metrics = self.own(self.batch(batch.indices))
        for name in (name for name in metrics if name in COLUMNS or name.startswith(VALIDATION_PREFIX)):
            raise self.own.fault(f"has a metric '{name}', which is a name of loss.csv's own", "Rename it.")
        return loss, metrics

    def _value(self, x: Tensor) -> Evaluation:
        """A run asks several times about the point that it ends on, and a pass over the set is dear."""
        effects, training, known = self.own.effects, self.own.modes.training, self._known
        if known and known[1] is effects.kept and known[2] == training and known[0].equal(x):
            self.weights.load(x)
            return replace(known[3])
        try:
            sums = self._without_autograd(x)
        finally:
            effects.restore()
        evaluation = self._evaluation(sums)
        self._known = (x.clone(), effects.kept, training, replace(evaluation)) if evaluation.finite else None
        return evaluation

    def _without_autograd(self, x: Tensor) -> _Sums:
        if not self.own.needs_autograd:
            try:
                with torch.no_grad():
                    return self._sums(x, self.indices, (), backward=False)
            except RuntimeError:  # If that is not why, the error comes again.
                self.own.needs_autograd = True
        with torch.enable_grad():
            return self._sums(x, self.indices, (), backward=False)

    def _gradient(self, x: Tensor, indices: Ints | None) -> Evaluation:
        chosen, tensors = self.indices if indices is None else self.indices[indices], self.weights.tensors
        try:
            with torch.enable_grad():
                sums = self._sums(x, chosen, self.own.effects.position, True, whole=indices is not None)
            parts = [None if each.grad is None else each.grad.to_dense() for each in tensors]
        finally:
            for each in tensors:
                each.grad = None
        sums.reached = [part is not None for part in parts]
        evaluation = self._evaluation(sums)
        (evaluation.gradient,) = self.ranks.sum(self.weights.flatten(parts, x))
        self._share_buffers(x)
        if not evaluation.finite:
            self.own.effects.restore()
        return evaluation

    def _sums(
        self, x: Tensor, indices: Ints, draws: tuple[int, ...], backward: bool, whole: bool = False
    ) -> _Sums:
        """It stops at the first batch whose loss or gradient is not finite."""
        self.weights.load(x)
        self.own.effects.restore()
        sums, rank = _Sums(), self.ranks.rank
        shares = [indices[rank :: self.ranks.count]] if whole else self.batches(indices)
        with self.solving() as solves:
            for number, share in enumerate(filter(len, shares)):
                interrupt.poll()
                batch = Batch(share, (*draws, rank, number), self.own.modes.training)
                try:
                    figures = self._figures(batch, len(share) / len(indices) if backward else None)
                except AssertionError as error:
                    if (failure := self._failed_solve(error)) is None:
                        raise
                    figures, sums.failure = {"loss": math.nan}, failure
                sums.add(figures, len(share))
                if not (math.isfinite(figures["loss"]) and self._has_finite_gradient()):
                    self.unsound = Unsound(x, batch, sums.failure)
                    break
        sums.accepted, sums.rejected = solves.accepted, solves.rejected
        return sums

    def _has_finite_gradient(self) -> bool:
        sums = [each.grad.sum() for each in self.weights.tensors if each.grad is not None]
        return not sums or math.isfinite(torch.stack(sums).sum().item())

    def _figures(self, batch: Batch, weight: float | None) -> dict[str, float]:
        """With a `weight`, that much of the loss's gradient is added to each parameter's `grad`."""
        loss, metrics = self.loss_of(batch)
        if weight is not None and isinstance(loss, Tensor) and loss.requires_grad:
            with self._naming_kept_graphs(), naming_overwrites(lambda: self.loss_of(batch)):
                (loss if weight == 1 else weight * loss).backward()
        return {"loss": loss.item() if isinstance(loss, Tensor) else loss, **metrics}

    @contextmanager
    def _naming_kept_graphs(self) -> Iterator[None]:
        """Torch has no type for this error, and none of the user's lines is on the stack by then."""
        try:
            yield
        except RuntimeError as error:
            if "through the graph a second time" not in str(error):
                raise
            held = ((name, x) for part in self.own.module.modules() for name, x in vars(part).items())
            names = [f"self.{name}" for name, x in held if isinstance(x, Tensor) and x.grad_fn]
            what = "uses a tensor that was computed from the parameters in an earlier step, or in __init__"
            fix = "Compute it inside loss(batch), or .detach() it if it is a constant."
            raise self.own.fault(what + f": {summarised(names)}" * bool(names), fix) from None

    def _failed_solve(self, error: AssertionError) -> Diagnostic | None:
        """At the line that asked for the solve. torchdiffeq's failures are known only by their text."""
        if isinstance(error, SolveError):
            finding = error.diagnostic
        elif str(error).startswith(_TORCHDIFFEQ_FAILURES):
            message = f"torchdiffeq gave up: {str(error).partition(':')[0]}."
            finding = Diagnostic(Code.SOLVER_FAILED, message, "The solution may blow up, or be stiff.")
        else:
            return None
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if is_users_file(each.filename) and "torchdiffeq" not in each.filename]
        finding = replace(finding, message=f"A solve of {SPLITS[self.split]} items failed. {finding.message}")
        return replace(finding, file=own[-1].filename, line=own[-1].lineno) if own else finding

    def _evaluation(self, own: _Sums) -> Evaluation:
        sums = _Sums.joined(self.ranks.gather(own))
        metrics = {name: total / sums.items[name] for name, total in sums.totals.items()}
        evaluation = Evaluation(metrics.pop("loss"), None, None, sums.accepted, sums.rejected, sums.failure)
        evaluation.metrics = metrics
        if not all(sums.reached):
            evaluation.idle = self.backend.placement.tensor(~np.repeat(sums.reached, self.weights.sizes))
        return evaluation

    def _share_buffers(self, like: Tensor) -> None:
        """All ranks take the first's, as under DistributedDataParallel. Only those are saved."""
        if self.ranks.count == 1:
            return
        self.own.numbers.load(self.ranks.gather(self.own.numbers.changed())[0])
        if buffers := _real(self.own.module.buffers()):
            wide = widened(like[:0])
            own = [each.to(wide) if self.ranks.rank == 0 else wide.new_zeros(each.shape) for each in buffers]
            for buffer, first in zip(buffers, self.ranks.sum(*own), strict=True):
                buffer.data.copy_(first)


def _real(buffers: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in buffers if each.layout == torch.strided and not each.is_complex()]
