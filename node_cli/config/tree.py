"""The config while it is being composed: plain data, and the place where each key was written."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from node_cli.config import hints
from node_cli.config.overrides import COMMAND_LINE, Override, choices, command_line_error, read_value
from node_cli.config.schema import Config
from node_cli.config.yaml_text import Places, join, key_of
from node_cli.diagnostic import DiagnosticError, bad_config, suggest

PATH_KEYS = ("dataset.path", "dataset.test", "dataset.test.path", "train.init_from", "resume")

# Sections that declare names for expressions. A name that an override adds here, and that nothing uses, is
# reported as misspelt.
_DECLARATIONS = {"states", "parameters", "networks", "define", "equations", "inputs", "each", "uniform"}


@dataclass
class Tree:
    data: dict[str, Any] = field(default_factory=dict)
    places: Places = field(default_factory=dict)

    def merge(self, data: dict[Any, Any], places: Places) -> None:
        """Mappings merge, and anything else replaces."""
        self._merge(self.data, data, places, "")

    def discard(self, section: str) -> None:
        self._forget(section, self.data.pop(section, None))

    def fill_defaults(self) -> None:
        """So that overrides and interpolations can reach keys that no file sets."""
        _fill(Config, self.data, "")

    def apply(self, overrides: Sequence[Override]) -> None:
        declared = self._declared()
        for override in overrides:
            try:
                self._apply(override)
            except DiagnosticError as error:
                raise type(error)(replace(error.diagnostic, file=COMMAND_LINE[0])) from None
        added = [each.parts for each in overrides if each.prefix.startswith("+")]
        for key, names in self._declared().items():
            for name in names:
                if name not in declared.get(key, []) and not _covers(added, [*key.split("."), name]):
                    self._check_mentioned(key, name, declared.get(key, []))

    def locate(self, error: DiagnosticError) -> DiagnosticError:
        """The same error, with the file and line of its key or of the key's nearest parent."""
        finding = error.diagnostic
        key = finding.key if finding.file is None else None
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        if not key:
            return error
        file, line = self.places[key]
        return type(error)(replace(finding, file=file, line=line or None))

    def _merge(self, target: dict[Any, Any], data: dict[Any, Any], places: Places, key: str) -> None:
        for name, value in data.items():
            child = join(key, name)
            if isinstance(value, dict):
                self._merge(self._mapping_at(target, name, child), value, places, child)
                self.places.update({child: places[child]} if child in places else {})
            elif value is not None or key or not isinstance(target.get(name), dict):
                self._forget(child, target.get(name))
                target[name] = hints.plain(value)
                self.places.update({each: places[each] for each in _keys(value, child) if each in places})

    def _mapping_at(self, parent: Any, name: Any, key: str) -> Any:
        old = parent[name] if isinstance(parent, list) else parent.get(name)
        if key == hints.TEST_RECORD and isinstance(old, str):  # A path is short for {path: ...}.
            parent[name] = {"path": old}
            self.places[f"{key}.path"] = self.places.get(key, COMMAND_LINE)
        elif not isinstance(old, dict):
            parent[name] = {}
            self._forget(key, old)
        return parent[name]

    def _forget(self, key: str, old: Any) -> None:
        for each in _keys(old, key):
            self.places.pop(each, None)

    def _apply(self, override: Override) -> None:
        parent, name, hint, key = self._walk(override)
        if override.prefix == "~":
            self._delete(parent, name, key)
            return
        text = override.text or ""
        _refuse_sweep(text, hint, key)
        value = read_value(text, hint, key)
        if isinstance(value, dict):
            typed = {each: COMMAND_LINE for each, _ in leaves(value, key)}
            self._merge(self._mapping_at(parent, name, key), value, typed, key)
        else:
            self._forget(key, parent[name] if isinstance(parent, list) else parent.get(name))
            parent[name] = value
        self.places[key] = COMMAND_LINE

    def _walk(self, override: Override) -> tuple[Any, Any, Any, str]:
        """The container of the override's key, the key's name in it, its type and its dotted form."""
        node: Any = self.data
        hint: Any = Config
        key, parts = "", override.parts
        for depth, part in enumerate(parts, 1):
            name = _name_in(node, part, key)
            hint, key = hints.child_hint(hint, node, name, key), join(key, part)
            if depth == len(parts):
                break
            old = node[name] if isinstance(node, list) else node.get(name)
            if hints.member(hint, list) and not isinstance(old, list):
                old = node[name] = [] if old is None else [old]
            node = old if isinstance(old, list) else self._mapping_at(node, name, key)
            self.places.setdefault(key, COMMAND_LINE)
        if depth == 2 and name == hints.KIND and hints.kinds(hints.field_hints(Config)[parts[0]]):
            raise bad_config(key, "The kind follows from the option.", f"Write {parts[0]}={override.text}.")
        return node, name, hint, key

    def _delete(self, parent: Any, name: Any, key: str) -> None:
        if isinstance(parent, dict) and name not in parent:
            raise hints.unknown_key(
                key, f"There is no '{key}' to delete.", suggest(str(name), map(str, parent))
            )
        self._forget(key, parent.pop(name))

    def _declared(self) -> dict[str, list[str]]:
        return {
            f"{group}.{section}": [str(name) for name in names]
            for group in ("model", "dataset")
            if isinstance(sections := self.data.get(group), dict) and not hints.takes_any_key(group, sections)
            for section, names in sections.items()
            if section in _DECLARATIONS and isinstance(names, dict)
        }

    def _check_mentioned(self, section: str, name: str, known: list[str]) -> None:
        key = join(section, name)
        word = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)")
        # A model does not see the dataset's own parameters, nor the other way round.
        out_of_scope = {"model.parameters": "dataset.", "dataset.parameters": "model."}.get(
            section, key + "."
        )
        for other, value in leaves(self.data):
            is_visible = not _within(other, key) and not other.startswith((out_of_scope, *PATH_KEYS))
            if f"${{{key}}}" in str(value) or (
                is_visible and word.search(f"{other.split('.')[2:3]} {value}")
            ):
                return
        nearest = suggest(name, known) if known else "Use it in an expression."
        fix = f"{nearest} To add it anyway, put + before the key."
        raise hints.unknown_key(key, f"'{name}' is not in {section}, and no expression uses it.", fix)


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves(value, join(key, name))
    else:
        yield key, node


