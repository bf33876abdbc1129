"""Sweeps in this process, with a scripted runner. test_launchers.py has real workers."""

import os
import signal
from pathlib import Path

import pytest
import yaml

from node_cli import interrupt
from node_cli.cli.train import main
from node_cli.config.stored import read_config

FAILED = {"status": "failed", "exit_status": 1, "reason": "=1+1 [red]blew up"}


def column(rows, name):
    return [row[name] for row in rows]


def test_jobs_are_ranked_and_a_failure_is_a_row(runner, summary, capsys):
    runner.script = lambda job: FAILED if job.config.seed == 1 else {"loss": 9.0 - job.config.seed}
    assert main(["seed=0,1,two,3", "--multirun", "train.steps=2"]) == 1
    rows = summary()
    assert column(rows, "status") == ["completed", "failed", "failed", "completed"]
    assert column(rows, "rank") == ["2", "", "", "1"] and column(rows, "loss") == ["9.0", "", "", "6.0"]
    assert rows[1]["reason"] == "'=1+1 [red]blew up" and "whole number" in rows[2]["reason"]
    assert rows[3]["overrides"] == "seed=3 train.steps=2" and read_config(rows[3]["folder"]).seed == 3
    shown = capsys.readouterr().out.rpartition("validation loss")[2]
    assert shown.index("seed=3") < shown.index("seed=0") < shown.index("seed=1") and "[red]blew up" in shown


def test_validation_loss_ranks_when_every_job_has_one(runner, summary):
    runner.script = lambda job: {"loss": job.config.seed, "validation_loss": -job.config.seed}
    assert main(["-m", "seed=range(3)"]) == 0
    assert column(summary(), "rank") == ["3", "2", "1"]


@pytest.mark.parametrize(("counts", "expected"), [((9, 9, 9), ["3", "2", "1"]), ((9, 9, 8), ["1", "2", "3"])])
def test_aic_ranks_fits_to_the_same_measurements(runner, summary, counts, expected):
    def script(job):
        seed = job.config.seed
        return {"loss": seed, "nll": 1.0, "aic": -seed, "bic": 2.0, "measurements": counts[seed]}

    runner.script = script
    assert main(["-m", "seed=range(3)"]) == 0
    assert column(summary(), "rank") == expected
    assert column(summary(), "aic") == ["0", "-1", "-2"]


@pytest.mark.parametrize("counts", [(9, 9), (9, 0)])
def test_ranks_of_counts_against_densities_are_said_to_mean_little(runner, capsys, counts):
    runner.script = lambda job: {"nll": 1.0, "aic": 2.0, "measurements": 9, "counts": counts[job.config.seed]}
    assert main(["-m", "seed=0,1"]) == 0
    assert ("means little" in capsys.readouterr().out) == (counts[0] != counts[1])


def test_a_job_that_raises_or_exits_does_not_end_the_sweep(runner, summary):
    runner.script = lambda job: [lambda: 1 / 0, lambda: exit(3), dict][job.config.seed]()
    assert main(["-m", "seed=0,1,2"]) == 1
    assert column(summary(), "reason") == ["ZeroDivisionError: division by zero", "SystemExit: 3", ""]


@pytest.mark.parametrize(
    "arguments",
    [
        ["train.stps=1,2"],
        ["seed=0,1", "dataset.parameters.dampin=1"],
        ["seed=0,1", "train.steps=many"],
        ["seed=0,1", "solver=rk5"],
        ["seed=0,1", "dataset=table", "dataset.path=absent.csv"],
        ["seed=range(1,x)"],
        ["solver.rtol=interval(0,1)"],
        ["seed=0,1", "hydra/launcher=absent"],
    ],
)
def test_a_fault_of_the_whole_command_stops_it_before_any_job(runner, cwd, arguments):
    assert main([*arguments, "--multirun", "hydra.sweep.dir=sweep"]) == 2
    assert not runner.jobs and not list(cwd.iterdir())


def test_groups_lists_expressions_and_any_alphabet_can_be_swept(runner, cwd, summary):
    text = "model: {states: {χ: 1}, networks: {n: {inputs: [χ]}}, equations: {χ: 0}}"
    (cwd / "m.yaml").write_text(text, encoding="utf-8")
    swept = ["model.equations.χ=max(χ, 0),n[0]", "model.networks.n.hidden=[4],[4,4]", "loss=mae,log"]
    assert main(["m.yaml", "model=equations", *swept, "-m", "model.observe.é=min(χ,1)"]) == 0
    models = [(job.config.model, job.config.loss.name) for job in runner.jobs]
    assert [(model.equations["χ"], model.networks["n"].hidden, loss) for model, loss in models] == [
        (field, hidden, loss)
        for field in ("max(χ, 0)", "n[0]")
        for hidden in ([4], [4, 4])
        for loss in ("mae", "log")
    ]
    assert {model.observe["é"] for model, _ in models} == {"min(χ,1)"}
    assert (summary()[1]["loss.name"], summary()[1]["loss"]) == ("log", "1.0")


def test_a_path_with_a_comma_is_one_value_if_it_exists(runner, cwd):
    for name in ("a,b.csv", "é.csv", "1.10"):
        (cwd / name).touch()
    assert main(["-m", "dataset=table", "dataset.path=a,b.csv", "dataset.test=é.csv,1.10"]) == 0
    paths = [(Path(job.config.dataset.path).name, Path(job.config.dataset.test).name) for job in runner.jobs]
    assert paths == [("a,b.csv", "é.csv"), ("a,b.csv", "1.10")]


