"""The schedule of optimisers: the user's, or the one that `optimizer=auto` picks."""

import math
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from node_cli.data.dataset import TRAIN
from node_cli.diagnostic import bad_config, suggest
from node_cli.training.config import OptimizerConfig, StageConfig, TrainConfig
from node_cli.training.optimizers.first_order import Adam, Sgd
from node_cli.training.optimizers.lbfgs import Lbfgs
from node_cli.training.optimizers.levenberg import LevenbergMarquardt
from node_cli.training.optimizers.optimizer import Optimizer
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.fit import Fit
from node_cli.training.tasks.task import Task

DEFAULT_STEPS = {"adam": 1000, "sgd": 1000, "lbfgs": 500, "lm": 200}
DEFAULT_RATE = 0.01
_MOST_JACOBIAN_ENTRIES, _MOST_LM_WORK, _MOST_LM_BYTES = 2**26, 5e10, 2**33
_SHORTEST_SEGMENT, _SEGMENT_GROWTH, _MOST_UNKNOWN_STARTS = 4, 10, 400


@dataclass(frozen=True)
class Stage:
    optimizer: str
    steps: int
    segment: int | None = None
    lr: float = DEFAULT_RATE
    final_lr: float | None = None
    batch_size: int | None = None
    warm_up: bool = (
        False  # Chosen by `auto` to find a start for the next: it may stop early, fail or be undone.
    )

    @property
    def first_order(self) -> bool:
        return self.optimizer in ("adam", "sgd")

    def rate(self, step: int) -> float:
        if self.final_lr is None:
            return self.lr
        return (
            self.final_lr
            + (self.lr - self.final_lr) * (1 + math.cos(math.pi * min(1, step / self.steps))) / 2
        )

    def build(self, task: Task, x: Tensor) -> Optimizer:
        if self.first_order:
            return (Adam if self.optimizer == "adam" else Sgd)(task, x, self.rate)
        return (
            Lbfgs(task, x)
            if self.optimizer == "lbfgs"
            else LevenbergMarquardt(task, x, 1e-4 if self.warm_up else 1e-12)
        )

    def __str__(self) -> str:
        parts = [
            f"{self.optimizer} on {f'segments of {self.segment} samples' if self.segment else 'all the data'}"
        ]
        parts.append(f"{'' if self.first_order else 'up to '}{self.steps} steps")
        parts += [
            f"lr {self.lr:g}" + (f" to {self.final_lr:g}" if self.final_lr is not None else "")
        ] * self.first_order
        return ", ".join(parts + [f"batches of {self.batch_size}"] * bool(self.batch_size))


def plan_stages(optimizer: OptimizerConfig, train: TrainConfig, tasks: Tasks) -> list[Stage]:
    """The plan does not depend on train.steps, which only cuts it short or lengthens its last stage."""
    _check_counts(optimizer, train)
    rate = optimizer.lr or DEFAULT_RATE
    if train.batch_size and not train.stages and train.batch_size >= tasks.get(TRAIN, train.segment).units:
        train = replace(train, batch_size=None)
    if optimizer.name != "auto":
        _check_name(optimizer.name, "optimizer.name", ["auto"])
        stages = [Stage(optimizer.name, DEFAULT_STEPS[optimizer.name], train.segment, rate)]
    elif train.stages:
        stages = [_written(stage, i, rate, train.segment) for i, stage in enumerate(train.stages)]
    else:
        stages = _automatic(tasks, train, rate)
    if train.batch_size and not any(stage.first_order for stage in stages):
        message = f"{stages[0].optimizer} needs all the data at each step, so it takes no minibatches."
        raise bad_config("train.batch_size", message, "Use optimizer=adam, or set train.batch_size=null.")
    for stage in stages:
        _check_fits(stage, tasks.get(TRAIN, stage.segment))
    return [replace(stage, batch_size=train.batch_size) if stage.first_order else stage for stage in stages]


