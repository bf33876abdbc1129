"""Arrays among flat names: an element is called `u[3]` or `u[3,4]`, or in a table perhaps `u3`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from node_cli.expressions.shapes import Shape

LARGE = 13  # An array of this many elements is shown whole, and a smaller one element by element.
_LARGE_IF_NUMBERED = 25  # Fewer names such as x1 and x2 are more often species than points of a grid.
_INDEX = "(?:0|[1-9][0-9]{0,8})"
_BRACKETED = re.compile(rf"(.+)\[({_INDEX}(?:,{_INDEX})*)\]")
_NUMBERED = re.compile(r"(.*[^0-9])([0-9]{1,9})")


@dataclass(frozen=True)
class Array:
    name: str
    shape: Shape
    elements: tuple[str, ...]  # Their flat names, by rows.
    first: int = 0  # The first element's number, as in u1 to u128.


def shape_text(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "one number"


def _indexed(names: Iterable[str]) -> dict[tuple[str, int], dict[Shape, str]]:
    """By stem and number of axes, which is 0 for names such as u3."""
    groups: dict[tuple[str, int], dict[Shape, str]] = {}
    for name in names:
        if match := _BRACKETED.fullmatch(name):
            index = tuple(map(int, match[2].split(",")))
            groups.setdefault((match[1], len(index)), {})[index] = name
        elif match := _NUMBERED.fullmatch(name):
            groups.setdefault((match[1], 0), {})[int(match[2]),] = name
    return groups


def find_arrays(names: Iterable[str], least: int = 1) -> list[Array]:
    """The arrays of `least` elements or more that are among the names in full."""
    arrays = []
    for (stem, axes), elements in _indexed(names).items():
        first = 0 if axes else min(elements)[0]
        shape = tuple(max(along) + 1 - first for along in zip(*elements, strict=True))
        if least <= len(elements) == math.prod(shape) and first <= 1:
            in_order = tuple(elements[index] for index in sorted(elements))
            arrays.append(Array(stem if axes else stem.rstrip("_. ") or stem, shape, in_order, first))
    return arrays


def large_arrays(names: Iterable[str]) -> list[Array]:
    arrays = find_arrays(names, LARGE)
    return [
        each for each in arrays if each.elements[0][-1] == "]" or len(each.elements) >= _LARGE_IF_NUMBERED
    ]


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """The names in order, each under itself, but a large array's under one such as `u[...]` or `u...`.

    The array need not be whole.
    """
    names = list(dict.fromkeys(names))
    titles = {
        name: f"{stem}[...]" if axes else f"{stem}..."
        for (stem, axes), elements in _indexed(names).items()
        if len(elements) >= (LARGE if axes else _LARGE_IF_NUMBERED)
        for name in elements.values()
    }
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(titles.get(name, name), []).append(name)
    return found


def abridged(names: Iterable[str]) -> list[str]:
    """For a message: the names, with a large array's as `u[0] to u[127]`."""
    return [f"{each[0]} to {each[-1]}" if len(each) > 1 else each[0] for each in families(names).values()]
