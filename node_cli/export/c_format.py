"""`--format c`: the model, its solver and an example, as C99 that needs only the C library."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from node_cli.compiler.toolchain import HEADERS
from node_cli.export import c_text
from node_cli.export.c_functions import functions_source, solved_system, stage_plan
from node_cli.export.c_method import method_files
from node_cli.export.readme import c_readme
from node_cli.export.subject import Files, Subject
from node_cli.ode.method import Method
from node_cli.ode.system import Event, Trigger
from node_cli.runs.tables import as_text
from node_cli.runtime import CORE, PLATFORM, description, rules_header
from node_cli.runtime.stage_matrix import StagePlan

_DERIVATIVES = ("adjoint", "tangent", "stage_derivative", "sensitivity", "batch")


def c_files(subject: Subject) -> Files:
    if subject.model.dynamics is None:
        subject = replace(subject, method=Method("euler"))  # Never run, but the solver's files need one.
    plan = stage_plan(subject)
    return {
        **{file.name: file.read_text(encoding="utf-8") for file in _shipped()},
        "rules.h": rules_header(),
        "sizes.h": _sizes(subject),
        "switches.h": _switches(subject),
        **method_files(subject, plan),
        "model.c": _model(subject, plan),
        "example.c": _examples(subject),
        "README.md": c_readme(subject, table_columns(subject)),
    }


def _shipped() -> list[Path]:
    """The core without its derivatives, on the C99 platform."""
    core = [file for file in CORE.glob("*.h") if file.stem not in _DERIVATIVES]
    platform = [PLATFORM / "c99.h", PLATFORM / "hosted.h", HEADERS / "kernel.h", HEADERS / "scalar.h"]
    return [*(Path(__file__).parent / "c").iterdir(), *core, *platform]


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


def _switches(subject: Subject) -> str:
    system = solved_system(subject)
    sizes: dict[str, float] = {
        "HIDDEN_STATES": system.states - len(subject.model.states) if system else 0,
        "HIDDEN_EVENTS": len(system.events) - len(_events(subject)) if system else 0,
    }
    return c_text.header("NODE_SWITCHES_H", "What the solver adds to follow the equations' switches.", sizes)


def _description(subject: Subject) -> list[str]:
    """Defines node_model, and the column of the table in which each `rows` event fires."""
    system, first = solved_system(subject), subject.model.layout.row_width
    events = system.events if system else ()
    tables, on_rows = description.event_tables(events), _triggered(subject, Trigger.ROWS)
    rows = [f"{{{', '.join(map(str, row))}}}" for row in tables.pop("event")]
    fields = {
        "states": "NODE_STATES + HIDDEN_STATES",
        "args": "NODE_CONSTANTS",
        "row_width": "NODE_COLUMNS",
        "outputs": "NODE_STATES + NODE_CHANNELS",
        "functions": "FUNCTIONS",
        **description.event_counts(events),
        **{name: f"model_{name}" for name in ("event", *tables)},
    }
    columns = [first + on_rows.index(i) if i in on_rows else description.NONE for i in range(len(events))]
    return [
        c_text.items("static const Event model_event", rows, "{NONE, 0, 0, NONE, NONE}"),
        *(c_text.array(f"static const count_t model_{name}", values) for name, values in tables.items()),
        c_text.structure("const Model node_model", fields),
        c_text.array("const int node_event_columns", columns),
    ]


def _model(subject: Subject, plan: StagePlan | None) -> str:
    model, events = subject.model, _events(subject)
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
            *_description(subject),
            c_text.array("const int node_difference_orders", model.observation.orders),
            functions_source(subject, plan),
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
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(map(as_text, cells))
    return line.getvalue().removesuffix("\n")
