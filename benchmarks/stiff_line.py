"""Times solver=stiff on large systems, beside SciPy's BDF given the exact sparse Jacobian.

    python -m benchmarks.stiff_line [line:STATES | plane:SIDE | network:SPECIES ...]

Each is solved on [0, 10] with 11 samples, on one thread, in a process of its own. Errors are the largest over
all samples, against BDF at a tolerance of 1e-10. BDF is timed at the loosest tolerance, in steps of a quarter
decade, that is as accurate as solver=stiff at 1e-6. Memory is how far the peak resident size rises from after
the imports until after a gradient, so it includes tracing the model and planning its factors.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from benchmarks.memory import peak_megabytes

CASES = ("line:100", "line:1000", "line:10000", "plane:32", "network:500")
HEADINGS = (
    "system|states|steps|solve, ms|gradient, ms|Jacobian, ms|memory, MB|error|BDF's solve, ms|BDF's error"
)
TOLERANCE, SECONDS = 1e-6, 1.0


def milliseconds(call: Callable[[], object]) -> str:
    """The least of the calls that SECONDS allow, and of two at least."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < SECONDS:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return f"{1e3 * min(times):,.1f}"


def cells(case: str) -> list[str]:
    """Only the child imports torch: a child inherits its parent's peak."""
    import numpy as np
    import torch
    from scipy.integrate import solve_ivp

    from benchmarks.stiff_problems import SYSTEMS
    from node_cli.data.dataset import Dataset, Trajectory
    from node_cli.engines.native.engine import NativeEngine
    from node_cli.models.custom import build_custom
    from node_cli.ode.method import Method
    from node_cli.ode.problem import Floats
    from node_cli.training.backend import Placement
    from node_cli.training.simulation import simulation_problem
    from node_cli.training.timeline import Timeline

    name, size = case.split(":")
    system, times = SYSTEMS[name](int(size)), np.linspace(0, 10, 11)

    def bdf(tolerance: float) -> Floats:
        options = {"rtol": tolerance, "atol": tolerance, "jac": system.jacobian}
        return np.asarray(solve_ivp(system.field, (0, 10), system.start, "BDF", times, **options).y.T)

    columns = {f"y{i}": np.full(len(times), value) for i, value in enumerate(system.start)}
    data = Dataset([Trajectory("0", 0.0, times, np.zeros(len(times), np.int8), columns, {})])
    before, placement = peak_megabytes(), Placement(torch.device("cpu"), torch.float64)
    problem = simulation_problem(Timeline(build_custom(system, data, list(columns)), data), placement)
    solver = NativeEngine().bind(problem, Method("stiff", rtol=TOLERANCE, atol=TOLERANCE))
    values = system.rates.detach(), problem.parameters
    solution, memory, exact = solver.gradient(*values), peak_megabytes() - before, bdf(1e-10)
    error = np.abs(solution.outputs[:, : len(columns)].numpy() - exact).max()
    for tolerance in 10 ** -np.arange(5, 10, 0.25):
        if (their_error := np.abs(bdf(tolerance) - exact).max()) <= error:
            break
    ours = [milliseconds(partial(call, *values)) for call in (solver.solve, solver.gradient, solver.jacobian)]
    theirs = milliseconds(partial(bdf, tolerance)), f"{their_error:.1e}"
    return [
        name,
        f"{len(columns):,}",
        str(solution.counts[0, 1]),
        *ours,
        f"{memory:.0f}",
        f"{error:.1e}",
        *theirs,
    ]


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(f"| {' | '.join(cells(sys.argv[2]))} |")
        return
    print(f"| {HEADINGS.replace('|', ' | ')} |\n{'|---' * len(HEADINGS.split('|'))}|", flush=True)
    for case in sys.argv[1:] or CASES:
        command = [sys.executable, "-m", "benchmarks.stiff_line", "--child", case]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


if __name__ == "__main__":
    main()
