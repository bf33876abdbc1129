"""From the config to a planner: the user's stages, checked, or those of `optimizer=auto`."""

import math
from dataclasses import replace

from node_cli.data.dataset import TRAIN, VALIDATION
from node_cli.diagnostic import bad_config, suggest
from node_cli.training.auto.continuation import AutoPlanner
from node_cli.training.auto.outline import annealed_adam, outline
from node_cli.training.config import OptimizerConfig, StageConfig, TrainConfig
from node_cli.training.cost import MOST_LM_BYTES, gigabytes
from node_cli.training.optimizers.first_order import FIRST_ORDER
from node_cli.training.planner import Planner
from node_cli.training.stages import DEFAULT_DECAY, DEFAULT_RATE, DEFAULT_STEPS, Stage
from node_cli.training.tasks.factory import Tasks
from node_cli.training.tasks.task import Scope, Task


def plan(optimizer: OptimizerConfig, train: TrainConfig, tasks: Tasks, seed: int) -> Planner:
    """The plan does not depend on train.steps, which only cuts it short or lengthens its last stage."""
    _check_counts(optimizer, train)
    rate, own_loss = optimizer.lr or DEFAULT_RATE, tasks.variables.model.own_loss
    if (
        train.batch_size
        and not train.stages
        and train.batch_size >= tasks.get(TRAIN, Scope(train.segment)).units
    ):
        train = replace(train, batch_size=None)
    if optimizer.name != "auto":
        _check_name(optimizer.name, "optimizer.name", ["auto"])
        stages = [Stage(optimizer.name, DEFAULT_STEPS[optimizer.name], train.segment, rate)]
    elif train.stages:
        stages = [_written(stage, i, rate, train.segment) for i, stage in enumerate(train.stages)]
    elif own_loss:  # It may be random, and so only a first-order method is safe.
        stages = [annealed_adam(train, rate)]
    else:
        stages = outline(tasks, train, rate)
    if train.batch_size and not any(stage.first_order for stage in stages):
        message = f"{stages[0].optimizer} needs all the data at each step, so it takes no minibatches."
        raise bad_config("train.batch_size", message, "Use optimizer=adam, or set train.batch_size=null.")
    for stage in stages:
        _check_fits(stage, tasks.get(TRAIN, stage.scope))
    if tasks.needs_whole and stages[-1].scope != Scope():
        message = f"loss.add has final() or integral(), which a fit to {stages[-1].scope} leaves out."
        fix = "End with a stage on whole trajectories, or use optimizer=auto with no segment or stages."
        raise bad_config("train.segment" if train.segment else "train.stages", message, fix)
    _check_decay_and_clip(optimizer, stages)
    stages = [_with_settings(stage, optimizer, train) if stage.first_order else stage for stage in stages]
    adapts = optimizer.name == "auto" and not train.stages and not own_loss
    selects = validation_selects(tasks)
    return AutoPlanner(tasks, stages, selects, seed) if adapts else Planner(tasks, stages, selects)


def validation_selects(tasks: Tasks) -> bool:
    """A held-out trajectory has only the mean of each per-trajectory parameter, so its loss ranks nothing."""
    held_out = any(each.split[0] == VALIDATION for each in tasks.dataset.trajectories)
    return not (held_out and tasks.variables.model.trajectory_parameters)


def estimates_start(optimizer: OptimizerConfig, train: TrainConfig) -> bool:
    """Adam and SGD would only jitter a start around its first sample, at a cost in every step."""
    if train.estimate_start is not None:
        return train.estimate_start
    last = train.stages[-1].optimizer if optimizer.name == "auto" and train.stages else optimizer.name
    return last not in FIRST_ORDER and not train.batch_size


def _with_settings(stage: Stage, optimizer: OptimizerConfig, train: TrainConfig) -> Stage:
    decay = optimizer.weight_decay
    decay = DEFAULT_DECAY.get(stage.optimizer, 0.0) if decay is None else decay
    return replace(stage, batch_size=train.batch_size, weight_decay=decay, clip=optimizer.clip)


def _check_decay_and_clip(optimizer: OptimizerConfig, stages: list[Stage]) -> None:
    decay, clip, last = optimizer.weight_decay, optimizer.clip, stages[-1].optimizer
    if decay is not None and not 0 <= decay < math.inf:
        raise bad_config("optimizer.weight_decay", f"The weight decay is {decay:g}.", "Give 0 or more.")
    if clip is not None and not clip > 0:
        message = f"The bound on the gradient's norm is {clip:g}."
        raise bad_config("optimizer.clip", message, "Give a number above zero, or null for no bound.")
    if decay and not stages[-1].first_order:
        message = f"This fit ends with {last}, which has no weight decay, and would undo an earlier stage's."
        fix = "Use optimizer=adamw, or give the network a `penalty` in its place."
        raise bad_config("optimizer.weight_decay", message, fix)
    if clip is not None and not any(stage.first_order for stage in stages):
        message = f"This fit is by {last}, which limits its own steps and needs the true gradient."
        raise bad_config("optimizer.clip", message, "Use optimizer=adam, or leave it out.")


def _written(stage: StageConfig, index: int, rate: float, segment: int | None) -> Stage:
    key = f"train.stages.{index}"
    _check_name(stage.optimizer, f"{key}.optimizer", [])
    _check_at_least({f"{key}.steps": (stage.steps, 1), f"{key}.segment": (stage.segment, 2)})
    _check_rate(stage.lr, f"{key}.lr")
    _check_at_least({f"{key}.final_lr": (stage.final_lr, 0)})
    if stage.window is not None and not 0 < stage.window <= 1:
        fix = "Give a share above 0 and at most 1: 0.25 is the first quarter of each trajectory's samples."
        raise bad_config(f"{key}.window", f"The window is {stage.window:g}.", fix)
    written = Stage(stage.optimizer, stage.steps, stage.segment or segment, stage.lr or rate, stage.final_lr)
    return replace(written, window=None if stage.window == 1 else stage.window)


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
        loss = "a module's own loss" if task.variables.model.own_loss else "an objective"
        message = f"Levenberg-Marquardt needs residuals, and {loss} has none."
        raise bad_config("optimizer", message, "Use optimizer=auto.")
    if task.hooks:
        names = ", ".join(task.hooks.by_name)
        message = f"Levenberg-Marquardt takes no gradient, so it would ignore the gradient hook on {names}."
        raise bad_config("optimizer", message, "Use optimizer=auto, adam or lbfgs, or remove the hook.")
    workload = task.workload
    if (size := 8 * workload.entries(workload.way)) > MOST_LM_BYTES:
        message = f"Levenberg-Marquardt's Jacobian would take {gigabytes(size)}."
        starts = " Or set train.estimate_start=false." * (
            task.variables.estimate_start and workload.own > workload.shared
        )
        raise bad_config("optimizer", message, f"Use optimizer=auto, adam or lbfgs.{starts}")
