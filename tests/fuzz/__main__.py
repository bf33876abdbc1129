"""python -m tests.fuzz {tables,expressions} [--seconds 180] [--seed 0] [--case N]

Runs seeded cases under a cap on memory and on each case's processor time, and counts their outcomes.
"""

import argparse
import faulthandler
import importlib
import itertools
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

MOST_BYTES, MOST_SECONDS_A_CASE = 4 * 2**30, 10


class Hang(BaseException):
    pass


def hang(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("target", choices=["tables", "expressions"])
    parser.add_argument("--seconds", type=float, default=180, help="of processor time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one")
    options = parser.parse_args()
    target = importlib.import_module(f"tests.fuzz.{options.target}")
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's would be printed among the findings.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGPROF, hang)
    counts, end = Counter(), time.process_time() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        for number in itertools.count() if options.case is None else [options.case]:
            if time.process_time() > end:
                break
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS_A_CASE)
            try:
                counts[target.case(random.Random(f"{options.seed} {number}"), Path(folder))] += 1
            except (Exception, Hang) as error:
                fault = {AssertionError: "misread", Hang: "hang"}.get(type(error), "crash")
                counts[f"FAULT: {fault}"] += 1
                print(f"case {number}: {fault}", "".join(traceback.format_exception(error, limit=-2))[-1500:])
            signal.setitimer(signal.ITIMER_PROF, 0)
    for outcome, count in [*sorted(counts.items()), ("in all", counts.total())]:
        print(f"{count:9,}  {outcome}")
    return any(outcome.startswith("FAULT") for outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
