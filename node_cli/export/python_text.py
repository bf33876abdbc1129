"""Expression programs as readable Python. A user's name becomes a variable only if it is a harmless one."""

import keyword
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate, groupby

from node_cli.data.elements import LARGE
from node_cli.export.name_runs import runs
from node_cli.expressions.builder import Instruction
from node_cli.expressions.operations import ARRAY_OPERATIONS, OPERATIONS
from node_cli.expressions.program import Program
from node_cli.expressions.shapes import Table

_RESERVED = {
    "self",
    "torch",
    "math",
    "t",
    "state",
    "inputs",
    "constants",
    "values",
    "like",
    "columns",
    "gate",
}
_RESERVED |= {"larger", "smaller", "len", "INPUTS", "__debug__", "aligned", "features", "flattened"}
_ATOM = 9
_INFIX = {"or": ("|", 2), "and": ("&", 3), "+": ("+", 4), "-": ("-", 4), "*": ("*", 5), "/": ("/", 5)}
_INFIX |= {symbol: (symbol, 1) for symbol in ("<", "<=", ">", ">=", "==", "!=")}
_PREFIX, _SIGN, _POWER = {"neg": "-", "not": "~"}, 6, 7
_HELPERS = {"max": "larger", "min": "smaller", "gate": "gate"}
_LONGEST_INLINE = 70


def literal(value: object) -> str:
    """Plain data as Python source."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else f"{'-' * (value < 0)}math.inf"
    return repr(value)


def names_literal(names: Sequence[str]) -> str:
    parts = (
        f"*elements({run.before!r}, {list(run.shape)}, {run.after!r}{f', {run.first}' * bool(run.first)})"
        if run.shape
        else repr(run.names[0])
        for run in runs(names)
    )
    return f"[{', '.join(parts)}]"


def numbers_literal(values: Sequence[float], step: int) -> str:
    """In short where many in a row differ by `step`, which is 0 or 1."""
    parts: list[str] = []
    for _, group in groupby(enumerate(values), lambda pair: pair[1] - step * pair[0]):
        run = [value for _, value in group]
        short = f"*range({run[0]}, {run[-1] + 1})" if step else f"*[{literal(run[0])}] * {len(run)}"
        parts += [short] if len(run) >= LARGE else map(literal, run)
    return f"[{', '.join(parts)}]"


def has_arrays(program: Program) -> bool:
    return any(step.shape for _, step in program.live)


class Body:
    """The statements of one method. `leaves`, `networks` and `tables` give the Python that reads each."""

    def __init__(
        self,
        program: Program,
        leaves: Mapping[str, str],
        networks: Mapping[str, str],
        tables: Callable[[Table], str],
        shared: Collection[str] = (),  # The leaves that are the same in every row.
    ) -> None:
        self.shared = shared
        self.program, self.leaves, self.networks, self.tables = program, leaves, networks, tables
        self.lines: list[str] = []
        self.taken = {*_RESERVED, *(ARRAY_OPERATIONS if has_arrays(program) else ())}
        self.texts: dict[int, tuple[str, int]] = {}  # Each slot's Python, and how tightly that binds.

    def returning(self, outputs: int, like: str) -> list[str]:
        """The results that make the first `outputs` columns."""
        count = sum(end <= outputs for end in accumulate(map(math.prod, self.program.shapes)))
        results, shapes = self.program.results[:count], self.program.shapes[:count]
        steps = {slot: self.program.instructions[slot] for slot in self.program.needed(results)}
        uses = Counter([*results, *(arg for step in steps.values() for arg in step.args)])
        defined = {s.key: slot for slot, s in steps.items() if ".define." in s.key and s.op != "leaf"}
        names = {slot: key.partition(".define.")[2] for key, slot in defined.items()}
        for slot, step in steps.items():
            text, binding = self.expression(step, like)
            name = step.detail if step.op in ("leaf", "network") else names.get(slot)
            worth_a_line = name or len(text) > _LONGEST_INLINE or (uses[slot] > 1 and step.op != "output")
            if worth_a_line and step.op != "constant" and text != "t":
                variable = self.variable(name or "part")
                self.lines.append(f"{variable} = {text}")
                text, binding = variable, _ATOM
            self.texts[slot] = text, binding
        texts = [self.texts[slot][0] for slot in results]
        if not any(shapes):
            return [*self.lines, "return columns(", *(f"    {text}," for text in (like, *texts)), ")"]
        texts = [t if shape else f"like({like}, {t})" for t, shape in zip(texts, shapes, strict=True)]
        arguments = (like, literal(shapes), *texts)
        return [*self.lines, "return flattened(", *(f"    {text}," for text in arguments), ")"]

    def variable(self, name: str) -> str:
        plain = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
        stem = plain.strip("_") if plain.strip("_").isidentifier() else "part"
        candidates = (stem, *(f"{stem}_{count}" for count in range(1, len(self.taken) + 2)))
        chosen = next(c for c in candidates if c not in self.taken and not keyword.iskeyword(c))
        self.taken.add(chosen)
        return chosen

    def operand(self, step: Instruction, position: int, least: int = 0) -> str:
        slot = step.args[position]
        (text, binding), rank = self.texts[slot], len(self.program.instructions[slot].shape)
        elementwise = step.op in OPERATIONS or step.op == "network"
        if elementwise and rank < len(step.shape) and self.has_rows(slot):
            return f"aligned({text}, {rank}, {len(step.shape)})"
        return text if binding >= least else f"({text})"

    def has_rows(self, slot: int) -> bool:
        """Whether it may differ from row to row. If not, it broadcasts as it is."""
        step = self.program.instructions[slot]
        return step.detail not in self.shared if step.op == "leaf" else step.op not in ("constant", "table")

    def expression(self, step: Instruction, like: str) -> tuple[str, int]:
        if step.op in _INFIX:
            symbol, binding = _INFIX[step.op]
            left, right = self.operand(step, 0, max(binding, 2)), self.operand(step, 1, binding + 1)
            return f"{left} {symbol} {right}", binding
        if step.op == "^":
            return f"{self.operand(step, 0, _ATOM)} ** {self.operand(step, 1, _ATOM)}", _POWER
        if step.op in _PREFIX:
            return _PREFIX[step.op] + self.operand(step, 0, _POWER), _SIGN
        if step.op == "constant":
            text = literal(float(step.detail))
            return text, _SIGN if text.startswith("-") else _ATOM
        listed = ", ".join(self.operand(step, position) for position in range(len(step.args)))
        if step.op in ARRAY_OPERATIONS:
            options = (self.tables(o) if isinstance(o, Table) else literal(o) for o in step.detail.options)
            return f"{step.op}({', '.join([listed, *options])})", _ATOM
        side_by_side = f"features({like}, {list(step.shape)}, " if step.shape else f"columns({like}, "
        special: dict[str, Callable[[], str]] = {
            "leaf": lambda: self.leaves[step.detail],
            "table": lambda: self.tables(step.detail),
            "network": lambda: f"{self.networks[step.detail]}({side_by_side}{listed}))",
            "output": lambda: f"{listed}[..., {step.detail}]",
            "tensor": lambda: f"like({like}, {listed})",
        }
        call = f"{_HELPERS.get(step.op, f'torch.{step.op}')}({listed})"
        return special[step.op]() if step.op in special else call, _ATOM
