"""How a step's cost grows: with the problem, with the cores, and against the torch engine as networks widen.

python -m benchmarks.scaling [size] [cores] [width]
"""

import ctypes
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise, product

from benchmarks.contenders.ours import Ours
from benchmarks.harness import Entry, alternate
from benchmarks.workloads import WORKLOADS, Workload, even
from node_cli.compiler.toolchain import build

BATCH = WORKLOADS["batch"]
# Twelve independent chains of multiply-adds, which is as fast as a core can go.
_PEAK = """
#include "vector.h"
double flops(long rounds, real x) {
    vec sum[12];
    UNROLLED for (int i = 0; i < 12; i++) sum[i] = splat(x + (real)i);
    for (long round = 0; round < rounds; round++)
        UNROLLED for (int i = 0; i < 12; i++) sum[i] = multiply_add(sum[i], splat(x), splat(x));
    UNROLLED for (int i = 1; i < 12; i++) sum[0] += sum[i];
    return sum[0][0] > 0 ? 2.0 * 12 * LANES * (double)rounds : 0;
}
"""


def timed(*cases: tuple[Workload, str]) -> list[tuple[float, float]]:
    """Each case's seconds a step and peak megabytes."""
    entries = [Entry("node-train", workload, setting).warm_up() for workload, setting in cases]
    alternate(entries, 5)
    found = [(entry.median, entry.call("peak_megabytes")) for entry in entries]
    for entry in entries:
        entry.close()
    return found


def size() -> None:
    larger = {
        "trajectories": replace(BATCH, trajectories=2560),
        "samples": replace(BATCH, times=even(1, 501)),
        "steps": replace(BATCH, substeps=10),
    }
    (seconds, memory), *others = timed(*((workload, "") for workload in (BATCH, *larger.values())))
    for name, (more_seconds, more_memory) in zip(larger, others, strict=True):
        print(f"10 x the {name}: {more_seconds / seconds:.1f} x time, {more_memory / memory:.1f} x memory")


def peak_flops(threads: int) -> float:
    """Of this many cores at once."""
    flops = build(_PEAK, 32).flops
    flops.argtypes, flops.restype = [ctypes.c_long, ctypes.c_float], ctypes.c_double
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            began = time.perf_counter()
            done = sum(pool.map(flops, [3 * 10**7] * threads, [0.5] * threads))
            rates.append(done / (time.perf_counter() - began))
    return max(rates)


def cores() -> None:
    (one, _), (two, _) = timed((BATCH, "threads=1"), (BATCH, "threads=2"))
    # A product forward and two backward for each layer, at each of four stages; activations are not counted.
    needed = (
        6 * sum(a * b for a, b in pairwise(BATCH.sizes)) * 4 * (len(BATCH.times) - 1) * BATCH.trajectories
    )
    for threads, seconds in ((1, one), (2, two)):
        peak = peak_flops(threads)
        share = f"{needed / seconds / peak:.0%} of the peak of {peak / 1e9:.0f} GFLOP/s"
        print(f"batch on {threads} of the cores: {1e3 * seconds:.1f} ms, {share}")


def width() -> None:
    print("| solver | trajectories | width | native ms | torch ms | auto takes | its time over the best |")
    print("|---" * 7 + "|")
    for solver, count, units in product(("rk4", "dopri5"), (1, 16, 256), (256, 512, 1024, 1536)):
        workload = replace(
            BATCH, sizes=(4, units, units, 4), solver=solver, times=even(1, 4), trajectories=count
        )
        seconds = {
            engine: Ours(workload, f"engine={engine}", cold=False).time(3) for engine in ("native", "torch")
        }
        auto = Ours(workload, "", cold=False).engine()
        cells = [solver, count, units, *(f"{1e3 * each:.3g}" for each in seconds.values()), auto]
        print(f"| {' | '.join(map(str, cells))} | {seconds[auto] / min(seconds.values()):.2f} |", flush=True)


if __name__ == "__main__":
    parts = {"size": size, "cores": cores, "width": width}
    for part in sys.argv[1:] or parts:
        parts[part]()
