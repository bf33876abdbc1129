"""Expressions as straight-line code on tensors, with common subexpressions computed once."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import torch

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.operations import ALIASES, ARITY, OPERATIONS
from node_cli.expressions.parser import Node
from node_cli.expressions.trampoline import Call, gather, run_trampoline

Keyed = tuple[Node, str]  # An expression and the config key that it was written under.
_ONLY_ALLOWED_IN = {"first": "an initial value", "diff": "`observe`", "diff2": "`observe`"}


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
    # Name that is declared but not usable here -> the fix to suggest.
    out_of_scope: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Instruction:
    op: str  # An operation, or one of constant, leaf, network, output, tensor.
    args: tuple[int, ...] = ()
    detail: Any = None
    key: str = field(default="", compare=False)
    logical: bool = False
    # Whether this or any instruction that it depends on can be infinite, or have an infinite slope.
    singular: bool = False


def leaf_of_first(column: str) -> str:
    return f"first({column})"


class Builder:
    """Resolves names and appends instructions. A slot is an instruction's position."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.instructions: list[Instruction] = []
        self.slots: dict[Instruction, int] = {}
        self.expanded: dict[str, int] = {}
        # Keyed by id(node). Holding the node stops its id from being reused.
        self.visited: dict[int, tuple[Node, int]] = {}
        self.gated: dict[tuple[int, int], int] = {}
        self.keys: list[str] = []  # The expressions being expanded, outermost first.

    def add(self, node: Node, key: str) -> Call[int]:
        if key in self.keys:
            cycle = " -> ".join([*self.keys[self.keys.index(key) :], key])
            raise bad_config(key, f"This depends on itself: {cycle}.", "Break the circle.")
        self.keys.append(key)
        slot = self.as_number((yield self.visit(node)))
        self.keys.pop()
        return slot

    def emit(self, op: str, args: tuple[int, ...] = (), detail: Any = None) -> int:
        operation = OPERATIONS.get(op)
        singular = any(self.instructions[arg].singular for arg in args) or self.is_singular(op, args)
        singular = singular or (op == "constant" and not math.isfinite(detail))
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

    def visit(self, node: Node) -> Call[int]:
        match node.op:
            case "number":
                return self.emit("constant", detail=node.value)
            case "name":
                return (yield from self.name(node.name))
            case "call":
                return (yield from self.call(node))
            case "index":
                return (yield from self.output(node.args[0], int(node.value)))
        return self.apply(node.op, *(yield from self.arguments(node)))

    def arguments(self, node: Node) -> Call[list[int]]:
        for argument in node.args:
            if id(argument) not in self.visited:
                self.visited[id(argument)] = argument, (yield self.visit(argument))
        return [self.visited[id(argument)][1] for argument in node.args]

    def name(self, name: str) -> Call[int]:
        if name in self.scope.leaves:
            return self.emit("leaf", detail=name)
        if name in self.scope.defines:
            if name not in self.expanded:
                self.expanded[name] = yield self.add(*self.scope.defines[name])
            return self.expanded[name]
        if name in self.scope.networks:
            return (yield from self.output(Node("name", name=name), None))
        if name == "pi":
            return self.emit("constant", detail=math.pi)
        if name in self.scope.out_of_scope:
            raise bad_config(self.keys[0], f"'{name}' cannot be used here.", self.scope.out_of_scope[name])
        known = [*self.scope.leaves, *self.scope.defines, *self.scope.networks, "pi"]
        raise bad_config(self.keys[-1], f"Unknown name '{name}'.", suggest(name, known))

    def call(self, node: Node) -> Call[int]:
        if node.name in self.scope.networks:
            return (yield from self.output(node, None))
        name, column = ALIASES.get(node.name, node.name), node.args[0].name
        of_column = len(node.args) == 1 and node.args[0].op == "name"
        if name == "first" and of_column and leaf_of_first(column) in self.scope.leaves:
            return self.emit("leaf", detail=leaf_of_first(column))
        self.check_function(name, len(node.args))
        slots = yield from self.arguments(node)
        if name == "where":
            return (yield from self.where(*slots))
        if name in ("min", "max"):
            return reduce(lambda a, b: self.apply(name, a, b), slots)
        if name == "mod":
            periods = self.apply("floor", self.apply("/", *slots))
            return self.apply("-", slots[0], self.apply("*", slots[1], periods))
        return self.apply(name, *slots)

    def check_function(self, name: str, count: int) -> None:
        key = self.keys[-1]
        if name in _ONLY_ALLOWED_IN:
            fix = f"Use it in {_ONLY_ALLOWED_IN[name]}, on one argument, and not inside itself."
            raise bad_config(key, f"{name}() cannot be used here.", fix)
        if name not in ARITY:
            fix = suggest(name, [*ARITY, *self.scope.networks])
            if name in self.scope.leaves or name in self.scope.defines:
                fix = "Write * before the bracket."
            elif name == "ln":
                fix = "The natural logarithm is log()."
            raise bad_config(key, f"Unknown function '{name}'.", fix)
        if count != (ARITY[name] or max(2, count)):
            message = f"{name}() takes {ARITY[name] or 'two or more'} argument(s), not {count}."
            raise bad_config(key, message, "Correct the call.")

    def output(self, target: Node, index: int | None) -> Call[int]:
        name, key = target.name, self.keys[-1]
        if name not in self.scope.networks:
            yield self.visit(target)
            message = f"'{name}' is a single number, and cannot be indexed."
            raise bad_config(key, message, "Remove the brackets.")
        signature = self.scope.networks[name]
        if (index is None and signature.outputs > 1) or (index or 0) >= signature.outputs:
            fix = f"Write {name}[i], with i from 0 to {signature.outputs - 1}, or raise its `outputs`."
            raise bad_config(key, f"The network '{name}' has {signature.outputs} output(s).", fix)
        if target.op == "call" and len(target.args) != len(signature.inputs):
            message = f"The network '{name}' takes {len(signature.inputs)} input(s), not {len(target.args)}."
            raise bad_config(key, message, "Give one argument for each of its `inputs`.")
        given = yield from self.arguments(target)
        inputs = given or (yield from gather(self.add(*declared) for declared in signature.inputs))
        network = self.emit("network", tuple(self.tensor(self.as_number(slot)) for slot in inputs), name)
        return self.emit("output", (network,), index or 0)

    def apply(self, op: str, *slots: int) -> int:
        constants = [self.constant(slot) for slot in slots]
        undefined = [slot for slot, value in zip(slots, constants, strict=True) if math.isnan(value or 0)]
        if undefined and op != "where":  # Propagate a NaN constant, which a comparison would turn into false.
            return undefined[0]
        if None not in constants:
            return self.emit("constant", detail=_fold(op, constants))
        count = OPERATIONS[op].logical_operands
        args = [*map(self.as_logical, slots[:count]), *map(self.as_number, slots[count:])]
        return self.emit(op, tuple(map(self.tensor, args) if op == "atan2" else args))

    def where(self, condition: int, a: int, b: int) -> Call[int]:
        if (fixed := self.constant(condition)) is not None:
            return condition if math.isnan(fixed) else a if fixed else b
        taken, a, b = self.as_logical(condition), self.as_number(a), self.as_number(b)
        if self.instructions[a].singular:
            a = yield self.gate_branch(a, taken)
        if self.instructions[b].singular:
            b = yield self.gate_branch(b, self.emit("not", (taken,)))
        return self.apply("where", taken, self.tensor(a) if self.constant(b) is not None else a, b)

    def gate_branch(self, slot: int, taken: int) -> Call[int]:
        """Copy a branch of `where`, with its inputs gated so that no gradient leaves it where not `taken`.

        Otherwise the backward pass would multiply a zero by the branch's infinite slope, and give NaN.
        """
        old, new = self.instructions[slot], slot
        if old.logical or old.op == "constant":
            return slot
        if (slot, taken) not in self.gated:
            self.keys.append(old.key)
            if old.singular:
                args = yield from gather(self.gate_branch(arg, taken) for arg in old.args)
                if old.op == "network":  # A NaN input would spoil the gradient of the weights.
                    args = [
                        self.emit("where", (taken, arg, self.emit("constant", detail=0.0))) for arg in args
                    ]
                new = self.emit(old.op, tuple(args), old.detail)
            leaves_branch = not old.singular or old.op == "output"
            self.gated[slot, taken] = self.emit("gate", (taken, new)) if leaves_branch else new
            self.keys.pop()
        return self.gated[slot, taken]

    def as_logical(self, slot: int) -> int:
        if self.instructions[slot].logical:
            return slot
        return self.emit("!=", (self.tensor(slot), self.emit("constant", detail=0.0)))

    def as_number(self, slot: int) -> int:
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
        self.results = [run_trampoline(builder.add(node, key)) for node, key in expressions]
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

    def check_constants(self) -> None:
        """Refuse a constant that is not finite, except in a branch of `where`, which may never be taken."""
        for step in (self.instructions[slot] for slot in self.needed(self.results, branches=False)):
            if step.op == "constant" and step.singular:
                message = f"A constant part of this expression comes to {step.detail}."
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
