"""The exported C's solver settings and Butcher tableau."""

import numpy as np

from node_cli.export import c_text
from node_cli.export.subject import Files, Subject, cannot_export
from node_cli.ode.method import SPARE_STEPS
from node_cli.ode.tableau import Tableau, square
from node_cli.runtime import description


def method_files(subject: Subject) -> Files:
    tableau = _tableau(subject)
    return {"method.h": _settings(subject, tableau), "method.c": _method(subject, tableau)}


def _tableau(subject: Subject) -> Tableau:
    if not subject.method.has_tableau:
        message = f"The C stepper has no {subject.method.name}, which is one of torchdiffeq's own methods."
        raise cannot_export(message, "Use --format torch.")
    if subject.three_eighths_rule:
        b = np.array([1, 3, 3, 1]) / 8
        return Tableau("rk4", 4, square([[1 / 3], [-1 / 3, 1], [1, -1, 1]]), b, b[:, None], 1)
    return subject.method.tableau


def _settings(subject: Subject, tableau: Tableau) -> str:
    method = subject.method
    settings: dict[str, float] = {
        "RTOL": float(method.rtol),
        "LONGEST_STEP": float(method.longest_step),
        "MAX_STEPS": method.max_steps or 0,
        "SPARE_STEPS": SPARE_STEPS,
    }
    values = c_text.numbers(subject.atol or 0.0).replace("\n", " \\\n")
    atol = f"#define ATOL /* one for each state */ \\\n{values}\n"
    return c_text.header(
        "NODE_METHOD_H", f"The settings of the run's solver, {tableau.name}.", settings, atol
    )


def _method(subject: Subject, tableau: Tableau) -> str:
    reals = {"a": tableau.a, "b": tableau.b, "error": tableau.error, "coarse_error": tableau.coarse_error}
    arrays = {name: ("real", values) for name, values in reals.items() if values is not None}
    arrays |= {"c": ("double", tableau.c), "dense": ("double", tableau.dense)}
    control = description.control_fields(subject.method, tableau) | {"controlled": len(subject.atol)}
    fields = {
        "tableau": description.tableau_counts(tableau) | {name: f"tableau_{name}" for name in arrays},
        "control": control | {"rtol": "RTOL", "atol": "atol_of_state", "max_step": "LONGEST_STEP"},
        **description.precision_fields(subject.method, subject.placement.dtype),
    }
    return "\n".join(
        [
            f'/* The Butcher tableau of {tableau.name}. */\n#include "solver.h"\n',
            *(c_text.array(f"static const {kind} tableau_{name}", x) for name, (kind, x) in arrays.items()),
            f"static const double atol_of_state[{max(1, len(subject.atol))}] = {{ATOL}};\n",
            c_text.structure("const Method node_method", fields),
        ]
    )
