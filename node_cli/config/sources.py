"""Where config files are found, served to Hydra through our own YAML reader."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from node_cli.config import yaml_text
from node_cli.config.yaml_text import Document
from node_cli.diagnostic import bad_config

ROOT = "config"
EXPERIMENTS = "experiment"
USER_FILE = "_file_"  # The name of FILE.yaml among the experiments.
BUILT_IN = Path(str(resources.files("node_cli.conf"))).resolve()

_PACKAGE_LINE = re.compile(r"(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")


@dataclass
class ReadFile(ConfigResult):
    """Hydra sees a file's `defaults` and `hydra` keys. The rest is merged from the document."""

    document: Document = field(default_factory=lambda: Document({}))


class FolderSource(ConfigSource):
    def __init__(self, provider: str, folder: Path) -> None:
        super().__init__(provider, f"file://{folder}")
        self.folder = folder

    @staticmethod
    def scheme() -> str:
        return "file"

    def find(self, config_path: str) -> Path | None:
        name = config_path.removesuffix(".yaml").removesuffix(".yml")
        if name == ROOT and self.folder != BUILT_IN:
            return None
        paths = (self.folder / f"{name}{suffix}" for suffix in (".yaml", ".yml"))
        return next((path for path in paths if path.is_file()), None)

    def read(self, path: Path) -> Document:
        return yaml_text.read(path)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.find(config_path)
        assert path is not None
        document = self.read(path)
        header = _PACKAGE_LINE.match(document.text)
        is_experiment = config_path.startswith(f"{EXPERIMENTS}/")
        package = header[1] if header else "_global_" if is_experiment else None
        for_hydra = document.data
        if not config_path.startswith("hydra/") and not (package or "").startswith("hydra"):
            for_hydra = {key: value for key, value in for_hydra.items() if key in ("defaults", "hydra")}
        config = OmegaConf.create({key: value for key, value in for_hydra.items() if value is not None})
        return ReadFile(self.provider, self.full_path(), config, {"package": package}, document=document)

    def available(self) -> bool:
        return self.folder.is_dir()

    def is_group(self, config_path: str) -> bool:
        return (self.folder / config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = [path for path in (self.folder / config_path).iterdir() if path.name[0] not in "._"]
        groups = [path.name for path in paths if path.is_dir()]
        options = [path.stem for path in paths if path.suffix in (".yaml", ".yml")]
        chosen = {ObjectType.GROUP: groups, ObjectType.CONFIG: options}
        return sorted(chosen[results_filter] if results_filter else groups + options)


class UserFileSource(FolderSource):
    """FILE.yaml as an experiment, with the files beside it for its `defaults` list to name."""

    def __init__(self, file: Path) -> None:
        super().__init__("FILE.yaml", file.parent)
        self.file = file

    def find(self, config_path: str) -> Path | None:
        group, _, name = config_path.partition("/")
        if group != EXPERIMENTS:
            return None
        if name == USER_FILE:
            return self.file
        sibling = super().find(f"./{name}")
        return None if sibling == self.file else sibling

    def is_group(self, config_path: str) -> bool:
        return False


class MappingSource(UserFileSource):
    """A mapping from Python, as if it were a file in the working directory. Its keys have no lines."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        super().__init__(Path.cwd() / "<mapping>")
        self.data = _as_plain(mapping, "")

    def read(self, path: Path) -> Document:
        return Document(copy.deepcopy(self.data)) if path == self.file else super().read(path)


def _as_plain(value: Any, key: str) -> Any:
    """As a YAML file would give it."""
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _as_plain(item, yaml_text.join(key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain(item, yaml_text.join(key, index)) for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    message = f"'{key}' holds a {type(value).__name__}, which the run's config file could not keep."
    fix = "Give numbers, text, paths, lists and mappings. Name a class as text, or a table by its file."
    raise bad_config(key, message, fix)


class Repository(ConfigRepository):
    """Our sources first. They are not registered with Hydra, whose state belongs to the caller."""

    def __init__(self, folder_sources: Sequence[FolderSource], search_path: ConfigSearchPath) -> None:
        self.folder_sources = list(folder_sources)
        Plugins.instance()  # Registers Hydra's own kinds of source.
        super().__init__(search_path)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Repository":
        return copy.copy(self)  # Hydra copies it to replace `sources`; the sources themselves never change.

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [*self.folder_sources, *map(_with_our_reader, self.sources)]


def config_sources(file: Path | None, folders: Sequence[Path] = ()) -> list[FolderSource]:
    """In the order of search: FILE.yaml, --config-dir, the user's conf/, the built-in files."""
    user = [folder.resolve() for folder in (*folders, Path("conf")) if folder.is_dir()]
    sources = [FolderSource("user", folder) for folder in user if folder != BUILT_IN]
    return [*([UserFileSource(file)] if file else []), *sources, FolderSource("main", BUILT_IN)]


def _with_our_reader(source: Any) -> Any:
    is_folder = source.scheme() == "file"
    return FolderSource(source.provider, Path(source.path).resolve()) if is_folder else source
