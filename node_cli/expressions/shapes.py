"""The shapes of arrays, the names of their elements, and arrays of constants."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from node_cli.diagnostic import bad_config

Shape = tuple[int, ...]
MAX_AXES, MAX_ELEMENTS = 2, 25_000_000


@dataclass(frozen=True)
class Table:
    """Constants: float64 values, or int64 positions. Tables with equal contents are equal."""

    values: NDArray[Any] = field(compare=False, repr=False)
    digest: str
    truth: bool = False  # A condition's ones and zeros, which as an index are a mask.

    @classmethod
    def of(cls, values: ArrayLike, dtype: type = np.float64, truth: bool = False) -> Table:
        array: NDArray[Any] = np.array(values, dtype, order="C")
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
        return cls(array, digest.hexdigest()[:24], truth)


def element_names(name: str, shape: Shape) -> list[str]:
    """`u[3]` or `u[3,4]`, with the last index running fastest. A single number keeps its name."""
    if not shape:
        return [name]
    return [f"{name}[{','.join(index)}]" for index in product(*(map(str, range(n)) for n in shape))]


def described(shape: Shape) -> str:
    return f"shape {list(shape)}" if shape else "a single number"


def joint_shape(*shapes: Shape) -> Shape | None:
    """By NumPy's rules of broadcasting; None if they do not fit."""
    if not any(shapes):
        return ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def check_shape(shape: Shape, key: str) -> Shape:
    if len(shape) > MAX_AXES:
        message = f"An array has one or two axes, and this has {described(shape)}."
        raise bad_config(key, message, "Use one array for each species or layer.")
    if min(shape, default=1) < 1:
        raise bad_config(key, f"An array of {described(shape)} is empty.", "Give it one element or more.")
    if np.prod(shape, dtype=np.float64) > MAX_ELEMENTS:
        message = f"An array of {described(shape)} has more than {MAX_ELEMENTS:,} elements."
        raise bad_config(key, message, "Use a smaller one.")
    return shape
