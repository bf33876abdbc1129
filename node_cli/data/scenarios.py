"""Trajectories with no observations: covariates and an end time, for training on an objective."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from node_cli.data.config import ScenariosConfig
from node_cli.data.dataset import TRAIN, Dataset, Trajectory
from node_cli.data.splits import hold_out
from node_cli.diagnostic import bad_config

MAX_COUNT = 1_000_000
Lists = Mapping[str, Sequence[float]]


def load_scenarios(config: ScenariosConfig, seed: int) -> Dataset:
    until = config.until
    if until is None or not 0 < until < math.inf:
        message = "Scenarios need an end time that is positive and finite."
        raise bad_config("dataset.until", message, "Set it, as in dataset.until=10.")
    draws = draw_covariates(config.each, config.count, config.uniform, seed)
    trajectories = [_scenario(str(index), until, values) for index, values in enumerate(draws)]
    return Dataset(hold_out(trajectories, config.validation), covariates=tuple(draws[0]))


def draw_covariates(each: Lists, count: int | None, uniform: Lists, seed: int) -> list[dict[str, float]]:
    """One set of values for each trajectory: the lists of `each` side by side, and seeded draws."""
    total = _trajectory_count(each, count, uniform)
    columns = {name: _finite(f"dataset.each.{name}", values) for name, values in each.items()}
    for name, bounds in uniform.items():
        if name in each:
            message = f"'{name}' is under both `each` and `uniform`."
            raise bad_config(f"dataset.uniform.{name}", message, "Keep one of the two.")
        columns[name] = _draw(name, bounds, total, seed)
    return [{name: values[index] for name, values in columns.items()} for index in range(total)]


def _trajectory_count(each: Lists, count: int | None, uniform: Lists) -> int:
    if count is not None and not 1 <= count <= MAX_COUNT:
        raise bad_config("dataset.count", f"The count is {count}.", f"Give one from 1 to {MAX_COUNT:,}.")
    if not each:
        if uniform and count is None:
            raise bad_config(
                "dataset.count", "`uniform` needs a number of draws.", "Set dataset.count=32, say."
            )
        return count or 1
    lengths = {len(values) for values in each.values()}
    if len(lengths) > 1 or 0 in lengths:
        found = ", ".join(f"{name} has {len(values)}" for name, values in each.items())
        message = f"The lists under `each` must have one length, of at least 1, but {found}."
        raise bad_config("dataset.each", message, "Give each list one value for each trajectory.")
    (length,) = lengths
    if count not in (None, length):
        message = f"The count is {count}, but the lists under `each` have {length} values."
        raise bad_config("dataset.count", message, "Set it to null: the lists give the count.")
    return length


def _draw(name: str, bounds: Sequence[float], total: int, seed: int) -> list[float]:
    key = f"dataset.uniform.{name}"
    ends = _finite(key, bounds)
    if len(ends) != 2 or ends[0] > ends[1]:
        raise bad_config(key, f"{ends} is not a range.", "Write [low, high].")
    # A stream for each name, so that adding or reordering covariates leaves the others' draws alone.
    generator = np.random.default_rng([seed % 2**64, *name.encode()])
    return [float(value) for value in generator.uniform(ends[0], ends[1], total)]


def _finite(key: str, values: Sequence[float]) -> list[float]:
    if not all(math.isfinite(value) for value in values):
        raise bad_config(key, "A covariate's value is not finite.", "Give ordinary numbers.")
    return [float(value) for value in values]


def _scenario(name: str, until: float, covariates: dict[str, float]) -> Trajectory:
    columns = {covariate: np.array([value]) for covariate, value in covariates.items()}
    return Trajectory(name, 0.0, np.array([float(until)]), np.full(1, TRAIN, np.int8), columns, covariates)
