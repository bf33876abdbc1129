"""One job of a sweep, in whichever process and on whichever machine the launcher puts it.

The sweep composes each job and writes its folder first. A worker needs nothing else, so editing an
experiment file does not change the jobs that are still queued.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from node_cli import interrupt
from node_cli.cli.jobs import Runner
from node_cli.config.stored import read_job
from node_cli.diagnostic import DiagnosticError
from node_cli.runs import folder as folders
from node_cli.runs.files import write_json, write_text
from node_cli.runs.result import Result

_POLL_SECONDS = 0.1
_PREEMPTION_WAIT_SECONDS = 2.0  # Slurm may send SIGTERM a moment before its pre-emption signal.


@dataclass
class Progress:
    """How far a job has come, kept in its folder because a worker may die without returning."""

    started: bool = False
    result: Result | None = None

    @classmethod
    def read(cls, folder: Path) -> "Progress":
        data = json.loads((folder / folders.SETTINGS / "sweep.json").read_bytes())
        return cls(data["started"], data["result"] and Result(**data["result"]))

    def write(self, folder: Path) -> None:
        write_json(folder / folders.SETTINGS / "sweep.json", asdict(self))


@dataclass(frozen=True)
class StopFile:
    """Holds the number of the signal that stopped the sweep, where every worker can see it."""

    path: Path

    def request(self, number: int) -> None:
        if not self.path.exists():
            write_text(self.path, str(int(number)))

    def signal(self) -> int:
        return int(self.path.read_text()) if self.path.exists() else 0


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@dataclass(frozen=True)
class Task:
    """What the launcher calls for each job. It is pickled to workers."""

    runner: Runner
    stop: StopFile
    sweep_process: tuple[str, int] = field(default_factory=_this_process)

    def __call__(self, _: object) -> None:
        # If the job was launched twice, the second waits for the lock and then finds the result.
        folder = folders.claim_again(Path(HydraConfig.get().runtime.output_dir), wait=True)
        try:
            progress = Progress.read(folder)
            if progress.result is None and not self.stop.signal():
                Progress(started=True).write(folder)
                Progress(True, self._run_or_requeue(folder, progress.started)).write(folder)
        finally:
            folders.release(folder)

    def _run_or_requeue(self, folder: Path, resuming: bool) -> Result:
        if self.sweep_process == _this_process():
            print(f"\nJob {folder.name}: {' '.join(HydraConfig.get().overrides.task)}", flush=True)
            return self._run(folder, resuming)
        # Ctrl-C reaches the whole process group, and would kill a worker that is between jobs.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if "SUBMITIT_FOLDER" in os.environ and "submitit" in sys.modules:
            return self._run_under_submitit(folder, resuming)
        with _silenced():  # Workers share one terminal. Each has its train.log.
            result = self._run(folder, resuming)
        print(f"Job {folder.name}: {result.standing}", flush=True)
        return result

    def _run_under_submitit(self, folder: Path, resuming: bool) -> Result:
        """submitit's own handler requeues and exits at once, so it is called only after the save."""
        from submitit import JobEnvironment
        from submitit.core.utils import UncompletedJobError

        number, preempted = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"], threading.Event()
        requeue = signal.signal(number, lambda *_: preempted.set())
        result = self._run(folder, resuming, preempted)
        if result.status != "interrupted" or self.stop.signal() or not callable(requeue):
            return result
        if not preempted.is_set():
            time.sleep(_PREEMPTION_WAIT_SECONDS)
        try:
            if preempted.is_set():
                requeue(number, None)
        except UncompletedJobError as error:
            return replace(result, reason=str(error))
        return result

    def _run(self, folder: Path, resuming: bool, preempted: threading.Event | None = None) -> Result:
        try:
            with interrupt.deferred(), self._watching(preempted):
                job = read_job(folder)
                result = self.runner(replace(job, resuming=resuming or bool(job.config.resume)))
        except DiagnosticError as error:
            return Result("failed", str(folder), error.exit_status, error.diagnostic.message)
        except (Exception, SystemExit) as error:  # Whatever one job does, the others go on.
            traceback.print_exc()
            return Result("failed", str(folder), 1, f"{type(error).__name__}: {error}")
        if result.status == "interrupted":
            self._stop_sweep(result.exit_status - 128)
        return result

    def _stop_sweep(self, number: int) -> None:
        """Stop the whole sweep if the job that caught the signal runs in the sweep's own process."""
        if number > 0 and self.sweep_process == _this_process():
            self.stop.request(number)

    @contextmanager
    def _watching(self, preempted: threading.Event | None) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                self._stop_sweep(interrupt.requested.value)
                if number := self.stop.signal() or (preempted and preempted.is_set() and signal.SIGTERM):
                    interrupt.requested.value = number

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
            self._stop_sweep(interrupt.requested.value)


@contextmanager
def _silenced() -> Iterator[None]:
    with ExitStack() as stack:
        nowhere = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        yield
