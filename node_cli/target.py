"""A section of the config that names a Python callable with `_target_`."""

from dataclasses import dataclass, field
from typing import Any

TARGET = "_target_"


@dataclass
class TargetConfig:
    """The fields that a subclass adds are keys of its section. Every other key is in `arguments`."""

    kind: str = ""
    target: str = ""  # Written `_target_`.
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def call(self) -> dict[str, Any]:
        """In the form that Hydra instantiates."""
        return {TARGET: self.target, **self.arguments}
