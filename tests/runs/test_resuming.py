import os

import pytest

from node_cli.diagnostic import Code, DiagnosticError
from node_cli.runs.checkpoint import read_checkpoint
from tests.runs import problems
from tests.runs.problems import findings_of, log_of, record_of, result_of, seconds_carry_on
from tests.sampling import sampled

STAGES = (
    "train.stages=[{optimizer: adam, steps: 5, segment: 4, final_lr: 0.001},"
    " {optimizer: lbfgs, steps: 4, segment: 8}, {optimizer: lm, steps: 4}]"
)
RUNS = {
    "adam": ["optimizer=adam", "train.steps=25", "train.batch_size=3", "dataset.validation=0.2"],
    "sgd": ["optimizer=sgd", "train.steps=12", "train.segment=5", "train.batch_size=4"],
    "lbfgs": ["optimizer=lbfgs", "train.steps=12"],
    "lm": ["optimizer=lm", "train.steps=8", "dataset.validation=0.2", "train.starts=2"],
    "stages and starts": [STAGES, "train.starts=2"],
    "auto": ["train.steps=26"],
}


def break_and_resume(train, resume, evaluations, file, overrides, breaks=3):
    """An unbroken run, and one that is stopped in the middle of several of its steps."""
    train(file, "whole", *overrides)
    gap = evaluations.count // (breaks + 1) + 1
    evaluations.after(gap)
    results = [train(file, "broken", *overrides)]
    for _ in range(breaks - 1):
        evaluations.after(gap)
        results.append(resume("broken"))
    assert [(result.status, result.exit_status) for result in results] == [("interrupted", 143)] * breaks
    assert results[-1].steps > results[0].steps > 0
    assert resume("broken").status == "completed"


@pytest.mark.parametrize("name", sampled(RUNS, 2))
def test_a_run_stopped_inside_its_steps_ends_as_an_unbroken_one(
    name, spring, train, resume, evaluations, tmp_path
):
    break_and_resume(train, resume, evaluations, spring, RUNS[name], breaks=2)
    assert record_of(tmp_path / "broken") == record_of(tmp_path / "whole")
    assert seconds_carry_on(tmp_path / "broken")


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
def test_a_module_that_draws_random_numbers_resumes_exactly(optimizer, train, resume, evaluations, tmp_path):
    overrides = [f"optimizer={optimizer}", "train.steps=12", "train.starts=2"]
    break_and_resume(train, resume, evaluations, problems.custom(tmp_path / "noisy"), overrides, breaks=2)
    assert record_of(tmp_path / "broken") == record_of(tmp_path / "whole")


@pytest.mark.parametrize(
    "overrides", [["optimizer=adam", "dataset.validation=0.2"], [STAGES], ["optimizer=lm", "train.starts=2"]]
)
def test_more_steps_for_a_finished_run_equal_the_longer_run(overrides, spring, train, resume, tmp_path):
    train(spring, "long", *overrides, "train.steps=12")
    train(spring, "short", *overrides, "train.steps=5")
    resume("short", "train.steps=12")
    assert record_of(tmp_path / "short") == record_of(tmp_path / "long")
    assert seconds_carry_on(tmp_path / "short")


def test_resuming_a_finished_run_takes_no_step_and_loses_nothing(spring, train, resume, tmp_path):
    first = train(spring, "run", "optimizer=lm", "train.steps=4", "dataset.validation=0.2")
    before, log = record_of(tmp_path / "run"), log_of(tmp_path / "run")
    assert resume("run").seconds > first.seconds
    assert (record_of(tmp_path / "run"), log_of(tmp_path / "run")) == (before, log)


def files_of(run):
    paths = [path for path in run.rglob("*") if path.is_file() and path.name != "train.log"]
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths if ".hydra" not in path.parts
    }


def test_a_refused_resume_says_why_and_leaves_the_run_untouched(spring, train, resume, tmp_path):
    train(spring, "run", "optimizer=adam", "train.steps=3")
    before, data = files_of(tmp_path / "run"), spring.with_name("measured.csv")
    with pytest.raises(DiagnosticError, match="takes no minibatches"):
        resume("run", "optimizer=lm", "train.batch_size=2")
    with pytest.raises(DiagnosticError, match="its own weights"):
        resume("run", f"train.init_from={tmp_path / 'run'}")
    data.write_text(data.read_text().replace("s1,0,1.", "s1,0,2."))
    with pytest.raises(DiagnosticError, match=r"measured\.csv has changed") as refusal:
        resume("run", "train.steps=9")
    assert refusal.value.diagnostic.code == Code.BAD_DATA
    assert files_of(tmp_path / "run") == before


def test_no_completed_result_is_there_while_a_resume_trains(spring, train, resume, evaluations, tmp_path):
    train(spring, "run", "optimizer=adam", "train.steps=3")
    seen = []
    evaluations.after(1, lambda: seen.append((tmp_path / "run" / "result.json").exists()))
    assert resume("run", "train.steps=5").steps == 5
    assert seen == [False]


