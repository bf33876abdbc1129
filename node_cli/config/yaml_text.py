"""A YAML reader in which `NO` is text and `1e-4` a number, and which records each key's line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError

Places = dict[str, tuple[str, int]]  # Dotted key -> file and line.

_KEYWORDS = {
    spelling: value
    for word, value in {"true": True, "false": False, "null": None, "~": None, "": None}.items()
    for spelling in (word, word.title(), word.upper())
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_POSITION = re.compile(r"0|[1-9][0-9]*")
_CORE = "tag:yaml.org,2002:"
_UNQUOTED = _CORE + "unquoted"
_TYPED = {_UNQUOTED, *(_CORE + name for name in ("int", "float", "bool", "null"))}
_QUOTE_IT = 'Inside [...] or {...}, an expression with , [ or ${ needs quotes, as in ["max(a, b)"].'


@dataclass
class Document:
    data: dict[Any, Any]
    places: Places = field(default_factory=dict)
    path: Path | None = None
    text: str = ""


def scalar(text: str) -> Any:
    """The value of unquoted text. Unlike YAML 1.1, `NO` and `1:30` are text and `010` is ten."""
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


def key_of(text: str) -> str | int:
    """An unquoted key is a name, or a column's position."""
    return int(text) if _POSITION.fullmatch(text) else text


def join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def read(path: Path) -> Document:
    text = _read_text(path)
    reader = _Reader(path)
    try:
        root = yaml.compose(text, Loader=_Loader)
        data = None if root is None else reader.value(root, "")
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _error(path, line, "This line holds a control character.", "Remove it.") from None
    except RecursionError:
        raise _error(path, None, "An alias refers to itself.", "Write the value out.") from None
    if not isinstance(data, dict | None):
        raise _error(path, 1, "This is not a config file.", "It should hold `key: value` lines.")
    return Document(data or {}, reader.places, path, text)


def dump(data: Any) -> str:
    """Text that `read`, and any other YAML reader, turns back into the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise _error(path, None, f"This file cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise _error(path, line, "This file is not UTF-8 text.", "Save it as UTF-8.") from None


def _error(path: Path, line: int | None, message: str, fix: str = "") -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_CONFIG, message, fix, file=str(path), line=line))


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> DiagnosticError:
    problem, context, mark = error.problem or "", error.context or "", error.problem_mark
    if "flow" in context and re.search(r"got '[\[{?]'", problem):
        fix = _QUOTE_IT
    elif "flow" in context or "quoted scalar" in context:
        fix, mark = "Close the bracket or quote that opens on this line.", error.context_mark
    elif "'\\t'" in problem:
        fix = "Indent with spaces, not tabs."
    elif "simple key" in context:
        fix, mark = "Write `key: value`, with a space after the colon.", error.context_mark
    else:
        fix = "Check the indentation and the colons; quote a value that starts with a symbol or holds ': '."
    return _error(path, mark.line + 1 if mark else None, f"This is not valid YAML: {problem}.", fix)


class _Loader(yaml.BaseLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode:
            return _UNQUOTED if implicit[0] else _CORE + "str"
        return _CORE + ("seq" if kind is yaml.SequenceNode else "map")


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.places: Places = {}

    def value(self, node: yaml.Node, key: str) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {name: self._child(at, item, join(key, name)) for name, at, item in self._entries(node)}
        if isinstance(node, yaml.SequenceNode):
            self._check_brackets(node, node.value)
            return [self._child(item, item, join(key, index)) for index, item in enumerate(node.value)]
        if node.tag in _TYPED:
            return scalar(node.value)
        if node.tag != _CORE + "str":
            raise self._error(node, f"YAML reads '{node.tag}' as a tag.", "Put the value in quotes.")
        return node.value

    def _child(self, at: yaml.Node, node: yaml.Node, key: str) -> Any:
        self.places[key] = (str(self.path), at.start_mark.line + 1)
        return self.value(node, key)

    def _entries(self, node: yaml.MappingNode) -> Iterator[tuple[str | int, yaml.Node, yaml.Node]]:
        self._check_brackets(node, [part for pair in node.value for part in pair])
        lines: dict[str, int] = {}
        for at, item in node.value:
            self._check_key(at, item, lines)
            lines[at.value] = at.start_mark.line + 1
        for at, item in node.value:
            if at.value == "<<" and at.tag == _UNQUOTED:
                yield from (entry for entry in self._merged(item) if str(entry[0]) not in lines)
            else:
                yield (key_of(at.value) if at.tag == _UNQUOTED else at.value), at, item

    def _merged(self, node: yaml.Node) -> Iterator[tuple[str | int, yaml.Node, yaml.Node]]:
        for source in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(source, yaml.MappingNode):
                raise self._error(node, "`<<` merges mappings only.", "Give it an alias of a mapping.")
            yield from self._entries(source)

    def _check_key(self, at: yaml.Node, item: yaml.Node, lines: dict[str, int]) -> None:
        if not isinstance(at, yaml.ScalarNode):
            raise self._error(at, "A key must be a name, not a list or a mapping.", _QUOTE_IT)
        if at.value in lines:
            message = f"'{at.value}' is given twice; the first is on line {lines[at.value]}."
            raise self._error(at, message, "Keep one of them, or join the two.")
        if at.tag == _UNQUOTED and ":" in at.value and item.tag == _UNQUOTED and not item.value:
            raise self._error(at, f"'{at.value}' is read as one name.", "Put a space after the colon.")

    def _check_brackets(self, node: yaml.CollectionNode, parts: list[yaml.Node]) -> None:
        """`[max(a, b)]` is valid YAML, for the two items `max(a` and `b)`."""
        for part in parts if node.flow_style else []:
            if part.tag == _UNQUOTED and part.value.count("(") > part.value.count(")"):
                message = f"'{part.value}' has an open parenthesis: YAML ends a value at a comma."
                raise self._error(part, message, _QUOTE_IT)

    def _error(self, node: yaml.Node, message: str, fix: str) -> DiagnosticError:
        return _error(self.path, node.start_mark.line + 1, message, fix)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar(_CORE + "str", text, None if scalar(text) is text else "'")

    def represent_items(self, items: list[Any]) -> yaml.Node:
        numbers = all(isinstance(item, int | float) for item in items)
        return self.represent_sequence(_CORE + "seq", items, flow_style=numbers)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)