def test_a_file_can_hold_the_sweep_and_the_command_line_wins(runner, cwd):
    hydra = {
        "mode": "MULTIRUN",
        "sweeper": {"params": {"seed": "1,2", "solver": "glob(dopri*)", "threads": "1,2"}},
    }
    (cwd / "m.yaml").write_text(yaml.safe_dump({"hydra": hydra}))
    assert main(["m.yaml", "threads=3"]) == 0
    jobs = {(job.config.seed, job.config.solver.name, job.config.threads) for job in runner.jobs}
    assert len(runner.jobs) == 4 and jobs == {(s, name, 3) for s in (1, 2) for name in ("dopri5", "dopri8")}


def test_jobs_never_share_a_folder_and_a_sweep_is_never_overwritten(runner, cwd):
    arguments = ["-m", "seed=1,2", "solver=rk4,heun", "hydra.sweep.dir=é, s", "hydra.sweep.subdir=${seed}"]
    assert main(arguments) == 0
    assert [str(job.folder.relative_to(cwd / "é, s")) for job in runner.jobs] == ["1", "1-2", "2", "2-2"]
    assert main(arguments) == main(["hydra.run.dir=é, s"]) == 2


def test_editing_the_file_does_not_change_the_jobs_that_wait(runner, cwd):
    (cwd / "m.yaml").write_text("train: {steps: 1}")
    runner.script = lambda job: (cwd / "m.yaml").write_text("train: {steps: 2}") and {}
    assert main(["m.yaml", "-m", "seed=0,1"]) == 0
    assert [job.config.train.steps for job in runner.jobs] == [1, 1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_sweep_and_its_jobs_can_be_resumed(runner, summary, number):
    def script(job):
        if job.config.seed != 1:
            return {"loss": 1.0}
        with interrupt.deferred():
            os.kill(os.getpid(), number)
        return {"status": "interrupted", "exit_status": 128 + number}

    runner.script = script
    assert main(["-m", "seed=0,1,2"]) == 128 + number
    rows = summary()
    assert column(rows, "status") == ["completed", "interrupted", "interrupted"] and len(runner.jobs) == 2
    assert main([f"resume={rows[2]['folder']}"]) == 0 and runner.jobs[-1].config.seed == 2


OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_jobs=1", "hydra.sweep.dir=sweep"]


def test_optuna_minimises_the_validation_loss_and_survives_failures(runner, cwd, summary):
    pytest.importorskip("optuna")

    def script(job):
        rate = job.config.optimizer.lr
        return FAILED if len(runner.jobs) in (1, 3) else {"loss": -rate, "validation_loss": rate}

    runner.script = script
    space = ["optimizer.lr=tag(log,interval(1e-4,1))", "model.hidden=[4],[8,8]"]
    assert main([*OPTUNA, "hydra.sweeper.n_trials=6", *space]) == 1
    done = [float(row["validation_loss"]) for row in summary() if row["status"] == "completed"]
    best = yaml.safe_load((cwd / "sweep/optimization_results.yaml").read_text())
    assert len(done) == 4 and best["best_params"]["optimizer.lr"] == best["best_value"] == min(done)


def test_a_study_in_a_database_is_carried_on(runner, cwd, capsys):
    optuna = pytest.importorskip("optuna")
    stored = [*OPTUNA, "hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.n_trials=2"]
    runner.script = lambda job: {"loss": float(len(runner.jobs))}
    assert main([*stored, "solver=rk4,heun"]) == 0
    assert "earlier trial" not in capsys.readouterr().out
    assert main([*stored, "solver=rk4,heun", "hydra.sweep.dir=more"]) == 0
    assert f"is better: 1, with solver={runner.jobs[0].config.solver.name}\n" in capsys.readouterr().out
    study = optuna.load_study("node-train", "sqlite:///study.db")
    assert [trial.value for trial in study.trials] == [1, 2, 3, 4]
    assert yaml.safe_load((cwd / "more/optimization_results.yaml").read_text())["best_value"] == 1
    runner.script = lambda job: {"loss": 1.0}
    assert main([*stored, "solver=rk4,heun", "hydra.sweep.dir=as-good"]) == 0
    assert "earlier trial" not in capsys.readouterr().out
    assert main([*stored, "solver=rk4,euler", "hydra.sweep.dir=other"]) == 2
    assert "study_name" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["sqlite:///absent/study.db", "study.db", "sqlite:///notes.txt", "nosuch://"])
def test_a_database_that_cannot_be_opened_is_refused(runner, cwd, capsys, url):
    pytest.importorskip("optuna")
    (cwd / "notes.txt").write_text("Not a database. " * 20)
    assert main([*OPTUNA, f"hydra.sweeper.storage={url}", "seed=0,1"]) == 2
    assert "cannot be opened" in capsys.readouterr().err and not (cwd / "sweep").exists()


def test_optuna_with_no_good_trial_still_ends_with_a_summary(runner, summary):
    pytest.importorskip("optuna")
    runner.script = lambda job: FAILED
    assert main([*OPTUNA, "hydra.sweeper.n_trials=2", "seed=range(9)"]) == 1
    assert column(summary(), "status") == ["failed", "failed"]
