"""A config as an experiment file that holds only what differs from the defaults."""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from node_cli.checks.render import render
from node_cli.config import yaml_text
from node_cli.config.interpolation import escaped
from node_cli.config.schema import Config
from node_cli.diagnostic import Diagnostic
from node_cli.ode.tableaus import TABLEAUS

_HEADING = "# @package _global_\n# Written by node-distill. Parameters start from their fitted values.\n"


def experiment_text(config: Config, caveat: Diagnostic | None = None) -> str:
    """`caveat` goes into the heading, since the file outlives the terminal's output."""
    solver = config.solver.name if config.solver.name in TABLEAUS else "auto"
    options = {
        "model": "equations",
        "dataset": config.dataset.kind,
        "solver": solver,
        "loss": config.loss.name,
    }
    data = {each.name: _non_default(getattr(config, each.name)) for each in fields(config)}
    data = {name: value for name, value in data.items() if value != _non_default(getattr(Config(), name))}
    for group, option in options.items():
        data[group] = {
            k: v for k, v in data.get(group, {}).items() if k not in ("name", "kind") or v != option
        }
    defaults = {"defaults": [{f"override /{group}": option} for group, option in options.items()]}
    sections = [defaults, *({name: escaped(value)} for name, value in data.items() if value != {})]
    comments = "".join(f"# {line}\n" for line in render(caveat, 108).splitlines()) if caveat else ""
    return _HEADING + comments + "\n".join(map(yaml_text.dump, sections))


def _non_default(value: Any) -> Any:
    if is_dataclass(value):
        defaults = {
            f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(value)
        }
        return {
            n: _non_default(getattr(value, n))
            for n, default in defaults.items()
            if getattr(value, n) != default
        }
    if isinstance(value, dict):
        return {name: _non_default(item) for name, item in value.items()}
    return [_non_default(item) for item in value] if isinstance(value, list) else value
