"""The copy of the user's Python files in a run folder, and whether the originals still match it."""

import ast
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from node_cli.config.job import Job
from node_cli.models.importing import source_folder, user_sources
from node_cli.runner.saved_model import PYTHON
from node_cli.runs.files import replacing
from node_cli.target import TargetConfig

Sources = dict[Path, bytes]  # By their paths from the folder that they are imported from.


def read_sources(job: Job) -> Sources:
    if not isinstance(job.config.model, TargetConfig):
        return {}
    return {name: path.read_bytes() for name, path in _paths(job.config.model, job.module_path).items()}


def save_sources(run: Path, sources: Sources) -> None:
    for name, source in sources.items():
        if not _holds_code(run / PYTHON / name, source):
            with replacing(run / PYTHON / name, durable=True) as file:
                file.write(source)


def edited_sources(job: Job) -> list[Path]:
    """The saved files whose originals are gone, or have changed in more than comments and layout."""
    edited = []
    for saved in sorted((job.folder / PYTHON).rglob("*.py")):
        name = saved.relative_to(job.folder / PYTHON)
        originals = [folder / name for folder in job.module_path if (folder / name).is_file()]
        if not (originals and _holds_code(originals[0], saved.read_bytes())):
            edited.append(name)
    return edited


def _holds_code(path: Path, source: bytes) -> bool:
    try:
        held = path.read_bytes()
        return held == source or ast.dump(ast.parse(held)) == ast.dump(ast.parse(source))
    except (OSError, SyntaxError, ValueError):
        return False


def _paths(model: TargetConfig, folders: Sequence[Path]) -> dict[Path, Path]:
    """If a script imported the model before training, its imports were not recorded.

    Then every loaded module from the user's folders is taken.
    """
    sources, target = user_sources(folders), sys.modules.get(model.target.rpartition(".")[0])
    if target is None or not source_folder(target, folders) or Path(str(target.__file__)) in sources.values():
        return sources
    loaded = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)]
    located = [(Path(str(m.__file__)), folder) for m in loaded if (folder := source_folder(m, folders))]
    return {file.relative_to(folder): file for file, folder in located if file.suffix == ".py"}
