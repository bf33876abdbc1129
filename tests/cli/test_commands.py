import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

import node_cli
from node_cli.cli import check, train
from node_cli.config.compose import compose_config
from node_cli.config.sources import BUILT_IN
from node_cli.config.stored import read_config, to_plain
from node_cli.diagnostic import DiagnosticError, bad_data
from node_cli.runs.files import write_json


@pytest.mark.parametrize("status", [0, 1, 2, 130, 143])
@pytest.mark.parametrize("command", [train, check])
def test_the_exit_status_is_the_runners(runner, command, status):
    runner.script = lambda job: {"exit_status": status}
    assert command.main([]) == status


def test_the_file_may_stand_anywhere_and_have_any_name(runner, cwd):
    (cwd / "lr=1, é.yaml").write_text("seed: 4\ntrain: {steps: 1}")
    assert train.main(["train.steps=2", "lr=1, é.yaml", "--run", "solver=rk4"]) == 0
    config = runner.jobs[0].config
    assert (config.seed, config.train.steps, config.solver.name) == (4, 2, "rk4")


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        (["train.stps=1"], "'steps'"),
        (["--multirn"], "'--multirun'"),
        (["--seed=3"], "seed=3"),
        (["--cfg", "jobs"], "invalid choice"),
        (["--config-name", "mine"], "FILE.yaml"),
        (["--config-dir", "absent"], "not a folder"),
        (["--resolve"], "--cfg"),
        (["--cfg", "job", "-p", "solvr"], "'solver'"),
        (["seed", "3"], "key=value"),
        (["absent.yaml"], "absent.yaml"),
        (["orbit"], "+experiment=orbit"),
        (["+hydra.callbacks.a._target_=no.Such"], "callback"),
        (["."], "resume=."),
    ],
)
def test_bad_arguments_get_a_short_message_and_no_run(runner, cwd, capsys, arguments, fragment):
    assert train.main(arguments) == 2
    message = capsys.readouterr().err
    assert fragment in message and len(message.splitlines()) <= 3
    assert not runner.jobs and not list(cwd.iterdir())


def test_help_and_bad_input_are_answered_without_torch_or_pandas():
    script = (
        "import sys; from node_cli.cli.train import main;"
        "assert [main(['--help']), main(['--cfg', 'job']), main(['sed=1']), main(['sed=1,2', '-m'])]"
        " == [0, 0, 2, 2]; assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_help_lists_built_in_and_own_experiments_with_their_first_comment(cwd, capsys):
    (cwd / "conf/experiment").mkdir(parents=True)
    (cwd / "conf/experiment/mine.yaml").write_text("# @package _global_\n# My 100% [own].\n# More.\n")
    assert train.main(["--help"]) == 0
    rows = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines() if len(line.split()) > 1)
    assert rows["mine"] == "My 100% [own]." and rows["solver"].startswith("auto, ")
    assert {path.stem for path in BUILT_IN.glob("experiment/*.yaml")} <= set(rows)


def test_version(capsys):
    assert check.main(["--version"]) == 0
    assert capsys.readouterr().out == f"node-check {metadata.version('node-train')}\n"


def test_cfg_shows_the_config_and_runs_nothing(cwd, capsys):
    def shown(*arguments):
        assert train.main(["seed=3", "hydra.run.dir=run${seed}", "--cfg", *arguments]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    assert shown("job") == to_plain(compose_config(None, ["seed=3"]))
    assert shown("job", "--package", "seed") == 3
    assert shown("hydra")["hydra"]["run"]["dir"] == "run${seed}"
    assert shown("all", "--resolve")["hydra"]["run"]["dir"] == "run3"
    assert not list(cwd.iterdir())


def test_info_and_hydra_help_name_the_files_and_the_launchers(capsys):
    assert train.main(["solver=rk4", "--info"]) == train.main(["--hydra-help"]) == 0
    shown = capsys.readouterr().out
    assert "solver/rk4" in shown and str(BUILT_IN) in shown and "hydra/launcher  " in shown


def test_config_dir_comes_before_the_built_in_options(runner, cwd):
    (cwd / "mine/solver").mkdir(parents=True)
    (cwd / "mine/solver/rk4.yaml").write_text("step: 0.5")
    assert train.main(["--config-dir", "mine", "solver=rk4"]) == 0
    assert runner.jobs[0].config.solver.step == 0.5


def test_hydras_job_settings_take_effect_and_are_undone(runner, cwd):
    seen = []
    runner.script = lambda job: seen.append((Path.cwd(), os.environ["COLOUR"])) or {}
    assert train.main(["hydra.run.dir=run", "hydra.job.chdir=true", "+hydra.job.env_set.COLOUR=red"]) == 0
    assert seen == [(cwd / "run", "red")]
    assert Path.cwd() == cwd and "COLOUR" not in os.environ


def test_checking_a_run_leaves_its_folder_alone(runner, cwd):
    train.main(["hydra.run.dir=run", "seed=5"])
    assert check.main(["resume=run", "device=cuda"]) == 0
    job = runner.jobs[-1]
    assert (job.config.seed, job.resuming) == (5, False) and job.folder != cwd / "run"
    assert read_config("run").device.name == "cpu"


def test_a_refused_resume_keeps_the_stored_config(runner):
    train.main(["hydra.run.dir=run"])
    runner.script = lambda job: {"status": "failed", "exit_status": 2}
    assert train.main(["resume=run", "device=cuda"]) == 2
    assert read_config("run").device.name == "cpu"


def test_python_trains_many_times_and_resumes(runner):
    first, second = node_cli.train(), node_cli.train(overrides=["seed=1"])
    assert first.folder != second.folder
    assert node_cli.train(None, [f"resume={second.folder}"]).folder == second.folder
    assert [(job.config.seed, job.resuming) for job in runner.jobs] == [(0, False), (1, False), (1, True)]


def test_python_raises_for_bad_input_wherever_it_is_found(runner):
    finding = bad_data("Not a number.", "Correct it.", "a.csv", 3).diagnostic

    def refuse(job):
        write_json(job.folder / "diagnostics.json", {"findings": [finding.as_json()]})
        return {"status": "failed", "exit_status": 2}

    runner.script = refuse
    with pytest.raises(DiagnosticError, match="'seed'"):
        node_cli.train(None, ["sed=1"])
    with pytest.raises(DiagnosticError) as caught:
        node_cli.train()
    assert caught.value.diagnostic == finding


ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_an_ascii_locale_takes_any_name(cwd):
    (cwd / "données").mkdir()
    (cwd / "χ.yaml").write_text("hydra: {searchpath: [données]}", encoding="utf-8")
    command = [sys.executable, "-m", "node_cli.cli.train", "χ.yaml", "model=equations", "--cfg", "job"]
    done = subprocess.run([*command, "+model.states.χ=1"], capture_output=True, env=os.environ | ASCII)
    assert "χ: 1" in done.stdout.decode()
    done = subprocess.run([*command, "χ=1"], capture_output=True, env=os.environ | ASCII)
    assert done.returncode == 2 and "no key '\\u03c7'" in done.stderr.decode("ascii")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_output_to_a_full_disk_says_so():
    with Path("/dev/full").open("wb") as full:
        command = [sys.executable, "-m", "node_cli.cli.train", "--cfg", "job"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error[write-failed]: Could not write: No space")
