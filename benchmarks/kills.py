"""Stop node-train at random moments, resume it, and compare with an unbroken run: python -m benchmarks.kills

Each run is killed in its start-up, soon after five random steps, and in its report. Checkpoints are
frequent, so that many kills fall inside the writing of one. To save time, the processes that are to get
past their start-up are forked from one that has imported the libraries.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.runs import problems

COMMAND = (sys.executable, "-m", "node_cli.cli.train")
SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM)
LIBRARIES = ["torch", "torch._dynamo", "pandas", "hydra", "matplotlib.figure", "node_cli.runner.train.run"]
FORKS, KILLS_IN_TRAINING, START_UP_SECONDS = multiprocessing.get_context("forkserver"), 5, 4.0
STAGES = (
    "train.stages=[{optimizer: sgd, steps: 200, segment: 4}, {optimizer: lbfgs, steps: 40, segment: 8},"
    " {optimizer: lm, steps: 20}]"
)
WORKLOADS: dict[str, tuple[Callable[[Path], Path], list[str]]] = {
    "adam": (
        problems.spring,
        ["optimizer=adam", "train.steps=600", "train.batch_size=3", "dataset.validation=0.2"],
    ),
    "stages": (problems.spring, [STAGES, "train.starts=2"]),
    "random": (problems.custom, ["optimizer=adam", "train.steps=150"]),
}


@dataclass(frozen=True)
class Kill:
    number: signal.Signals
    phase: str
    status: int  # As a shell gives it.
    answer: float  # Seconds from the signal to the end of the process.


@dataclass(frozen=True)
class Unbroken:
    run: Path
    arguments: list[str]
    steps: int
    report_seconds: float


def arguments_for(first: Sequence[str], run: Path) -> list[str]:
    """A run that was stopped before it had written its config is simply started again."""
    resumable = (run / ".hydra" / "config.yaml").exists()
    return [f"resume={run}"] if resumable else [*first, f"hydra.run.dir={run}"]


def start(first: Sequence[str], run: Path) -> subprocess.Popen[bytes]:
    with run.with_suffix(".err").open("ab") as errors:
        command = [*COMMAND, *arguments_for(first, run)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)


def be_the_command(first: Sequence[str], run: Path) -> None:
    with Path(os.devnull).open("wb") as nowhere, run.with_suffix(".err").open("ab") as errors:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(errors.fileno(), 2)
    sys.argv[1:] = arguments_for(first, run)
    runpy.run_module(COMMAND[-1], run_name="__main__", alter_sys=True)


class Forked:
    """The command, with the part of Popen's interface that is used here."""

    def __init__(self, first: Sequence[str], run: Path) -> None:
        self.process = FORKS.Process(target=be_the_command, args=(first, run))
        self.process.start()

    def poll(self) -> int | None:
        return self.process.exitcode

    def wait(self) -> int:
        self.process.join()
        return self.process.exitcode or 0

    def send_signal(self, number: int) -> None:
        if self.process.pid and self.poll() is None:
            os.kill(self.process.pid, number)


def stop(process: subprocess.Popen[bytes] | Forked, number: signal.Signals) -> tuple[int, float]:
    began = time.perf_counter()
    process.send_signal(number)
    status = process.wait()
    return 128 - status if status < 0 else status, time.perf_counter() - began


def text_of(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def finish(first: Sequence[str], run: Path) -> None:
    if status := Forked(first, run).wait():
        raise SystemExit(f"{run} ended with status {status}:\n{text_of(run.with_suffix('.err'))}")


def kill_after(step: int, delay: float, number: signal.Signals, whole: Unbroken, run: Path) -> Kill:
    """`delay` counts from when that step is in the log, or for step 0 from the launch."""
    starts = text_of(run / "train.log").count("Stage 1")

    def reached() -> int:
        started = text_of(run / "train.log").count("Stage 1") > starts
        return text_of(run / "loss.csv").count("\n") - 1 if started else -1

    process = Forked(whole.arguments, run) if step else start(whole.arguments, run)
    while step and process.poll() is None and reached() < step:
        time.sleep(0.02)
    time.sleep(delay)
    phase = "start-up" if (now := reached()) < 0 else "training" if now < whole.steps else "report"
    return Kill(number, phase, *stop(process, number))


def run_with_kills(whole: Unbroken, run: Path, most: int, draw: random.Random) -> list[Kill]:
    steps = sorted(draw.sample(range(1, whole.steps), KILLS_IN_TRAINING))
    moments = [(0, START_UP_SECONDS), *((step, 0.1) for step in steps), (whole.steps, whole.report_seconds)]
    kills = [
        kill_after(step, draw.uniform(0, latest), draw.choice(SIGNALS), whole, run)
        for step, latest in moments[:most]
    ]
    finish(whole.arguments, run)
    return [kill for kill in kills if kill.status]  # The others came after the end.


def unbroken(name: str, folder: Path) -> Unbroken:
    write, overrides = WORKLOADS[name]
    arguments, run = [str(write(folder)), *overrides, "train.checkpoint_seconds=0.02"], folder / "whole"
    finish(arguments, run)
    log = problems.log_of(run)
    return Unbroken(run, arguments, len(log), problems.result_of(run)["seconds"] - float(log[-1]["seconds"]))


def measure(count: int, seed: int, folder: Path) -> tuple[list[Kill], list[bool]]:
    """The kills, and whether each run that suffered them lost nothing."""
    kills: list[Kill] = []
    draw, intact = random.Random(seed), []
    references = {name: unbroken(name, folder / name) for name in WORKLOADS}
    for index, (name, whole) in enumerate(itertools.cycle(references.items())):
        if len(kills) == count:
            break
        run = folder / name / f"run{index}"
        kills += (new := run_with_kills(whole, run, count - len(kills), draw))
        same = problems.record_of(run) == problems.record_of(whole.run)
        intact.append(same and problems.seconds_carry_on(run))
        story = ", ".join(f"{kill.number.name} in {kill.phase} ({kill.answer:.2f} s)" for kill in new)
        print(f"{name}: {'identical' if intact[-1] else 'DIFFERENT'} after {story or 'no kill'}", flush=True)
    return kills, intact


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    arguments = parser.parse_args()
    FORKS.set_forkserver_preload(LIBRARIES)
    with tempfile.TemporaryDirectory() as scratch:
        kills, intact = measure(arguments.kills, arguments.seed, arguments.keep or Path(scratch))
    wrong = [kill for kill in kills if kill.status != 128 + kill.number]
    answers = sorted(kill.answer for kill in kills if kill.number != signal.SIGKILL)
    print(f"\n{len(kills)} kills: {dict(Counter(kill.number.name for kill in kills))}")
    print(f"moments: {dict(Counter(kill.phase for kill in kills))}")
    print(f"runs identical to the unbroken one: {sum(intact)} of {len(intact)}")
    print(f"wrong exit statuses: {wrong or 'none'}")
    if answers:
        median, slowest = answers[len(answers) // 2], answers[-1]
        print(f"answer to SIGINT or SIGTERM: median {median:.2f} s, slowest {slowest:.2f} s")
    return int(bool(wrong) or not all(intact))


if __name__ == "__main__":
    sys.exit(main())
