"""report.html and the plots in it."""

from __future__ import annotations

import base64
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import TYPE_CHECKING

from node_cli.report import sections
from node_cli.report.markup import Html, tag
from node_cli.report.verdict import judge
from node_cli.report.view import View
from node_cli.runs.files import write_bytes, write_text

if TYPE_CHECKING:
    from node_cli.report.canvas import Plot

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_PIXELS_AN_INCH = 100
_SECTIONS = {
    "network": "Networks",
    "loss": "Training",
    "starts": "Training",
    "parameters": "Parameters",
}  # By a plot's name.


def write_report(view: View) -> None:
    with _collector_paused():
        from node_cli.report.plots import draw  # Only a run that gets this far pays for matplotlib.

        plots = draw(view)
    for plot in plots:
        write_bytes(view.folder / "plots" / f"{plot.name}.png", plot.png)
    write_text(view.folder / "report.html", _page(view, plots))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Matplotlib allocates enough to trigger full garbage collections, which scan all of torch's objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _page(view: View, plots: list[Plot]) -> str:
    figures: dict[str, list[Html]] = {"Fit": [], "Networks": [], "Training": [], "Parameters": []}
    for plot in plots:
        section = next((title for start, title in _SECTIONS.items() if plot.name.startswith(start)), "Fit")
        if plot.inches:
            figures[section].append(_figure(plot))
    verdict = judge(view.result, view.findings, view.config.loss_name)
    findings = {"Findings": list(sections.findings(view))}
    serious = any(finding.severity != "advice" for finding in view.findings)
    parts = (findings if serious else {}) | {
        "Fit": [*figures["Fit"][:1], *sections.errors(view), *figures["Fit"][1:]],
        "Parameters": [*sections.parameters(view, verdict), *figures["Parameters"]],
        "Networks": figures["Networks"],
        "Training": figures["Training"],
        **findings,
        "Data": list(sections.data(view)),
        "Method": list(sections.method(view)),
    }
    parts = {title: content for title, content in parts.items() if any(content)}
    status = "in doubt" if verdict.doubts and view.result.status == "completed" else view.result.status
    body = tag(
        "main",
        tag("h1", view.folder.name, " ", tag("span", status, kind=f"status {status.replace(' ', '-')}")),
        *sections.banner(view, verdict),
        tag("nav", *(tag("a", title, href=f"#{title.lower()}") for title in parts)),
        *sections.overview(view, verdict),
        *(tag("section", tag("h2", title), *each, id=title.lower()) for title, each in parts.items()),
    )
    return f'<!doctype html>\n<html lang="en">\n{_head(view)}\n{tag("body", body)}\n</html>\n'


def _head(view: View) -> Html:
    style = files("node_cli.report").joinpath("page.css").read_text(encoding="utf-8")
    settings = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    )
    return tag("head", settings, tag("title", f"{view.folder.name}: node-train"), tag("style", Html(style)))


def _figure(plot: Plot) -> Html:
    """The picture is inside the page, so that the page can be sent on by itself."""
    source = base64.b64encode(plot.png).decode()
    width = round(plot.inches * _PIXELS_AN_INCH)
    image = Html(f'<img src="data:image/png;base64,{source}" width="{width}" alt="plots/{plot.name}.png">')
    return tag("figure", image, tag("figcaption", plot.caption, " ", tag("code", f"plots/{plot.name}.png")))
