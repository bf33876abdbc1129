"""The engines, by the names that a config gives them."""

from node_cli.engines.diffeq import TorchdiffeqEngine
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.engine import NativeEngine
from node_cli.ode.solver import Capabilities, Engine

ENGINES: dict[str, type[Engine]] = {
    each.name: each for each in (NativeEngine, TorchEngine, TorchdiffeqEngine)
}


def capabilities_of(name: str) -> Capabilities:
    """For `auto`, those of the engine that it prefers."""
    return ENGINES.get(name, NativeEngine).capabilities
