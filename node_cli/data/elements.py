"""Arrays among flat names: an element is called `u[3]` or `u[3,4]`, or in a table perhaps `u3`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]

_INDEX = "(?:0|[1-9][0-9]{0,8})"
_BRACKETED = re.compile(rf"(.+)\[({_INDEX}(?:,{_INDEX})*)\]")
_NUMBERED = re.compile(r"(.*[^0-9])([0-9]{1,9})")


@dataclass(frozen=True)
class Array:
    name: str
    shape: Shape
    elements: tuple[str, ...]  # Their flat names, by rows.
    first: int = 0  # The first element's number, as in u1 to u128.

    def __str__(self) -> str:
        return f"{self.name}[{shape_text(self.shape)}]"


def shape_text(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "one number"


def element_names(name: str, shape: Shape) -> list[str]:
    return [f"{name}[{','.join(map(str, index))}]" for index in np.ndindex(shape)] if shape else [name]


def find_arrays(names: Iterable[str], least: int = 1) -> list[Array]:
    """The arrays of `least` elements or more that are among the names in full."""
    groups: dict[tuple[str, int], dict[Shape, str]] = {}
    for name in names:
        if match := _BRACKETED.fullmatch(name):
            index = tuple(map(int, match[2].split(",")))
            groups.setdefault((match[1], len(index)), {})[index] = name
        elif match := _NUMBERED.fullmatch(name):
            groups.setdefault((match[1], 0), {})[int(match[2]),] = name
    arrays = []
    for (stem, axes), elements in groups.items():
        first = 0 if axes else min(elements)[0]
        shape = tuple(max(along) + 1 - first for along in zip(*elements, strict=True))
        if least <= len(elements) == math.prod(shape) and first <= 1:
            in_order = tuple(elements[index] for index in sorted(elements))
            arrays.append(Array(stem if axes else stem.rstrip("_. ") or stem, shape, in_order, first))
    return arrays


def grouped(names: Iterable[str], arrays: list[Array]) -> list[str | Array]:
    """The names in order, with each array once in place of its elements."""
    owners = {element: number for number, array in enumerate(arrays) for element in array.elements}
    keys = dict.fromkeys(owners.get(name, name) for name in names)
    return [key if isinstance(key, str) else arrays[key] for key in keys]


def abridged(names: Iterable[str]) -> list[str]:
    """For a message: the names, with a large array as `u[0] to u[127]`."""
    groups = grouped(names := list(names), find_arrays(names, least=9))
    return [
        each if isinstance(each, str) else f"{each.elements[0]} to {each.elements[-1]}" for each in groups
    ]
