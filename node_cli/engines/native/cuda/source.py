"""The source of one kernel: a problem's traced functions, its sizes, and the core."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from node_cli import notices
from node_cli.compiler.nvrtc import Image, build_image
from node_cli.compiler.plan import Plan, Target
from node_cli.compiler.team import WARP, render_team, team_size
from node_cli.compiler.trace import Trace
from node_cli.compiler.unsupported import Unsupported
from node_cli.engines.native.abi import Mode
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem
from node_cli.runtime import CORE, PLATFORM, description, rules_header

# The driver sets a thread's own memory aside for every thread that the GPU can hold: over 2 GB on an H100.
MOST_PRIVATE_BYTES = 8 * 1024
# The layers' values, in a thread's own memory or a warp's shared memory. More would leave room for few warps.
_SCRATCH_BYTES = {1: 1024, WARP: 16 * 1024}


class Purpose(Enum):
    """Each has a kernel of its own, which is quicker to compile and takes fewer registers."""

    SOLVE = "solves"
    REVERSE = "gradients"
    JACOBIAN = "Jacobians"


PURPOSES = {
    Mode.SOLVE: Purpose.SOLVE,
    **dict.fromkeys((Mode.RECORD, Mode.VJP, Mode.GRADIENT), Purpose.REVERSE),
    Mode.JACOBIAN: Purpose.JACOBIAN,
}


class TooLarge(Unsupported):
    """The model's working memory does not fit a thread."""


class Functions:
    """A problem's functions as C, in the core's order. None stands for one that it lacks."""

    def __init__(self, traces: Sequence[Trace | None]) -> None:
        plans = {i: Plan(trace, target=Target(padding=1)) for i, trace in enumerate(traces) if trace}
        self.count, self.team = len(traces), team_size(list(plans.values()))
        self.numbers = list(plans)
        self.scratch = max(plan.scratch_size for plan in plans.values())
        self.saved = max(plan.saved.size for plan in plans.values())
        self.text = "\n".join(render_team(plan, f"kernel{i}") for i, plan in plans.items())


class Source:
    """It does not depend on the data, the tolerances, or which tableau of a kind is used."""

    def __init__(self, functions: Functions, problem: Problem, method: Method) -> None:
        self.team, self.private_bytes = functions.team, private_bytes(problem, method)
        size = problem.table.element_size()
        _check_size(problem, method)
        constants = {
            "REAL_BITS": 8 * size,
            "TEAM": functions.team,
            "FUNCTIONS": functions.count,
            "PRIVATE_BYTES": self.private_bytes,
            "SCRATCH_FITS": int(
                size * (functions.scratch + functions.saved) <= _SCRATCH_BYTES[functions.team]
            ),
            "MOST_SCRATCH": functions.scratch,
            "MOST_SAVED": functions.saved,
            "EACH_FUNCTION(DO)": " ".join(f"DO({i})" for i in functions.numbers),
        }
        types = {name: f"Known<{value}>" for name, value in _known(problem, method, functions.count).items()}
        lines = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            "template <long long value> struct Known;",
            *(f"typedef {kind} known_{name};" for name, kind in ({"implicit": "long long"} | types).items()),
            '#include "team.h"',
        ]
        self.text = "\n".join([*lines, rules_header(), functions.text])

    def build(self, purpose: Purpose, capability: int) -> Image:
        modes = sum(1 << mode for mode, served in PURPOSES.items() if served is purpose)
        text = f'{self.text}\n#define MODES {modes}\n#include "launch.h"\n'
        image = build_image(text, capability, (CORE, PLATFORM, Path(__file__).parent), purpose.value)
        facts = (image.architecture, image.registers, image.spills, image.seconds, image.cached)
        notices.post(notices.KernelBuilt(purpose.value, *facts))
        return image


def _known(problem: Problem, method: Method, functions: int) -> dict[str, int]:
    system = problem.system
    return {
        "states": system.states,
        "weights": system.weights.size,
        "args": problem.args.shape[1],
        "outputs": problem.outputs,
        "functions": functions,
        "moving_times": int(system.moving_times),
        "first_jvp": 0,
        "adaptive": int(method.adaptive),
        "kept": 0,  # A thread's own memory holds only small systems, which are dense.
        "sparse": 0,
        **description.event_counts(system.events),
        **({} if method.implicit else {"implicit": 0}),
    }


def private_bytes(problem: Problem, method: Method) -> int:
    """At least what lay_out_workspace takes. Each kernel confirms that before it runs."""
    n, size = problem.system.states, problem.table.element_size()
    events, conditions, times = description.event_counts(problem.system.events).values()
    stiff = method.tableau if method.tableau.implicit else method.stiff_tableau
    implicit_stages = stiff.stages if stiff else 0
    stages = -(-max(method.tableau.stages, implicit_stages) // 8) * 8  # So that most tableaus share a kernel.
    widest = max(n + times, problem.outputs, conditions)
    reals = (11 + 2 * stages) * n + 2 * widest + 2 * problem.args.shape[1] + times + 2
    linear_solvers = implicit_stages * (size * n * n + 8 * n + 80)
    total: int = size * reals + linear_solvers + 120 * conditions + 8 * times + events + 632
    return -(-total // 8) * 8


def _check_size(problem: Problem, method: Method) -> None:
    if (own := private_bytes(problem, method)) > MOST_PRIVATE_BYTES:
        solver = " and a method that may be stiff" if method.implicit else ""
        raise TooLarge(
            f"with {problem.system.states} states{solver}, a GPU thread would need {own / 1024:.1f} kB "
            f"of its own, and may have {MOST_PRIVATE_BYTES // 1024}"
        )
