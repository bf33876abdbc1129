"""The formulas of PEtab's observable table. Version 1 gives them no grammar; its tools use SymPy's."""

import re
from collections.abc import Callable

from node_cli.diagnostic import DiagnosticError
from node_cli.expressions.parser import COMPARISONS, NAME, Node, parse
from node_cli.importer import terms
from node_cli.importer.functions import Hoist, applied
from node_cli.importer.source import Source

_MARK = "_"  # Before each name while it is parsed, since `and` and `not` are valid ids.
_NAME_OR_NUMBER = re.compile(rf"[0-9.]+(?:[eE][+-]?[0-9]+)?|({NAME.pattern})")
_LOGIC = {"&&": " and ", "||": " or ", "!(?!=)": " not "}
_AS_WRITTEN = ("sqrt", "log10", "log2", "sign", "erf")
_MATHML = {"pow": "power", "ceil": "ceiling", "log": "ln"}
_INVERSE = re.compile(r"a((?:sin|cos|tan|csc|sec|cot)h?)")


def read_formula(text: str, source: Source, symbol: Callable[[str], Node], hoist: Hoist) -> Node:
    def translated(node: Node) -> Node:
        if node.op in ("name", "number"):
            return symbol(node.name.removeprefix(_MARK)) if node.op == "name" else node
        arguments = [translated(argument) for argument in node.args]
        if node.op == "call":
            return _called(node.name.removeprefix(_MARK).lower(), arguments, source, hoist)
        if node.op not in ("+", "-", "*", "/", "^", "neg", "and", "or", "not", *COMPARISONS):
            raise source.invalid(f"has square brackets in `{text[:200]}`")
        return Node(node.op, tuple(arguments))

    return translated(_parsed(text, source))


def _parsed(text: str, source: Source) -> Node:
    marked = _NAME_OR_NUMBER.sub(lambda found: _MARK * bool(found[1]) + found[0], text)
    for spelling, word in _LOGIC.items():
        marked = re.sub(spelling.replace("|", r"\|"), word, marked)
    try:
        return parse(marked, "")
    except DiagnosticError:
        raise source.invalid(f"has `{text[:200]}`, which cannot be read as a formula") from None


def _called(function: str, arguments: list[Node], source: Source, hoist: Hoist) -> Node:
    if function in _AS_WRITTEN and len(arguments) == 1:
        return terms.call(function, *arguments)
    if function == "log" and len(arguments) == 2:  # SymPy has the base last, and SBML has it first.
        if arguments[1].op != "number":
            raise source.unsupported("log(a, b) with no number for the base b", "Write ln(x)/ln(base).")
        return applied("log", arguments[::-1], source, hoist)
    inverse = _INVERSE.fullmatch(function)
    return applied(
        f"arc{inverse[1]}" if inverse else _MATHML.get(function, function), arguments, source, hoist
    )
