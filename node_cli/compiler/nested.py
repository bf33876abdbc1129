"""Values inside nested lists, tuples and dicts, as the arguments and results of ATen operations are."""

from collections.abc import Callable, Iterator
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_instances(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the structure, with `function` applied to each leaf of this kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: map_instances(kind, function, item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [map_instances(kind, function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
