"""Peak memory of one gradient, for each engine and sensitivity: python -m benchmarks.memory

Each figure comes from a process of its own. It is how far the peak resident size rises above that of a
short solve, which has already paid for the imports and the compiler.
"""

import argparse
import resource
import subprocess
import sys
import time

SENSITIVITIES = {
    "native": ("backprop", "checkpoint", "forward"),
    "torch": ("backprop", "checkpoint", "adjoint", "interpolating", "forward"),
    "torchdiffeq": ("backprop", "adjoint", "forward"),
}
MODEL = {
    "states": {"x": 1, "v": 0},
    "networks": {"force": {"inputs": ["x", "v"], "hidden": [16]}},
    "equations": {"x": "v", "v": "force[0] - x"},
}
WARM_UP_STEPS = 20


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def measure(engine_name: str, sensitivity: str, solver: str, steps: int) -> tuple[float, float]:
    """Megabytes and seconds. Only the child imports torch: a child inherits its parent's peak."""
    import numpy as np
    import torch

    from node_cli.config.build import build
    from node_cli.data.dataset import Dataset, Trajectory
    from node_cli.engines.diffeq import TorchdiffeqEngine
    from node_cli.engines.eager.engine import TorchEngine
    from node_cli.engines.native.engine import NativeEngine
    from node_cli.models.config import EquationsConfig
    from node_cli.models.equations import build_equations
    from node_cli.ode.method import Method
    from node_cli.training.backend import Placement
    from node_cli.training.simulation import simulation_problem
    from node_cli.training.timeline import Timeline

    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    data = Dataset([Trajectory("0", 0.0, np.array([0.0, 1.0]), np.zeros(2, np.int8), {"x": np.zeros(2)})])
    model = build_equations(build(EquationsConfig, MODEL, "model"), data)
    problem = simulation_problem(Timeline(model, data), Placement(torch.device("cpu"), torch.float64))
    weights = model.weights.flatten(model.weights.tensors, problem.args)
    engine = {"native": NativeEngine, "torch": TorchEngine, "torchdiffeq": TorchdiffeqEngine}[engine_name]()

    def gradient(count: int) -> None:
        method = Method(solver, sensitivity, step=1 / count)
        solution = engine.bind(problem, method).gradient(weights, problem.parameters)
        assert solution.totals() == (False, count, 0) and solution.grad_weights.isfinite().all()

    gradient(WARM_UP_STEPS)
    before, started = peak_megabytes(), time.perf_counter()
    gradient(steps)
    return peak_megabytes() - before, time.perf_counter() - started


def in_own_process(engine: str, sensitivity: str, solver: str, steps: int) -> str:
    options = ["--child", "--engines", engine, "--sensitivities", sensitivity, "--solver", solver]
    command = [sys.executable, __file__, *options, "--steps", str(steps)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return f"failed ({done.returncode})" if done.returncode else done.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=SENSITIVITIES, default=list(SENSITIVITIES))
    parser.add_argument("--sensitivities", nargs="+", choices=SENSITIVITIES["torch"])
    parser.add_argument("--steps", nargs="+", type=int, default=[1_000, 20_000])
    parser.add_argument("--solver", choices=("euler", "midpoint", "rk4"), default="euler")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        found = measure(options.engines[0], options.sensitivities[0], options.solver, options.steps[0])
        print("{:.1f} MB ({:.2f} s)".format(*found))
        return
    print("| engine | sensitivity |", " | ".join(f"{steps:,} steps" for steps in options.steps), "|")
    print("|---" * (2 + len(options.steps)) + "|")
    for engine in options.engines:
        for sensitivity in SENSITIVITIES[engine]:
            if sensitivity in (options.sensitivities or [sensitivity]):
                cells = [in_own_process(engine, sensitivity, options.solver, n) for n in options.steps]
                print(f"| `{engine}` | `{sensitivity}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
