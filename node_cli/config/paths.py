"""Relative paths start at the file that names them, or at the working directory for an override."""

import glob
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from node_cli.config.hints import takes_any_key
from node_cli.config.overrides import COMMAND_LINE
from node_cli.config.tree import PATH_KEYS, Tree
from node_cli.config.yaml_text import join
from node_cli.data.config import ARRAY_FILE
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, closest_match, suggest

_WILDCARDS = frozenset("*?[")


def make_absolute(tree: Tree, file: Path | None, *, interpolated: bool) -> None:
    """Called before interpolation too, so that `${dataset.path}` is the same file wherever it is used."""
    for container, name, key in _paths(tree):
        text = container[name]
        if interpolated or "${" not in text:
            candidates = [_joined(folder, text) for folder in _folders(tree, key, file)]
            container[name] = next(filter(_exists, candidates), candidates[0])
    for container, name, key in _array_values(tree):
        found = ARRAY_FILE.fullmatch(container[name])
        if found and (interpolated or "${" not in found[0]):
            files = [(folder / os.path.expanduser(found["path"])) for folder in _folders(tree, key, file)]  # noqa: PTH111
            chosen = os.path.normpath(next((each for each in files if each.exists()), files[0]))
            container[name] = chosen + found[0][found.end("path") :]


def check_present(tree: Tree) -> None:
    for container, name, key in _paths(tree):
        if not _exists(container[name]):
            code = Code.BAD_DATA if key.startswith("dataset.") else Code.BAD_RUN
            raise missing_file(Path(container[name]), code, key)


def missing_file(path: Path, code: Code, key: str | None = None) -> DiagnosticError:
    absent = next(each for each in (path, *path.parents) if each.parent.is_dir())
    try:
        names = sorted(each.name for each in absent.parent.iterdir())
    except OSError:
        names = []
    if closest_match(absent.name, names):
        fix = suggest(absent.name, names)
    else:
        fix = "A path in a file starts beside that file; one that is typed, in the working directory."
    return DiagnosticError(Diagnostic(code, f"Nothing is found at {path}.", fix, key=key))


def module_path(tree: Tree, file: Path | None) -> tuple[Path, ...]:
    """Where the user's Python modules are looked for, beginning where `_target_` was written."""
    keys = (key for key in ("model._target_", "dataset._target_") if key in tree.places)
    first = [folder for key in keys for folder in _folders(tree, key, file)]
    return tuple(dict.fromkeys([*first, *([file.parent] if file else []), Path.cwd()]))


def _paths(tree: Tree) -> Iterator[tuple[Any, Any, str]]:
    """Each path's container, its name there, and its key."""
    for key in PATH_KEYS:
        *parents, name = key.split(".")
        container: Any = tree.data
        for parent in parents:
            container = container.get(parent) if isinstance(container, dict) else None
        value = container.get(name) if isinstance(container, dict) else None
        if isinstance(value, str):
            yield container, name, key
        elif isinstance(value, list):
            yield from ((value, i, join(key, i)) for i, item in enumerate(value) if isinstance(item, str))


def _array_values(tree: Tree) -> Iterator[tuple[Any, Any, str]]:
    """Likewise for each initial value or parameter that is text, and so may name a file."""
    for group, section in product(("model", "dataset"), ("states", "parameters")):
        sections = tree.data.get(group)
        is_ours = isinstance(sections, dict) and not takes_any_key(group, sections)
        entries = tree.data[group].get(section) if is_ours else None
        for name, value in entries.items() if isinstance(entries, dict) else ():
            key = join(f"{group}.{section}", name)
            if isinstance(value, str):
                yield entries, name, key
            elif isinstance(value, dict) and isinstance(value.get("init"), str):
                yield value, "init", join(key, "init")


def _folders(tree: Tree, key: str, file: Path | None) -> list[Path]:
    place = tree.places.get(key) or tree.places.get(key.rpartition(".")[0], COMMAND_LINE)
    if place == COMMAND_LINE:
        return [Path.cwd()]
    folder = Path(place[0]).parent
    # By Hydra's convention, paths in conf/ files start at the working directory, so try that too.
    return [folder] if file and folder == file.parent else [folder, Path.cwd()]


def _joined(folder: Path, text: str) -> str:
    text = os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on a name such as ~lock.csv)
    literal = os.path.normpath(folder / text)
    if _WILDCARDS.isdisjoint(text) or Path(literal).exists():
        return literal
    return os.path.normpath(Path(glob.escape(str(folder))) / text)


def _exists(path: str) -> bool:
    return Path(path).exists() or any(glob.iglob(path, recursive=True))  # noqa: PTH207
