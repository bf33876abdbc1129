import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from node_cli.cli.completion import candidates, main
from node_cli.cli.shells import COMMANDS, completion_script

MODEL = """\
defaults: [{override /model: equations}]
model:
  states: {χ: 1}
  parameters:
    rate: {init: "???"}
"""
ODD = "a b'$(touch gone)`x`;.yaml"


@pytest.fixture(autouse=True)
def files(cwd):
    (cwd / "fit.yaml").write_text(MODEL, encoding="utf-8")
    (cwd / "conf/solver").mkdir(parents=True)
    for name in ("conf/solver/mine.yaml", "fit.csv", "bad\nline.yaml", ODD):
        (cwd / name).write_text("[")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("node-train so", "solver. solver="),
        ("node-train solver=m", "solver=midpoint solver=mine"),
        ("node-train solver=rk4,h", "solver=rk4,heun"),
        ("node-check +experiment=orbit_", "+experiment=orbit_rates +experiment=orbit_waveform"),
        ("node-train fi", "fit.yaml"),
        ("node-train fit.yaml model.states.", "model.states.χ="),
        ("node-train fit.yaml nonsense=1 model.parameters.rate.i", "model.parameters.rate.init="),
        ("node-train fit.yaml ~model.states.", "~model.states.χ"),
        ("node-train absent.yaml train.ste", "train.steps="),
        ("node-train dataset=table dataset.path=f", "dataset.path=fit.csv dataset.path=fit.yaml"),
        ("node-train dataset.pat", ""),
        ("node-train train.strict=", "train.strict=false train.strict=true"),
        ("node-train dtype=f", "dtype=float32 dtype=float64"),
        ("node-train resume=", "resume=conf/"),
        ("node-train hydra/la", "hydra/launcher="),
        ("node-train hydra.run.", "hydra.run.dir="),
        ("node-train --cfg j", "job"),
        ("node-train --cfg job -p train.ste", "train.steps"),
        ("node-train --mu", "--multirun"),
        ("bin/node-predict ", "conf/"),
        ("node-predict run --device=m", "--device=mps"),
        ("node-predict run --until ", ""),
        ("node-export run --format ", "c torch"),
        ("node-distill run --out f", "fit.yaml"),
        ("node-profile --l", "--level"),
        ("node-import b", ""),
    ],
)
def test_what_may_follow(line, expected):
    assert candidates(line.split(" ")) == expected.split()


def test_every_command_is_completed():
    scripts = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {name: f"node_cli.cli.{module}:main" for name, module in COMMANDS.items()}


@pytest.mark.parametrize(
    ("line", "tail", "reply"),
    [
        ("node-train solver=he", "he", "heun "),
        ("node-train solver=rk4 train.ste", "train.ste", "train.steps="),
        ("node-train 'solver=he", "solver=he", "solver=heun"),
        ("node-train dataset=table dataset.path='fit.c", "fit.c", "fit.csv"),
    ],
)
def test_bash_is_given_the_part_that_it_replaces(line, tail, reply, capsys):
    main("bash", line, tail)
    assert capsys.readouterr().out == f"{reply}\n"


def test_a_files_name_stays_text_in_bash_and_torch_is_not_imported(cwd):
    (cwd / "argparse.py").write_text("raise SystemExit(3)")
    use = (
        'COMP_LINE="node-train a"; COMP_POINT=12; _node_train node-train a; eval "printf %s ${COMPREPLY[0]}"'
    )
    script = completion_script("bash").replace("2>/dev/null", "2>imports") + use
    variables = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=variables)
    assert done.stdout == ODD and not (cwd / "gone").exists()
    imported = (cwd / "imports").read_text().split()
    assert "hydra" in imported and not {"torch", "pandas", "numpy"} & {*imported}


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_completes(cwd):
    script = completion_script("fish") + "complete -C 'node-train solver=he'"
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["fish", "-N", "-c", script], text=True, env=variables) == "solver=heun\n"
