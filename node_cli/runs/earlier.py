"""The result.json of a run that is being resumed.

It is moved aside, so that a killed resume leaves no stale result, and put back if the resume is refused.
"""

import json
from contextlib import suppress
from pathlib import Path

from node_cli.runs.folder import SETTINGS


class EarlierResult:
    def __init__(self, folder: Path) -> None:
        self.path, self.aside = folder / "result.json", folder / SETTINGS / "earlier-result.json"
        self.steps, self.seconds, self.completed, self.failed = 0, 0.0, False, False
        self.current = False  # Whether the folder is still as the resume found it.
        self._moved = False

    def set_aside(self) -> None:
        self.current = True
        with suppress(OSError):
            self.path.replace(self.aside)
            self._moved = True
        with suppress(OSError, ValueError, LookupError, TypeError):
            result = json.loads(self.aside.read_bytes())
            self.steps, self.seconds = int(result["steps"]), float(result["seconds"])
            self.completed, self.failed = result["status"] == "completed", result["status"] == "failed"

    def put_back(self) -> bool:
        """Restore result.json. False if the resume has already changed the folder."""
        if self.current and self._moved:
            with suppress(OSError):
                self.aside.replace(self.path)
        return self.current

    def discard(self) -> None:
        """Delete the old result, once a new one is written."""
        self.current = False
        with suppress(OSError):
            self.aside.unlink()
