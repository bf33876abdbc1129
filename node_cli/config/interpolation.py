"""`${...}` in values, resolved by OmegaConf."""

import re
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from node_cli.config.tree import Tree, leaves
from node_cli.config.yaml_text import join
from node_cli.diagnostic import DiagnosticError, bad_config, closest_match, suggest


def check_filled(tree: Tree) -> None:
    for key, value in leaves(tree.data):
        if value == "???":
            raise bad_config(key, f"'{key}' needs a value.", f"Add {key}=... to the command.")


def interpolate(tree: Tree, root: DictConfig) -> None:
    """Resolve the tree in place. `root` has Hydra's node, and gains the tree's keys."""
    if any(_is_interpolation(value) for _, value in leaves(tree.data)):
        attach(tree.data, root)
        _resolve(tree.data, root, "", root)


def attach(data: dict[str, Any], root: DictConfig) -> None:
    try:
        with open_dict(root):
            for name, value in data.items():
                root[name] = value
    except OmegaConfBaseException as error:
        raise _failed(re.sub(r"\[(\d+)\]", r".\1", str(error.full_key)), error, root) from None


def select(root: DictConfig, key: str) -> Any:
    try:
        return OmegaConf.select(root, key, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise _failed(key, error, root) from None


def escaped(value: Any) -> Any:
    """Plain data in which `${` is text to OmegaConf."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _resolve(data: Any, node: Any, key: str, root: DictConfig) -> None:
    for name, value in list(data.items() if isinstance(data, dict) else enumerate(data)):
        if isinstance(value, dict | list):
            _resolve(value, node[name], join(key, name), root)
        elif _is_interpolation(value):
            try:
                found = node[name]
                data[name] = (
                    OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
                )
            except OmegaConfBaseException as error:
                raise _failed(join(key, name), error, root) from None


def _failed(key: str, error: Exception, root: DictConfig) -> DiagnosticError:
    reason = str(error).splitlines()[0].rstrip(".")
    if not (absent := re.search(r"Interpolation key '(.*)' not found", reason)):
        return bad_config(key, f"This ${{...}} cannot be resolved: {reason}.", "Write ${section.key}.")
    known = [each for each, _ in leaves(OmegaConf.to_container(root)) if not each.startswith("hydra.")]
    fix = suggest(absent[1], known) if closest_match(absent[1], known) else "--cfg job shows the keys."
    return bad_config(key, f"${{{absent[1]}}} is not a key of the config.", fix)
