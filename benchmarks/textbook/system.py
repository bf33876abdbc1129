"""The systems of systems.yaml. Python evaluates their expressions, independently of node-train."""

import ast
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

HALVES = ("tuning", "held-out")
Values = Mapping[str, float]

# A root of a state that has reached zero is zero, also where the solver's error carries the state below it.
_FUNCTIONS = {name: getattr(math, name) for name in ("exp", "log", "sin", "cos", "floor")} | {
    "sqrt": lambda x: math.sqrt(max(x, 0.0)),
    "power": lambda x, exponent: max(x, 0.0) ** exponent,
    "where": lambda condition, a, b: a if condition else b,
}


class _Roots(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        whole = isinstance(node.right, ast.Constant) and isinstance(node.right.value, int)
        if isinstance(node.op, ast.Pow) and not whole:
            return ast.Call(ast.Name("power"), [node.left, node.right], [])
        return node


@cache
def _python(expression: str | float) -> str:
    return ast.unparse(_Roots().visit(ast.parse(str(expression).replace("^", "**"), mode="eval")))


def evaluate(expression: str | float, values: Values) -> float:
    return eval(_python(expression), _FUNCTIONS | dict(values))


@dataclass(frozen=True)
class System:
    name: str
    half: str
    starts: dict[str, str | int]  # Each state's initial value: a parameter, a constant or 0.
    truth: dict[str, float]
    constants: list[dict[str, float]]  # For each trajectory.
    dimensions: dict[str, str]  # Of the time, the states, the parameters and the constants.
    observe: dict[str, str]
    equations: dict[str, str]
    until: float
    samples: int = 40
    first: float | None = None
    max: dict[str, float] = field(default_factory=dict)
    define: dict[str, str] = field(default_factory=dict)
    events: dict[str, dict[str, Any]] = field(default_factory=dict)
    breaks: list[str] = field(default_factory=list)
    stiff: bool = False
    box: dict[str, list[float]] | None = None
    box_until: float | None = None

    @property
    def times(self) -> np.ndarray:
        if self.first is None:
            return np.linspace(0, float(self.until), self.samples)
        return np.append(0, np.geomspace(float(self.first), float(self.until), self.samples - 1))

    @property
    def base_dimensions(self) -> list[str]:
        return sorted(set(re.findall("[A-Z]", " ".join(self.dimensions.values()))))

    def function(self, expressions: Iterable[str], values: Values) -> Callable[[float, list[float]], list]:
        """The expressions as a function of the time and the states, at these parameters and constants."""
        results = ", ".join(map(_python, expressions))
        used = {name: text for name, text in self.define.items() if re.search(rf"\b{name}\b", results)}
        lines = [
            f"[{', '.join(self.starts)}] = _states",
            *(f"{name} = {_python(text)}" for name, text in used.items()),
            f"return [{results}]",
        ]
        scope = _FUNCTIONS | dict(values)
        exec(_compiled("def _function(t, _states):\n    " + "\n    ".join(lines)), scope)
        return scope["_function"]

    def factors(self, base: Values) -> dict[str, float]:
        """The factor from natural units for each name and column, given the factor for each base unit."""
        factors = {name: float(evaluate(text, base)) for name, text in self.dimensions.items()}
        natural = dict.fromkeys(factors, 1.0)
        return factors | {
            column: evaluate(text, factors) / evaluate(text, natural) for column, text in self.observe.items()
        }


@cache
def _compiled(source: str) -> Any:
    return compile(source, "systems.yaml", "exec")


def _system(name: str, half: str, spec: dict[str, Any]) -> System:
    sections = [spec.pop(key, {}) for key in ("states", "fit", "known")]
    dimensions = {"t": "T"} | {key: text.split()[1] for part in sections for key, text in part.items()}
    starts, truth, known = ({key: text.split()[0] for key, text in part.items()} for part in sections)
    for state, start in starts.items():
        if start == "0" or dimensions[state] == "1":
            starts[state] = int(start)
        elif start not in truth:
            starts[state] = constant = f"{state}_start"
            known[constant], dimensions[constant] = start, dimensions[state]
    columns = np.broadcast_arrays(*(np.array(text.split("|"), float) for text in known.values()))
    constants = [dict(zip(known, map(float, row), strict=True)) for row in zip(*columns, strict=True)]
    observe = spec.pop("observe", None) or {state: state for state in spec.pop("measure", starts)}
    truth = {key: float(text) for key, text in truth.items()}
    return System(name, half, starts, truth, constants or [{}], dimensions, observe, **spec)


@cache
def systems() -> dict[str, System]:
    families = yaml.safe_load(Path(__file__).with_name("systems.yaml").read_text(encoding="utf-8"))
    return {
        name: _system(name, HALVES[position % 2], spec)
        for family in families.values()
        for position, (name, spec) in enumerate(family.items())
    }
