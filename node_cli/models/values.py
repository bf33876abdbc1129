"""States and parameters as they are written: numbers, lists, files and shapes."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from node_cli.data.config import ARRAY_FILE
from node_cli.data.dataset import Floats
from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.parser import Node, parse
from node_cli.expressions.shapes import Shape, Table, check_shape, described, joint_shape
from node_cli.models.config import EquationsConfig, ParameterConfig

Files = Mapping[str, Floats]  # The arrays in files, by the text that names each.
_STATE_KEYS = ("shape", "init")


def initial_of(state: Any) -> Any:
    """A state's initial value as it is written. None takes it from the data."""
    return state.get("init") if isinstance(state, Mapping) else state


def is_file(value: Any) -> bool:
    return isinstance(value, str) and ARRAY_FILE.fullmatch(value) is not None


def written_values(config: EquationsConfig, root: str) -> Iterator[tuple[Any, str]]:
    """Each initial value and parameter, with its key."""
    yield from ((initial_of(state), f"{root}.states.{name}") for name, state in config.states.items())
    for name, each in config.parameters.items():
        yield each.init if isinstance(each, ParameterConfig) else each, f"{root}.parameters.{name}"


def read_files(config: EquationsConfig, root: str, kept: Callable[[], Files] = dict) -> dict[str, Floats]:
    """`kept` gives copies, which stand in for files that are gone."""
    named = ((text, key) for text, key in written_values(config, root) if is_file(text))
    return {text: _read(text, key, kept) for text, key in named}


def _read(text: str, key: str, kept: Callable[[], Files] = dict) -> Floats:
    from node_cli.data.arrays import read_array  # Few models need it.

    found = ARRAY_FILE.fullmatch(text)
    assert found is not None
    if not Path(found["path"]).exists() and text in (copies := kept()):
        return copies[text]
    return read_array(found["path"], found["name"], key)


def numbers_of(value: Any, key: str, files: Files) -> Floats:
    """Of a number, a list or a file."""
    if is_file(value):
        values = files[value] if value in files else _read(value, key)
    else:
        try:
            values = np.array(value, np.float64)
        except (TypeError, ValueError, OverflowError):
            message = "This is not a list of numbers, or of equally long lists of numbers."
            fix = 'Write [1, 2] or [[1, 2], [3, 4]]. A list of expressions needs quotes: "[a, 2*a]".'
            raise bad_config(key, message, fix) from None
    check_shape(values.shape, key)
    if not np.isfinite(values).all():
        raise bad_config(key, "A number here is missing or not finite.", "Give ordinary numbers.")
    return values


def node_of(value: Any, key: str, files: Files) -> Node:
    """Of an expression, a number, a list or a file."""
    if not (isinstance(value, list) or is_file(value)):
        return parse(value, key)
    values = numbers_of(value, key, files)
    return Node("table", table=Table.of(values)) if values.ndim else parse(float(values), key)


def _given_shape(shape: Any, key: str) -> Shape:
    sizes = shape if isinstance(shape, list) else [shape]
    if not all(type(n) in (int, float) and math.isfinite(n) and n == int(n) for n in sizes):
        fix = 'Write whole numbers, as in [128] or [32, 32], or refer to one: ["${model.parameters.n}"].'
        raise bad_config(key, f"{shape!r} is not a shape.", fix)
    return check_shape(tuple(map(int, sizes)), key)


def _shape(given: Any, init: Any, key: str, files: Files) -> Shape:
    own = numbers_of(init, key, files).shape if isinstance(init, list) or is_file(init) else ()
    if given is None:
        return own
    if joint_shape(own, shape := _given_shape(given, f"{key}.shape")) != shape:
        message = f"Its `init` has {described(own)}, which does not fit {described(shape)}."
        raise bad_config(key, message, "Correct one of them, or leave `shape` out.")
    return shape


def state_shape(state: Any, key: str, files: Files) -> Shape:
    if not isinstance(state, Mapping):
        return _shape(None, state, key, files)
    for name in (name for name in state if name not in _STATE_KEYS):
        raise bad_config(f"{key}.{name}", f"A state has no key '{name}'.", suggest(str(name), _STATE_KEYS))
    return _shape(state.get("shape"), state.get("init"), key, files)


def initial_values(parameter: ParameterConfig, key: str, files: Files) -> Floats:
    """In the parameter's shape."""
    shape = _shape(parameter.shape, parameter.init, key, files)
    return np.broadcast_to(numbers_of(parameter.init, key, files), shape)


def declared_shapes(config: EquationsConfig, root: str, files: Files) -> dict[str, Shape]:
    """Of the states and the trained parameters that are arrays."""
    shapes = {name: state_shape(each, f"{root}.states.{name}", files) for name, each in config.states.items()}
    for name, each in config.parameters.items():
        if isinstance(each, ParameterConfig):
            shapes[name] = _shape(each.shape, each.init, f"{root}.parameters.{name}", files)
    return {name: shape for name, shape in shapes.items() if shape}
