"""Stop node-train at random moments, resume it, and compare with an unbroken run: python -m benchmarks.kills

Each moment is uniform over the time that the unbroken command takes, start-up and report included.
Checkpoints are frequent, so that many moments fall inside the writing of one.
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
STAGES = (
    "train.stages=[{optimizer: sgd, steps: 1500, segment: 4}, {optimizer: lbfgs, steps: 150, segment: 8},"
    " {optimizer: lm, steps: 60}]"
)
WORKLOADS: dict[str, tuple[Callable[[Path], Path], list[str]]] = {
    "adam": (
        problems.spring,
        ["optimizer=adam", "train.steps=8000", "train.batch_size=3", "dataset.validation=0.2"],
    ),
    "stages": (problems.spring, [STAGES, "train.starts=2"]),
    "random": (problems.custom, ["optimizer=adam", "train.steps=200"]),
}


@dataclass(frozen=True)
class Kill:
    number: signal.Signals
    phase: str
    status: int  # As a shell gives it.
    answer: float  # Seconds from the signal to the end of the process.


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


def run_with_kills(
    first: Sequence[str], whole: Path, run: Path, span: float, most: int, draw: random.Random
) -> list[Kill]:
    """Until the run ends, which it is left to do after `most` kills."""
    kills: list[Kill] = []
    while True:
        starts, process = text_of(run / "train.log").count("Stage 1"), start(first, run)
        try:
            status = process.wait(draw.uniform(0, span) if len(kills) < most else None)
        except subprocess.TimeoutExpired:
            started = text_of(run / "train.log").count("Stage 1") > starts
            trained = text_of(run / "loss.csv").count("\n") == text_of(whole / "loss.csv").count("\n")
            number = draw.choice(SIGNALS)
            status, answer = stop(process, number)
            if status:  # Else it had finished its work.
                phase = "start-up" if not started else "report" if trained else "training"
                kills.append(Kill(number, phase, status, answer))
                continue
        if status:
            raise SystemExit(f"{run} ended with status {status}:\n{text_of(run.with_suffix('.err'))}")
        return kills


def unbroken(name: str, folder: Path) -> tuple[list[str], float]:
    """The command's arguments, and how long it takes."""
    write, overrides = WORKLOADS[name]
    first = [str(write(folder)), *overrides, "train.checkpoint_seconds=0.02"]
    began = time.perf_counter()
    if start(first, folder / "whole").wait():
        raise SystemExit(text_of(folder / "whole.err"))
    return first, time.perf_counter() - began


def measure(count: int, seed: int, folder: Path) -> tuple[list[Kill], list[bool]]:
    """The kills, and whether each run that suffered them lost nothing."""
    draw, kills, intact = random.Random(seed), [], []
    commands = {name: unbroken(name, folder / name) for name in WORKLOADS}
    for index, (name, (first, span)) in enumerate(itertools.cycle(commands.items())):
        if len(kills) == count:
            break
        whole, run = folder / name / "whole", folder / name / f"run{index}"
        kills += (new := run_with_kills(first, whole, run, span, count - len(kills), draw))
        intact.append(problems.record_of(run) == problems.record_of(whole) and problems.seconds_carry_on(run))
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
