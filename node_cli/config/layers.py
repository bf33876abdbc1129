"""Merging the chosen files, so that choosing another option does not inherit keys meant for the old one."""

from collections.abc import Mapping, Sequence
from typing import Any

from node_cli.config import hints
from node_cli.config.loader import Layer
from node_cli.config.overrides import COMMAND_LINE
from node_cli.config.schema import Config
from node_cli.config.sources import BUILT_IN
from node_cli.config.tree import Tree
from node_cli.config.yaml_text import Places, join

GROUPS = {name: hint for name, hint in hints.field_hints(Config).items() if (BUILT_IN / name).is_dir()}


def merge_layers(layers: Sequence[Layer], options: Mapping[str, Any], typed: Sequence[str]) -> Tree:
    """`options` has each group's final option, and `typed` the groups chosen on the command line."""
    tree = Tree()
    option_trees = {group: _option(group, options.get(group), layers) for group in GROUPS}
    for group, option in option_trees.items():
        tree.merge(option.data, option.places)
        if group in typed:
            tree.places[group] = tree.places[join(group, _tag(group))] = COMMAND_LINE
    others = [layer for layer in layers if not _is_option(layer)]
    written_for: dict[
        str, str
    ] = {}  # Group -> the option that the files so far chose, which their keys were written for.
    for index, layer in enumerate(others):
        data, places = _embedded(layer)
        written_for |= layer.choices()
        chosen_later = {*typed, *(group for later in others[index + 1 :] for group in later.choices())}
        for group in GROUPS:
            keys = data.get(group)
            if not isinstance(keys, dict):
                continue
            if _tag(group) in keys:
                written_for[group] = str(keys[_tag(group)])
            if group in chosen_later and written_for.get(group) != options.get(group):
                data[group] = _surviving_keys(
                    group, keys, written_for.get(group), option_trees[group].data[group]
                )
            elif hints.KIND in keys and hints.kinds(GROUPS[group]):
                tree.discard(group)  # A file that states the kind describes the whole model or dataset.
        tree.merge(data, places)
    return tree


def _tag(group: str) -> str:
    return hints.KIND if hints.kinds(GROUPS[group]) else "name"


def _is_option(layer: Layer) -> bool:
    return layer.package in GROUPS and layer.config_path.startswith(f"{layer.package}/")


def _option(group: str, name: Any, layers: Sequence[Layer]) -> Tree:
    """The keys of a group's option. A user's file named as a built-in option gets its `name` or `kind`."""
    tree, tag = Tree({group: {}}), _tag(group)
    for layer in layers:
        if _is_option(layer) and layer.package == group:
            tree.merge(*_embedded(layer))
            if (path := layer.document.path) and not path.is_relative_to(BUILT_IN):
                tree.places[group] = (str(path), 1)
            elif tag != hints.KIND or name in hints.kinds(GROUPS[group]):
                tree.places.clear()  # Findings should not point into a built-in file.
    if (BUILT_IN / group / f"{name}.yaml").is_file():
        is_simulated = group == "dataset" and name not in hints.kinds(GROUPS[group])
        tree.data[group].setdefault(tag, "simulated" if is_simulated else name)
    return tree


def _embedded(layer: Layer) -> tuple[dict[Any, Any], Places]:
    hydra_keys = ("defaults",) if layer.package else ("defaults", "hydra")
    data = {key: value for key, value in layer.document.data.items() if key not in hydra_keys}
    for name in reversed(layer.package.split(".") if layer.package else []):
        data = {name: data}
    places = layer.document.places.items()
    return data, {join(layer.package, key): place for key, place in places}


def _surviving_keys(
    group: str, keys: dict[Any, Any], old: str | None, option: dict[str, Any]
) -> dict[Any, Any]:
    """The keys, written for option `old` (None: the default), that still apply under the new `option`."""
    kinds = hints.kinds(GROUPS[group])
    if not kinds:
        return {name: value for name, value in keys.items() if name not in option}
    new_hints = hints.field_hints(hints.schema_of(GROUPS[group], option, group))
    if old is None:
        default = hints.field_hints(type(getattr(Config(), group)))
        takes_any_key = hints.takes_any_key(group, option)
        return {k: v for k, v in keys.items() if takes_any_key or k in new_hints or k not in default}
    old_hints = hints.field_hints(kinds[old]) if old in kinds and old != option[hints.KIND] else {}
    shared = {name for name, hint in old_hints.items() if new_hints.get(name) == hint} - {hints.KIND}
    return {name: value for name, value in keys.items() if name in shared}
