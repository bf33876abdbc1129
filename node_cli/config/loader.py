"""Hydra chooses the files, from the defaults lists and the command line, and composes its own node."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from node_cli.config import search_path
from node_cli.config.overrides import COMMAND_LINE, Override, choices, command_line_error, quote, unquote
from node_cli.config.sources import (
    EXPERIMENTS,
    ROOT,
    USER_FILE,
    FolderSource,
    ReadFile,
    Repository,
    UserFileSource,
)
from node_cli.config.yaml_text import Document
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config, suggest

_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm", "optuna": "optuna"}
_BAD_ENTRY = re.compile(
    r"Could not override '(?:experiment/)?([\w/]+)[@']|Multiple values for ([\w/]+)|([\w/]+) appears more"
)
_STATE_LOCK = threading.RLock()


@dataclass(frozen=True)
class Layer:
    """The keys that one file contributes to the config."""

    document: Document
    package: str = ""  # The key under which its keys go.
    config_path: str = ""

    def choices(self) -> dict[str, str]:
        """The options that its `defaults` list puts in place of others, by group."""
        entries = [each for each in self.document.data.get("defaults") or [] if isinstance(each, dict)]
        return {
            key.split()[-1].lstrip("/"): str(option)
            for entry in entries
            for key, option in entry.items()
            if key.startswith("override ")
        }


@contextmanager
def hydra_state() -> Iterator[None]:
    """Hydra's version base and resolvers are global; those of a calling program are put back."""
    with _STATE_LOCK:
        base = version.VersionBase.instance()
        old_base, old_resolvers = base.version_base, dict(BaseContainer._resolvers)
        version.setbase("1.3")
        setup_globals()
        OmegaConf.register_new_resolver("hydra", _hydra_key, replace=True)
        try:
            yield
        finally:
            base.version_base, BaseContainer._resolvers = old_base, old_resolvers


def make_callbacks(root: DictConfig) -> Callbacks:
    try:
        return Callbacks(root)
    except HydraException as error:
        message = f"A callback cannot be made: {error.__cause__ or error}".splitlines()[0]
        raise bad_config("hydra.callbacks", message, "Check its _target_ and its arguments.") from None


def _hydra_key(path: str, *, _root_: DictConfig) -> Any:
    return OmegaConf.select(_root_, f"hydra.{path}", throw_on_missing=True)


