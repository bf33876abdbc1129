"""Numbers and users' text as C99 source."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np

_LONGEST_LITERAL = 4095  # The most that C99 requires a compiler to take in one string.


def number(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    return repr(value) if math.isfinite(value) else f"{'-' * (value < 0)}INFINITY"


def string(text: str) -> str:
    """Safe in a comment as well: no quote, backslash, trigraph or comment mark survives as itself."""
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?*' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(plain)}"'


def text_array(declaration: str, text: str) -> str:
    data = text.encode()
    if len(data) <= _LONGEST_LITERAL:
        return f"{declaration}[] = {string(text)};\n"
    return items(declaration, [*(f"'\\{byte:03o}'" for byte in data), "0"])


def numbers(values: Any) -> str:
    texts = ", ".join(map(number, np.ravel(values).tolist()))
    return textwrap.fill(texts, 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def array(declaration: str, values: Any) -> str:
    """C has no empty array, so one that has no values holds a zero."""
    return f"{declaration}[] = {{\n{numbers(values if np.size(values) else 0)}\n}};\n"


def items(declaration: str, texts: Iterable[str], empty: str = "0") -> str:
    lines = "".join(f"    {text},\n" for text in [*texts] or [empty])
    return f"{declaration}[] = {{\n{lines}}};\n"


def structure(declaration: str, fields: dict[str, Any]) -> str:
    """A value is a number, C source, or the fields of a nested structure."""
    lines = "".join(f"    {_designated(name, value)},\n" for name, value in fields.items())
    return f"{declaration} = {{\n{lines}}};\n"


def _designated(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return f".{name} = {{{', '.join(_designated(*field) for field in value.items())}}}"
    return f".{name} = {value if isinstance(value, str) else number(value)}"


def header(guard: str, comment: str, constants: dict[str, float], rest: str = "") -> str:
    defines = "".join(f"#define {name} {number(value)}\n" for name, value in constants.items())
    return f"/* {comment} */\n#ifndef {guard}\n#define {guard}\n\n{defines}{rest}\n#endif\n"