def _automatic(tasks: Tasks, train: TrainConfig, rate: float) -> list[Stage]:
    task = tasks.get(TRAIN, train.segment)
    if train.batch_size:
        return [Stage("adam", 2 * DEFAULT_STEPS["adam"], train.segment, rate, rate / 100)]
    lengths = _segment_lengths(tasks) if train.segment is None else []
    if _suits_lm(task):
        # A network can go on improving for ever, so it gets fewer steps, and fewer still if they are dear.
        brief, full = (30, 200) if task.space.named.all() else (20, 100) if _lm_work(task) < 1e9 else (10, 20)
        warm_up = [Stage("lm", brief, length, warm_up=True) for length in lengths]
        return [*warm_up, Stage("lm", full, train.segment)]
    adam = [Stage("adam", 500, length, rate, rate / 10, warm_up=True) for length in lengths]
    first = adam or [Stage("adam", 500, train.segment, rate, rate / 10)]
    return [*first, Stage("lbfgs", DEFAULT_STEPS["lbfgs"], train.segment)]


def _lm_work(task: Task) -> int:
    rows, shared = task.residuals, task.variables.shared + 1
    return rows * shared * min(rows, shared)


def _suits_lm(task: Task) -> bool:
    small = (
        task.residuals * task.variables.shared <= _MOST_JACOBIAN_ENTRIES and _lm_work(task) <= _MOST_LM_WORK
    )
    return task.residuals > 0 and small


def _segment_lengths(tasks: Tasks) -> list[int]:
    """From short to long. Segments help only where the data gives them somewhere to start."""
    task, model = tasks.get(), tasks.variables.model
    if not isinstance(task, Fit) or not model.observation.states:
        return []
    samples = int(np.bincount(tasks.timeline.owner[task.sampled]).max())
    hidden = len(model.states) - len(model.observation.states)
    length = max(_SHORTEST_SEGMENT * (1 + (hidden > 0)), math.ceil(samples * hidden / _MOST_UNKNOWN_STARTS))
    lengths: list[int] = []
    while (4 if lengths else 2) * length <= samples:
        lengths.append(length)
        length *= _SEGMENT_GROWTH
    return lengths


def _written(stage: StageConfig, index: int, rate: float, segment: int | None) -> Stage:
    key = f"train.stages.{index}"
    _check_name(stage.optimizer, f"{key}.optimizer", [])
    _check_at_least({f"{key}.steps": (stage.steps, 1), f"{key}.segment": (stage.segment, 2)})
    _check_rate(stage.lr, f"{key}.lr")
    _check_at_least({f"{key}.final_lr": (stage.final_lr, 0)})
    return Stage(stage.optimizer, stage.steps, stage.segment or segment, stage.lr or rate, stage.final_lr)


def _check_name(name: str, key: str, others: list[str]) -> None:
    if name not in DEFAULT_STEPS:
        raise bad_config(key, f"Unknown optimiser '{name}'.", suggest(name, [*others, *DEFAULT_STEPS]))


def _check_counts(optimizer: OptimizerConfig, train: TrainConfig) -> None:
    least = {"steps": 0, "segment": 2, "batch_size": 1, "starts": 1, "patience": 1, "checkpoint_seconds": 0}
    _check_at_least({f"train.{name}": (getattr(train, name), value) for name, value in least.items()})
    _check_rate(optimizer.lr, "optimizer.lr")


def _check_rate(rate: float | None, key: str) -> None:
    if rate is not None and not 0 < rate < math.inf:
        raise bad_config(key, f"The learning rate is {rate:g}.", "Give a number above zero.")


def _check_at_least(values: dict[str, tuple[float | None, int]]) -> None:
    for key, (value, least) in values.items():
        if value is not None and not value >= least:
            raise bad_config(key, f"{key} is {value}.", f"Give {least} or more.")


def _check_fits(stage: Stage, task: Task) -> None:
    if stage.optimizer != "lm":
        return
    if not task.residuals:
        raise bad_config(
            "optimizer",
            "Levenberg-Marquardt needs residuals, and an objective has none.",
            "Use optimizer=auto.",
        )
    size = 8 * task.residuals * task.variables.shared
    if size > _MOST_LM_BYTES:
        message = f"Levenberg-Marquardt's Jacobian would take {size / 2**30:.0f} GB."
        raise bad_config("optimizer", message, "Use optimizer=auto, adam or lbfgs.")
