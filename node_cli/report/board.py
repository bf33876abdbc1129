"""Optional TensorBoard logging of the rows of loss.csv."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from node_cli.diagnostic import bad_config
from node_cli.runs.files import write_failed
from node_cli.training.position import Row

_SECONDS_BETWEEN_FLUSHES = 1.0


class Board:
    """Writes to `folder`/tensorboard. Whatever was logged there from `first_step` on is superseded."""

    def __init__(self, folder: Path, first_step: int) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog
            from tensorboard.summary.writer.record_writer import RecordWriter
        except ImportError as error:
            message = f"train.tensorboard is set, but TensorBoard cannot be imported: {error}."
            fix = "Run: pip install 'node-train[tensorboard]'"
            raise bad_config("train.tensorboard", message, fix) from error
        self._event: Any = Event
        self._next_flush = 0.0
        # TensorBoard reads files in the order of their names, which must not depend on a host's clock.
        logs = folder / "tensorboard"
        self.path = logs / f"events.out.tfevents.{len(list(logs.glob('*.tfevents.*'))):06}"
        try:
            logs.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab")
        except OSError as error:
            raise write_failed(self.path, error) from error
        self._records = RecordWriter(self._file)
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)
        self._write(Event(wall_time=time.time(), step=first_step, session_log=restart))

    def add(self, row: Row, seconds: float) -> None:
        event = self._event(wall_time=time.time(), step=row.step)
        scalars = {
            "loss/train": row.loss,
            "loss/validation": row.validation_loss,
            "optimizer/gradient_norm": row.gradient_norm,
            "optimizer/stage": row.stage,
            "solver/steps": row.solver_steps,
            "solver/rejected_steps": row.rejected_steps,
            "time/seconds": seconds,
            **{f"metrics/{name}": value for name, value in row.metrics.items()},
        }
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def close(self) -> None:
        with suppress(OSError):  # It may be closed while another error is on its way to the user.
            self._file.close()

    def _write(self, event: Any) -> None:
        try:
            self._records.write(event.SerializeToString())
            if event.wall_time >= self._next_flush:
                self._file.flush()
                self._next_flush = event.wall_time + _SECONDS_BETWEEN_FLUSHES
        except OSError as error:
            raise write_failed(self.path, error) from error
