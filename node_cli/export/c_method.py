"""The exported C's solver settings and Butcher tableau."""

from dataclasses import replace

from node_cli.export import c_text
from node_cli.export.subject import Files, Subject, cannot_export
from node_cli.ode.method import SPARE_STEPS
from node_cli.ode.tableau import Tableau
from node_cli.runtime import description
from node_cli.runtime.description import Fields
from node_cli.runtime.stage_matrix import StagePlan


def method_files(subject: Subject, plan: StagePlan | None) -> Files:
    tableau = _tableau(subject)
    return {"method.h": _settings(subject), "method.c": _method(subject, tableau, plan)}


def _tableau(subject: Subject) -> Tableau:
    if not subject.method.has_tableau:
        message = f"The C stepper has no {subject.method.name}, which is one of torchdiffeq's own methods."
        raise cannot_export(message, "Use --format torch.")
    return replace(subject.method, three_eighths=subject.three_eighths_rule).tableau


def _settings(subject: Subject) -> str:
    method = subject.method
    settings: dict[str, float] = {
        "RTOL": float(method.rtol),
        "LONGEST_STEP": float(method.longest_step),
        "MAX_STEPS": method.max_steps or 0,
        "SPARE_STEPS": SPARE_STEPS,
    }
    values = c_text.numbers(subject.atol or 0.0).replace("\n", " \\\n")
    atol = f"#define ATOL /* one for each state */ \\\n{values}\n"
    return c_text.header("NODE_METHOD_H", f"The settings of the run's solver, {method.name}.", settings, atol)


def _method(subject: Subject, tableau: Tableau, plan: StagePlan | None) -> str:
    method, states, arrays = subject.method, len(subject.atol), _Arrays()
    settings = {"rtol": "RTOL", "atol": "atol_of_state", "max_step": "LONGEST_STEP"}
    fields = {
        "tableau": arrays.tableau("tableau", tableau),
        "control": description.control_fields(method) | {"controlled": states} | settings,
        **description.precision_fields(method, subject.placement.dtype),
    }
    if plan and plan.kept:
        fields["matrix"] = arrays.stage_matrix(plan, method.stiff_tableau or tableau)
    if plan and (stiff := method.stiff_tableau):
        fields |= {"stiff_tableau": arrays.tableau("stiff", stiff), "stiff_cost": plan.step_cost}
        fields |= arrays.declare("real", "tableau", description.gap_arrays(tableau))
    return "\n".join(
        [
            f'/* The coefficients of solver={method.name}. */\n#include "solver.h"\n',
            *arrays.definitions,
            f"static const double atol_of_state[{max(1, states)}] = {{ATOL}};\n",
            c_text.structure("const Method node_method", fields),
        ]
    )


class _Arrays:
    """Collects definitions, and gives the fields that point to them."""

    def __init__(self) -> None:
        self.definitions: list[str] = []

    def declare(self, kind: str, prefix: str, arrays: Fields) -> Fields:
        self.definitions += [c_text.array(f"static const {kind} {prefix}_{n}", x) for n, x in arrays.items()]
        return {name: f"{prefix}_{name}" for name in arrays}

    def tableau(self, prefix: str, tableau: Tableau) -> Fields:
        reals, doubles = description.tableau_arrays(tableau)
        pointers = self.declare("real", prefix, reals) | self.declare("double", prefix, doubles)
        return description.tableau_counts(tableau) | pointers

    def stage_matrix(self, plan: StagePlan, tableau: Tableau) -> Fields:
        shape, probes = (counts | self.declare("int", "matrix", tables) for counts, tables in plan.parts())
        predictor = self.declare("real", "matrix", {"predictor": tableau.predictor})
        field = "SPARSE_FIELD" if plan.sparse_field else "FIELD"
        return plan.numbers() | {"sparse_field": field, "shape": shape, "probes": probes} | predictor
