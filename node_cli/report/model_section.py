"""The model as it was written, with the values that were fitted, and its noise."""

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from node_cli.data.config import TableConfig
from node_cli.models.config import EquationsConfig, HamiltonianConfig, MlpConfig, ParameterConfig
from node_cli.models.values import initial_of
from node_cli.report.digest import number, with_error
from node_cli.report.markup import Html, joined, tag
from node_cli.report.view import View
from node_cli.target import TargetConfig
from node_cli.training.likelihood.entries import Entry, entries_of, expressions_of

_MOST_OPEN, _MOST_NAMES = 12, 6
_NAME = re.compile(r"((?<![\w.])[^\W\d]\w*)")
Line = tuple[str, str, str]  # What is defined, the expression, and a remark.


def equations(view: View) -> Html:
    """Long lists are folded, but never the equations themselves."""
    spec, model = view.config.model, view.simulation.timeline.model
    start = view.config.dataset.start if isinstance(view.config.dataset, TableConfig) else None
    groups = _written(spec, start) if isinstance(spec, EquationsConfig) else {"": list(_unwritten(view))}
    groups["Networks"] = [
        (f"{name}{_inputs(view, name)}:", f"layers {'-'.join(map(str, sizes))}, {net.activation}", "")
        for name, net in model.networks.items()
        if (sizes := (net.linear[0].in_features, *(x.out_features for x in net.linear)))
    ]
    groups["Noise"] = list(_noise(view))
    trained = {name.partition("[")[0]: "" for name in (*view.result.parameters, *model.networks)}
    trained |= {name: _estimate(**entry) for name, entry in view.result.parameters.items()}
    blocks = (_block(title, lines, trained) for title, lines in groups.items() if lines)
    return tag("div", *blocks, kind="equations")


def _estimate(value: float | None, stderr: float | None, **_: float | None) -> str:
    return " ± ".join(with_error(value, stderr)) if stderr else number(value, 6)


def _block(title: str, lines: list[Line], trained: dict[str, str]) -> Html:
    rows = tag("div", *(_line(each, trained) for each in lines), kind="lines")
    if not title:
        return rows
    if len(lines) > _MOST_OPEN and title != "Definitions":  # Those have the rate laws.
        return tag("details", tag("summary", f"{title} ({len(lines):,})"), rows)
    return joined([tag("h3", title), rows])


def _line(line: Line, trained: dict[str, str]) -> Html:
    left, expression, remark = line
    small = tag("small", _marked(remark, trained)) if remark else ""
    return tag("p", tag("b", left), " ", _marked(expression, trained), " ", small)


def _marked(text: str, trained: dict[str, str]) -> Html:
    """Trained names stand out, and have their values as tooltips."""
    return joined(
        tag("var", part, title=trained[part]) if index % 2 and part in trained else part
        for index, part in enumerate(_NAME.split(text))
    )


def _written(spec: EquationsConfig, start: float | None) -> dict[str, list[Line]]:
    starts = {name: initial_of(spec.states.get(name)) for name in spec.equations}
    trained = {name: each for name, each in spec.parameters.items() if isinstance(each, ParameterConfig)}
    constants = {name: each for name, each in spec.parameters.items() if name not in trained}
    return {
        "": [
            (f"d{name}/dt =", _brief(text), _start(starts[name], start))
            for name, text in spec.equations.items()
        ],
        "Definitions": _assignments(spec.define),
        "Observed": _assignments(spec.observe),
        "Constants": _assignments(constants),
        "Start": list(_rest(spec)),
        "Events": list(_events(spec)),
        "Priors": [
            (f"{name} ~", each.prior, f"of its {each.prior_scale}" * (each.prior_scale != "linear"))
            for name, each in trained.items()
            if each.prior
        ],
    }


def _start(value: object, time: float | None) -> str:
    if time is None:
        return f"from {'its first observation' if value is None else _brief(value)}"
    return f"from {'its observed or fitted value' if value is None else _brief(value)} at t = {time:.10g}"


def _assignments(values: Mapping[str, object]) -> list[Line]:
    return [(f"{name} =", _brief(value), "") for name, value in values.items()]


def _brief(value: object) -> str:
    """A long list, and every digit, are in the whole config."""
    if isinstance(value, float):
        return f"{value:.8g}"
    long = isinstance(value, list) and len(str(value)) > 200
    return f"a list of {np.size(np.array(value, object)):,} numbers" if long else str(value)


def _rest(spec: EquationsConfig) -> Iterator[Line]:
    if spec.steady_state is not None:
        held = ", ".join(f"{name} = {_brief(value)}" for name, value in spec.steady_state.items())
        where = "" if spec.steady_state_where is None else f"where {spec.steady_state_where}"
        yield "at rest", held and f"with {held}", where


def _events(spec: EquationsConfig) -> Iterator[Line]:
    for name, event in spec.events.items():
        crossing = f"when {event.when} crosses 0" + f" {event.direction}ward" * (event.direction != "both")
        triggers = {
            crossing: event.when is not None,
            f"at t = {', '.join(map(str, event.at or []))}": bool(event.at),
            f"at rows with {event.rows}": event.rows is not None,
        }
        trigger = next((text for text, used in triggers.items() if used), "after every step")
        actions = [f"{state} ← {text}" for state, text in event.set.items()] + ["stop"] * event.stop
        yield f"{name}:", f"{trigger}: {', '.join(actions)}", ""


def _unwritten(view: View) -> Iterator[Line]:
    spec, model = view.config.model, view.simulation.timeline.model
    states = _some(model.states)
    if isinstance(spec, TargetConfig):
        arguments = ", ".join(f"{name}={_brief(value)}" for name, value in spec.arguments.items())
        yield f"d[{states}]/dt =" if model.dynamics else "module:", f"{spec.target}({arguments})", ""
    elif isinstance(spec, MlpConfig):
        reads = _some([*model.states, *model.layout.inputs, *model.layout.covariates])
        yield f"d[{states}]/dt =", f"a network of {reads}", ""
    elif isinstance(spec, HamiltonianConfig):
        yield f"d[{states}]/dt =", "Hamilton's equations, with a network as the energy", ""
    elif not isinstance(spec, EquationsConfig):
        yield f"[{_some(spec.outputs)}] =", f"a network of {_some([*map(str, spec.inputs)])}", ""


def _some(names: Collection[str]) -> str:
    first = ", ".join(list(names)[:_MOST_NAMES])
    return first + f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)


def _inputs(view: View, name: str) -> str:
    spec = view.config.model
    written = spec.networks.get(name) if isinstance(spec, EquationsConfig) else None
    return f"({', '.join(map(str, written.inputs))})" if written else ""


def _noise(view: View) -> Iterator[Line]:
    loss, model = view.config.loss, view.simulation.timeline.model
    yield from ((f"{name}:", f"sigma = {text}", "") for name, text in loss.sigma.items())
    if loss.name == "likelihood" and not model.own_loss:
        yield from (_distribution(view, entry) for entry in entries_of(loss.noise, model))


def _distribution(view: View, entry: Entry) -> Line:
    found = {key: view.result.parameters.get(entry.name_of(key)) for key in entry.estimated}
    terms = [f"{key} = {_estimate(**each)}" for key, each in found.items() if each]
    terms += [f"{key} = {text}" for key, text in expressions_of(entry.config)]
    law = entry.config.distribution + f"({', '.join(terms)})" * bool(terms)
    return f"{entry.quantity.name} ~", law, f"{' and '.join(found)} estimated" if found else ""
