"""`--format c`: the model, its solver and an example, as C99 that needs only the C library."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pandas as pd

from node_cli.export import c_text
from node_cli.export.c_functions import functions_source
from node_cli.export.readme import c_readme
from node_cli.export.subject import Files, Subject, cannot_export
from node_cli.ode import rules
from node_cli.ode.method import SPARE_STEPS, Method
from node_cli.ode.system import Event, Trigger
from node_cli.ode.tableau import Tableau, square
from node_cli.ode.tableaus import TABLEAUS
from node_cli.runs.tables import csv_text

_RULES = ("SAFETY", "MOST_SHRINK", "MOST_GROWTH", "UNDERFLOW", "SLIVER")
_COUNTS = ("NEWTON_ITERATIONS", "CROSSING_NODES", "ROOT_ITERATIONS")


def c_files(subject: Subject) -> Files:
    if subject.model.dynamics is None:
        subject = replace(subject, method=Method("euler"))  # Never run, but the solver's files need one.
    tableau = _tableau(subject)
    shipped = [*(files("node_cli.export") / "c").iterdir(), files("node_cli.compiler") / "c" / "kernel.h"]
    return {
        **{file.name: file.read_text(encoding="utf-8") for file in shipped},
        "sizes.h": _sizes(subject),
        "method.h": _method_constants(subject, tableau),
        "method.c": _method_tables(tableau),
        "model.c": _model(subject),
        "example.c": _examples(subject),
        "README.md": c_readme(subject, table_columns(subject)),
    }


def _tableau(subject: Subject) -> Tableau:
    name = subject.method.name
    if name not in TABLEAUS:
        message = f"The C stepper has no {name}, which is one of torchdiffeq's own methods."
        raise cannot_export(message, "Use --format torch.")
    if name == "rk4" and subject.config.engine == "torchdiffeq":  # There the name means the 3/8 rule.
        b = np.array([1, 3, 3, 1]) / 8
        return Tableau(name, 4, square([[1 / 3], [-1 / 3, 1], [1, -1, 1]]), b, b[:, None], 1)
    return subject.method.tableau


def _events(subject: Subject) -> tuple[Event, ...]:
    return subject.model.dynamics.events if subject.model.dynamics else ()


def _triggered(subject: Subject, trigger: Trigger) -> list[int]:
    return [index for index, event in enumerate(_events(subject)) if event.trigger == trigger]


def table_columns(subject: Subject) -> list[str]:
    """What each number in a row of a trajectory's table is."""
    layout, events = subject.model.layout, _events(subject)
    powers = ["", *(f", times (t - the row's t)^{power}" for power in range(1, layout.terms))]
    return [
        *(f"input {name!r}{power}" for name in layout.inputs for power in powers),
        *(f"column {name!r}" for name in layout.cells),
        *(f"not 0 where event {events[i].name!r} fires" for i in _triggered(subject, Trigger.ROWS)),
    ]


def _sizes(subject: Subject) -> str:
    model, bits = subject.model, 8 * subject.placement.dtype.itemsize
    sizes: dict[str, float] = {
        "NODE_STATES": len(model.states),
        "NODE_OBSERVABLES": len(model.observation.names),
        "NODE_CHANNELS": model.observation.width,
        "NODE_CONSTANTS": model.layout.args_width,
        "NODE_INPUTS": len(model.layout.inputs),
        "NODE_TERMS": model.layout.terms,
        "NODE_COLUMNS": len(table_columns(subject)),
        "NODE_EVENTS": len(_events(subject)),
        "NODE_WEIGHTS": model.weights.size,
        "REAL_BITS": bits,
    }
    real = f"\ntypedef {'double' if bits == 64 else 'float'} node_real;\n"
    return c_text.header("NODE_SIZES_H", "The sizes of this model.", sizes, real)


