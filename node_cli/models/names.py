"""Checks an equations config's own consistency, and says which data columns it refers to."""

import math
from collections.abc import Iterator

from node_cli.data.dataset import Wanted
from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.parser import KEYWORDS, NAME, Node, parse
from node_cli.models.config import EquationsConfig, ParameterConfig

RESERVED = ("t", "pi", *KEYWORDS)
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
    for name, parameter in config.parameters.items():
        if isinstance(parameter, ParameterConfig):
            _check_bounds(parameter, f"{root}.parameters.{name}")


def check_states(assigned: dict[str, object], config: EquationsConfig, key: str) -> None:
    for name in assigned:
        if name not in config.states:
            raise bad_config(f"{key}.{name}", f"'{name}' is not a state.", suggest(name, config.states))


def bounds(parameter: ParameterConfig) -> tuple[float, float]:
    low, high = parameter.min, parameter.max
    return -math.inf if low is None else low, math.inf if high is None else high


def _check_bounds(parameter: ParameterConfig, key: str) -> None:
    low, high = bounds(parameter)
    if not low < high:
        raise bad_config(
            key, f"min ({low:g}) is not below max ({high:g}).", "For a constant, write a bare number."
        )
    if not (low <= parameter.init <= high and math.isfinite(parameter.init)):
        message = f"It starts at {parameter.init:g}, outside its bounds [{low:g}, {high:g}]."
        raise bad_config(key, message, "Move `init` inside them.")


def first_columns(config: EquationsConfig, root: str) -> dict[str, str]:
    """The columns named in first(...), each with a key that names it."""
    texts = {f"{root}.states.{name}": text for name, text in config.states.items() if text is not None}
    texts |= {f"{root}.define.{name}": text for name, text in config.define.items()}
    calls = ((node, key) for key, text in texts.items() for node in parse(text, key).walk())
    return {
        node.args[0].name: key for node, key in calls if _is_first(node) and "first" not in config.networks
    }


def _is_first(node: Node) -> bool:
    return node.op == "call" and node.name == "first" and node.args[0].op == "name"


def row_names(config: EquationsConfig, root: str) -> list[str]:
    """Undeclared names that a `rows` event's action may use, which must be columns of the data."""
    events = [(name, event) for name, event in config.events.items() if event.rows is not None]
    texts = {f"{root}.events.{name}.set.{s}": text for name, event in events for s, text in event.set.items()}
    texts |= {f"{root}.define.{name}": text for name, text in config.define.items() if events}
    known = {*RESERVED, *(name for name, _ in declared(config))}
    return list(
        dict.fromkeys(n for key, text in texts.items() for n in parse(text, key).names() if n not in known)
    )


def wanted_columns(config: EquationsConfig) -> Wanted:
    check_equations(config, "model")
    required = {name: f"model.observe.{name}" for name in config.observe} | first_columns(config, "model")
    required |= {
        str(e.rows): f"model.events.{name}.rows" for name, e in config.events.items() if e.rows is not None
    }
    states = [name for name, initial in config.states.items() if initial is None or not config.observe]
    return Wanted(required, (*states, *row_names(config, "model")))
