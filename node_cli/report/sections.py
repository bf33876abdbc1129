"""The parts of report.html that are words and numbers."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from node_cli.checks.render import render
from node_cli.checks.summary import SEVERITIES
from node_cli.config import yaml_text
from node_cli.config.stored import to_plain
from node_cli.data.dataset import SPLITS, censoring_column
from node_cli.data.elements import families
from node_cli.diagnostic import Code
from node_cli.report import digest
from node_cli.report.digest import Table, counted, number
from node_cli.report.markup import Html, facts, folded, grid, table, tag
from node_cli.report.model_section import equations
from node_cli.report.verdict import Verdict
from node_cli.report.view import View

_MOST_CORRELATED, _MOST_LISTED, _LARGEST_LISTED = 16, 3000, 64


def banner(view: View, verdict: Verdict) -> Iterator[Html]:
    if not verdict.doubts:
        return
    items = (
        tag("li", tag("code", doubt.code.value), " ", doubt.why, *_what_to_try(doubt.fix))
        for doubt in verdict.doubts
    )
    title = "This run failed." if view.result.status == "failed" else "This result is in doubt."
    more = tag("a", "All findings", href="#findings")
    yield tag("div", tag("strong", title), tag("ul", *items), tag("p", more), kind="doubts", role="alert")


def _what_to_try(fix: str) -> list[Html]:
    return [tag("p", tag("b", "Try:"), " ", fix)] if fix else []


def overview(view: View, verdict: Verdict) -> Iterator[Html]:
    result = view.result
    figures = {
        "loss": number(result.loss, 5),
        "validation loss": None if result.validation_loss is None else number(result.validation_loss, 5),
        **digest.criteria(result),
        "steps": f"{result.steps:,}",
        "time": digest.duration(result.seconds),
        "outcomes": digest.outcomes(result),
    }
    cards = (tag("div", tag("span", name), tag("strong", text)) for name, text in figures.items() if text)
    yield tag("div", *cards, kind="cards")
    if not result.steps and result.status == "completed" and result.stop_reason != "nothing-to-train":
        standing = " They are at a minimum." * (result.stop_reason == "converged")
        yield tag("p", f"No step was taken, so the values are those that the run began with.{standing}")
    elif verdict.ending:
        yield tag("p", verdict.ending)


def findings(view: View) -> Iterator[Html]:
    for finding in sorted(view.findings, key=lambda each: SEVERITIES.index(each.severity)):
        yield tag("pre", render(finding, 110), kind=f"finding {finding.severity}")
    if not view.findings:
        yield tag("p", "None.")


def errors(view: View) -> Iterator[Html]:
    if content := digest.error_table(view.result):
        yield table(content)


def model(view: View, verdict: Verdict) -> Iterator[Html]:
    result = view.result
    tables = [_without_empty_errors(each) for each in digest.parameter_tables(result)]
    values = tag("div", *map(table, tables), kind="values") if tables else Html()
    yield tag("div", equations(view), values, kind="model")
    yield from (tag("p", note, kind="caution") for note in verdict.error_notes)
    if any(each["stderr"] is not None for each in result.parameters.values()):
        method = "Standard errors are from the Jacobian at the fit, with the residual variance SSE/(n − p)."
        if view.config.loss.name == "likelihood":
            method = "Standard errors are from the curvature of the likelihood and of any priors at the fit."
        if any(finding.code == Code.UNEQUAL_NOISE for finding in view.findings):
            method += " They were widened, since the noise is not of one size."
        yield tag("p", f"{method} They assume independent errors and a model of the right form.", kind="note")
    shared = families(each.name for each in view.simulation.timeline.model.scalars).values()
    in_large_arrays = {name for names in shared if len(names) > _LARGEST_LISTED for name in names}
    listed = [name for name in result.parameters if name not in in_large_arrays]
    summarised = sum(len(each.rows) for each in tables) < len(result.parameters)
    if summarised and len(listed) <= _MOST_LISTED and any(name.endswith("]") for name in listed):
        title = "Every value" + " but those of large arrays" * bool(in_large_arrays)
        yield folded(title, table(digest.parameter_table(result, listed)))


def _without_empty_errors(content: Table) -> Table:
    if any(row[-1] != digest.ABSENT for row in content.rows):
        return content
    return Table(content.head[:-1], [row[:-1] for row in content.rows])


def correlations(view: View) -> Iterator[Html]:
    matrix = view.result.correlations or {}
    names = [name for name in matrix if len(matrix) <= _MOST_CORRELATED or not name.endswith("]")]
    total, names = len(names), _most_correlated(matrix, names)
    if len(names) > 1:
        rows = (
            tag("tr", tag("td", name), *(_correlation(matrix[name][other]) for other in names[:index]))
            for index, name in enumerate(names)
            if index
        )
        wide = sum(max(len(name), 6) for name in names) > 80
        yield tag("div", grid(["correlation", *names[:-1]], rows), kind="upright" * wide)
        if len(names) < total:
            yield tag("p", f"The {len(names)} most correlated of {total:,} parameters.", kind="note")


def _most_correlated(matrix: Mapping[str, Mapping[str, float | None]], names: list[str]) -> list[str]:
    def strongest(name: str) -> float:
        return float(np.nanmax([0, *(abs(matrix[name][other] or 0) for other in names if other != name)]))

    chosen = sorted(names, key=strongest, reverse=True)[:_MOST_CORRELATED]
    return [name for name in names if name in chosen]


def _correlation(value: float | None) -> Html:
    if value is None or not math.isfinite(value):
        return tag("td", digest.ABSENT)
    colour = "213,94,0" if value > 0 else "0,114,178"
    return tag("td", f"{value:.2f}", style=f"background:rgba({colour},{0.55 * value**2:.2f})")


def data(view: View) -> Iterator[Html]:
    timeline = view.simulation.timeline
    dataset = timeline.dataset
    if dataset.notes:
        yield tag("ul", *(tag("li", note) for note in dataset.notes))
    if dataset.items:
        return
    timed = dataset.image_shape is None
    yield facts(
        {
            "Trajectories": f"{len(dataset.trajectories):,}" if timed else None,
            "Rows": ", ".join(_rows(view)),
            "Time": f"{min(timeline.origin.min(), timeline.t.min()):.10g} to {timeline.t.max():.10g}"
            if timed
            else None,
        }
    )
    if dataset.columns:
        head = ["column", "role", "values", "empty", "least", "greatest"]
        marks = set(map(censoring_column, dataset.columns))
        columns = families(name for name in dataset.columns if name not in marks)
        yield table(Table(head, [_column(view, *each) for each in columns.items()]))


def _rows(view: View) -> Iterator[str]:
    timeline = view.simulation.timeline
    for split, name in enumerate(SPLITS):
        if len(skipped := timeline.skipped[timeline.split == split]):
            scored = f" ({np.count_nonzero(~skipped):,} scored)" if skipped.any() else ""
            yield f"{len(skipped):,} {name}{scored}"


def _column(view: View, title: str, names: list[str]) -> list[str]:
    timeline = view.simulation.timeline
    roles = {
        "fitted": timeline.model.observation.names,
        f"input, hold: {timeline.dataset.hold}": timeline.dataset.inputs,
        "covariate": timeline.dataset.covariates,
        "read by the model": timeline.model.layout.cells,
    }
    role = next((role for role, columns in roles.items() if not set(names).isdisjoint(columns)), "not fitted")
    known = (values := np.concatenate([*map(timeline.dataset.stacked, names)]))[~np.isnan(values)]
    written = np.count_nonzero(np.nan_to_num(timeline.columns([*map(censoring_column, names)])))
    ends = [number(float(pick(known)) if len(known) else None) for pick in (np.min, np.max)]
    return [
        title if len(names) == 1 else f"{title} ({len(names):,} columns)",
        role,
        f"{len(known):,}" + f" ({written:,} written as limits)" * bool(written),
        f"{len(values) - len(known):,}",
        *ends,
    ]


def method(view: View) -> Iterator[Html]:
    config, result, model = view.config, view.result, view.simulation.timeline.model
    rehearsed = f", rehearsing the rules of {config.device.name}: this was not a run on that device"
    stages = "; ".join(map(str, view.stages)) or config.optimizer.name
    yield facts(
        {
            "Model": f"{config.model.kind}, {_trained(view)}",
            "Solver": _solver(view) if model.dynamics or model.own_loss else None,
            "Gradients": config.sensitivity.name if model.dynamics or model.own_loss else None,
            "Loss": config.loss_name
            + ("" if config.loss.minimize is None else f": {config.loss.minimize}")
            + "".join(f" + {term}" for term in config.loss.add),
            "Optimiser": stages
            + (f"; best of {view.result.starts} starts" * ((view.result.starts or 1) > 1)),
            "Computed by": f"the {result.engine} engine, in {result.dtype}, on {result.device}"
            + rehearsed * config.device.rehearse,
            "Seed": str(config.seed),
        }
    )
    text = yaml_text.dump(to_plain(config))
    yield folded("The whole config", tag("pre", text))


def _trained(view: View) -> str:
    variables = view.variables
    starts = sum(each.column >= variables.model.layout.first_initial for each in variables.per_trajectory)
    own = {"per-trajectory value": len(variables.per_trajectory) - starts, "fitted start": starts}
    parts = [counted(count, noun) for noun, count in own.items() if count]
    return counted(
        variables.size, "trained value"
    ) + f": {variables.shared:,} shared, {', '.join(parts)}" * bool(parts)


def _solver(view: View) -> str:
    used = view.backend.method
    if used.adaptive:
        scaled = view.config.solver.atol is None and used.sizes
        return f"{used.name}, {used.tolerances()}" + ", from each state's size" * bool(scaled)
    by_odeint = used.name == "rk4" and view.simulation.timeline.model.own_loss is not None
    rule = " (the 3/8 rule)" * (by_odeint or view.backend.engine.capabilities.takes_three_eighths_rule(used))
    steps = f"steps of at most {used.fixed_step:g}" if math.isfinite(used.fixed_step) else "one step a sample"
    return f"{used.name}{rule}, {steps}"
