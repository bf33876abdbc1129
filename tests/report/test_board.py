import sys

import pytest

from node_cli.diagnostic import DiagnosticError
from node_cli.report.board import Board
from node_cli.training.position import Row


def log(folder, steps, loss):
    board = Board(folder, steps[0])
    for step in steps:
        board.add(Row(step, 1, loss, 2 * loss if step % 2 else None, 1e300, 10, 0, 1), 0.1 * step)
    board.close()


def test_a_resumed_run_repeats_no_step(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log(tmp_path, [1, 2, 3, 4], 1.0)
    log(tmp_path, [3, 4, 5], 0.5)
    events = reader.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss/train")] == [
        (1, 1.0),
        (2, 1.0),
        (3, 0.5),
        (4, 0.5),
        (5, 0.5),
    ]
    assert [each.step for each in events.Scalars("loss/validation")] == [1, 3, 5]


def test_without_tensorboard_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(DiagnosticError) as caught:
        Board(tmp_path, 1)
    assert caught.value.exit_status == 2
    assert "node-train[tensorboard]" in caught.value.diagnostic.fix
