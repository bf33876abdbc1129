import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from benchmarks import kills
from node_cli import interrupt
from node_cli.runs.checkpoint import read_checkpoint
from tests.runs import problems
from tests.runs.problems import log_of, record_of, result_of, seconds_carry_on

# After three steps it leaves a file beside itself and never comes back. It does so once.
HANGING = """
import hashlib
import pathlib
import time

import torch

MARK = pathlib.Path(__file__).with_name("hanging")


def hang():
    MARK.touch()
    HANG


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, t, y):
        if abs(self.rate.item() - 0.5) > 0.025 and not MARK.exists():
            hang()
        return -self.rate * y
"""
ADAM = ("optimizer=adam", "train.steps=6", "engine=torch")
PATIENCE = 120  # Seconds, after which a test has failed rather than hung.


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def signal_when(condition, number=signal.SIGINT):
    threading.Thread(target=lambda: (wait_for(condition), os.kill(os.getpid(), number)), daemon=True).start()


def assert_resumes_exactly(file, train, resume, tmp_path):
    assert (result_of(tmp_path / "run")["status"], result_of(tmp_path / "run")["steps"]) == ("interrupted", 3)
    assert read_checkpoint(tmp_path / "run", "last")[0]["step"] == len(log_of(tmp_path / "run")) == 3
    resume("run")
    train(file, "whole", *ADAM)
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole")


@pytest.mark.parametrize(
    "hang",
    [
        "while True: pass",
        "time.sleep(1000)",
        "try: time.sleep(1000)\n    except BaseException: raise OSError('wrapped') from None",
    ],
)
def test_a_users_endless_code_is_stopped_and_the_run_saved(hang, train, resume, tmp_path):
    file = problems.custom(tmp_path / "endless", HANGING.replace("HANG", hang))
    signal_when(file.with_name("hanging").exists)
    assert train(file, "run", *ADAM).exit_status == 130
    assert_resumes_exactly(file, train, resume, tmp_path)


def test_the_command_saves_and_ends_inside_a_call_that_never_returns(train, resume, tmp_path):
    hours = "hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1, 4096)"
    file = problems.custom(tmp_path / "endless", HANGING.replace("HANG", hours))
    process = kills.start([str(file), *ADAM], tmp_path / "run")
    try:
        wait_for(file.with_name("hanging").exists)
        process.terminate()
        assert process.wait(PATIENCE) == 143
    finally:
        process.kill()
    assert_resumes_exactly(file, train, resume, tmp_path)


def test_compiled_code_is_stopped_in_the_middle_of_a_solve(spring, train, monkeypatch):
    from node_cli.engines.native.threads import _Workers

    entered, first = threading.Event(), _Workers.first  # The last call before the C.
    monkeypatch.setattr(_Workers, "first", lambda *each: (first(*each), entered.set())[0])
    signal_when(entered.is_set, signal.SIGTERM)
    endless = ["solver.max_step=1e-10", "solver.max_steps=1000000000000", "engine=native"]
    assert train(spring, "run", *endless).exit_status == 143


def test_a_signal_while_torch_is_imported_gives_its_exit_status(spring, tmp_path):
    arguments = [str(spring), f"hydra.run.dir={tmp_path / 'run'}"]
    command = [sys.executable, "-X", "importtime", "-m", "node_cli.cli.train", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if " torch." in line)
        process.terminate()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 143


def test_unbroken_code_runs_to_its_end_and_the_handlers_are_put_back():
    @interrupt.unbroken
    def commit():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.4)
        done.append("commit")

    @interrupt.breakable
    def work():
        commit()
        time.sleep(PATIENCE)

    done, handlers = [], [signal.getsignal(number) for number in interrupt.SIGNALS]
    with pytest.raises(interrupt.Interrupted), interrupt.deferred():
        work()
    assert done == ["commit"]
    assert [signal.getsignal(number) for number in interrupt.SIGNALS] == handlers
    interrupt.poll()


# Each replaces a function so that the process kills itself at its nth call.
KILLER = """
import os, sys
import node_cli.runner.train.run as train
from node_cli.cli.train import main

owner, name, calls = {"os": os, "train": train}[sys.argv[1]], sys.argv[2], [int(sys.argv[3])]
original = getattr(owner, name)

def killing(*arguments, **more):
    calls[0] -= 1
    return original(*arguments, **more) if calls[0] else os.kill(os.getpid(), 9)

setattr(owner, name, killing)
main(sys.argv[4:])
"""


@pytest.mark.exhaustive
def test_kill_9_before_the_first_checkpoint_inside_one_and_in_the_report_loses_nothing(
    spring, train, resume, tmp_path
):
    overrides = ["optimizer=adam", "train.steps=40", "train.batch_size=2", "train.checkpoint_seconds=0"]
    first, again = (
        [str(spring), *overrides, f"hydra.run.dir={tmp_path / 'run'}"],
        [f"resume={tmp_path / 'run'}"],
    )
    for moment, arguments in (
        (("train", "take_steps", "1"), first),
        (("os", "fsync", "62"), again),
        (("train", "write_report", "1"), again),
    ):
        done = subprocess.run([sys.executable, "-c", KILLER, *moment, *arguments], capture_output=True)
        assert done.returncode == -signal.SIGKILL, (moment, done.stderr)
        assert not (tmp_path / "run" / "result.json").exists()
    resume("run")
    train(spring, "whole", *overrides)
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole")
    assert seconds_carry_on(tmp_path / "run")
