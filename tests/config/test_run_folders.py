import errno
import fcntl
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from node_cli.config.compose import compose_config, compose_job
from node_cli.config.stored import read_config, read_job
from node_cli.diagnostic import DiagnosticError
from node_cli.runs import folder as folders

HOLD = "import pathlib, node_cli.runs.folder as f; f.claim(pathlib.Path('run')); print(); input()"


def finished(file, *overrides):
    job = compose_job(file, ["hydra.run.dir=run", *overrides])
    (job.folder / "result.json").write_text(json.dumps({"status": "completed"}))
    folders.release(job.folder)
    return job


def test_a_job_reads_back_from_its_folder(decay):
    typed = [
        "model.observe.NO=\\${x}",
        "dataset.ignore.2=x<0",
        "dataset.columns.on='1e3'",
        "solver.step=1e-9",
    ]
    job = compose_job(decay, typed)
    assert read_job(job.folder) == job
    assert job.config.model.observe == {"NO": "${x}"}
    assert compose_config(None, [f"resume={job.folder}"]).model == job.config.model


def test_a_stored_config_is_an_experiment_file(decay):
    job = compose_job(decay)
    assert compose_config(job.folder / ".hydra/config.yaml") == job.config


def test_runs_started_together_get_a_folder_each(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        claimed = set(pool.map(folders.claim_fresh, [tmp_path / "12-00-00"] * 16))
    assert len(claimed) == 16


def test_the_default_folder_is_new_and_under_outputs(cwd):
    first, second = compose_job().folder, compose_job().folder
    assert first != second and first.parents[1] == second.parents[1] == cwd / "outputs"


def test_a_named_folder_may_have_any_characters_and_use_the_config(cwd):
    job = compose_job(None, ["seed=3", "hydra.run.dir=é, (a) [${seed}]/${hydra:job.name}"])
    assert job.folder == cwd / "é, (a) [3]/node-train"


def test_a_folder_stays_locked_until_its_process_is_killed(refusal):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert "Another run" in refusal(None, "hydra.run.dir=run").message
        other.kill()
    assert compose_job(None, ["hydra.run.dir=run"]).folder.name == "run"


def test_a_finished_run_is_never_overwritten(refusal):
    job = finished(None, "seed=1")
    assert f"resume={job.folder}" in refusal(None, "hydra.run.dir=run").fix
    assert read_config(job.folder).seed == 1


def test_a_killed_runs_checkpoint_is_never_overwritten(refusal, write):
    folders.release(compose_job(None, ["hydra.run.dir=run"]).folder)
    write("", "cwd/run/checkpoints/last.pt")
    assert "already holds a run" in refusal(None, "hydra.run.dir=run").message


def test_a_run_with_no_checkpoint_or_result_is_overwritten(write):
    folders.release(compose_job(None, ["hydra.run.dir=run"]).folder)
    stale = write('{"status": "failed"}', "cwd/run/result.json")
    assert read_config(compose_job(None, ["hydra.run.dir=run", "seed=2"]).folder).seed == 2
    assert not stale.exists()


def test_a_users_own_data_is_never_overwritten(write, refusal):
    write("t,x", "cwd/data.csv")
    assert "data.csv" in refusal(None, "hydra.run.dir=.").message


def test_a_file_in_the_folders_place_is_a_short_message(write, refusal):
    write("", "cwd/run")
    assert "cannot be a run folder" in refusal(None, "hydra.run.dir=run/a").message


def test_resume_applies_overrides_to_the_stored_config_after_a_move(decay, cwd):
    old = finished(decay, "train.batch_size=2", "seed=7")
    shutil.move(old.folder, cwd / "moved, é")
    decay.unlink()
    job = compose_job(None, ["resume=moved, é", "train.steps=9", "solver=tsit5"])
    assert (job.folder, job.resuming, job.module_path) == (cwd / "moved, é", True, old.module_path)
    assert (job.config.model, job.config.dataset, job.config.seed) == (
        old.config.model,
        old.config.dataset,
        7,
    )
    assert (job.config.train.batch_size, job.config.train.steps, job.config.solver.step) == (2, 9, None)
    assert read_config(job.folder) == job.config


def test_resume_can_be_added_to_the_first_command(decay):
    old = finished(decay, "dataset=spiral", "dataset.noise=0.1")
    job = compose_job(decay, ["dataset=spiral", "dataset.noise=0.1", "hydra.run.dir=run", "resume=run"])
    assert (job.folder, job.config.dataset) == (old.folder, old.config.dataset)


def test_resume_in_a_file_starts_beside_it(write):
    old = finished(None, "seed=3")
    job = compose_job(write("resume: ../cwd/run"))
    assert (job.folder, job.config.seed) == (old.folder, 3)


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("model.parameters.g=1", "model.parameters.g"),
        ("model=mlp", "model.kind"),
        ("~model.networks.n", "model.networks.n"),
        ("dataset.validation=0.5", "dataset.validation"),
        ("seed=1", "seed"),
        ("hydra.run.dir=other", "hydra.run.dir"),
    ],
)
def test_resume_refuses_another_problem_by_name(decay, refusal, override, name):
    old = finished(decay)
    assert refusal(None, "resume=run", override).key.startswith(name)
    assert read_config(old.folder) == old.config


def test_resume_needs_a_run_folder(refusal):
    assert "not a run folder" in refusal(None, "resume=.").message


def test_a_damaged_stored_config_is_named_by_line():
    path = finished(None).folder / ".hydra/config.yaml"
    path.write_text("seed: 0\ndtype: 3")
    with pytest.raises(DiagnosticError, match=r"config\.yaml:2"):
        read_config("run")


def test_other_ranks_leave_the_run_folder_alone(cwd, monkeypatch):
    old = finished(None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    private = compose_job(None, ["hydra.run.dir=new"]).folder
    assert read_config(private) == old.config and not (cwd / "new").exists()
    resumed = compose_job(None, ["resume=run", "train.steps=5"])
    assert (resumed.folder, resumed.resuming, read_config(old.folder)) == (old.folder, True, old.config)
    monkeypatch.setenv("RANK", "0")
    assert read_config(compose_job(None, ["resume=run", "train.steps=5"]).folder) == resumed.config


@pytest.mark.parametrize("number", [524, errno.ENOTSUP, errno.ENOLCK, errno.EINVAL, errno.EACCES])
def test_a_file_system_without_locks_is_used_with_a_warning(monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UserWarning, match="no locks"):
        job = compose_job(None, ["hydra.run.dir=run"])
    assert {each.suffix for each in (job.folder / ".hydra").iterdir() if each.name != "lock"} == {".yaml"}


def test_a_held_lock_is_known_by_any_errno(monkeypatch, refusal):
    def as_on_a_share(file, how, flock=fcntl.flock):
        try:
            flock(file, how)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, "held") from None

    monkeypatch.setattr(fcntl, "flock", as_on_a_share)
    compose_job(None, ["hydra.run.dir=run"])
    assert "Another run" in refusal(None, "hydra.run.dir=run").message
