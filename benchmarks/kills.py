"""Stop node-train at random moments, resume it, and compare with an unbroken run: python -m benchmarks.kills

A kill is aimed at start-up, training or the report, and comes at a uniformly drawn moment of the time that
this took in the unbroken run. Checkpoints are frequent, so that many fall inside the writing of one.
"""

import argparse
import itertools
import random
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
PHASES = {"start-up": 2, "training": 5, "report": 1}  # How often each is aimed at.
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
    seconds: dict[str, float]  # Of each phase.


def start(first: Sequence[str], run: Path) -> subprocess.Popen[bytes]:
    """A run that was stopped before it had written its config is simply started again."""
    resumable = (run / ".hydra" / "config.yaml").exists()
    arguments = [f"resume={run}"] if resumable else [*first, f"hydra.run.dir={run}"]
    with run.with_suffix(".err").open("ab") as errors:
        return subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=errors)


def stop(process: subprocess.Popen[bytes], number: signal.Signals) -> tuple[int, float]:
    began = time.perf_counter()
    process.send_signal(number)
    status = process.wait()
    return 128 - status if status < 0 else status, time.perf_counter() - began


def text_of(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def reached(run: Path, steps: int) -> Callable[[], str]:
    """Tells which phase the next process in that folder is in."""
    starts = text_of(run / "train.log").count("Stage 1")

    def phase() -> str:
        if text_of(run / "train.log").count("Stage 1") == starts:
            return "start-up"
        return "report" if text_of(run / "loss.csv").count("\n") > steps else "training"

    return phase


def run_with_kills(whole: Unbroken, run: Path, most: int, draw: random.Random) -> list[Kill]:
    """Until the run ends, which it is left to do after `most` kills."""
    kills: list[Kill] = []
    while True:
        phase, process = reached(run, whole.steps), start(whole.arguments, run)
        (aim,) = draw.choices(list(PHASES), list(PHASES.values()))
        while process.poll() is None and list(PHASES).index(phase()) < list(PHASES).index(aim):
            time.sleep(0.02)
        try:
            status = process.wait(draw.uniform(0, whole.seconds[aim]) if len(kills) < most else None)
        except subprocess.TimeoutExpired:
            number, moment = draw.choice(SIGNALS), phase()
            status, answer = stop(process, number)
            if status:  # Else it had finished its work.
                kills.append(Kill(number, moment, status, answer))
                continue
        if status:
            raise SystemExit(f"{run} ended with status {status}:\n{text_of(run.with_suffix('.err'))}")
        return kills


def unbroken(name: str, folder: Path) -> Unbroken:
    write, overrides = WORKLOADS[name]
    arguments, run = [str(write(folder)), *overrides, "train.checkpoint_seconds=0.02"], folder / "whole"
    began = time.perf_counter()
    if start(arguments, run).wait():
        raise SystemExit(text_of(run.with_suffix(".err")))
    total, log = time.perf_counter() - began, problems.log_of(run)
    training = float(log[-1]["seconds"]) - float(log[0]["seconds"])
    report = problems.result_of(run)["seconds"] - float(log[-1]["seconds"])
    seconds = {"start-up": total - training - report, "training": training, "report": report}
    return Unbroken(run, arguments, len(log), seconds)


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
