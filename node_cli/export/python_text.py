"""Expression programs as readable Python. A user's name becomes a variable only if it is a harmless one."""

import keyword
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping

from node_cli.expressions.program import Instruction, Program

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
_RESERVED |= {"larger", "smaller", "len", "INPUTS", "__debug__"}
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


class Body:
    """The statements of one method. `leaves` and `networks` give the Python that reads each name."""

    def __init__(self, program: Program, leaves: Mapping[str, str], networks: Mapping[str, str]) -> None:
        self.program, self.leaves, self.networks = program, leaves, networks
        self.lines: list[str] = []
        self.taken = set(_RESERVED)
        self.texts: dict[int, tuple[str, int]] = {}  # Each slot's Python, and how tightly that binds.

    def returning(self, outputs: int, like: str) -> list[str]:
        results, live = self.program.results[:outputs], self.program.needed(self.program.results[:outputs])
        steps = {slot: self.program.instructions[slot] for slot in live}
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
        return [
            *self.lines,
            "return columns(",
            f"    {like},",
            *(f"    {self.texts[r][0]}," for r in results),
            ")",
        ]

    def variable(self, name: str) -> str:
        plain = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
        stem = plain.strip("_") if plain.strip("_").isidentifier() else "part"
        candidates = (stem, *(f"{stem}_{count}" for count in range(1, len(self.taken) + 2)))
        chosen = next(c for c in candidates if c not in self.taken and not keyword.iskeyword(c))
        self.taken.add(chosen)
        return chosen

    def operand(self, slot: int, least: int) -> str:
        text, binding = self.texts[slot]
        return text if binding >= least else f"({text})"

    def expression(self, step: Instruction, like: str) -> tuple[str, int]:
        args = step.args
        if step.op in _INFIX:
            symbol, binding = _INFIX[step.op]
            return (
                f"{self.operand(args[0], max(binding, 2))} {symbol} {self.operand(args[1], binding + 1)}",
                binding,
            )
        if step.op == "^":
            return f"{self.operand(args[0], _ATOM)} ** {self.operand(args[1], _ATOM)}", _POWER
        if step.op in _PREFIX:
            return _PREFIX[step.op] + self.operand(args[0], _POWER), _SIGN
        if step.op == "constant":
            text = literal(float(step.detail))
            return text, _SIGN if text.startswith("-") else _ATOM
        listed = ", ".join(self.texts[arg][0] for arg in args)
        special: dict[str, Callable[[], str]] = {
            "leaf": lambda: self.leaves[step.detail],
            "network": lambda: f"{self.networks[step.detail]}(columns({like}, {listed}))",
            "output": lambda: f"{listed}[..., {step.detail}]",
            "tensor": lambda: f"like({like}, {listed})",
        }
        call = f"{_HELPERS.get(step.op, f'torch.{step.op}')}({listed})"
        return special[step.op]() if step.op in special else call, _ATOM
