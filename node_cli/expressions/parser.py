"""Text to a tree. Python's parser will not do: `lambda` and `in` are fine names here, and `^` is a power."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce

from node_cli.diagnostic import DiagnosticError, bad_config
from node_cli.expressions.shapes import Table

MAX_DEPTH, MAX_NESTING = 200, 100  # Of the tree and of brackets, well inside Python's recursion limit.
_LONGEST_RUN = 100  # A sum of more terms is split into halves, so that its tree stays shallow.
KEYWORDS = ("and", "or", "not")
RESERVED = ("t", "pi", *KEYWORDS)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_BINDING = {"or": 1, "and": 2, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5, "*": 6, "/": 6, "^": 8}
_NOT_BINDING, _SIGN_BINDING = 3, 7
NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(
    rf"\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)|(?P<name>{NAME.pattern})"
    r"|(?P<symbol>\*\*|<=|>=|==|!=|[-+*/^<>()\[\],:])|(?P<other>\S))"
)
_HINTS = {
    "=": "Compare with ==.",
    "&": "Write `and`.",
    "|": "Write `or`, or abs(x).",
    "!": "Write `not`.",
    "@": "Write matmul(a, b).",
    "%": "Write mod(a, b).",
    ".": "Functions need no prefix: write sin(x).",
    "−": "That is a typographic minus: type - instead.",
    "if": "Write where(condition, a, b).",
}


@dataclass(frozen=True)
class Node:
    """`op` is number, table, name, call, list, neg, not, a binary operator, index or subscript.

    `x[2]` is an index, and any other brackets after a value are a subscript. Its first argument is that
    value, and the others may be slices of three arguments, which are blank where they were left out.
    """

    op: str
    args: tuple[Node, ...] = ()
    name: str = ""
    value: float = 0.0
    table: Table | None = None

    def walk(self) -> Iterator[Node]:
        """Each node once, though the middle of `a < b < c` has two parents."""
        pending, seen = [self], set()
        while pending:
            node = pending.pop()
            if id(node) not in seen:
                seen.add(id(node))
                yield node
                pending.extend(reversed(node.args))

    def names(self) -> list[str]:
        return list(dict.fromkeys(node.name for node in self.walk() if node.op == "name"))


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    position: int


def parse(text: object, key: str) -> Node:
    if isinstance(text, int | float):
        if not abs(text) <= sys.float_info.max:
            raise bad_config(key, "A number here is not finite.", "Write one below 1e308, or an expression.")
        return Node("number", value=float(text))
    if not isinstance(text, str) or not text.strip():
        raise bad_config(key, f"Expected an expression, not {text!r}.", "Write a number or a formula.")
    return _parsed(text, key)


@lru_cache(maxsize=8192)
def _parsed(text: str, key: str) -> Node:
    return _Parser(text, key).parse()


def _summed(terms: list[tuple[str, Node]]) -> Node:
    """Each term comes with its sign."""
    if (count := len(terms)) > _LONGEST_RUN:
        return Node("+", (_summed(terms[: count // 2]), _summed(terms[count // 2 :])))
    (sign, first), *others = terms
    start = first if sign == "+" else Node("neg", (first,))
    return reduce(lambda left, term: Node(term[0], (left, term[1])), others, start)


def _tokens(text: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(text.rstrip()):
        kind = str(match.lastgroup)
        word = match.group(kind)
        yield _Token("symbol" if word in KEYWORDS else kind, "^" if word == "**" else word, match.start(kind))
    yield _Token("end", "", len(text))


def _depth(root: Node) -> int:
    depth, level = 0, [root]
    while level and depth <= MAX_DEPTH:
        depth, level = depth + 1, list({id(below): below for node in level for below in node.args}.values())
    return depth


class _Parser:
    def __init__(self, text: str, key: str) -> None:
        self.text, self.key = text, key
        self.tokens = list(_tokens(text))[::-1]
        self.nesting = 0

    @property
    def next(self) -> _Token:
        return self.tokens[-1]

    def parse(self) -> Node:
        node = self.expression(0)
        if self.next.kind != "end":
            raise self.unexpected("an operator")
        if _depth(node) > MAX_DEPTH:
            raise self.too_deep(MAX_DEPTH)
        return node

    def expression(self, min_binding: int) -> Node:
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            raise self.too_deep(MAX_NESTING)
        left = self.operand()
        while _BINDING.get(self.next.text, 0) > min_binding:
            if self.next.text in ("+", "-"):
                left = self.sum(left)
            else:
                left = self.comparison(left) if self.next.text in COMPARISONS else self.binary(left)
        self.nesting -= 1
        return left

    def binary(self, left: Node) -> Node:
        op = self.tokens.pop().text
        return Node(op, (left, self.expression(_SIGN_BINDING if op == "^" else _BINDING[op])))

    def sum(self, first: Node) -> Node:
        terms = [("+", first)]
        while self.next.text in ("+", "-"):
            terms.append((self.tokens.pop().text, self.expression(_BINDING["+"])))
        return _summed(terms)

    def comparison(self, left: Node) -> Node:
        """`a < b < c` means both comparisons, as in mathematics."""
        whole = link = self.binary(left)
        while self.next.text in COMPARISONS:
            link = self.binary(link.args[1])
            whole = Node("and", (whole, link))
        return whole

    def operand(self) -> Node:
        if self.accept("-"):
            return Node("neg", (self.expression(_SIGN_BINDING),))
        if self.accept("+"):
            return self.expression(_SIGN_BINDING)
        if self.accept("not"):
            return Node("not", (self.expression(_NOT_BINDING),))
        node = self.atom()
        while self.accept("["):
            node = self.subscript(node)
        return node

    def atom(self) -> Node:
        if self.accept("("):
            inner = self.expression(0)
            self.expect(")")
            return inner
        if self.accept("["):
            return Node("list", self.items("]"))
        if self.next.kind == "number":
            return parse(float(self.tokens.pop().text), self.key)
        if self.next.kind != "name":
            raise self.unexpected("a number, a name or (")
        name = self.tokens.pop().text
        return Node("call", self.items(")"), name) if self.accept("(") else Node("name", name=name)

    def items(self, closing: str) -> tuple[Node, ...]:
        items = [self.expression(0)]
        while self.accept(","):
            items.append(self.expression(0))
        self.expect(closing)
        return tuple(items)

    def subscript(self, target: Node) -> Node:
        items = [self.slice()]
        while self.accept(","):
            items.append(self.slice())
        self.expect("]")
        if len(items) == 1 and items[0].op == "number" and items[0].value.is_integer():
            return Node("index", (target,), value=items[0].value)
        return Node("subscript", (target, *items))

    def slice(self) -> Node:
        """Or a plain expression, if no colon comes."""
        blank = Node("blank")
        parts = [blank if self.next.text == ":" else self.expression(0)]
        while len(parts) < 3 and self.accept(":"):
            parts.append(blank if self.next.text in (":", ",", "]") else self.expression(0))
        return parts[0] if len(parts) == 1 else Node("slice", (*parts, blank)[:3])

    def accept(self, symbol: str) -> bool:
        found = self.next.kind == "symbol" and self.next.text == symbol
        if found:
            self.tokens.pop()
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.unexpected(symbol)

    def unexpected(self, wanted: str) -> DiagnosticError:
        token = self.next
        found = "the end" if token.kind == "end" else f"'{token.text}' at character {token.position + 1}"
        if token.kind == "end":
            fix = "Finish it. Inside YAML's brackets, an expression with a comma needs quotes."
        elif token.kind in ("name", "number") or token.text == "(":
            fix = "A product needs its *, as in 2*x."
        else:
            fix = "Expressions have + - * / ^, comparisons, and, or, not, and functions such as exp(x)."
        message = f"In `{self.text[:200]}`, expected {wanted} but found {found}."
        return bad_config(self.key, message, _HINTS.get(token.text, fix))

    def too_deep(self, limit: int) -> DiagnosticError:
        message = f"The expression is more than {limit} operations deep."
        return bad_config(self.key, message, "Split it into named parts under `define`.")
