"""The beginning of a dataset, short enough for checks that repeat a solve or watch each operation."""

from dataclasses import replace

import numpy as np

from node_cli.checks.probing import on_torch
from node_cli.data.dataset import Dataset, Trajectory
from node_cli.models.model import Model
from node_cli.training.backend import Backend
from node_cli.training.simulation import simulate

_MOST_ROWS = 1024
_FEWEST_SAMPLES = 6  # Enough for diff2(), and for two shooting segments of the shortest length.


def excerpt(model: Model, dataset: Dataset, backend: Backend, steps: int, trajectories: int) -> Dataset:
    """The first training trajectories, each cut to the time that `steps` solver steps cover."""
    if model.own_loss:
        return some_items(model, dataset, batches=1)
    part = replace(dataset, trajectories=dataset.training().trajectories[:trajectories])
    if model.dynamics is None:
        thinned = [each.take(slice(None, None, 1 + len(each) // _MOST_ROWS)) for each in part.trajectories]
        return replace(part, trajectories=[replace(each, skip=0) for each in thinned])
    solution = simulate(model, part, on_torch(backend, max_steps=steps)).solution
    assert solution is not None
    cut = [
        _until(each, 0.95 * abs(end), model.observation.names) if status < 0 and end != 0 else each
        for each, status, end in zip(part.trajectories, solution.status, solution.end, strict=True)
    ]
    return replace(part, trajectories=cut)


def some_items(model: Model, dataset: Dataset, batches: int) -> Dataset:
    """Training items from all over the set, which may be sorted by class."""
    (whole,) = dataset.training().trajectories
    count = batches * ((model.own_loss and model.own_loss.batch_size) or _MOST_ROWS)
    chosen = np.sort(np.random.default_rng(0).permutation(len(whole))[:count])
    return replace(dataset, trajectories=[whole.take(chosen)])


def _until(trajectory: Trajectory, span: float, observed: list[str]) -> Trajectory:
    """Cut a trajectory at `span`.

    If too few samples lie before that, the times of the first ones are scaled to fit. The checks need some
    targets, but not correct ones.
    """
    columns = [trajectory.columns[name] for name in observed if name in trajectory.columns]
    scored = ~np.isnan(columns).all(0) if columns else np.ones(len(trajectory), bool)
    time = np.abs(trajectory.clock - trajectory.start)
    needed = np.unique(time[scored])[:_FEWEST_SAMPLES].max(initial=time.min())
    kept = trajectory.take(time <= max(span, needed))
    t = kept.t if needed <= span else kept.start + (kept.clock - kept.start) * span / needed
    return replace(kept, t=t, skip=0)


def coverage(part: Dataset, dataset: Dataset) -> str:
    """In words, how much of the training data the excerpt has."""
    whole = dataset.training().trajectories
    rows, all_rows = (sum(map(len, trajectories)) for trajectories in (part.trajectories, whole))
    if rows == all_rows and all(a.t[-1] == b.t[-1] for a, b in zip(part.trajectories, whole, strict=True)):
        return "all the training data"
    if dataset.items:
        return f"{rows} of {all_rows} training items"
    end = max(each.t[-1] for each in part.trajectories)
    moved = not any(end in each.t for each in whole)  # By `_until`.
    times = f", {'moved to times ' * moved}up to t = {end:.6g}"
    return f"{rows} of {all_rows} training rows" + ("" if dataset.image_shape else times)
