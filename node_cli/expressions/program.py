"""Expressions as a straight line of tensor operations, with shared parts computed once."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.operations import ALIASES, ARITY, OPERATIONS
from node_cli.expressions.parser import Node

Keyed = tuple[Node, str]  # An expression and the config key that it was written under.
_CONFINED = {"first": "an initial value", "diff": "`observe`", "diff2": "`observe`"}


@dataclass(frozen=True)
class Signature:
    inputs: list[Keyed]
    outputs: int


@dataclass(frozen=True)
class Scope:
    """The names that an expression may use."""

    leaves: Collection[str]
    defines: Mapping[str, Keyed] = field(default_factory=dict)
    networks: Mapping[str, Signature] = field(default_factory=dict)
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # Names that exist, and why not here.


@dataclass(frozen=True)
class Instruction:
    op: str  # An operation, or one of constant, leaf, network, output, tensor.
    args: tuple[int, ...] = ()
    detail: Any = None
    key: str = field(default="", compare=False)
    logical: bool = False
    singular: bool = False  # Whether this or anything beneath it is.


def leaf_of_first(column: str) -> str:
    return f"first({column})"


class Builder:
    """Resolves names and appends instructions. A slot is an instruction's position."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.instructions: list[Instruction] = []
        self.slots: dict[Instruction, int] = {}
        self.expanded: dict[str, int] = {}
        self.gated: dict[tuple[int, int], int] = {}
        self.keys: list[str] = []  # The expressions being expanded, outermost first.

    def add(self, node: Node, key: str) -> int:
        if key in self.keys:
            cycle = " -> ".join([*self.keys[self.keys.index(key) :], key])
            raise bad_config(key, f"This depends on itself: {cycle}.", "Break the circle.")
        self.keys.append(key)
        slot = self.number(self.visit(node))
        self.keys.pop()
        return slot

    def emit(self, op: str, args: tuple[int, ...] = (), detail: Any = None) -> int:
        operation = OPERATIONS.get(op)
        singular = any(self.instructions[arg].singular for arg in args) or self.is_singular(op, args)
        logical = operation is not None and operation.logical
        instruction = Instruction(op, args, detail, self.keys[-1], logical, singular)
        if instruction not in self.slots:
            self.slots[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self.slots[instruction]

    def is_singular(self, op: str, args: tuple[int, ...]) -> bool:
        if op == "^" and self.constant(args[1]) in (2, 3, 4):
            return False
        return op in OPERATIONS and OPERATIONS[op].singular

    def constant(self, slot: int) -> float | None:
        instruction = self.instructions[slot]
        return float(instruction.detail) if instruction.op == "constant" else None

    def visit(self, node: Node) -> int:
        match node.op:
            case "number":
                return self.emit("constant", detail=node.value)
            case "name":
                return self.name(node.name)
            case "call":
                return self.call(node)
            case "index":
                return self.output(node.args[0], int(node.value))
        return self.apply(node.op, *(self.visit(argument) for argument in node.args))

    def name(self, name: str) -> int:
        if name in self.scope.leaves:
            return self.emit("leaf", detail=name)
        if name in self.scope.defines:
            if name not in self.expanded:
                self.expanded[name] = self.add(*self.scope.defines[name])
            return self.expanded[name]
        if name in self.scope.networks:
            return self.output(Node("name", name=name), None)
        if name == "pi":
            return self.emit("constant", detail=math.pi)
        if name in self.scope.elsewhere:
            raise bad_config(self.keys[0], f"'{name}' cannot be used here.", self.scope.elsewhere[name])
        known = [*self.scope.leaves, *self.scope.defines, *self.scope.networks, "pi"]
        raise bad_config(self.keys[-1], f"Unknown name '{name}'.", suggest(name, known))

    def call(self, node: Node) -> int:
        name, key = ALIASES.get(node.name, node.name), self.keys[-1]
        if name in self.scope.networks:
            return self.output(node, None)
        if name == "first" and leaf_of_first(node.args[0].name) in self.scope.leaves and len(node.args) == 1:
            return self.emit("leaf", detail=leaf_of_first(node.args[0].name))
        if name in _CONFINED:
            fix = f"Use it in {_CONFINED[name]}, on one argument, and not inside itself."
            raise bad_config(key, f"{name}() cannot be used here.", fix)
        if name not in ARITY:
            fix = "Write * before the bracket." if name in self.scope.leaves else ""
            fix = "The natural logarithm is log()." if name == "ln" else fix
            raise bad_config(
                key, f"Unknown function '{name}'.", fix or suggest(name, [*ARITY, *self.scope.networks])
            )
        if len(node.args) != (ARITY[name] or max(2, len(node.args))):
            wanted = ARITY[name] or "two or more"
            raise bad_config(
                key, f"{name}() takes {wanted} argument(s), not {len(node.args)}.", "Correct the call."
            )
        slots = [self.visit(argument) for argument in node.args]
        if name == "where":
            return self.where(*slots)
        if name in ("min", "max"):
            return reduce(lambda a, b: self.apply(name, a, b), slots)
        return self.apply(name, *slots)

    def output(self, target: Node, index: int | None) -> int:
        name, key = target.name, self.keys[-1]
        if name not in self.scope.networks:
            self.visit(target)
            raise bad_config(
                key, f"'{name}' is a single number, and cannot be indexed.", "Remove the brackets."
            )
        signature = self.scope.networks[name]
        if (index is None and signature.outputs > 1) or (index or 0) >= signature.outputs:
            fix = f"Write {name}[i], with i from 0 to {signature.outputs - 1}, or raise its `outputs`."
            raise bad_config(key, f"The network '{name}' has {signature.outputs} output(s).", fix)
        if target.op == "call" and len(target.args) != len(signature.inputs):
            message = f"The network '{name}' takes {len(signature.inputs)} input(s), not {len(target.args)}."
            raise bad_config(key, message, "Give one argument for each of its `inputs`.")
        given = [self.number(self.visit(argument)) for argument in target.args]
        inputs = given or [self.add(*declared) for declared in signature.inputs]
        return self.emit("output", (self.emit("network", tuple(map(self.tensor, inputs)), name),), index or 0)

    def apply(self, op: str, *slots: int) -> int:
        constants = [self.constant(slot) for slot in slots]
        if None not in constants:
            return self.emit("constant", detail=_fold(op, constants))
        count = OPERATIONS[op].logical_operands
        args = [*map(self.truth, slots[:count]), *map(self.number, slots[count:])]
        return self.emit(op, tuple(map(self.tensor, args) if op == "atan2" else args))

    def where(self, condition: int, a: int, b: int) -> int:
        if (fixed := self.constant(condition)) is not None:
            return a if fixed else b
        taken = self.truth(condition)
        a = self.confine(self.number(a), taken)
        b = self.confine(self.number(b), self.emit("not", (taken,))) if self.instructions[b].singular else b
        return self.apply("where", taken, self.tensor(a) if self.constant(b) is not None else a, b)

    def confine(self, slot: int, taken: int) -> int:
        """Rebuild a branch so that its infinite slopes reach nothing outside it where it is not taken."""
        return self.rebuild(slot, taken) if self.instructions[slot].singular else slot

    def rebuild(self, slot: int, taken: int) -> int:
        old = self.instructions[slot]
        if old.logical or old.op == "constant":
            return slot
        if (slot, taken) not in self.gated:
            self.keys.append(old.key)
            if old.singular:
                args = tuple(self.rebuild(arg, taken) for arg in old.args)
                if old.op == "network":  # A NaN input would spoil the gradient of the weights.
                    args = tuple(
                        self.emit("where", (taken, arg, self.emit("constant", detail=0.0))) for arg in args
                    )
                new = self.emit(old.op, args, old.detail)
            else:
                new = slot
            leaves_branch = not old.singular or old.op == "output"
            self.gated[slot, taken] = self.emit("gate", (taken, new)) if leaves_branch else new
            self.keys.pop()
        return self.gated[slot, taken]

    def truth(self, slot: int) -> int:
        if self.instructions[slot].logical:
            return slot
        return self.emit("!=", (self.tensor(slot), self.emit("constant", detail=0.0)))

    def number(self, slot: int) -> int:
        return self.emit("tensor", (slot,)) if self.instructions[slot].logical else slot

    def tensor(self, slot: int) -> int:
        return slot if self.constant(slot) is None else self.emit("tensor", (slot,))


def _fold(op: str, constants: Iterable[float | None]) -> float:
    operands = [torch.tensor(value, dtype=torch.float64, device="cpu") for value in constants]
    count = OPERATIONS[op].logical_operands
    return float(OPERATIONS[op].compute(*(operand != 0 for operand in operands[:count]), *operands[count:]))


class Program:
    """Evaluates expressions on rows of values."""

    def __init__(self, expressions: Iterable[Keyed], scope: Scope) -> None:
        builder = Builder(scope)
        self.results = [builder.add(node, key) for node, key in expressions]
        self.instructions = builder.instructions
        self.live = [(slot, self.instructions[slot]) for slot in self.needed(self.results)]

    def needed(self, results: Iterable[int]) -> list[int]:
        needed = set(results)
        for slot in reversed(range(len(self.instructions))):
            if slot in needed:
                needed.update(self.instructions[slot].args)
        return sorted(needed)

    def uses(self, op: str, result: int | None = None) -> list[str]:
        """The leaves or the networks that the results, or one of them, depend on."""
        slots = self.needed(self.results if result is None else [self.results[result]])
        return list(
            dict.fromkeys(self.instructions[s].detail for s in slots if self.instructions[s].op == op)
        )
