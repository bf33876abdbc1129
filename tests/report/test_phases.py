import queue

import pytest

from node_cli import phases
from node_cli.phases import Phase, phase, progress_shown, tracked
from node_cli.report.progress import TrainingProgress
from node_cli.report.terminal import Terminal
from node_cli.training.position import Row
from node_cli.training.stages import Stage


@pytest.fixture
def lines(monkeypatch):
    monkeypatch.setattr(phases, "_TICK", 0.001)
    return queue.Queue()


def test_the_innermost_long_phase_is_shown_while_the_main_thread_is_blocked(lines):
    with progress_shown(lines.put, "Working"), phase("Outer") as outer, phase("Long") as long, phase("Young"):
        long.began -= 30
        outer.began -= 60
        assert lines.get(timeout=60).startswith("Long: 30.")
    assert phases._running == []


def test_work_that_reports_its_own_rounds_silences_the_phases_around_it():
    command, steps = Phase("Working", began=0.0), Phase("Step", began=99.0)
    assert phases._innermost_long([command, steps], 100.0, 0.0) is command
    steps.repeats = True
    assert phases._innermost_long([command, steps], 100.0, 0.0) is None
    assert phases._innermost_long([command, steps], 102.0, 0.0) is steps


def test_a_loop_gives_the_time_left():
    for item in tracked("Columns", range(4)):
        if item == 1:
            (running,) = phases._running
            assert running.line(running.began + 10) == "Columns: 10.0 s so far, 25% done, about 30.0 s left"


@pytest.mark.parametrize(("optimizer", "left"), [("adam", "about 80.0 s left"), ("lm", "up to 80.0 s left")])
def test_piped_training_gives_the_time_left(capsys, optimizer, left):
    terminal = Terminal()
    terminal.begin([Stage(optimizer, 100)], None, 1)
    for step in (1, 20):  # A second a step, after a minute of preparation.
        terminal.progress(Row(step, 1, 0.125, None, 1.0, 10, 0, 1), 60.0 + step)
    first, second = capsys.readouterr().out.splitlines()
    assert "left" not in first and second.endswith(f"(80.0 s, {left})")


def test_no_time_left_is_given_for_steps_beyond_the_plan():
    tracker = TrainingProgress([Stage("lm", 2)], None, 1)
    rows = [Row(step, 1, 1.0, None, 1.0, 1, 0, 1) for step in (1, 5)]
    for row in rows:
        tracker.update(row, row.step)
    assert tracker.time_left(rows[-1], 5) == ""
