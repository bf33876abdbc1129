"""Finds and builds the module that `model._target_` names."""

import importlib
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from node_cli.diagnostic import bad_config, suggest
from node_cli.models.config import CustomConfig

_KEY = "model._target_"
_imported: set[str] = set()  # Users' modules. Each run imports them afresh, under its own dtype and device.


def instantiate(config: CustomConfig, folders: Sequence[Path]) -> nn.Module:
    for name in _imported:
        sys.modules.pop(name, None)
    _imported.clear()
    before, paths = set(sys.modules), [str(folder) for folder in folders]
    sys.path[:0] = paths
    importlib.invalidate_caches()
    # Bytecode is matched to its source by size and whole seconds, so it can outlive a quick edit.
    wrote_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = _build(config.target, config.arguments, "model")
    finally:
        del sys.path[: len(paths)]
        sys.dont_write_bytecode = wrote_none
        _imported.update(
            name for name in set(sys.modules) - before if source_folder(sys.modules[name], folders)
        )
    if not isinstance(module, nn.Module):
        message = f"{config.target} gave a {type(module).__name__}, not a torch.nn.Module."
        raise bad_config(_KEY, message, "Name a subclass of torch.nn.Module with forward(t, y).")
    return module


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


def _build(target: str, arguments: dict[str, Any], key: str) -> Any:
    factory = _locate(target, f"{key}._target_")
    values = {name: _value(value, f"{key}.{name}") for name, value in arguments.items()}
    _check_arguments(factory, target, values, key)
    return factory(**values)


def _value(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_value(item, key) for item in value]
    if isinstance(value, dict) and "_target_" in value:
        return _build(value["_target_"], {k: v for k, v in value.items() if k != "_target_"}, key)
    return value


def _locate(target: str, key: str) -> Any:
    path, _, name = target.rpartition(".")
    if not path or not all(part.isidentifier() for part in target.split(".")):
        raise bad_config(key, f"'{target}' does not name a class.", "Write FILE.CLASS, as in field.MyField.")
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise  # The user's file was found, and one of its own imports was not.
        nearby = [file.stem for file in Path(sys.path[0]).glob("*.py")]
        fix = f"Put {path}.py beside the experiment file. {suggest(path, nearby) if nearby else ''}"
        raise bad_config(key, f"There is no Python module '{path}'.", fix.strip()) from None
    if not callable(getattr(module, name, None)):
        classes = [name for name, value in vars(module).items() if inspect.isclass(value)]
        where = vars(module).get("__file__", path)
        raise bad_config(key, f"{where} has no class '{name}'.", suggest(name, classes))
    return getattr(module, name)


def _check_arguments(factory: Any, target: str, values: dict[str, Any], key: str) -> None:
    inherited = getattr(factory, "__init__", None) is nn.Module.__init__
    try:
        signature = inspect.Signature() if inherited else inspect.signature(factory)
        signature.bind(**values)
    except ValueError:
        return  # It has no signature to check against.
    except TypeError as error:
        unknown = next((name for name in values if name not in signature.parameters), None)
        if unknown is None:
            raise bad_config(key, f"{target} is {error}.", f"Add it under `{key}`.") from None
        message = f"{target} takes no argument '{unknown}'."
        raise bad_config(f"{key}.{unknown}", message, suggest(unknown, signature.parameters)) from None