def _method_constants(subject: Subject, tableau: Tableau) -> str:
    method, precision = subject.method, rules.PRECISIONS[subject.placement.dtype]
    constants: dict[str, float] = {
        "RTOL": float(method.rtol),
        "ATOL": float(method.atol),
        "LONGEST_STEP": float(method.max_step if method.adaptive else method.fixed_step),
        "MAX_STEPS": method.max_steps or 0,
        "SPARE_STEPS": SPARE_STEPS,
        "ADAPTIVE": int(method.adaptive),
        "IMPLICIT": int(tableau.implicit),
        "STAGES": tableau.stages,
        "CARRIED": max(tableau.carried, 0),
        "DENSE_TERMS": tableau.dense.shape[1],
        "ERROR_ORDER": tableau.error_order,
        "NEWTON_TOLERANCE": precision.newton_tolerance(method.rtol),
        "EPSILON": precision.epsilon,
        "NEAR": precision.near,
        "PILE_UP": precision.pile_up,
        **{name: getattr(rules, name) for name in (*_RULES, *_COUNTS)},
        **{trigger.name: trigger.value for trigger in Trigger},
        "EVENT_TIMES": sum(event.times for event in _events(subject)),
        "WHEN_EVENTS": len(_triggered(subject, Trigger.WHEN)),
    }
    return c_text.header("NODE_METHOD_H", f"The run's solver, {tableau.name}, and its settings.", constants)


def _method_tables(tableau: Tableau) -> str:
    reals = {"a": tableau.a, "b": tableau.b, "error": tableau.error, "coarse_error": tableau.coarse_error}
    doubles = {"c": tableau.c, "dense": tableau.dense, "nodes": rules.NODES}
    doubles |= {"to_chebyshev": rules.TO_CHEBYSHEV, "to_powers": rules.TO_POWERS}
    return "\n".join(
        [
            f'/* Coefficients: of {tableau.name}, and for finding crossings. */\n#include "solver.h"\n',
            *(
                c_text.array(f"const real node_{n}", 0 * tableau.b if x is None else x)
                for n, x in reals.items()
            ),
            *(c_text.array(f"const double node_{name}", values) for name, values in doubles.items()),
        ]
    )


def _model(subject: Subject) -> str:
    model, events, crossers = subject.model, _events(subject), _triggered(subject, Trigger.WHEN)
    places = {event: place for place, event in enumerate(crossers)}
    places |= {e: model.layout.row_width + i for i, e in enumerate(_triggered(subject, Trigger.ROWS))}
    rows = [
        f"{{{e.trigger.name}, {int(e.stop)}, {e.direction}, {places.get(i, 'NONE')}}}"
        for i, e in enumerate(events)
    ]
    names = {"state": model.states, "observable": model.observation.names, "event": [e.name for e in events]}
    weights = model.weights.flatten(model.weights.tensors, subject.placement.tensor(0.0))
    return "\n".join(
        [
            '/* The weights and the functions. */\n#include "solver.h"\n\n#include "scalar.h"\n',
            *(
                c_text.items(f"const char *const node_{k}_names", map(c_text.string, v))
                for k, v in names.items()
            ),
            c_text.array("real node_weights", weights.numpy()),
            c_text.items("const Event node_events", rows, "{NONE, 0, 0, NONE}"),
            c_text.array(
                "const int node_event_of_time", [i for i, e in enumerate(events) for _ in range(e.times)]
            ),
            c_text.array("const int node_event_of_condition", crossers),
            c_text.array("const int node_difference_orders", model.observation.orders),
            functions_source(subject),
        ]
    )


def _examples(subject: Subject) -> str:
    timeline, args = subject.timeline, subject.timeline.args()
    fires = [timeline.fires(index) for index in _triggered(subject, Trigger.ROWS)]
    table = np.column_stack([timeline.table()[: len(timeline)], *fires])
    entries = [
        f"{{{c_text.string(_csv_line([each.id]))}, split + {row}, {{{float(each.start)!r}, "
        f"constants + {i * args.shape[1]}, {len(each)}, t + {row}, "
        f"table + {row * table.shape[1]}, {gap!r}}}}}"
        for i, (each, row, gap) in enumerate(
            zip(timeline.trajectories, timeline.offsets[:-1], subject.spacings, strict=True)
        )
    ]
    return "\n".join(
        [
            '/* The trajectories of the run, end to end. */\n#include <math.h>\n\n#include "example.h"\n',
            c_text.text_array(
                "const char example_header", _csv_line(["trajectory", "split", "t", *subject.columns])
            ),
            c_text.array("const int example_columns", [*subject.columns.values(), -1]),
            f"const long example_count = {len(entries)};",
            f"const int examples_have_observations = {int(bool(subject.dataset.measured))};\n",
            c_text.array("static const double t", timeline.t),
            c_text.array("static const unsigned char split", timeline.split),
            c_text.array("static const node_real constants", args),
            c_text.array("static const node_real table", table),
            c_text.items("const Example examples", entries),
        ]
    )


def _csv_line(cells: list[str]) -> str:
    return csv_text(pd.DataFrame(columns=cells)).removesuffix("\n")