def _keys(node: Any, key: str) -> Iterator[str]:
    """This key, and all that are under it."""
    yield key
    if isinstance(node, dict | list):
        for name, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _keys(value, join(key, name))


def _within(key: str, parent: str) -> bool:
    return key == parent or key.startswith(parent + ".")


def _covers(paths: list[list[str]], path: list[str]) -> bool:
    return any(all(a == b for a, b in zip(each, path, strict=False)) for each in paths)


def _name_in(node: Any, part: str, key: str) -> Any:
    if isinstance(node, dict):
        return part if part in node else key_of(part)
    if part.isdecimal() and int(part) < len(node):
        return int(part)
    fix = f"Count its items from 0, or set it whole: {key}=[...]."
    raise hints.unknown_key(join(key, part), f"'{key}' is a list of {len(node)}, with no item '{part}'.", fix)


def _refuse_sweep(text: str, hint: Any, key: str) -> None:
    """Refuse `a,b` without --multirun. Only a path or a column's name can hold a bare comma."""
    items = hints.member(hint, list)
    is_column = {str, int} <= set(hints.members(hint))
    if len(choices(text)) > 1 and key not in PATH_KEYS and not is_column:
        fix = f"To try each, add --multirun{f'; for a list, write {key}=[{text}]' if items else ''}."
        raise command_line_error(key, f"'{text}' is several values.", fix)


def _fill(hint: Any, node: Any, key: str) -> None:
    if isinstance(node, list) and (items := hints.member(hint, list)):
        for index, item in enumerate(node):
            _fill(get_args(items)[0], item, join(key, index))
    elif isinstance(node, dict) and (hints.member(hint, dict) or hints.schema_of(hint, node, key)):
        schema = hints.schema_of(hint, node, key)
        for name, default in (hints.defaults(schema) if schema else {}).items():
            if name not in node or (node[name] is None and isinstance(default, dict)):
                node[name] = default
        for name, value in node.items():
            _fill(hints.child_hint(hint, node, name, key), value, join(key, name))
