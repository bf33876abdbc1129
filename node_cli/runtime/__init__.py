"""The solver core in C, and a header for each platform that runs it. See core/problem.h."""

from pathlib import Path

import numpy as np

from node_cli.ode import rules
from node_cli.ode.problem import INPUT, SAMPLE
from node_cli.ode.solution import Status
from node_cli.ode.system import GUARD, Trigger

CORE, PLATFORM = (Path(__file__).parent / name for name in ("core", "platform"))
_NUMBERS = ("SAFETY", "MIN_FACTOR", "MAX_FACTOR", "UNDERFLOW_RATIO", "SLIVER", "STIFF_H_RHO")
_COUNTS = ("NEWTON_ITERATIONS", "CROSSING_NODES", "ROOT_ITERATIONS")
_STIFF_COUNTS = ("STIFF_PATIENCE", "STIFF_TEST_GAP", "STIFF_LEAST_GAIN")
_UPKEEP = (
    "MOST_SUPERNODE_WIDTH",
    "MOST_RANK",
    "MOST_FACTOR_USES",
    "MOST_STEP_MISMATCH",
    "LEAST_NEWTON_SHARE",
    "MOST_REFINEMENTS",
    "BACKWARD_ROUNDINGS",
)
_PERTURBATION = (
    "AT_REST",
    "UNSEEN",
    "SAFE_ERROR",
    "MOST_SAFE_GROWTH",
    "MOST_UNPERTURBED_STEPS",
    "WATCHED_STEPS",
    "PUSH",
    "MOST_REFUSALS",
    "LARGEST_PERTURBATION",
)
_TABLES = ("NODES", "TO_CHEBYSHEV", "TO_POWERS")


def rules_header() -> str:
    """The constants that the core shares with the torch engine, as C. They must come before the core."""
    names = (*_NUMBERS, *_COUNTS, *_STIFF_COUNTS, *_UPKEEP, *_PERTURBATION)
    constants = {name: getattr(rules, name) for name in names}
    constants |= {each.name: each.value for each in (*Status, *Trigger)}
    constants |= {"SAMPLE": SAMPLE, "INPUT": INPUT, "GUARD": GUARD}
    tables = {name: ", ".join(map(repr, np.ravel(getattr(rules, name)).tolist())) for name in _TABLES}
    lines = [
        "/* The constants of step control and event location. */",
        "#ifndef CORE_RULES_H\n#define CORE_RULES_H\n",
        *(f"#define {name} ({value!r})" for name, value in constants.items()),
        *(f"static const double {name}[] = {{{values}}};" for name, values in tables.items()),
        "\n#endif\n",
    ]
    return "\n".join(lines)
