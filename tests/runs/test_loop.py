"""The loop alone, on losses of one number."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from node_cli.data.dataset import TRAIN
from node_cli.training.config import TrainConfig
from node_cli.training.loop import Trainer
from node_cli.training.optimizers.optimizer import Stuck
from node_cli.training.planner import Planner
from node_cli.training.stages import Stage
from node_cli.training.tasks.task import Evaluation, Task
from node_cli.training.variables import ParameterSpace
from tests.problems import backend
from tests.runs import problems

BACKEND = backend("torch")
MODEL = SimpleNamespace(dynamics=None, own_loss=None)
SPACE = ParameterSpace(*map(np.array, ([-np.inf], [np.inf], [1.0], [0.0], [True], [-1])))


class Curve(Task):
    units = terms = 7

    def __init__(self, function):
        super().__init__(SimpleNamespace(model=MODEL), BACKEND, SPACE, False)
        self.function, self.batches = function, []

    def _value(self, x):
        return Evaluation(self.function(x.item()))

    def _gradient(self, x, indices):
        self.batches.append(indices)
        slope = (self.function(x.item() + 1e-6) - self.function(x.item() - 1e-6)) / 2e-6
        return Evaluation(self.function(x.item()), x.new_tensor([slope]))


def trainer(loss, stages, starts=(0.0,), held_out=None, segmented=None, **config):
    points = [torch.tensor([x], dtype=torch.float64) for x in starts]
    variables = SimpleNamespace(
        size=1,
        model=MODEL,
        listed={},
        read=lambda: points[0],
        write=lambda x: None,
        scattered=lambda _, i: points[i],
    )
    whole, validation, pieces = Curve(loss), Curve(held_out), Curve(segmented)
    tasks = SimpleNamespace(
        variables=variables,
        backend=BACKEND,
        dataset=SimpleNamespace(has=lambda split: held_out is not None),
        get=lambda split, scope, squares=False: (
            validation if split != TRAIN else pieces if scope.segment else whole
        ),
    )
    return Trainer(Planner(tasks, stages), TrainConfig(starts=len(starts), **config), 0, False)


def finish(loop):
    return list(loop.run()), loop.outcome().x.item()


def wells(x):
    """Deepest at -2, with a shallower well near 2, and unsolvable beyond 10."""
    return min((x + 2) ** 2, (x - 2) ** 2 + 1) if x < 10 else math.inf


LBFGS = Stage("lbfgs", 20)


@pytest.mark.parametrize("starts", [(-3, 3, 4), (3, -3, 4), (3, 4, -3), (11, -3, 3), (-3, 3, 11)])
def test_the_best_start_is_reported_wherever_it_comes_and_whichever_fail(starts):
    loop = trainer(wells, [LBFGS, LBFGS], starts)
    rows, x = finish(loop)
    assert x == pytest.approx(-2)
    assert loop.at.failed_starts == starts.count(11)
    assert [row.step for row in rows] == list(range(1, len(rows) + 1))


def test_a_run_is_stuck_only_if_every_start_fails():
    with pytest.raises(Stuck):
        finish(trainer(wells, [LBFGS], (11, 12)))


def test_a_failed_last_start_is_not_reported_for_its_validation_loss():
    assert finish(trainer(wells, [LBFGS], (-3, 11), held_out=lambda x: abs(x - 11)))[1] < 10


def test_starts_that_end_in_a_warm_up_are_compared_on_the_whole_loss():
    stages = [Stage("sgd", 5, segment=4, lr=1e-9, warm_up=True), LBFGS]
    assert finish(trainer(wells, stages, (2, -2), segmented=lambda x: -x, steps=2))[1] == pytest.approx(-2)


@pytest.mark.parametrize("segmented", [lambda x: math.inf, lambda x: (x - 2) ** 2])
def test_a_warm_up_that_fails_or_misleads_is_undone(segmented):
    stages = [Stage("lbfgs", 9, segment=4, warm_up=True), LBFGS]
    assert finish(trainer(wells, stages, (-1.9,), segmented=segmented))[1] == pytest.approx(-2)


def test_early_stopping_reports_the_best_validated_point():
    descent = [Stage("sgd", 500, lr=0.01)]  # Of -x: step n begins at (n - 1) / 100.
    rows, x = finish(trainer(lambda x: -x, descent, held_out=lambda x: abs(x - 0.3), patience=2))
    assert (len(rows), x) == (51, pytest.approx(0.3))


@pytest.mark.parametrize(("trend", "steps", "end"), [(-1, 2000, 19.9), (0, 311, 0.1), (1, 311, 0.1)])
def test_a_lucky_validation_does_not_end_a_stage_that_is_still_gaining(trend, steps, end):
    def held_out(x):
        return -10 if abs(x - 0.1) < 0.01 else trend * x + np.sin(1e3 * x) / 100

    loop = trainer(lambda x: -x, [Stage("sgd", 2000, lr=0.01)], held_out=held_out)
    loop.automatic = True
    rows, x = finish(loop)
    assert (len(rows), x) == (steps, pytest.approx(end, abs=0.11 * (trend < 0) + 1e-6))


def test_steps_that_were_asked_for_are_all_taken_unless_patience_is_set():
    rows, x = finish(trainer(lambda x: -x, [Stage("sgd", 5)], held_out=lambda x: abs(x - 0.3), steps=400))
    assert (len(rows), x) == (400, pytest.approx(0.3))


def test_validation_that_cannot_be_solved_yet_does_not_stop_the_run():
    loop = trainer(
        lambda x: -x, [Stage("sgd", 60)], held_out=lambda x: -x if x > 0.45 else math.inf, patience=2
    )
    assert finish(loop)[1] == pytest.approx(0.6)


def test_a_point_that_fails_on_the_training_data_is_never_the_best():
    loop = trainer(lambda x: -x if x < 0.095 else math.inf, [Stage("sgd", 11)], held_out=lambda x: -x)
    assert finish(loop)[1] < 0.095


def test_each_epoch_of_minibatches_has_every_trajectory_once():
    loop = trainer(lambda x: x, [Stage("sgd", 6, batch_size=3)])
    list(loop.run())
    first, second = (np.concatenate(loop.optimizer.task.batches[i : i + 3]).tolist() for i in (0, 3))
    assert sorted(first) == sorted(second) == list(range(7))
    assert first != second


FROZEN = """
import torch


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.free = torch.nn.Linear(1, 1).requires_grad_(False), torch.nn.Linear(1, 1)
        self.raw = torch.nn.Parameter(torch.ones(20))
        self.frozen.weight.fill_(0.25)

    def forward(self, t, y):
        return self.free(self.frozen(y)) * self.raw.mean()
"""


def test_starts_keep_frozen_layers_and_do_not_depend_on_when_checkpoints_are_written(train, tmp_path):
    file, records = problems.custom(tmp_path / "frozen", FROZEN), []
    for seconds in (0, 100):
        overrides = ["optimizer=adam", "train.steps=2", "train.starts=3", "engine=torch"]
        train(file, f"run{seconds}", *overrides, f"train.checkpoint_seconds={seconds}")
        records.append(problems.record_of(tmp_path / f"run{seconds}"))
    assert records[0] == records[1]
    assert records[0]["best"]["tensors"]["frozen.weight"] == [[0.25]]
