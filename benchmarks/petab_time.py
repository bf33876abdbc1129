"""The time from a PEtab problem's files to its likelihood and gradient, with nothing compiled beforehand.

python -m benchmarks.petab_time PROBLEM.yaml
"""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any


def main(problem: str) -> None:
    start, cpu = time.perf_counter(), sum(os.times()[:4])

    def report(what: str) -> None:
        print(
            f"{what}: {time.perf_counter() - start:.1f} s, {sum(os.times()[:4]) - cpu:.1f} s of CPU",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        subprocess.run([sys.executable, "-m", "node_cli.cli.import_", problem, "--out", folder], check=True)
        report("imported")

        from node_cli.cli.process import begin_command

        begin_command()

        from node_cli.cli import train
        from node_cli.training.tasks.task import Task

        gradient = Task.gradient

        def first_gradient(*arguments: Any) -> Any:
            Task.gradient, evaluation = gradient, gradient(*arguments)
            report("first likelihood and gradient")
            return evaluation

        Task.gradient = first_gradient
        train.main(
            [f"{folder}/experiment.yaml", "train.steps=0", "optimizer=lbfgs", f"hydra.run.dir={folder}/run"]
        )
        report("whole run, with its checks and report")


if __name__ == "__main__":
    main(sys.argv[1])
