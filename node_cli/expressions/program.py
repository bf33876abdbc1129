"""Expressions as straight-line code on tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from node_cli.diagnostic import bad_config
from node_cli.expressions.builder import Builder, Instruction
from node_cli.expressions.operations import Form
from node_cli.expressions.scope import Keyed, Scope
from node_cli.expressions.shapes import Shape, Table
from node_cli.expressions.trampoline import run_trampoline


class Program:
    """Evaluates expressions on rows of values."""

    def __init__(self, expressions: Iterable[Keyed], scope: Scope, shapes: Sequence[Shape] = ()) -> None:
        """Each result is broadcast to its shape, if `shapes` are given."""
        builder, written = Builder(scope), list(expressions)
        self.results = [run_trampoline(builder.add(node, key)) for node, key in written]
        for i, shape in enumerate(shapes):
            self.results[i] = builder.fitted(self.results[i], shape, written[i][1])
        self.instructions = builder.instructions
        self.check_constants()

    @classmethod
    def of(cls, builder: Builder, results: list[int]) -> Program:
        program = cls([], builder.scope)
        program.results, program.instructions = results, builder.instructions
        return program

    @cached_property
    def live(self) -> list[tuple[int, Instruction]]:
        return [(slot, self.instructions[slot]) for slot in self.needed(self.results)]

    @cached_property
    def shapes(self) -> list[Shape]:
        return [self.instructions[slot].shape for slot in self.results]

    @property
    def tables(self) -> list[Table]:
        forms = (
            step.detail.options if isinstance(step.detail, Form) else [step.detail] for _, step in self.live
        )
        return [each for options in forms for each in options if isinstance(each, Table)]

    def check_constants(self) -> None:
        """Refuse a constant that is not finite, except in a branch of `where`, which may never be taken."""
        for step in (self.instructions[slot] for slot in self.needed(self.results, branches=False)):
            if step.op in ("constant", "table") and step.singular:
                values = np.ravel(step.detail.values if step.shape else step.detail)
                message = f"A constant part of this expression comes to {values[~np.isfinite(values)][0]}."
                fix = "Look for a division by zero, an overflow, or a function outside its domain."
                raise bad_config(step.key, message, fix)

    def needed(self, results: Iterable[int], branches: bool = True) -> list[int]:
        needed = set(results)
        for slot in reversed(range(len(self.instructions))):
            if slot in needed:
                step = self.instructions[slot]
                needed.update(step.args if branches or step.op != "where" else step.args[:1])
        return sorted(needed)

    def uses(self, op: str, result: int | None = None) -> list[str]:
        """The leaves or the networks that the results, or one of them, depend on."""
        slots = self.needed(self.results if result is None else [self.results[result]])
        return list(
            dict.fromkeys(self.instructions[s].detail for s in slots if self.instructions[s].op == op)
        )
