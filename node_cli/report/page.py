"""report.html and the plots in it."""

from __future__ import annotations

import base64
import gc
import hashlib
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
_LEAST_SCALE = 0.6  # On a narrow screen a plot scrolls, since any smaller it could not be read.
_SECTIONS = {
    "network": "Networks",
    "observed": "Observed",
    "residuals": "Residuals",
    "field": "Networks",
    "states": "States",
    "phase": "States",
    "loss": "Training",
    "starts": "Training",
    "parameters": "Parameters",
}  # By a plot's name.


def write_report(view: View) -> None:
    with _collector_paused():
        from node_cli.report.plots import draw  # Only a run that gets this far pays for matplotlib.

        plots, browser = draw(view)
    for plot in plots:
        write_bytes(view.folder / "plots" / f"{plot.name}.png", plot.png)
    write_text(view.folder / "report.html", _page(view, plots, browser))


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


def _page(view: View, plots: list[Plot], browser: Html) -> str:
    figures: dict[str, list[Html]] = {title: [] for title in ("Fit", *_SECTIONS.values())}
    for plot in plots:
        section = next((title for start, title in _SECTIONS.items() if plot.name.startswith(start)), "Fit")
        if plot.inches:
            figures[section].append(_figure(plot))
    verdict = judge(view.result, view.findings, view.config.loss_name)
    beside = [*figures["Observed"], *sections.errors(view)]
    errors = tag("div", *beside, kind="beside") if beside else Html()
    parts = {
        "Model": list(sections.model(view, verdict)),
        "Fit": [*figures["Fit"], errors, *figures["Residuals"]],
        "Trajectories": [browser],
        "States": figures["States"],
        "Parameters": [*sections.correlations(view), *figures["Parameters"]],
        "Networks": figures["Networks"],
        "Training": figures["Training"],
        "Findings": list(sections.findings(view)),
        "Data": list(sections.data(view)),
        "Method": list(sections.method(view)),
    }
    parts = {title: content for title, content in parts.items() if any(content)}
    status = "in doubt" if verdict.doubts and view.result.status == "completed" else view.result.status
    name, script = view.name or view.folder.name, _resource("browser.js") if browser else Html()
    counts = {"Findings": f" ({len(view.findings)})" * bool(view.findings)}
    body = tag(
        "main",
        tag("h1", name, " ", tag("span", status, kind=f"status {status.replace(' ', '-')}")),
        tag("p", "/".join(view.folder.parts[1:][-3:]), kind="note folder"),
        *sections.banner(view, verdict),
        tag("nav", *(tag("a", title + counts.get(title, ""), href=f"#{title.lower()}") for title in parts)),
        *sections.overview(view, verdict),
        *(tag("section", tag("h2", title), *each, id=title.lower()) for title, each in parts.items()),
    )
    body = tag("body", body, script and tag("script", script))
    return f'<!doctype html>\n<html lang="en">\n{_head(name, script)}\n{body}\n</html>\n'


def _resource(name: str) -> Html:
    return Html(files("node_cli.report").joinpath(name).read_text(encoding="utf-8"))


def _head(name: str, script: Html) -> Html:
    """The policy lets nothing be fetched, and no script run but our own."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = _POLICY + f"; script-src 'sha256-{digest}'" * bool(script)
    settings = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    return tag("head", settings, tag("title", f"{name}: node-train"), tag("style", _resource("page.css")))


def _figure(plot: Plot) -> Html:
    """The picture is inside the page, so that the page can be sent on by itself."""
    source = base64.b64encode(plot.png).decode()
    width = round(plot.inches * _PIXELS_AN_INCH)
    size = f'width="{width}" style="min-width:{round(_LEAST_SCALE * width)}px"'
    image = Html(f'<img src="data:image/png;base64,{source}" {size} alt="plots/{plot.name}.png">')
    caption = tag("figcaption", plot.caption, " ", tag("code", f"plots/{plot.name}.png"))
    return tag("figure", tag("div", image, kind="picture"), caption, kind="wide" * (width > 620))
