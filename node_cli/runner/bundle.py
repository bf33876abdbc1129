"""What a run folder needs, beside a checkpoint, to predict wherever it is moved."""

from node_cli.config.job import Job
from node_cli.runner.assembly import Setup


def save_bundle(job: Job, setup: Setup) -> None:
    pass
