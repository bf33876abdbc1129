"""Translates swept overrides into Hydra's grammar, and the sweeper's choices back into overrides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.grammar.utils import escape_special_characters
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from node_cli.config.overrides import Override, choices, command_line_error, quote
from node_cli.config.tree import PATH_KEYS

_SWEEP_FUNCTION = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\s*\(.*\)")
_PLAIN_VALUE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*([./@][A-Za-z0-9_-]+)*")


def is_swept(override: Override) -> bool:
    text = (override.text or "").strip()
    if override.is_for_hydra or (override.key in PATH_KEYS and Path(text).exists()):
        return False
    if len(choices(text)) > 1:
        return True
    if not _SWEEP_FUNCTION.fullmatch(text):
        return False
    try:
        return (
            text.startswith("choice")
            or OverridesParser.create().parse_override(f"x={text}").is_sweep_override()
        )
    except HydraException as error:
        reason = str(error).splitlines()[0]
        raise command_line_error(override.key, f"'{text}' is not a valid sweep: {reason}") from None


class SearchSpace:
    """The sweeper sees only the swept overrides. The others never pass through its grammar."""

    def __init__(self, typed: Sequence[Override], params: Mapping[Any, Any]) -> None:
        """`params` is hydra.sweeper.params; a typed override replaces its entry for the same key."""
        written = [Override.parse(f"{key}={value}") for key, value in params.items()]
        last = {each.key: each for each in (*written, *typed)}
        self.overrides = [each for each in (*written, *typed) if last[each.key] is each or not is_swept(each)]
        self.swept = {_hydra_key(each): each for each in self.overrides if is_swept(each)}
        self._values: dict[str, str] = {}  # A choice as the sweeper hands it back -> as it was typed.

    def arguments(self) -> list[str]:
        return [f"{key}={self._hydra_values(each.text or '')}" for key, each in self.swept.items()]

    def point(self, assignments: Sequence[str]) -> list[Override]:
        """The swept overrides of one job, from what the sweeper chose."""
        chosen = []
        for assignment in assignments:
            key, _, text = assignment.partition("=")
            swept = self.swept.get(key) or Override.parse(assignment)
            chosen.append(replace(swept, text=self._values.get(text, text)))
        return chosen

    def job_overrides(self, point: Sequence[Override]) -> list[str]:
        """All the overrides of one job, in the order in which they were typed."""
        chosen = {each.key: each for each in point}
        merged = [chosen.pop(each.key) if each in self.swept.values() else each for each in self.overrides]
        return [str(each) for each in (*merged, *chosen.values())]

    def _hydra_values(self, text: str) -> str:
        text = text.strip()
        if listed := re.fullmatch(r"choice\s*\((.*)\)", text):
            text = listed[1]
        elif len(choices(text)) == 1:
            return text
        return f"choice({','.join(map(self._hydra_value, choices(text)))})"

    def _hydra_value(self, text: str) -> str:
        if _PLAIN_VALUE.fullmatch(text) or _round_trips_as_number(text):
            return text
        self._values[escape_special_characters(text)] = text
        return quote(text)


def _round_trips_as_number(text: str) -> bool:
    try:
        return text in (str(float(text)), str(int(float(text))))
    except (ValueError, OverflowError):
        return False


def _hydra_key(override: Override) -> str:
    """Hydra's keys are ASCII, but may hold `$`: χ goes as `$3c7$`."""
    if _PLAIN_KEY.fullmatch(override.key):
        return override.prefix + override.key
    return re.sub(r"[^A-Za-z0-9_.]", lambda found: f"${ord(found[0]):x}$", ".".join(override.parts))
