"""From a parsed expression to instructions, with common subexpressions computed once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.arrays import EDGES, FIRST_EDGE, FUNCTIONS, Arrays, Edge, Index
from node_cli.expressions.folding import fold, fold_array
from node_cli.expressions.operations import ALIASES, ARITY, ARRAY_OPERATIONS, OPERATIONS, SELECTIONS, Form
from node_cli.expressions.parser import Node
from node_cli.expressions.scope import Scope, leaf_of_first
from node_cli.expressions.shapes import Shape, Table, check_shape, described, joint_shape
from node_cli.expressions.trampoline import Call, gather

_ONLY_ALLOWED_IN = {"first": "an initial value", "diff": "`observe`", "diff2": "`observe`"}
_DELAYS = ("delay", "delayed", "lag", "lagvalue", "past", "history")  # What other programs call it.


@dataclass(frozen=True)
class Instruction:
    op: str  # An operation, an array operation, or one of constant, table, leaf, network, output, tensor.
    args: tuple[int, ...] = ()
    detail: Any = None
    key: str = field(default="", compare=False)
    logical: bool = False
    # Whether this or any instruction that it depends on can be infinite, or have an infinite slope.
    singular: bool = False
    shape: Shape = ()


class Builder:
    """Resolves names and appends instructions. A slot is an instruction's position."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.instructions: list[Instruction] = []
        self.slots: dict[tuple[str, tuple[int, ...], Any], int] = {}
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
        if (slot := self.slots.get((op, args, detail))) is not None:
            return slot
        singular = any(self.instructions[arg].singular for arg in args) or self.is_singular(op, args, detail)
        logical, shape = op in OPERATIONS and OPERATIONS[op].logical, self.shape_of(op, args, detail)
        slot = self.slots[op, args, detail] = len(self.instructions)
        self.instructions.append(Instruction(op, args, detail, self.keys[-1], logical, singular, shape))
        return slot

    def shape_of(self, op: str, args: tuple[int, ...], detail: Any) -> Shape:
        if op == "leaf":
            return self.scope.shapes.get(detail, ())
        if op == "table":
            return tuple(detail.values.shape)
        return detail.shape if isinstance(detail, Form) else self.joint_shape(op, args, detail)

    def joint_shape(self, op: str, slots: Sequence[int], detail: Any = None) -> Shape:
        shapes = [shape for slot in slots if (shape := self.instructions[slot].shape)]
        if (joint := joint_shape(*shapes)) is None:
            what = f"The network '{detail}'" if op == "network" else f"`{op}`"
            message = f"{what} cannot combine {' and '.join(map(described, dict.fromkeys(shapes)))}."
            fix = (
                "From the last axis back, lengths must be equal or 1. Slice one, or add an axis: x[:, None]."
            )
            raise bad_config(self.keys[-1], message, fix)
        return joint and check_shape(joint, self.keys[-1])

    def is_singular(self, op: str, args: tuple[int, ...], detail: Any) -> bool:
        if op in ("constant", "table"):
            return not (math.isfinite(detail) if op == "constant" else np.isfinite(detail.values).all())
        if op == "^" and self.constant(args[1]) in (2, 3, 4):
            return False
        return op in OPERATIONS and OPERATIONS[op].singular

    def constant(self, slot: int) -> float | None:
        instruction = self.instructions[slot]
        return float(instruction.detail) if instruction.op == "constant" else None

    def values(self, slot: int) -> NDArray[np.float64] | None:
        """Of a constant or a table."""
        step = self.instructions[slot]
        if step.op == "constant":
            return np.array(step.detail, np.float64)
        return step.detail.values if step.op == "table" else None

    def table(self, values: NDArray[Any], truth: bool = False) -> int:
        if not values.ndim:
            return self.emit("constant", detail=float(values))
        return self.emit("table", detail=Table.of(values, truth=truth))

    def visit(self, node: Node) -> Call[int]:
        match node.op:
            case "number":
                return self.emit("constant", detail=node.value)
            case "name":
                return (yield from self.name(node.name))
            case "call":
                return (yield from self.call(node))
            case "table":
                return self.emit("table", detail=node.table)
            case "list":
                return Arrays(self).listed([*map(self.as_number, (yield from self.arguments(node)))])
            case "index" | "subscript":
                return (yield from self.subscript(node))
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
        if name in FUNCTIONS and (name not in ARITY or len(node.args) == 1):
            return (yield from self.array_function(node))
        if name not in ARITY:
            self.refuse_other_time(node.name, node.args)
        self.check_function(name, len(node.args))
        slots = yield from self.arguments(node)
        if name == "where":
            return (yield from self.where(*slots))
        if name == "choose":
            return (yield from self.choose(*slots))
        if name in ("min", "max"):
            return reduce(lambda a, b: self.apply(name, a, b), slots)
        if name == "mod":
            periods = self.apply("floor", self.apply("/", *slots))
            return self.apply("-", slots[0], self.apply("*", slots[1], periods))
        return self.apply(name, *slots)

    def refuse_other_time(self, name: str, arguments: Sequence[Node]) -> None:
        """`x(t - 17)` must not be taken for a product that lacks its *."""
        key, varies = self.keys[-1], self.scope.declares(name) and name not in self.scope.constants
        if varies and [(each.op, each.name) for each in arguments] == [("name", "t")]:
            raise bad_config(key, f"'{name}' is a value, and takes no time.", f"Write {name} alone.")
        of_time = any("t" in each.names() for each in arguments)
        if (varies and of_time) or (name.lower() in _DELAYS and not self.scope.declares(name)):
            message = f"Delays are not supported: '{name}' cannot give a value at another time."
            fix = "Approximate the delay by a chain of states, or shift an input's column in the table."
            raise bad_config(key, message, fix)

    def check_function(self, name: str, count: int) -> None:
        key = self.keys[-1]
        if name in _ONLY_ALLOWED_IN:
            fix = f"Use it in {_ONLY_ALLOWED_IN[name]}, on one argument, and not inside itself."
            fix += " It is a rate in time: along an array, write u[1:] - u[:-1]." * (name != "first")
            raise bad_config(key, f"{name}() cannot be used here.", fix)
        if name not in ARITY:
            fix = suggest(name, [*(ARITY | FUNCTIONS), *self.scope.networks])
            if name in self.scope.leaves or name in self.scope.defines:
                fix = f"'{name}' is a value. If a product is meant, write * before the bracket."
            elif name == "ln":
                fix = "The natural logarithm is log()."
            raise bad_config(key, f"Unknown function '{name}'.", fix)
        if count != (ARITY[name] or max(2, count)):
            message = f"{name}() takes {ARITY[name] or 'two or more'} argument(s), not {count}."
            raise bad_config(key, message, "Correct the call.")

    def array_function(self, node: Node) -> Call[int]:
        usage, counts = FUNCTIONS[node.name]
        if len(node.args) not in counts:
            message = f"{node.name}() does not take {len(node.args)} argument(s)."
            raise bad_config(self.keys[-1], message, f"Write {usage}.")
        arguments: list[Edge] = []
        for position, argument in enumerate(node.args):
            if position >= FIRST_EDGE.get(node.name, math.inf) and self.is_edge(argument):
                arguments.append(argument.name)
            else:
                arguments.append(self.as_number((yield self.visit(argument))))
        return int(getattr(Arrays(self), node.name)(*arguments))

    def is_edge(self, node: Node) -> bool:
        """Whether it is a word for a kind of edge, rather than a fixed value."""
        name, key = node.name, self.keys[-1]
        declared = self.scope.declares(name) or name in self.scope.out_of_scope or name == "pi"
        if node.op == "name" and declared == (name in EDGES):
            if declared:
                message = f"'{name}' is both a kind of edge and a name in this model."
                raise bad_config(key, message, "Rename the model's own.")
            fix = f"An edge is {', '.join(EDGES)} or a fixed value. {suggest(name, EDGES)}"
            raise bad_config(key, f"Unknown edge '{name}'.", fix)
        return node.op == "name" and not declared

    def subscript(self, node: Node) -> Call[int]:
        target, *items = node.args
        if target.name in self.scope.networks:
            if node.op == "index":
                return (yield from self.output(target, int(node.value)))
            message = f"Brackets after the network '{target.name}' hold the number of an output."
            raise bad_config(self.keys[-1], message, f"For a part of output 0, write {target.name}[0][...].")
        slot = self.as_number((yield self.visit(target)))
        if not self.instructions[slot].shape:
            if target.op == "name":
                self.refuse_other_time(target.name, items)
            what = f"'{target.name}'" if target.name else "This"
            message = f"{what} is a single number, and cannot be indexed."
            raise bad_config(self.keys[-1], message, "Remove the brackets.")
        index: list[Index] = [int(node.value)] if node.op == "index" else []
        for item in items:
            index.append((yield from self.index(item)))
        return Arrays(self).indexed(slot, tuple(index))

    def index(self, item: Node) -> Call[Index]:
        if item.op == "name" and item.name == "None" and not self.scope.declares("None"):
            return None
        if item.op != "slice":
            return Arrays(self).index_of((yield self.visit(item)))
        ends: list[int | None] = []
        for end in item.args:
            ends.append(None if end.op == "blank" else Arrays(self).whole((yield self.visit(end)), "A slice"))
        return slice(*ends)

    def output(self, target: Node, index: int | None) -> Call[int]:
        name, key = target.name, self.keys[-1]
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
            return self.emit("constant", detail=float(fold(op, constants)))
        if all(self.instructions[slot].op in ("constant", "table") for slot in slots):
            self.joint_shape(op, slots)
            return self.table(fold(op, [*map(self.values, slots)]), OPERATIONS[op].logical)
        count = OPERATIONS[op].logical_operands
        args = [*map(self.as_logical, slots[:count]), *map(self.as_number, slots[count:])]
        return self.emit(op, tuple(map(self.tensor, args) if op == "atan2" else args))

    def transform(self, op: str, slots: Sequence[int], form: Form) -> int:
        """An array operation."""
        pairs = zip(slots, form.operands, strict=True)
        args = [Arrays(self).broadcast(self.as_number(slot), shape) for slot, shape in pairs]
        steps = [self.instructions[arg] for arg in args]
        if not all(step.op in ("constant", "table") for step in steps):
            return self.emit(op, tuple(map(self.tensor, args)), form)
        truth = (op in SELECTIONS or op == "concat") and all(
            s.op == "table" and s.detail.truth for s in steps
        )
        return self.table(fold_array(op, [*map(self.values, args)], form), truth)

    def fitted(self, slot: int, shape: Shape, key: str) -> int:
        """Broadcast to the shape that its place demands."""
        self.keys.append(key)
        if joint_shape(found := self.instructions[slot].shape, shape) != shape:
            message = f"This comes to {described(found)}, where {described(shape)} is needed."
            fix = (
                "Correct it, or the `shape`."
                if shape
                else "Reduce it, as in sum(u) or u[0], or give a `shape`."
            )
            raise bad_config(key, message, fix)
        slot = Arrays(self).broadcast(slot, shape)
        self.keys.pop()
        return slot

    def where(self, condition: int, a: int, b: int) -> Call[int]:
        shape = self.joint_shape("where", (condition, a, b))
        if (fixed := self.constant(condition)) is not None:
            return Arrays(self).broadcast(condition if math.isnan(fixed) else a if fixed else b, shape)
        if all(self.values(slot) is not None for slot in (condition, a, b)):
            return self.apply("where", condition, a, b)
        taken, a, b = self.as_logical(condition), self.as_number(a), self.as_number(b)
        if self.instructions[a].singular:
            a = yield self.gate_branch(a, taken)
        if self.instructions[b].singular:
            b = yield self.gate_branch(b, self.emit("not", (taken,)))
        return self.apply("where", taken, self.tensor(a) if self.constant(b) is not None else a, b)

    def choose(self, index: int, *options: int) -> Call[int]:
        """Any index but an option's number gives NaN, so that it cannot pass for one of them."""
        taken = [self.apply("==", index, self.table(np.array(i))) for i in range(len(options))]
        chosen = options[-1]
        for i in reversed(range(len(options) - 1)):
            chosen = yield self.where(taken[i], options[i], chosen)
        valid = reduce(lambda a, b: self.apply("or", a, b), taken)
        return (yield from self.where(valid, chosen, self.emit("constant", detail=math.nan)))

    def gate_branch(self, slot: int, taken: int) -> Call[int]:
        """Copy a branch of `where`, with its inputs gated so that no gradient leaves it where not `taken`.

        Otherwise the backward pass would multiply a zero by the branch's infinite slope, and give NaN.
        """
        old, new = self.instructions[slot], slot
        if old.logical or old.op in ("constant", "table"):
            return slot
        if (slot, taken) not in self.gated:
            self.keys.append(old.key)
            if old.singular and self.instructions[taken].shape and old.op in SELECTIONS:
                old = self.instructions[new := (yield self.selected_first(slot))]
            # A condition for each element says nothing of the operands of a sum or a stencil.
            enters = old.singular and not (self.instructions[taken].shape and old.op in ARRAY_OPERATIONS)
            if enters:
                args = yield from gather(self.gate_branch(arg, taken) for arg in old.args)
                if old.op == "network":  # A NaN input would spoil the gradient of the weights.
                    args = [
                        self.emit("where", (taken, arg, self.emit("constant", detail=0.0))) for arg in args
                    ]
                new = self.emit(old.op, tuple(args), old.detail)
            leaves_branch = not enters or old.op == "output"
            self.gated[slot, taken] = self.emit("gate", (taken, new)) if leaves_branch else new
            self.keys.pop()
        return self.gated[slot, taken]

    def selected_first(self, slot: int) -> Call[int]:
        """`log(u)[::2]` as `log(u[::2])`, so that a condition on its elements is one on the operands' too."""
        step = self.instructions[slot]
        if step.op not in SELECTIONS:
            return slot
        inner = self.instructions[(yield self.selected_first(step.args[0]))]
        if inner.op not in OPERATIONS:
            return slot
        args = [
            self.transform(step.op, [arg], step.detail) if self.instructions[arg].shape else arg
            for arg in inner.args
        ]
        return Arrays(self).broadcast(self.apply(inner.op, *args), step.shape)

    def as_logical(self, slot: int) -> int:
        if self.instructions[slot].logical:
            return slot
        return self.emit("!=", (self.tensor(slot), self.emit("constant", detail=0.0)))

    def as_number(self, slot: int) -> int:
        return self.emit("tensor", (slot,)) if self.instructions[slot].logical else slot

    def tensor(self, slot: int) -> int:
        return slot if self.constant(slot) is None else self.emit("tensor", (slot,))
