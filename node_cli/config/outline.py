"""The keys and values that an override could name, for a config that may be unfinished or wrong."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from omegaconf import OmegaConf

from node_cli.config import hints
from node_cli.config.build import DTYPES, ENGINES
from node_cli.config.compose import find_file, sort_overrides
from node_cli.config.layers import merge_layers
from node_cli.config.loader import Loader, hydra_state
from node_cli.config.schema import Config
from node_cli.config.sources import EXPERIMENTS, config_sources
from node_cli.config.tree import PATH_KEYS
from node_cli.config.yaml_text import join
from node_cli.diagnostic import DiagnosticError

_FOLDER_KEYS = ("resume", "train.init_from", "hydra.run.dir", "hydra.sweep.dir")
_CHOICES = {"dtype": DTYPES, "engine": ENGINES}


class Outline:
    def __init__(self, file: str | None, overrides: Sequence[str], conf: Sequence[Path]) -> None:
        single = [each for each in overrides if "," not in each or "[" in each or "{" in each]
        with hydra_state():
            for attempt in ((file, single), (file, []), (None, [])):
                with suppress(DiagnosticError):
                    self._compose(*attempt, conf)
                    break

    def _compose(self, file: str | None, overrides: Sequence[str], conf: Sequence[Path]) -> None:
        loader = Loader(config_sources(find_file(file), conf))
        for_hydra, values = sort_overrides(loader, overrides)
        root, layers = loader.load(for_hydra)
        tree = merge_layers(layers, dict(root.hydra.runtime.choices), [each.key for each in for_hydra])
        for value in values:
            with suppress(DiagnosticError):
                tree.apply([value])
        with suppress(DiagnosticError):
            tree.fill_defaults()
        self.repository = loader.repository
        self.data = {**tree.data, "hydra": OmegaConf.to_container(root.hydra)}

    def keys(self, start: str) -> Iterator[str]:
        """Those in the section that `start` has reached. Each ends with the = or the . that would follow."""
        group = start.rpartition("/")[0]
        if "." not in start and self.repository.group_exists(group):
            for name in self.repository.get_group_options(group, ObjectType.GROUP):
                path = f"{group}/{name}".lstrip("/")
                if path != EXPERIMENTS:
                    yield (
                        f"{path}="
                        if self.repository.get_group_options(path) and path != "hydra"
                        else f"{path}/"
                    )
        section = start.rpartition(".")[0]
        for name in self._names(section):
            key = join(section, name)
            yield f"{key}." if self._names(key) and isinstance(self._at(key)[0], dict) else f"{key}="

    def values(self, key: str) -> Sequence[str]:
        if "." not in key and self.repository.group_exists(key):
            return self.repository.get_group_options(key)
        is_switch = bool in hints.members(self._at(key)[1]) or isinstance(self._at(key)[0], bool)
        return ("true", "false") if is_switch else _CHOICES.get(key, ())

    def files(self, key: str) -> tuple[str, ...] | None:
        """The endings of the files that a key may name beside folders, or None if it takes no path."""
        return () if key in _FOLDER_KEYS else ("",) if key in PATH_KEYS else None

    def _names(self, key: str) -> list[str]:
        node, hint = self._at(key)
        names = [*map(str, node)] if isinstance(node, dict) else []
        with suppress(DiagnosticError):
            if key == hints.TEST_RECORD and hint is not Any:
                names += hints.test_record_hints()
            elif dataclasses.is_dataclass(schema := hints.schema_of(hint, node, key)):
                names += hints.field_hints(schema)
        return [name for name in names if name != hints.KIND]

    def _at(self, key: str) -> tuple[Any, Any]:
        """Its value and its type, as far as they are known."""
        node: Any = self.data
        hint: Any = Config
        reached = ""
        for part in key.split(".") if key else ():
            try:
                hint = hints.child_hint(hint, node, part, reached)
            except DiagnosticError:
                hint = Any
            items = (
                dict(enumerate(node)) if isinstance(node, list) else node if isinstance(node, dict) else {}
            )
            node = next((value for name, value in items.items() if str(name) == part), None)
            reached = join(reached, part)
        return node, hint
