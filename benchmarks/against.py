"""A whole run with warm caches, side by side with another checkout of this project.

git worktree add /tmp/other 73739c2
python -m benchmarks.against /tmp/other [--seeds 5] [OVERRIDE ...]

The default job is the orbit. Each seed is timed once for each side in turn, and then scored on a forecast.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.command import HERE, node_train


def worst_error(folder: Path) -> float:
    """On the held-out rows, if there are any."""
    metrics = json.loads((folder / "result.json").read_bytes())["metrics"]
    return float(max((metrics["test"] or metrics["train"])["rmse"].values()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", help="a folder to keep compiled code and simulated data in")
    options = parser.parse_intermixed_args()
    job, scoring = (
        (options.overrides, []) if options.overrides else (["+experiment=orbit"], ["dataset.forecast=852"])
    )
    sides = {"this": HERE, "other": options.other.resolve()}
    with tempfile.TemporaryDirectory() as scratch:

        def run(side: str, *overrides: str) -> tuple[float, float]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            arguments = [*job, *overrides, f"hydra.run.dir={folder}"]
            return node_train(arguments, options.cache or scratch, sides[side]).seconds, worst_error(folder)

        seconds: dict[str, list[float]] = {side: [] for side in sides}
        errors: dict[str, list[float]] = {side: [] for side in sides}
        for seed in (f"seed={number}" for number in range(options.seeds)):
            for side in sides:  # This also fills the caches, which may depend on the seed.
                errors[side].append(run(side, seed, *scoring)[1])
                run(side, seed, "train.steps=1")
            for side in sides:
                seconds[side].append(run(side, seed)[0])
            print(
                seed, *(f"{side}: {seconds[side][-1]:.2f} s, RMSE {errors[side][-1]:.2g};" for side in sides)
            )
    for name, figures in (("seconds", seconds), ("RMSE", errors)):
        this, other = map(statistics.median, figures.values())
        print(f"median {name}: {this:.3g} against {other:.3g}, a ratio of {this / other:.2f}")


if __name__ == "__main__":
    main()
