"""Checks an equations config's own consistency, and says which data columns it refers to."""

import math
from collections.abc import Iterator

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.parser import NAME, RESERVED, Node, parse
from node_cli.models.config import EquationsConfig, ParameterConfig
from node_cli.models.values import initial_of, is_file

_SCALES = ("linear", "log")
_SECTIONS = ("states", "parameters", "networks", "define")


def declared(config: EquationsConfig) -> Iterator[tuple[str, str]]:
    """Each name, with its section."""
    return ((name, section) for section in _SECTIONS for name in getattr(config, section))


def check_equations(config: EquationsConfig, root: str, from_data: tuple[str, ...] = ()) -> None:
    if not config.states:
        raise bad_config(
            f"{root}.states", "The model has no states.", "List them with their initial values: {x: 1}."
        )
    taken = dict.fromkeys(from_data, "the dataset's inputs or covariates")
    for name, section in declared(config):
        key = f"{root}.{section}.{name}"
        if not NAME.fullmatch(name) or name in RESERVED:
            fix = f"Use letters, digits and _, and none of: {', '.join(RESERVED)}."
            raise bad_config(key, f"'{name}' cannot be a name in the equations.", fix)
        if name in taken:
            raise bad_config(key, f"'{name}' is also among {taken[name]}.", "Rename one of them.")
        taken[name] = f"{root}.{section}"
    check_states(config.equations, config, f"{root}.equations")
    for name in config.states:
        if name not in config.equations:
            fix = f"Add its time derivative under {root}.equations; write 0 if it only changes in events."
            raise bad_config(f"{root}.states.{name}", f"The state '{name}' has no equation.", fix)


def check_states(assigned: dict[str, object], config: EquationsConfig, key: str) -> None:
    for name in assigned:
        if name not in config.states:
            raise bad_config(f"{key}.{name}", f"'{name}' is not a state.", suggest(name, config.states))


def bounds(parameter: ParameterConfig) -> tuple[float, float]:
    low, high = parameter.min, parameter.max
    if parameter.scale == "log":
        low = max(low or 0.0, 0.0)
    return -math.inf if low is None else low, math.inf if high is None else high


def check_bounds(parameter: ParameterConfig, values: list[float], key: str) -> None:
    if parameter.scale not in _SCALES:
        raise bad_config(
            f"{key}.scale", f"Unknown scale '{parameter.scale}'.", suggest(parameter.scale, _SCALES)
        )
    if parameter.scale == "log" and min(*values, parameter.min or 1) <= 0:
        found = f"it starts at {min(values):g}" if min(values) <= 0 else f"its min is {parameter.min:g}"
        fix = "Give `init` and the bounds as the values themselves, not as logarithms; or leave out `scale`."
        raise bad_config(key, f"A parameter on a log scale is positive, and {found}.", fix)
    low, high = bounds(parameter)
    if not low < high:
        raise bad_config(
            key, f"min ({low:g}) is not below max ({high:g}).", "For a constant, write a bare number."
        )
    for value in (value for value in values if not low <= value <= high):
        message = f"It starts at {value:g}, outside its bounds [{low:g}, {high:g}]."
        raise bad_config(key, message, "Move `init` inside them.")


def first_columns(config: EquationsConfig, root: str) -> dict[str, str]:
    """The columns named in first(...), each with a key that names it."""
    texts = {f"{root}.states.{name}": initial_of(state) for name, state in config.states.items()}
    texts |= {f"{root}.define.{name}": text for name, text in config.define.items()}
    calls = ((node, key) for key, tree in _trees(texts) for node in tree.walk())
    return {
        node.args[0].name: key for node, key in calls if _is_first(node) and "first" not in config.networks
    }


def _trees(texts: dict[str, object]) -> Iterator[tuple[str, Node]]:
    """Of those that can have a name in them."""
    return ((k, parse(text, k)) for k, text in texts.items() if isinstance(text, str) and not is_file(text))


def _is_first(node: Node) -> bool:
    return node.op == "call" and node.name == "first" and node.args[0].op == "name"


def row_names(config: EquationsConfig, root: str) -> list[str]:
    """Undeclared names that a `rows` event's action may use, which must be columns of the data."""
    events = [(name, event) for name, event in config.events.items() if event.rows is not None]
    texts = {f"{root}.events.{name}.set.{s}": text for name, event in events for s, text in event.set.items()}
    texts |= {f"{root}.define.{name}": text for name, text in config.define.items() if events}
    known = {*RESERVED, *(name for name, _ in declared(config))}
    return list(dict.fromkeys(n for _, tree in _trees(texts) for n in tree.names() if n not in known))
