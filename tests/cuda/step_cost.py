"""`python -m tests.cuda.step_cost ARGS`: as tests.cuda.train, with the launches and syncs of each step.

A launch is a kernel of ours or an operation of torch's, which may itself be several kernels. A sync is a read
from the device, or a blocking copy to it. A stage's first step also builds and checks its kernels.
"""

import sys
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from node_cli.checks.rehearsal.launches import LaunchCounter
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.runner.build import preparation
from node_cli.training.loop import Trainer
from tests.cuda import train


class Cost(NamedTuple):
    stage: int
    launches: int
    syncs: int


@contextmanager
def counting(device, note):
    """Within it, `note` is given the Cost of each step of a rehearsed job."""
    rehearsal, step = Rehearsal("cuda"), Trainer.step

    def totals():
        return device.launches.total(), rehearsal.host_syncs + rehearsal.blocking_uploads

    def counted(trainer):
        launches, syncs = totals()
        with LaunchCounter() as counter:
            row = step(trainer)
        note(Cost(trainer.at.stage + 1, totals()[0] - launches + counter.launches, totals()[1] - syncs))
        return row

    with (
        patch.object(Trainer, "step", counted),
        patch.object(preparation, "_new_rehearsal", lambda _: rehearsal),
    ):
        yield


if __name__ == "__main__":
    with counting(emulated := train.Aborting(), lambda cost: print(cost, flush=True)):
        sys.exit(train.main(sys.argv[1:], emulated))
