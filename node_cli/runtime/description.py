"""A system and a method as the fields of the core's structures, by the names in core/problem.h."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from node_cli.ode.method import Method
from node_cli.ode.rules import PRECISIONS
from node_cli.ode.system import Event, Trigger
from node_cli.ode.tableau import Tableau

NONE, FIRST_ACTION, MAX_STAGES = -1, 4, 16
Fields = dict[str, Any]


def event_tables(events: Sequence[Event]) -> Fields:
    """The arrays of a Model that describe its events."""
    with_roots = [i for i, event in enumerate(events) if event.trigger == Trigger.WHEN]
    event_of_time = [i for i, event in enumerate(events) for _ in range(event.times)]
    rows = [
        [
            int(event.trigger),
            int(event.stop),
            event.direction,
            with_roots.index(i) if i in with_roots else NONE,
            NONE if event.action is None else FIRST_ACTION + i,
        ]
        for i, event in enumerate(events)
    ]
    return {
        "event": rows,
        "event_of_time": event_of_time,
        "time_moves": [int(events[i].moving) for i in event_of_time],
        "event_of_condition": with_roots,
    }


def event_counts(events: Sequence[Event]) -> Fields:
    return {
        "events": len(events),
        "conditions": sum(event.trigger == Trigger.WHEN for event in events),
        "event_times": sum(event.times for event in events),
    }


def tableau_counts(tableau: Tableau) -> Fields:
    return {
        "stages": tableau.stages,
        "implicit": int(tableau.implicit),
        "dense_terms": tableau.dense.shape[1] + 1,
        "error_order": tableau.error_order,
        "fsal": tableau.fsal,
    }


@cache
def tableau_arrays(tableau: Tableau) -> tuple[Fields, Fields]:
    """Those of reals, and those of doubles."""
    reals = {"a": tableau.a, "b": tableau.b, "error": tableau.error, "coarse_error": tableau.coarse_error}
    present = {name: values for name, values in reals.items() if values is not None}
    dense = np.pad(tableau.dense.T, ((1, 0), (0, MAX_STAGES - tableau.stages)))
    rate = np.roll(np.arange(len(dense))[:, None] * dense, -1, 0)
    return present, {"c": tableau.c, "dense": dense, "dense_rate": rate}


def gap_arrays(tableau: Tableau) -> Fields:
    return dict(zip(("slope_gap", "state_gap"), tableau.last_gaps, strict=True))


def control_fields(method: Method) -> Fields:
    """The fields of a StepControl that are not settings of the user's."""
    return {"adaptive": int(method.adaptive), "time_scale": float(method.time_scale)}


def precision_fields(method: Method, dtype: torch.dtype) -> Fields:
    precision = PRECISIONS[dtype]
    return {
        "newton_tolerance": precision.newton_tolerance(method.rtol),
        "perturbation_rtol": precision.perturbation_rtol(method.rtol, method.atol),
        "epsilon": precision.epsilon,
        "same_time": precision.same_time,
        "zeno_ratio": precision.zeno_ratio,
    }
