"""Checkpoints of a run, and carrying on from them."""

import torch
from torch import Tensor

from node_cli.runner.assembly import Setup
from node_cli.runner.session import Session
from node_cli.runs.files import FORMAT, replacing
from node_cli.runs.loss_log import LossLog
from node_cli.training.loop import Trainer


class Saver:
    def __init__(self, session: Session, setup: Setup) -> None:
        self.session, self.setup = session, setup
        self.log = LossLog(session.folder / "loss.csv")

    def save(self, trainer: Trainer, reported: Tensor | None = None) -> None:
        best = reported if reported is not None else trainer.values if trainer.best is None else trainer.best
        shared = {"format": FORMAT, "trainer": trainer.state(), "log_length": self.log.flush(durable=True)}
        for name, values in (("last", trainer.values), ("best", best)):
            self.setup.variables.write(values)
            with replacing(self.session.folder / "checkpoints" / f"{name}.pt", durable=True) as file:
                torch.save({**shared, "model": self.setup.model.state()}, file)
