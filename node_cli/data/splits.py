"""Which rows are held out for validation."""

from dataclasses import replace

import numpy as np

from node_cli.data.dataset import VALIDATION, Trajectory
from node_cli.diagnostic import bad_config

KEY = "dataset.validation"


def hold_out(trajectories: list[Trajectory], share: float) -> list[Trajectory]:
    """Mark whole trajectories, evenly spread over the list, or else the tail of the only one."""
    check_share(share)
    if share == 0:
        return list(trajectories)
    if len(trajectories) == 1:
        return [_hold_out_tail(trajectories[0], share)]
    total, count = len(trajectories), held_count(len(trajectories), share)
    held = {(2 * index + 1) * total // (2 * count) for index in range(count)}
    return [_held_from(one, 0) if index in held else one for index, one in enumerate(trajectories)]


def check_share(share: float) -> None:
    if not 0 <= share < 1:
        message = f"The share to hold out is {share:g}, but it must be at least 0 and less than 1."
        raise bad_config(KEY, message, "For a fifth of the data, write 0.2.")


def held_count(total: int, share: float) -> int:
    """The number to hold out: the nearest whole number that leaves both parts non-empty."""
    return min(max(int(total * share + 0.5), 1), total - 1)


def _hold_out_tail(trajectory: Trajectory, share: float) -> Trajectory:
    t = trajectory.t
    wanted = len(t) - max(held_count(len(t), share), 1)
    # Replicates at one time stay together, or validation would score a time that was trained on.
    cuts = np.flatnonzero(t[1:] > t[:-1]) + 1
    cuts = cuts[cuts > trajectory.skip]
    if not len(cuts):
        message = "There is one trajectory, with too few scored times to hold any out."
        raise bad_config(KEY, message, "Set it to 0, or give more data.")
    return _held_from(trajectory, int(cuts[np.abs(cuts - wanted).argmin()]))


def _held_from(trajectory: Trajectory, row: int) -> Trajectory:
    split = trajectory.split.copy()
    split[row:] = VALIDATION
    return replace(trajectory, split=split)
