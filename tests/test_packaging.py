import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {"node_cli": "node_cli", "conf": "node_cli/conf"}  # Each folder, and its place in the wheel.


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, where no earlier build can supply a file that the settings leave out."""
    copy = tmp_path_factory.mktemp("source")
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=copy, check=True, capture_output=True)
    return next(copy.glob("dist/*.whl"))


def test_the_wheel_holds_every_module_c_file_and_config(wheel):
    source = wheel.parents[1]
    wanted = {
        f"{place}/{path.relative_to(source / folder).as_posix()}"
        for folder, place in SOURCES.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert {Path(name).suffix for name in wanted} >= {".py", ".c", ".yaml"}
    with zipfile.ZipFile(wheel) as archive:
        assert wanted - set(archive.namelist()) == set()


def test_the_wheel_trains_from_another_folder(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
    script = (
        "import sys; from importlib.metadata import Distribution; from pathlib import Path;"
        "found = Distribution.at(next(Path('installed').glob('*.dist-info')));"
        "sys.exit(found.entry_points['node-train'].load()())"
    )
    # -S skips the hook of the editable install, so nothing can come from the checkout.
    path = os.pathsep.join([str(tmp_path / "installed"), *site.getsitepackages()])
    command = [sys.executable, "-S", "-c", script, "+experiment=spiral", "train.steps=2", "hydra.run.dir=run"]
    done = subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert (result["status"], result["engine"], result["steps"]) == ("completed", "native", 2)