class Loader(ConfigLoaderImpl):
    def __init__(self, sources: Sequence[FolderSource]) -> None:
        self.config_search_path = create_config_search_path(None)
        self.repository = Repository(sources, self.config_search_path)
        self.folder_sources = sources
        self.layers: list[Layer] = []
        self.searching: list[Path | None] = []  # The files whose hydra.searchpath counts.

    def search(self, overrides: Sequence[Override]) -> None:
        """Follow hydra.searchpath. Hydra reads it from the root config alone, and that is ours."""
        typed = [each.text or "" for each in overrides if each.key == EXPERIMENTS]
        names = [USER_FILE, *(unquote(name) for text in typed for name in choices(text.strip("[]")))]
        files = [each for name in names if (each := self._experiment(name))]
        self.searching = [each.path for each in files]
        if entries := search_path.entries(files, overrides):
            self.config_search_path = search_path.extended(entries)
            self.repository = Repository(self.folder_sources, self.config_search_path)

    def _experiment(self, name: str) -> Document | None:
        found = ((each, each.find(f"{EXPERIMENTS}/{name}")) for each in self.folder_sources)
        return next((source.read(path) for source, path in found if path), None)

    def _process_config_searchpath(self, *_: object) -> None:
        """`search` has done it."""

    def is_group_choice(self, override: Override) -> bool:
        is_mapping = (override.text or "").startswith("{")
        group = override.key.partition("@")[0]
        return not is_mapping and "." not in group and self.repository.group_exists(group)

    def load(self, overrides: Sequence[Override]) -> tuple[DictConfig, list[Layer]]:
        """Hydra's node and the layers in order, for overrides that choose options or set Hydra's keys."""
        self.layers = []
        try:
            return self.load_configuration(ROOT, self.arguments(overrides), RunMode.RUN), self.layers
        except MissingConfigException as error:
            raise self._missing(error, overrides) from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise self._refused(error, overrides) from None

    def arguments(self, overrides: Sequence[Override]) -> list[str]:
        """The overrides in Hydra's grammar, then the user's file."""
        has_file = any(isinstance(source, UserFileSource) for source in self.folder_sources)
        file = [f"+{EXPERIMENTS}@_global_={USER_FILE}"] if has_file else []
        return [str(_in_hydras_grammar(each)) for each in overrides] + file

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        path, package = default.config_path or "", default.package or ""
        if path.startswith("hydra/") or package.startswith("hydra"):
            return super()._load_single_config(default, repo)
        loaded = repo.load_config(path)
        assert loaded is not None
        if isinstance(loaded, ReadFile):
            self._check(loaded.document, path)
            self.layers.append(Layer(loaded.document, package, path))
            return self._embed_result_config(loaded, package) if loaded.config else loaded
        data: Any = OmegaConf.to_container(loaded.config)  # From a package on hydra.searchpath.
        self.layers.append(Layer(Document(data), package, path))
        return replace(loaded, config=OmegaConf.create())

    def _check(self, document: Document, config_path: str) -> None:
        if search_path.written_in(document) and document.path not in self.searching:
            fix = "Move it to the file that the command line names, or use --config-dir."
            place = document.places[search_path.KEY]
            raise _error("hydra.searchpath is read before this file is chosen.", fix, place)
        is_empty = all(value in (None, {}, []) for value in document.data.values())
        if is_empty and document.path and config_path.startswith(f"{EXPERIMENTS}/"):
            fix = "Was it saved? It needs a model and a dataset: see the experiments that --help lists."
            raise _error("This experiment file sets nothing.", fix, (str(document.path), 0))

    def _missing(self, error: MissingConfigException, overrides: Sequence[Override]) -> DiagnosticError:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = self.repository.get_group_options(group)
        if not options and "/" in group:
            return self._bad_entry(group.rpartition("/")[2], error, overrides)
        fix = suggest(name, options)
        if group.startswith("hydra/") and name in _EXTRAS:
            fix = f'Install it, in a clone of node-train: pip install ".[{_EXTRAS[name]}]"'
        if group == "device" and (numbered := re.fullmatch(r"cuda:(\d+)", name)):
            fix = f"Write device=cuda device.index={numbered[1]}"
        is_typed = any(each.key == group for each in overrides)
        place = COMMAND_LINE if is_typed else self._place(name, error, overrides)
        return _error(f"There is no {group or 'config'} '{name}'.", fix, place)

    def _refused(self, error: Exception, overrides: Sequence[Override]) -> DiagnosticError:
        """Hydra's message, without its links and its dump of the node."""
        text = re.sub(r"^In '?[^':]+'?: ", "", str(error) or str(error.__cause__))
        if found := _BAD_ENTRY.search(text):
            return self._bad_entry(next(filter(None, found.groups())), error, overrides)
        if (found := re.search(r"override '(hydra\S*)'|full_key: (hydra\S*)", text)) and (
            "not in" in text or "To append" in text
        ):
            key = found[1] or found[2]
            place = COMMAND_LINE if found[1] else self._place(key.rpartition(".")[2], error, overrides)
            fix = "--cfg hydra shows its keys. To add one to a mapping of names, put + before it."
            return _error(f"Hydra has no key '{key}'.", fix, place)
        lines = [line for line in text.splitlines() if line and not line.startswith(("See http", "    "))]
        is_typed = text.startswith(("Error merging override", "Could not delete", "Could not append"))
        place = COMMAND_LINE if is_typed else self._place("defaults", error, overrides)
        return _error(lines[0], " ".join(lines[1:]), place)

    def _bad_entry(self, group: str, error: Exception, overrides: Sequence[Override]) -> DiagnosticError:
        place = self._place(group, error, overrides)
        if not self.repository.group_exists(group):
            groups = self.repository.get_group_options("", ObjectType.GROUP)
            return _error(f"There is no group '{group}'.", suggest(group, groups), place)
        message = f"The `defaults` list cannot choose the {group} this way."
        return _error(message, f"Write `- override /{group}: OPTION`, once.", place)

    def _place(self, word: str, error: Exception, overrides: Sequence[Override]) -> tuple[str, int]:
        """The first line with the word, in the file that Hydra's error names or in one the user chose."""
        blamed = re.findall(r"^In '?([^':]+)", str(error))
        chosen = [f"{EXPERIMENTS}/{USER_FILE}", *(f"{each.key}/{each.text}" for each in overrides)]
        names = [name for name in (*blamed, *chosen) if name != ROOT]
        files = [(path, each) for name in names for each in self.folder_sources if (path := each.find(name))]
        for path, source in files:
            for number, line in enumerate(source.read(path).text.splitlines(), 1):
                if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", line.partition("#")[0]):
                    return str(path), number
        return (str(files[0][0]), 0) if files else COMMAND_LINE


def _error(message: str, fix: str, place: tuple[str, int]) -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_CONFIG, message, fix, file=place[0], line=place[1] or None))


def _in_hydras_grammar(override: Override) -> Override:
    if override.text is None:
        return override
    if override.key not in _FOLDER_KEYS and len(choices(override.text)) > 1 and not override.is_for_hydra:
        raise command_line_error(override.key, f"'{override.text}' is several options.", "Add --multirun.")
    try:
        is_legal = not OverridesParser.create().parse_override(str(override)).is_sweep_override()
    except HydraException:
        is_legal = False
    if is_legal and override.is_for_hydra and override.key not in _FOLDER_KEYS:
        return override
    is_list = is_legal and override.text.startswith("[") and not override.is_for_hydra
    return override if is_list else replace(override, text=quote(unquote(override.text)))
