"""One composed, checked config and the folder that it runs in."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from node_cli.config.schema import Config
from node_cli.diagnostic import Diagnostic


@dataclass(frozen=True)
class Job:
    config: Config  # Its paths are absolute.
    folder: Path  # Exists, holds .hydra/, and belongs to this job alone.
    module_path: tuple[Path, ...] = ()  # Where the user's Python modules are looked for.
    places: dict[str, tuple[str, int]] = field(default_factory=dict)  # Dotted key -> file and line.
    resuming: bool = False  # Carry on from the folder's checkpoint, if it has one.
    arguments: tuple[str, ...] = field(default=(), compare=False)  # The file and overrides, as given.
    name: str = field(default="", compare=False)  # The experiment's, as the report's title.

    def locate(self, finding: Diagnostic) -> Diagnostic:
        """Add the file and line at which the finding's key, or its nearest parent, was written."""
        key = finding.key if finding.file is None else None
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        if not key:
            return finding
        file, line = self.places[key]
        return replace(finding, file=file, line=line)
