"""Runs node-train in a process of its own, as a user would, and times what it prints."""

import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parents[1]
_MAIN = "import sys; from node_cli.cli.train import main; sys.exit(main())"


@dataclass(frozen=True)
class Run:
    seconds: float
    first_step: float  # Until it had been taken.
    longest_silence: float
    megabytes: float


def node_train(arguments: Sequence[str], cache: str, checkout: Path = HERE, echo: bool = False) -> Run:
    """Run in `checkout`, so with its source and its `conf/`. Compiled code is kept under `cache`."""
    variables = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(checkout)}
    command, began = [sys.executable, "-P", "-c", _MAIN, *arguments], time.perf_counter()
    times, first_step = [0.0], math.nan
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables, cwd=checkout, text=True) as process:
        for line in process.stdout or ():
            times.append(time.perf_counter() - began)
            if math.isnan(first_step) and re.search(r": step \d+  loss", line):
                first_step = times[-1]
            if echo:
                print(f"{times[-1]:7.1f}  {line.rstrip()[:200]}", flush=True)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"node-train {' '.join(arguments)} failed.")
    times.append(time.perf_counter() - began)
    return Run(times[-1], first_step, max(b - a for a, b in pairwise(times)), usage.ru_maxrss / 1024)
