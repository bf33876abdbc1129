import errno
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from node_cli.diagnostic import Code, DiagnosticError
from node_cli.runs import checkpoint
from node_cli.runs.checkpoint import checkpoint_path, read_checkpoint, write_checkpoints
from node_cli.runs.loss_log import LossLog
from tests.runs.problems import findings_of, log_of, record_of

ADAM = ("optimizer=adam", "train.steps=8", "train.checkpoint_seconds=0")


def write(folder, step):
    write_checkpoints(folder, {"step": step}, {"w": torch.full((3,), step)}, {"w": torch.full((3,), -step)})


def read(folder, name):
    found, findings = read_checkpoint(folder, name)
    return found["model"]["w"][0].item(), [Path(finding.file).name for finding in findings]


def cut(folder, *names):
    for path in (checkpoint_path(folder, name) for name in names):
        path.write_bytes(path.read_bytes()[:-100])


@pytest.fixture
def folder(tmp_path):
    write(tmp_path, 1)
    write(tmp_path, 2)
    return tmp_path


def test_a_runs_checkpoints_load_with_plain_torch_and_best_has_the_reported_values(spring, train, tmp_path):
    result = train(
        spring, "run", "optimizer=sgd", "optimizer.lr=3", "train.steps=30", "dataset.validation=0.2"
    )
    best, last = (
        torch.load(checkpoint_path(tmp_path / "run", n), weights_only=True) for n in ("best", "last")
    )
    assert (best["format"], last["format"]) == (1, 1)
    assert best["model"]["tensors"]["scalars"].item() == result.parameters["k"]["value"]
    assert last["model"]["tensors"]["scalars"].item() == last["trainer"]["optimizer"]["x"][0].item()


def test_any_truncation_or_flipped_bit_is_noticed(folder):
    path, draw = checkpoint_path(folder, "last"), random.Random(0)
    whole = path.read_bytes()
    for place in [*draw.sample(range(len(whole)), 40), *range(len(whole) - 110, len(whole), 5), 0]:
        flipped = bytearray(whole)
        flipped[place] ^= 1 << draw.randrange(8)
        for content in (whole[:place], flipped):
            path.write_bytes(content)
            assert read(folder, "last") == (2, ["last.pt"])


def test_each_checkpoint_stands_in_for_the_others_until_none_is_left(folder):
    cut(folder, "best")
    assert read(folder, "best") == (-2, ["best.pt"])
    cut(folder, "last")
    assert read(folder, "last") == (1, ["last.pt", "best.pt"])
    assert read(folder, "best") == (-1, ["best.pt", "last.pt"])
    cut(folder, "previous")
    with pytest.raises(
        DiagnosticError, match=r"damaged or unreadable: last\.pt, best\.pt, previous"
    ) as error:
        read(folder, "last")
    assert error.value.diagnostic.code == Code.BAD_RUN


def test_a_folder_without_checkpoints_is_a_bad_run(tmp_path):
    with pytest.raises(DiagnosticError, match="has no checkpoint") as error:
        read(tmp_path, "best")
    assert error.value.diagnostic.code == Code.BAD_RUN


def test_a_damaged_checkpoint_never_replaces_the_previous_good_one(folder):
    cut(folder, "last")
    write(folder, 3)
    cut(folder, "last", "best")
    assert read(folder, "last")[0] == 1


def test_the_previous_checkpoint_is_kept_where_there_are_no_hard_links(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    write(folder, 3)
    cut(folder, "last", "best")
    assert read(folder, "last")[0] == 2


def test_a_newer_format_is_refused_by_name(folder):
    torch.save({"format": 7}, checkpoint_path(folder, "last"))
    with pytest.raises(DiagnosticError, match=r"last\.pt has format 7"):
        read(folder, "last")


def test_loading_runs_no_code_even_under_a_valid_checksum(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    checkpoint_path(folder, "last").write_bytes(checkpoint._sealed({"format": 1, "step": Trap()}))
    assert read(folder, "last") == (2, ["last.pt"])
    assert not (folder / "ran").exists()
    pickle.loads(pickle.dumps(Trap()))
    assert (folder / "ran").exists()


def test_a_resume_from_the_previous_checkpoint_says_so_and_ends_the_same(spring, train, resume, tmp_path):
    train(spring, "whole", *ADAM)
    train(spring, "run", *ADAM[::2], "train.steps=5", "train.checkpoint_seconds=100")
    cut(tmp_path / "run", "last", "best")
    resume("run", "train.steps=8")
    damaged = [each for each in findings_of(tmp_path / "run") if each["code"] == "damaged-checkpoint"]
    assert ["previous.pt, from step 1," in each["message"] for each in damaged] == [True, True]
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole")


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(spring, train, resume, evaluations, tmp_path):
    def fsync(descriptor):
        if Path(f"/dev/fd/{descriptor}").stat().st_ino != (tmp_path / "run" / "loss.csv").stat().st_ino:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(spring, "whole", *ADAM)
    with pytest.MonkeyPatch.context() as patch:
        evaluations.after(5, lambda: patch.setattr(os, "fsync", fsync))
        result = train(spring, "run", *ADAM)
    assert (result.status, result.exit_status) == ("failed", 1)
    assert result.reason == "Could not write last.pt: No space left on device."
    assert not list((tmp_path / "run").rglob("*.partial"))
    found, findings = read_checkpoint(tmp_path / "run", "last")
    assert (found["step"], findings) == (4, [])
    resume("run")
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("tail", "steps", "expected"),
    [(b"", 2, [1, 2, 9]), (b"4,1,0.", 4, [1, 2, 3, 9]), (b"\0\0\0\n", 8, [1, 2, 3, 9]), (b"", 0, [9])],
)
def test_the_log_is_cut_back_to_whole_rows_up_to_the_checkpoint(tail, steps, expected, tmp_path):
    def log_steps(log, *numbers):
        for step in numbers:
            log.add((step, 1, 0.5, None, 1.0, 3, 0, 1, {}), 0.1)
        log.flush()

    path = tmp_path / "loss.csv"
    log_steps(LossLog(path), 1, 2, 3)
    path.write_bytes(path.read_bytes() + tail)
    log_steps(LossLog(path, steps), 9)
    assert [int(row["step"]) for row in log_of(tmp_path)] == expected


def test_numpy_numbers_are_saved_as_plain_ones(tmp_path):
    stages = [{"penalty": np.float64(0.5), "scope": (np.int64(4), np.True_)}]
    write_checkpoints(tmp_path, {"step": 1, "stages": stages}, {}, {})
    assert read_checkpoint(tmp_path, "last")[0]["stages"] == [{"penalty": 0.5, "scope": (4, True)}]
