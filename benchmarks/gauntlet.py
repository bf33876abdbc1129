"""How often a fit with default settings is right, and whether it warns when it is not.

Each case is a textbook system with noise, in random units. With known equations the guesses are up to ten
times off, and a fit is right if its sum of squares is within one residual variance of the optimum. A black
box is right if it is nearer to the clean paths than the noise is. SciPy makes the data and finds the optimum.

    python -m benchmarks.gauntlet --half held-out --out results.jsonl
    python -m benchmarks.gauntlet --contender scipy --mode equations
    python -m benchmarks.gauntlet --systems sir --seeds 2 --write cases
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.textbook.cases import BlackBox, Case, KnownEquations
from benchmarks.textbook.fitters import Checkout, SciPy
from benchmarks.textbook.scoring import Row, line, score, summary
from benchmarks.textbook.system import HALVES, systems
from node_cli.cache import cache_folder

MODES = (KnownEquations.mode, BlackBox.mode)
SCIPY = ("scipy", "scipy-defaults")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--half", choices=[*HALVES, "both"], default="tuning")
    add("--systems", nargs="+", choices=list(systems()), metavar="NAME", help="these, in place of a half")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--mode", choices=[*MODES, "both"], default="both")
    add("--contender", default="this", help="this (the default), scipy, scipy-defaults, or a checkout's path")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for node-train")
    add("--limit", type=float, default=120, help="CPU seconds for a case, after which it has failed")
    add(
        "--noise",
        type=float,
        help="a share of each column's spread; by default 1%% to 10%%, or 5%% for a box",
    )
    add("--natural-units", action="store_true", help="the same cases, without the random units")
    add(
        "--literal", action="store_true", help="constants as numbers, not covariates: a compile for each case"
    )
    add("--cache", type=Path, help="a folder for SciPy's optima; by default in the user's cache")
    add("--out", type=Path, help="append a line of JSON for each case to this file")
    add("--keep", type=Path, metavar="FOLDER", help="keep each case's files and run in a new folder here")
    add("--write", type=Path, metavar="FOLDER", help="only write each case's fit.yaml and input.csv")
    add(
        "--summarise", nargs="+", type=Path, metavar="FILE", help="only print the table for these --out files"
    )
    arguments = parser.parse_args()
    if arguments.contender not in ("this", *SCIPY) and not Path(arguments.contender, "node_cli").is_dir():
        parser.error(f"--contender: {arguments.contender} is not a checkout, as it has no node_cli folder.")
    if arguments.contender in SCIPY and arguments.mode == BlackBox.mode:
        parser.error("SciPy fits no black boxes. Use --mode equations.")
    return arguments


def _cases(arguments: argparse.Namespace) -> Iterator[Case]:
    in_half = [name for name, system in systems().items() if arguments.half in (system.half, "both")]
    chosen = [(systems()[name], seed) for name in arguments.systems or in_half for seed in arguments.seeds]
    settings = arguments.natural_units, arguments.noise
    if arguments.mode != BlackBox.mode:
        yield from (KnownEquations(*each, *settings, arguments.literal) for each in chosen)
    if arguments.mode != KnownEquations.mode and arguments.contender not in SCIPY:
        yield from (BlackBox(system, seed, *settings) for system, seed in chosen if system.box)


def _folder(root: Path, case: Case) -> Path:
    return root.resolve() / f"{case.system.name}-{case.mode}-{case.seed}"


def _write(case: Case, root: Path, cache: Path) -> None:
    print(case.write(_folder(root, case)))
    if isinstance(case, KnownEquations):
        optimum = case.optimum(cache)
        for name, guess in case.guess.items():
            value, stderr = (optimum[key][name] * case.factors[name] for key in ("value", "stderr"))
            print(f"  {name}: from {guess:.4g} to {value:.6g} ± {stderr:.2g}")


def _run(arguments: argparse.Namespace, cache: Path) -> Iterator[Row]:
    name, limit = arguments.contender, arguments.limit
    root = Path(__file__).parents[1] if name == "this" else Path(name)
    contender = SciPy(limit, name == "scipy") if name in SCIPY else Checkout(root, arguments.set, limit)
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix="gauntlet-", dir=arguments.keep))
        print(f"The runs are in {kept}.")
    with closing(contender):
        for case in _cases(arguments):
            with tempfile.TemporaryDirectory() as scratch:
                fit = contender.fit(case, _folder(kept if arguments.keep else Path(scratch), case))
            row = {"contender": name} | score(case, fit, cache)
            print(line(row), flush=True)
            if arguments.out:
                with arguments.out.open("a", encoding="utf-8") as file:
                    print(json.dumps(row), file=file)
            yield row


def main() -> None:
    arguments = _arguments()
    cache = arguments.cache or cache_folder("gauntlet")
    cache.mkdir(parents=True, exist_ok=True)
    if arguments.summarise:
        lines = [text for path in arguments.summarise for text in path.read_text("utf-8").splitlines()]
        print(summary([json.loads(text) for text in lines]))
    elif arguments.write:
        for case in _cases(arguments):
            _write(case, arguments.write, cache)
    else:
        print("\n" + summary(list(_run(arguments, cache))))


if __name__ == "__main__":
    main()