def test_a_finished_run_without_checkpoints_is_not_trained_over(spring, train, resume, tmp_path):
    train(spring, "run", "train.steps=0")
    for path in (tmp_path / "run" / "checkpoints").iterdir():
        path.unlink()
    with pytest.raises(DiagnosticError, match="checkpoints are gone"):
        resume("run")
    assert result_of(tmp_path / "run")["status"] == "completed"


PLAIN = "model:\n  states: {x: null, v: 0}\n  parameters: {k: {init: 3.5}}\n  equations: {x: v, v: -k*x}\n"


def test_a_converged_run_goes_on_under_another_loss(train, resume, tmp_path):
    file = problems.spring(tmp_path / "plain", model=PLAIN)
    converged = train(file, "run", "optimizer=lbfgs")
    changed = resume("run", "loss=huber", "loss.delta=0.05")
    assert changed.steps > converged.steps
    assert changed.parameters["k"]["value"] != converged.parameters["k"]["value"]


def test_a_best_score_by_the_old_loss_does_not_outrank_the_new(train, resume, tmp_path):
    file = problems.spring(tmp_path / "shared", model=problems.SPRING.replace(", per_trajectory: true", ""))
    before = train(file, "run", "optimizer=lm", "train.steps=2", "dataset.validation=0.2")
    after = resume("run", "train.steps=8", "loss.sigma.x=0.001")  # Every loss is now far larger.
    held_out = [float(row["validation_loss"]) for row in log_of(tmp_path / "run")[2:]]
    assert before.validation_loss < after.validation_loss <= min(held_out) < held_out[0]


def test_another_optimiser_begins_at_the_saved_values(spring, train, resume, tmp_path):
    first = train(spring, "run", "optimizer=adam", "train.steps=10")
    second = resume("run", "optimizer=lm", "train.steps=14")
    log = log_of(tmp_path / "run")
    assert [int(row["step"]) for row in log] == list(range(1, 15))
    assert float(log[10]["loss"]) == pytest.approx(first.loss, rel=1e-9)
    assert second.loss < 0.1 * first.loss


def test_a_column_for_sigma_is_not_taken_for_changed_data(spring, train, resume):
    data = spring.with_name("measured.csv")
    head, *rows = data.read_text().splitlines()
    data.write_text("\n".join([f"{head},error", *(f"{row},0.1" for row in rows)]))
    train(spring, "run", "optimizer=adam", "train.steps=2")
    assert resume("run", "train.steps=3", "loss.sigma.x=error").steps == 3


FAULTY = """
import os

import torch


class Field(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, t, y):
        if "FIELD_FAULT" in os.environ:
            FAULT
        return -self.rate * y
"""


@pytest.mark.parametrize("fault", ["raise ValueError('out of range')", "raise SystemExit(3)"])
def test_an_exception_in_the_users_code_saves_the_run(
    fault, train, resume, evaluations, monkeypatch, tmp_path
):
    file = problems.custom(tmp_path / "faulty", FAULTY.replace("FAULT\n", f"{fault}\n"))
    overrides = ["optimizer=adam", "train.steps=6", "engine=torch"]
    train(file, "whole", *overrides)
    evaluations.after(4, lambda: monkeypatch.setenv("FIELD_FAULT", "1"))
    failed = train(file, "run", *overrides)
    assert (failed.status, failed.exit_status, failed.steps) == ("failed", 1, 4)
    assert findings_of(tmp_path / "run")[0]["code"] == "user-exception"
    assert read_checkpoint(tmp_path / "run", "last")[0]["step"] == 4
    del os.environ["FIELD_FAULT"]
    resume("run")
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole")


def test_a_module_whose_tensors_have_changed_is_refused_by_name(train, resume, tmp_path):
    file = problems.custom(tmp_path / "edited", FAULTY)
    train(file, "run", "optimizer=adam", "train.steps=1", "engine=torch")
    file.with_name("field.py").write_text(FAULTY.replace("tensor(0.5)", "tensor([0.5])"))
    with pytest.raises(DiagnosticError, match="not those of the checkpoint: rate"):
        resume("run")


def test_an_interrupted_run_predicts(spring, train, evaluations, tmp_path):
    from node_cli.cli.predict import main

    finished = train(spring, "short", "optimizer=adam", "train.steps=4")
    evaluations.after(5)
    assert train(spring, "run", "optimizer=adam").steps == finished.steps
    for name in ("short", "run"):
        assert main([str(tmp_path / name), "--out", str(tmp_path / f"{name}.csv")]) == 0
    assert (tmp_path / "run.csv").read_text() == (tmp_path / "short.csv").read_text()


def test_tensorboard_gets_each_step_once_across_a_resume(spring, train, resume, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(spring, "run", "optimizer=adam", "train.steps=3", "train.tensorboard=true")
    resume("run", "train.steps=5")
    events = (
        accumulator.EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss/train")
    )
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [e.value for e in events] == pytest.approx([float(r["loss"]) for r in log_of(tmp_path / "run")])
