"""The column of each element of an array: `u[3]`, `u3` or `u_3`; `u[3,4]`, `u_3_4` or one number."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from node_cli.data.elements import shape_text
from node_cli.data.reading import quoted
from node_cli.diagnostic import bad_data
from node_cli.expressions.shapes import Shape, element_names

_NUMBER = "[0-9]{1,9}"
_UNIT = r"(?: ?\([^()]*\)| \[[^\[\]]*\])?"
# The surest first. A table that has one spelling of an array is not searched for the next.
_SPELLINGS = (rf"\[ ?({_NUMBER}(?:, ?{_NUMBER})*) ?\]", rf"_?({_NUMBER}(?:_{_NUMBER})*)")
Header = tuple[str, int]  # A name and its column.


def element_columns(
    arrays: Mapping[str, Shape], headers: Sequence[Header], others: Collection[object], file: str
) -> dict[str, int]:
    """By each element's name. `others` are the headers that are asked for as they are."""
    found: dict[str, int] = {}
    owners: dict[int, str] = {}
    for name, shape in arrays.items():
        for element, (header, column) in _elements(name, shape, headers, others, file).items():
            if owners.setdefault(column, element) != element:
                message = f"Column {quoted(header)} fits both {owners[column]} and {element}."
                raise bad_data(message, "Write the headers with brackets, or rename one array.", file)
            found[element] = column
    return found


def _elements(
    name: str, shape: Shape, headers: Sequence[Header], others: Collection[object], file: str
) -> dict[str, Header]:
    for spelling in _SPELLINGS:
        pattern = re.compile(re.escape(name) + spelling + _UNIT)
        matches = ((each, pattern.fullmatch(each[0])) for each in headers)
        indices = {
            each: tuple(map(int, re.split("[,_]", match[1])))
            for each, match in matches
            if match and (spelling is _SPELLINGS[0] or each[0] not in others)
        }
        if indices:
            return _placed(name, shape, indices, file)
    return {}


def _placed(name: str, shape: Shape, indices: Mapping[Header, Shape], file: str) -> dict[str, Header]:
    names, found = element_names(name, shape), dict[str, Header]()
    # Numbers from 1 are taken as such only if all are there, since otherwise one could not tell.
    first = int(len(indices) == len(names) and min(map(min, indices.values())) == 1)
    for header, index in indices.items():
        sizes = shape if len(index) == len(shape) else (math.prod(shape),)
        if len(index) != len(sizes) or any(i - first >= size for i, size in zip(index, sizes, strict=True)):
            message = (
                f"Column {quoted(header[0])} is no element of '{name}', whose shape is {shape_text(shape)}."
            )
            raise bad_data(message, "Give the model the data's shape. Elements count from 0.", file)
        element = names[np.ravel_multi_index([i - first for i in index], sizes)]
        if found.setdefault(element, header) != header:
            message = f"Columns {quoted(found[element][0])} and {quoted(header[0])} are both {element}."
            raise bad_data(message, "Remove or rename one of them.", file)
    if 1 < len(found) < len(names):
        _refuse_smaller_grid(name, shape, list(indices.values()), file)
    return found


def _refuse_smaller_grid(name: str, shape: Shape, indices: Sequence[Shape], file: str) -> None:
    """Scattered elements are probes. A whole array of another size would be fitted to a corner."""
    first = min(map(min, indices))
    sizes = tuple(max(along) + 1 - first for along in zip(*indices, strict=False))
    if first <= 1 and math.prod(sizes) == len(indices):
        message = f"The data's '{name}' has shape {shape_text(sizes)}, and the model's {shape_text(shape)}."
        part = ", ".join(f"{first}:{first + size}" for size in sizes)
        fix = f'Give the model that shape, or name the measured part: observe: {{{name}: "{name}[{part}]"}}.'
        raise bad_data(message, fix, file)
