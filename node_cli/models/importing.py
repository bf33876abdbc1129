"""Imports the user's own files, and builds what a section's `_target_` names."""

import importlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from node_cli.diagnostic import bad_config
from node_cli.models.instantiation import call_targets
from node_cli.target import TARGET, TargetConfig

_imported: set[str] = set()  # Users' modules. Each run imports them afresh, under its own dtype and device.


def instantiate(call: Mapping[str, Any], key: str, folders: Sequence[Path]) -> Any:
    """What the mapping at this key builds. It shares the files that the run's model has imported."""
    with _importing_from(folders):
        return call_targets(call, key)


def instantiate_model(config: TargetConfig, folders: Sequence[Path]) -> nn.Module:
    """The first thing that a run builds, so the user's files are imported afresh."""
    for name in _imported:
        sys.modules.pop(name, None)
    _imported.clear()
    module = instantiate(config.call, "model", folders)
    if not isinstance(module, nn.Module):
        message = f"{config.target} gave a {type(module).__name__}, not a torch.nn.Module."
        fix = "Remove model._partial_." if config.arguments.get("_partial_") else "Name a subclass of it."
        raise bad_config(f"model.{TARGET}", message, fix)
    return module


def rival_files(config: object, folders: Sequence[Path]) -> list[str]:
    """A note, if several of the folders have the file that a section's `_target_` names."""
    name = f"{config.target.partition('.')[0]}.py" if isinstance(config, TargetConfig) else ""
    files = list(dict.fromkeys(path.resolve() for each in folders if (path := each / name).is_file()))
    return [f"The model is from {files[0]}, and not from {other}." for other in files[1:]]


@contextmanager
def _importing_from(folders: Sequence[Path]) -> Iterator[None]:
    before, paths = set(sys.modules), [str(folder) for folder in folders]
    sys.path[:0] = paths
    importlib.invalidate_caches()
    # Bytecode is matched to its source by size and whole seconds, so it can outlive a quick edit.
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        del sys.path[: len(paths)]
        sys.dont_write_bytecode = wrote_none
        _imported.update(
            name for name in set(sys.modules) - before if source_folder(sys.modules[name], folders)
        )


def user_sources(folders: Sequence[Path]) -> dict[Path, Path]:
    """The files of the last model's own modules: the path from their folder, and where each is now."""
    modules = [sys.modules[name] for name in sorted(_imported) if name in sys.modules]
    files = [(Path(str(module.__file__)), source_folder(module, folders)) for module in modules]
    return {file.relative_to(folder): file for file, folder in files if folder and file.suffix == ".py"}


def source_folder(module: ModuleType, folders: Sequence[Path]) -> Path | None:
    """The folder that a module was imported from by name, which rules out a virtual environment inside it."""
    file, top = vars(module).get("__file__"), module.__name__.partition(".")[0]
    inside = (
        folder for folder in folders if file and top != "node_cli" and Path(file).is_relative_to(folder)
    )
    return next((f for f in inside if Path(str(file)).relative_to(f).parts[0] in (top, f"{top}.py")), None)
