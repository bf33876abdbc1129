"""Conditions on a table's rows, which may also compare a column with text: `flag == "bad"`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from node_cli.diagnostic import DiagnosticError, bad_config, suggest
from node_cli.expressions.columns import evaluate
from node_cli.expressions.parser import Node, parse

_QUOTED = re.compile(r"\"([^\"]*)\"|'([^']*)'|“([^”]*)”|‘([^’]*)’")


class RowCondition:
    """Each comparison with text becomes a column of its own, with 1 where it holds."""

    def __init__(self, text: object, key: str) -> None:
        self.key, self.written = key, str(text) if not isinstance(text, bool) else str(int(text))
        self.words: dict[str, str] = {}  # The name that stands for each text.
        self.comparisons: dict[
            str, tuple[str, str, bool]
        ] = {}  # A column, a text, and whether they are equal.
        self._compared_nodes: dict[int, Node] = {}
        self.tree = self._compared(self._parsed())
        names = [name for name in self.tree.names() if name not in ("pi", "t")]
        if self.words.keys() & set(names):
            raise self._misplaced_text()
        self.numbers = [name for name in names if name not in self.comparisons]
        self.texts = list(dict.fromkeys(column for column, _, _ in self.comparisons.values()))

    def holds(
        self, numbers: Mapping[str, NDArray[np.float64]], texts: Mapping[str, Sequence[str]], notes: list[str]
    ) -> NDArray[np.bool_]:
        columns = dict(numbers)
        for name, (column, word, equal) in self.comparisons.items():
            if word not in (cells := dict.fromkeys(texts[column])):
                notes.append(f"no cell of {column!r} is {word!r}")
            self._refuse_near_misses(column, word, list(cells))
            columns[name] = np.array([(cell == word) == equal for cell in texts[column]], np.float64)
        return np.not_equal(np.nan_to_num(evaluate(self.tree, self.key, columns)), 0)

    def _refuse_near_misses(self, column: str, word: str, cells: list[str]) -> None:
        named = {text for other, text, _ in self.comparisons.values() if other == column}
        for cell in cells:
            if cell not in named and cell.casefold() == word.strip().casefold():
                message = f"Column {column!r} has {cell!r}, which is not exactly {word!r}."
                fix = f"{suggest(word, [cell])} Spell them alike, or compare with both."
                raise bad_config(self.key, message, fix)

    def _parsed(self) -> Node:
        stem = "text" + "_" * (1 + self.written.count("_"))  # No name of the user's has so many.

        def named(match: re.Match[str]) -> str:
            self.words[name := f"{stem}{len(self.words)}"] = match[match.lastindex or 0]
            return f" {name} "

        try:
            return parse(_QUOTED.sub(named, self.written), self.key)
        except DiagnosticError as error:
            if not self.words:
                raise
            message = f"`{self.written[:200]}` is not a condition."
            raise DiagnosticError(replace(error.diagnostic, message=message)) from None

    def _compared(self, node: Node) -> Node:
        """Each node once, since the middle of `a < b < c` has two parents."""
        if id(node) not in self._compared_nodes:
            self._compared_nodes[id(node)] = self._comparison(node) or replace(
                node, args=tuple([self._compared(each) for each in node.args])
            )
        return self._compared_nodes[id(node)]

    def _comparison(self, node: Node) -> Node | None:
        if node.op not in ("==", "!=") or any(each.op != "name" for each in node.args):
            return None
        column, word = sorted((each.name for each in node.args), key=self.words.__contains__)
        if word not in self.words or column in self.words:
            return None
        self.comparisons[name := f"{word} {len(self.comparisons)}"] = (
            column,
            self.words[word],
            node.op == "==",
        )
        return Node("name", name=name)

    def _misplaced_text(self) -> DiagnosticError:
        message = f"In `{self.written[:200]}`, text is used other than to compare a column with it."
        return bad_config(self.key, message, 'Write it as in flag == "bad" or flag != "ok".')
