"""Times whole training steps (loss, gradient, update, logging) beside other libraries, in turns.

python -m benchmarks.steps [WORKLOAD ...] [--variations] [--device cuda] [--only LIBRARY ...] [--rounds N]
"""

import argparse
import json
import os
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import CLASSES, Entry, alternate
from benchmarks.time_to_target import command
from benchmarks.workloads import ENSEMBLES, MAIN, VARIATIONS, WORKLOADS, Workload

# Adaptive solvers choose different steps, so they agree to their tolerance and not to rounding.
_AGREEMENT = 5e-3
_PEERS = {"cpu": list(CLASSES)[1:], "cuda": ["diffrax", "torchdiffeq"]}


def settings(library: str, workload: Workload) -> list[str]:
    """Those worth trying. Each library is reported at its fastest."""
    batched, smooth = workload.trajectories > 1, workload.physics not in ("fall", "stiff")
    on_cpu = workload.device == "cpu"
    threads = [f"{os.cpu_count()} threads"] * ((batched or bool(workload.grid)) and smooth and on_cpu) + [
        "1 thread"
    ]
    methods = [" Kvaerno3", " Kvaerno5"] if workload.solver == "stiff" else [""]
    cores = ["", " one-core"] if on_cpu and hasattr(os, "sched_setaffinity") else [""]
    if workload.grid:
        cores = [f"{core} {form}" for core in cores for form in ("lax.conv", "columns", "rows")]
    return {
        "node-train": [""],
        "diffrax": [
            f"{loop}{method}{core}"
            for loop in ("bounded", "checkpointed")
            for method in methods
            for core in cores
        ],
        "lax.scan": [f"{kind}{core}" for kind in ("plain", "remat") for core in cores]
        * (workload.solver == "rk4"),
        "torchdiffeq": threads * (workload.solver != "stiff"),
        "torchode": threads * smooth,
    }[library]


def answer(library: str, workload: Workload, setting: str) -> tuple[float, np.ndarray]:
    entry = Entry(library, workload, setting)
    try:
        return entry.call("loss_and_gradient")
    finally:
        entry.close()


def disagreement(library: str, workload: Workload, ours: dict[Workload, tuple[float, np.ndarray]]) -> float:
    """The larger of the loss's and the gradient's relative distance from node-train's."""
    workload = workload.refined() if library == "torchdiffeq" else workload  # Its rk4 is the 3/8 rule.
    if workload not in ours:
        ours[workload] = answer("node-train", workload, "")
    (loss, gradient), (our_loss, our_gradient) = (
        answer(library, workload, settings(library, workload)[-1]),
        ours[workload],
    )
    distance = max(
        abs(loss / our_loss - 1),
        float(np.linalg.norm(gradient - our_gradient) / np.linalg.norm(our_gradient)),
    )
    if not distance <= _AGREEMENT:
        raise SystemExit(
            f"{library} computes something else on {workload.name}: it differs by {distance:.1e}"
        )
    return distance


def fastest(library: str, workload: Workload) -> Entry:
    entries = [Entry(library, workload, setting).warm_up() for setting in settings(library, workload)]
    if len(entries) > 1:
        alternate(entries, 3)
        entries.sort(key=lambda entry: entry.median)
    for entry in entries[1:]:
        entry.close()
    entries[0].samples.clear()
    return entries[0]


def compare(workload: Workload, peers: list[str], rounds: int) -> dict[str, float]:
    """Prints the workload's rows, and returns each peer's time over node-train's."""
    peers, ours = [library for library in peers if settings(library, workload)], {}
    distances = {library: f"{disagreement(library, workload, ours):.0e}" for library in peers}
    entries = [fastest(library, workload) for library in ("node-train", *peers)]
    if workload.device != "cpu":
        entries.append(fastest("node-train", replace(workload, device="cpu")))
    alternate(entries, rounds)
    for entry in entries:
        spread = f"{1e3 * min(entry.samples):.4g} to {1e3 * max(entry.samples):.4g}"
        cells = [
            workload.name,
            entry.library + f" on {entry.device}" * (workload.device != "cpu"),
            f"{1e3 * entry.median:.4g}",
            spread,
            f"{entry.median / entries[0].median:.1f}",
        ]
        cells += [
            f"{entry.first_step:.2f}",
            f"{entry.call('peak_megabytes'):.0f}",
            distances.get(entry.library, ""),
            entry.setting,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        entry.close()
    return {entry.library: entry.median / entries[0].median for entry in entries[1:]}


def whole_orbit(device: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (command(Path(cache, name), cache, f"device={device}")[0] for name in ("cold", "warm"))
        engine = json.loads(Path(cache, "warm", "result.json").read_bytes())["engine"]
    print(f"The orbit, by the {engine} engine on {device}: {cold:.1f} s, and {warm:.1f} s with its caches\n")


def gpu_name() -> str:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("--device=cuda needs an NVIDIA GPU, and PyTorch finds none here.")
    return torch.cuda.get_device_name()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument(
        "--variations", action="store_true", help="other shapes, activations and Python modules"
    )
    parser.add_argument("--only", nargs="*", choices=_PEERS["cpu"])
    parser.add_argument("--device", choices=list(_PEERS), default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    device, chosen = arguments.device, [WORKLOADS[name] for name in arguments.names]
    usual = MAIN if device == "cpu" else [WORKLOADS["orbit"], *ENSEMBLES]
    workloads = [replace(w, device=device) for w in chosen or (VARIATIONS if arguments.variations else usual)]
    peers = _PEERS[device] if arguments.only is None else arguments.only
    if device == "cuda":
        print(f"{gpu_name()}, beside {os.cpu_count()} CPU cores", flush=True)
        for each in () if chosen else ("cuda", "cpu"):
            whole_orbit(each)
    print("| workload | library | ms | range | ratio | first step, s | peak MB | differs by | setting |")
    print("|---" * 9 + "|")
    ratios = {workload.name: compare(workload, peers, arguments.rounds) for workload in workloads}
    headline = [ratios.get(name, {}).get("diffrax") for name in ("spiral", "orbit", "batch")]
    if all(headline):
        print(
            f"\nDiffrax, geometric mean of spiral, orbit and batch: {statistics.geometric_mean(headline):.1f}"
        )


if __name__ == "__main__":
    main()
