"""`python -m tests.cuda.step_cost ARGS`: the launches and syncs in the first steps of each stage of a job on CUDA.

A launch is a kernel of ours or an operation of torch's, which may itself be several kernels.
"""

import sys
from collections import Counter
from typing import NamedTuple

from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.rules.gpu_speed import LaunchCounter
from node_cli.config.compose import make_plan
from node_cli.runner.build.assembly import assemble, build_model, load_dataset
from node_cli.runner.build.devices import choose_placement, torch_settings
from node_cli.runner.check.one_step import begin_training
from node_cli.training.backend import Ranks
from tests.cuda.stand_in import Device, standing_in


class Cost(NamedTuple):
    stage: str
    launches: int
    syncs: int


def costs(device, overrides):
    """Of each step but a stage's first, which also binds its solvers and checks their kernels."""
    config = make_plan(None, [*overrides, "device=cuda"]).config
    placement, dataset = choose_placement(config, rehearsing=True), load_dataset(config, None)
    with torch_settings(config, placement), Rehearsal("cuda") as rehearsal:
        setup = assemble(config, dataset, build_model(config, dataset, None, placement), placement, Ranks())
        setup.calibrate()
        trainer = begin_training(setup.retuned())
        rows, seen = trainer.run(), Counter()

        def totals():
            return device.launches.total(), rehearsal.host_syncs + rehearsal.blocking_uploads

        while True:
            before, stage = totals(), trainer.at.stage
            name = str(trainer.stage).partition(",")[0]
            with LaunchCounter() as counter:
                if next(rows, None) is None:
                    return
            seen[stage] += 1
            if seen[stage] > 1 and trainer.at.stage == stage:
                ours, syncs = (now - then for now, then in zip(totals(), before, strict=True))
                yield Cost(name, ours + counter.launches, syncs)


if __name__ == "__main__":
    with standing_in(Device()) as emulated:
        for cost in costs(emulated, sys.argv[1:]):
            print(f"{cost.stage}: {cost.launches:,} launches, {cost.syncs} syncs", flush=True)
