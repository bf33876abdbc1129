"""HTML in which text is escaped unless it was built here."""

from collections.abc import Iterable
from html import escape

from node_cli.checks.render import printable
from node_cli.report.digest import Table


class Html(str):
    __slots__ = ()


def joined(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else _text(part) for part in parts))


def _text(text: str) -> str:
    return escape("\n".join(map(printable, text.split("\n"))))


def tag(name: str, /, *children: str, **attributes: str) -> Html:
    """`kind` stands for `class`."""
    pairs = "".join(f' {"class" if key == "kind" else key}="{_text(x)}"' for key, x in attributes.items())
    return Html(f"<{name}{pairs}>{joined(children)}</{name}>")


def grid(head: list[str], rows: Iterable[Html]) -> Html:
    heading = tag("tr", *(tag("th", cell) for cell in head))
    return tag("div", tag("table", tag("thead", heading), tag("tbody", *rows)), kind="numbers")


def table(content: Table) -> Html:
    return grid(content.head, (tag("tr", *(tag("td", cell) for cell in row)) for row in content.rows))


def facts(pairs: dict[str, str | None]) -> Html:
    return tag("dl", *(tag(name, x) for k, v in pairs.items() if v for name, x in (("dt", k), ("dd", v))))


def folded(title: str, *children: str) -> Html:
    return tag("details", tag("summary", title), *children)
