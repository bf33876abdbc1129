"""`node-profile`: confidence intervals that do not take the model to be linear in its parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from node_cli.data.dataset import Floats
from node_cli.diagnostic import bad_config, suggest
from node_cli.forks import Forks, most_copies
from node_cli.phases import tracked
from node_cli.runner.inference.reopened import Reopened
from node_cli.tensors import to_host
from node_cli.training.estimate import Estimate, no_intervals
from node_cli.training.intervals import Interval, Profile
from node_cli.training.profile import BETTER, Point, Side, Walk
from node_cli.training.refit import refitted

_MOST_RIVALS, _MOST_ROUNDS = 3, 4


def profile(run: Reopened, names: Sequence[str], level: float) -> Profile:
    """If a better fit than the run's turns up on the way, all is done again from there."""
    fit, places = run.estimate, _places(run.estimate, names)
    reported, x = fit, refitted(fit.task, fit.x, fit.noise)[1]
    for _ in range(_MOST_ROUNDS):
        fit = Estimate.at(fit.task, x)
        rivals = _rivals(fit, [to_host(reported.x), *run.others])
        lowest = min(rivals, key=_deviance, default=None)
        if lowest is None or lowest.deviance >= -BETTER:
            sides = _sides(fit, list(places.values()), level, [each.x for each in rivals[:_MOST_RIVALS]])
            lowest = min((point for side in sides for point in side.points), key=_deviance)
        if lowest.deviance >= -BETTER:
            intervals = {
                name: Interval.of(fit, place, level, sides[2 * i], sides[2 * i + 1], rivals)
                for i, (name, place) in enumerate(places.items())
            }
            return Profile(level, fit.threshold(level), intervals, (reported.loss - fit.loss) / fit.noise)
        x = refitted(fit.task, fit.x.new_tensor(lowest.x), fit.noise)[1]
    message = "Each profile finds a better fit than the last, so the run is far from a minimum."
    raise no_intervals(message, "Train it further, or with more train.starts; a network needs a penalty.")


def _deviance(point: Point) -> float:
    return point.deviance


def _places(fit: Estimate, names: Sequence[str]) -> dict[str, int]:
    """By default the shared parameters. A name also stands for all its elements or trajectories."""
    listed, shared = fit.task.variables.listed, fit.task.variables.shared
    if not listed:
        raise no_intervals("This model has no named parameter to profile.", "Use node-predict --bands.")
    if not names:
        return {name: place for name, place in listed.items() if place < shared} or listed
    places: dict[str, int] = {}
    for name in names:
        if not (found := {n: i for n, i in listed.items() if n == name or n.startswith(f"{name}[")}):
            raise bad_config("--parameter", f"'{name}' is not a trained parameter.", suggest(name, listed))
        places |= found
    return places


def _rivals(fit: Estimate, ends: Sequence[Floats]) -> list[Point]:
    """The other minima that the run's starts found, lowest first, and each once."""
    tensor, errors = fit.task.backend.placement.tensor, np.sqrt(np.abs(fit.variances))
    distinct = [to_host(fit.x)]
    for x in ends:
        if all((np.abs(x - other) > 0.5 * errors + 1e-9 * np.abs(x)).any() for other in distinct):
            distinct.append(x)
    points = (
        Point(math.nan, (fit.task.value(tensor(x)).loss - fit.loss) / fit.noise, x) for x in distinct[1:]
    )
    return sorted((point for point in points if math.isfinite(point.deviance)), key=_deviance)


def _sides(fit: Estimate, places: list[int], level: float, rivals: list[Floats]) -> list[Side]:
    """Downward and then upward, for each parameter."""
    walks = [Walk(fit, place, way, level, rivals) for place in places for way in (-1, 1)]

    def work(job: int) -> Iterator[Side]:
        yield walks[job].side()

    backend = fit.task.backend
    forks = Forks(work, range(len(walks)))
    try:
        forks.grow_to(most_copies(torch.get_num_threads()) if backend.can_fork else 0)
        with backend.torch_threads_for(light=True):
            return [
                next(iter(forks.take(job) or work(job))) for job in tracked("Profiling", range(len(walks)))
            ]
    finally:
        forks.close()
