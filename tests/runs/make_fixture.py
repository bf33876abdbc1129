"""Write the small run folder of the present format: python -m tests.runs.make_fixture

Run it once for each new format. The folders of earlier formats stay as they are, and are all tested.
"""

import shutil
import tempfile
from pathlib import Path

import node_cli
from node_cli.runs.files import FORMAT
from tests.runs import problems

FIXTURES = Path(__file__).with_name("fixtures")
HERE = b"RUN_FOLDER"  # Stands for wherever the folder is unpacked: a config has absolute paths.
KEPT = (".hydra/config.yaml", "checkpoints/[lb]*.pt", "model/*", "*.csv", "*.json")


def make(target):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        overrides = [f"hydra.run.dir={folder / 'run'}", "optimizer=adam", "train.steps=6"]
        node_cli.train(problems.spring(folder, trajectories=2, samples=6), overrides)
        shutil.rmtree(target, ignore_errors=True)
        for path in (path for pattern in KEPT for path in (folder / "run").glob(pattern)):
            copy, content = target / path.relative_to(folder / "run"), path.read_bytes()
            if path.suffix in (".yaml", ".json"):
                content = content.replace(bytes(folder / "run"), HERE).replace(bytes(folder), HERE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        shutil.copy(folder / "measured.csv", target)


def unpack(version, target):
    config = shutil.copytree(FIXTURES / f"format{version}", target) / ".hydra" / "config.yaml"
    config.write_bytes(config.read_bytes().replace(HERE, bytes(target)))
    return target


if __name__ == "__main__":
    make(FIXTURES / f"format{FORMAT}")
