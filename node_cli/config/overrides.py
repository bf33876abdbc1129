"""Command-line overrides. Hydra's forms, but paths, expressions and any alphabet need no quotes."""

import re
from dataclasses import dataclass
from typing import Any, get_args

from node_cli.config import hints
from node_cli.config.yaml_text import key_of, scalar
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError

COMMAND_LINE = ("command line", 0)  # The place of a key that no file set.

_FORM = re.compile(r"(?P<prefix>\+\+|\+|~|)(?P<key>[^=+~][^=]*)(?:=(?P<text>.*))?", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)


@dataclass(frozen=True)
class Override:
    prefix: str  # One of +, ++, ~, or empty.
    key: str
    text: str | None

    @classmethod
    def parse(cls, argument: str) -> "Override":
        form = _FORM.fullmatch(argument)
        if not form or (form["text"] is None and form["prefix"] != "~"):
            fix = "Write key=value with no space around =, and quote the whole argument if it holds spaces."
            raise command_line_error(None, f"'{argument}' is not an override.", fix)
        if form["text"] == "":  # Most often a shell variable that was not set.
            fix = f"Give one, or write {form['key']}=null for none."
            raise command_line_error(form["key"], f"'{argument}' has no value.", fix)
        return cls(form["prefix"], form["key"].strip(), form["text"])

    @property
    def parts(self) -> list[str]:
        return re.sub(r"\[([0-9]+)\]", r".\1", self.key).split(".")

    @property
    def is_for_hydra(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def __str__(self) -> str:
        return self.prefix + self.key + ("" if self.text is None else f"={self.text}")


def command_line_error(key: str | None, message: str, fix: str = "") -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.BAD_CONFIG, message, fix, file=COMMAND_LINE[0], key=key))


def split(text: str, separator: str = ",") -> list[str]:
    """Split at the separators that are outside every bracket and quote, and not after a backslash."""
    pieces, depth, start, index = [], 0, 0, 0
    while index < len(text):
        character = text[index]
        opens_value = text[:index].rstrip()[-1:] in ("", *",:[{(")
        if opens_value and (quoted := _QUOTED.match(text, index)):
            index = quoted.end() - 1
        elif character == "\\":
            index += 1
        elif character == separator and depth == 0:
            pieces.append(text[start:index])
            start = index + 1
        else:
            depth += (character in "([{") - (character in ")]}")
        index += 1
    return [*pieces, text[start:]]


def choices(text: str) -> list[str]:
    """The values of `a,b,c`. A comma with nothing on one side is text, as in `dataset.decimal=,`."""
    pieces = [piece.strip() for piece in split(text)]
    return pieces if all(pieces) else [text]


def unquote(text: str) -> str:
    """Remove Hydra's quotes and backslash escapes, which are optional here."""
    if _QUOTED.fullmatch(text):
        escaped = re.compile(rf"(\\+)({text[0]}|$)")
        return escaped.sub(lambda found: "\\" * (len(found[1]) // 2) + found[2], text[1:-1])
    return re.sub(r"\\([()\[\]{}:=, ])", r"\1", text)


def quote(text: str) -> str:
    """Text as one value of Hydra's grammar."""
    return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + "\\'" * len(found[2]), text) + "'"


def _takes_text(hint: Any) -> bool:
    items = hints.member(hint, list)
    return str in hints.members(hint) or bool(items and _takes_text(get_args(items)[0]))


def read_value(text: str, hint: Any, key: str) -> Any:
    """Parse the text for a key of this type: `2024` is a number for a seed, but text for a path."""
    if text.isspace():
        return text
    text = text.strip()
    if _QUOTED.fullmatch(text):
        return unquote(text)
    items = hints.member(hint, list)
    if text[:1] + text[-1:] == "[]" and (items or not _takes_text(hint)):
        return [read_value(piece, get_args(items)[0] if items else Any, key) for piece in _inside(text, key)]
    if text[:1] + text[-1:] == "{}":
        return dict(_read_entry(piece, key) for piece in _inside(text, key))
    value = scalar(text)
    is_position = type(value) is int and not _takes_only_text(hint)
    is_number = is_position or (type(value) in (int, float) and float in hints.members(hint))
    if isinstance(value, str) or (_takes_text(hint) and value is not None and not is_number):
        return unquote(text)
    return value


def _takes_only_text(hint: Any) -> bool:
    items = hints.member(hint, list)
    return int not in hints.members(hint) and (not items or _takes_only_text(get_args(items)[0]))


def _inside(text: str, key: str) -> list[str]:
    *pieces, last = (piece.strip() for piece in split(text[1:-1]))
    if not all(pieces):
        raise command_line_error(key, f"'{text}' has an empty item.", "Remove the extra comma.")
    return [*pieces, last] if last else pieces


def _read_entry(text: str, key: str) -> tuple[str | int, Any]:
    name, *rest = split(text, ":")
    if not rest:
        raise command_line_error(key, f"'{text.strip()}' has no value.", "Write {name: value, name: value}.")
    name = name.strip()
    return unquote(name) if _QUOTED.fullmatch(name) else key_of(name), read_value(":".join(rest), Any, key)
