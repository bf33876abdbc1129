"""What a run writes as it goes: its loss log and its checkpoints."""

from torch import Tensor

from node_cli import interrupt
from node_cli.data.tabulate import to_frame
from node_cli.report.board import Board
from node_cli.runner.build.assembly import Setup
from node_cli.runner.saved_model import save_model
from node_cli.runner.session import Session
from node_cli.runner.sources import read_sources, save_sources
from node_cli.runner.train.resuming import identity
from node_cli.runs.checkpoint import write_checkpoints
from node_cli.runs.loss_log import LossLog, OnStep
from node_cli.runs.tables import write_csv
from node_cli.training.loop import Trainer
from node_cli.training.position import Row


class Saver:
    """Writes nothing to a resumed run's folder until there is progress, as the resume may yet be refused."""

    def __init__(self, session: Session, setup: Setup, on_step: OnStep | None = None) -> None:
        self.session, self.setup, self.on_step = session, setup, on_step if session.writes else None
        self.log = LossLog(session.folder / "loss.csv")
        self.identity, self.sources = identity(setup), read_sources(session.job)
        self.board: Board | None = None
        self.has_begun = self.same_data = False
        self.saved_step: int | None = None

    def carry_on(self, step: int, data: dict[str, str]) -> None:
        """Continue from the checkpoint at `step`, whose data had the fingerprint `data`."""
        self.same_data = data == self.identity["data"]
        self.log, self.saved_step = LossLog(self.log.path, step), step
        if self.session.writes and self.log.kept < step:
            self.session.say(f"loss.csv has only {self.log.kept} of the {step} steps before the checkpoint.")

    def follow(self, setup: Setup) -> None:
        """The run goes on with this setup. Predictions take its engine."""
        another_engine, self.setup = setup.backend.engine is not self.setup.backend.engine, setup
        if another_engine and self.has_begun and self.session.writes:
            save_model(self.session.folder, setup)

    def open_board(self, first_step: int) -> None:
        if self.session.config.train.tensorboard and self.session.writes:
            self.board = Board(self.session.folder, first_step)
            self.session.stack.callback(self.board.close)

    def begin(self) -> None:
        if self.session.writes and not self.has_begun:
            self.session.earlier.current, table = False, self.session.folder / "data.csv"
            if not (self.same_data and table.exists()):
                write_csv(to_frame(self.setup.dataset), table)
            for stale in (
                "profile.json",
                "plots/profile.png",
                "plots/bands.png",
            ):  # Of a fit that now moves on.
                (self.session.folder / stale).unlink(missing_ok=True)
            save_sources(self.session.folder, self.sources)
            save_model(self.session.folder, self.setup)
        self.has_begun = True

    def add(self, row: Row, seconds: float) -> None:
        self.log.add(row, seconds)
        if self.on_step is not None:
            self.on_step(self.log.latest())

    def flush(self, durable: bool = False) -> None:
        if not self.session.writes:
            self.log.waiting.clear()
            return
        self.begin()
        rows = self.log.waiting
        self.log.flush(durable)
        if self.board is not None:
            for row, seconds in rows:
                self.board.add(row, seconds)

    @interrupt.unbroken
    def save(self, trainer: Trainer, reported: Tensor | None = None) -> None:
        """The log reaches the disk first, so that it is never behind a checkpoint."""
        self.flush(durable=True)
        if trainer.effects is not None:
            trainer.effects.restore()
        best = reported if reported is not None else trainer.values if trainer.best is None else trainer.best
        self.setup.variables.write(trainer.values)
        states = [self.setup.model.state()]
        with trainer.with_buffers_of(best):
            self.setup.variables.write(best)
            states.append(self.setup.model.state())
        if self.session.writes:
            parts = {"step": trainer.at.step, "seconds": self.session.seconds, "trainer": trainer.state()}
            write_checkpoints(self.session.folder, {**parts, **self.identity}, *states)
        self.saved_step = trainer.at.step

    def save_progress(self, trainer: Trainer) -> None:
        """For a run that is cut short."""
        self.session.result.steps = trainer.at.step
        if self.saved_step != trainer.at.step:
            self.save(trainer)
