import io
import os
import shlex
import sys

import pytest

from node_cli.diagnostic import Code, Diagnostic
from node_cli.report.digest import with_error
from node_cli.report.terminal import Terminal
from node_cli.runs.result import Result
from node_cli.training.position import Row
from node_cli.training.stages import Stage

STAGES = [Stage("adam", 1000), Stage("lm", 50)]
FINDING = Diagnostic(Code.BAD_DATA, "A cell is not a number.")


class Screen(io.StringIO):
    def isatty(self):
        return True


def row(step, stage=1):
    return Row(step, stage, 0.125, None, 1.0, 10, 0, 1)


def whole_run(terminal, folder, line="χ is read"):
    terminal.begin(STAGES, None, 1)
    terminal.progress(row(7), 0.1)
    terminal.say(line)
    terminal.finding(FINDING)
    terminal.end()
    terminal.summary(Result("completed", str(folder), steps=7, loss=0.5, outcomes={line: 1}))


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (0.540159, 0.059512, ("0.540", "0.060")),
        (5.92585e-5, 5.07e-7, ("5.926e-05", "5.1e-07")),
        (9.81234, 0.0996, ("9.81", "0.10")),
        (12345.678, 234.0, ("12346", "230")),
        (3.0e7, 1234.0, ("3.00000e+07", "1200")),
        (0.5, 40.0, ("0.500", "40")),
        (1.0, 1e-17, ("1.000000000", "1.0e-17")),
        (0.0, 0.25, ("0.000", "0.25")),
        (9.81, None, ("9.81", "-")),
        (float("nan"), None, ("not finite", "-")),
    ],
)
def test_a_value_has_the_digits_that_its_error_warrants(value, error, expected):
    assert with_error(value, error) == expected


def test_an_hours_log_is_short_and_shows_each_stage(capsys):
    terminal = Terminal()
    terminal.begin(STAGES, None, 1)
    for step in range(1, 14_400):
        terminal.progress(row(step, 1 if step < 9000 else 2), step / 4)
    lines = capsys.readouterr().out.splitlines()
    assert 20 < len(lines) < 60
    assert any(line.startswith("stage 2/2 lm: step 9000 ") for line in lines)


def test_many_values_for_each_trajectory_are_summarised(capsys, tmp_path):
    per_trajectory = {f"k[{i}]": {"value": float(i), "stderr": 0.5} for i in range(301)}
    metrics = {"train": {"sse": 8.0, "rmse": {"y": 2.0}}, "test": {"sse": 9.0, "rmse": {"y": 3.0}}}
    shared = {"g": {"value": 9.8123, "stderr": 0.12}}
    Terminal().summary(
        Result("completed", str(tmp_path), parameters=shared | per_trajectory, metrics=metrics)
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["g", "9.81", "0.12"] in rows
    assert ["k[...]", "301", "150", "0", "300", "0.5"] in rows
    assert ["RMSE", "y", "2", "3"] in rows
    assert len(rows) < 20


def test_an_interrupted_run_gives_a_command_that_a_shell_reads_back(capsys, tmp_path):
    folder = tmp_path / "my $run"
    (folder / "checkpoints").mkdir(parents=True)
    result = Result("interrupted", str(folder), 130, steps=3)
    Terminal().summary(result)
    assert "resume" not in capsys.readouterr().out.replace(str(tmp_path), "")
    (folder / "checkpoints" / "last.pt").touch()
    Terminal().summary(result)
    command = capsys.readouterr().out.splitlines()[-1].partition(": ")[2]
    assert shlex.split(command) == ["node-train", f"resume={folder}"]


def test_a_refused_job_and_a_quiet_rank_add_nothing(capsys, tmp_path):
    Terminal().summary(Result("failed", str(tmp_path), 2, "Bad data."))
    whole_run(Terminal(quiet=True), tmp_path)
    assert capsys.readouterr() == ("", "")


def test_on_a_terminal_users_text_is_neither_markup_nor_an_escape(monkeypatch, tmp_path):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    whole_run(Terminal(), tmp_path, "[/bold] :smile: \x1b[2J")
    assert sys.stdout is screen
    shown = screen.getvalue()
    assert shown.count(r"[/bold] :smile: \x1b[2J") == 2 and "\x1b[2J" not in shown
    assert "step 7  loss 0.125" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")  # The cursor is back.


def test_a_closed_pipe_leaves_nothing_to_fail_at_exit(monkeypatch, tmp_path, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        whole_run(Terminal(), tmp_path)
        print("the user's own line", flush=True)
    assert FINDING.message in capsys.readouterr().err


def test_an_ascii_stream_gets_other_letters_as_codes(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    whole_run(Terminal(), tmp_path)
    assert rb"\u03c7 is read" in raw.getvalue()
