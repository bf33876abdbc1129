"""node-distill"""

import argparse
import glob
import sys
from collections.abc import Sequence
from pathlib import Path

from node_cli.cli.on_run import printable, run_command, run_parser, say
from node_cli.diagnostic import bad_config
from node_cli.phases import phase


def make_parser() -> argparse.ArgumentParser:
    parser = run_parser("node-distill", "Replace each network with a short formula, as an experiment file.")
    add = parser.add_argument
    add("--out", metavar="FILE.yaml", type=Path, required=True, help="the experiment file to write")
    add("--degree", metavar="N", type=int, help="of the polynomial terms (default: 3, less for many inputs)")
    add("--term", metavar="EXPR", action="append", default=[], help="a further term, as sin(x); repeatable")
    add("--size", metavar="N", type=int, help="the number of terms in all (default: the data decide)")
    add("--strict", action="store_true", help="exit with 1 if the formula does not fit")
    return parser


def _distill(options: argparse.Namespace) -> int:
    if options.out.suffix not in (".yaml", ".yml"):
        raise bad_config("--out", f"node-train would not take {options.out}.", "End its name with .yaml.")
    with phase("Loading PyTorch"):
        from node_cli.checks.render import render
        from node_cli.distill.experiment import experiment_text
        from node_cli.runner.inference.destinations import check_file, data_files, write_file
        from node_cli.runner.inference.distilling import distill
        from node_cli.runner.trained import TrainedModel

    trained = TrainedModel(options.run)
    trained.require_equations("equations to rewrite")
    check_file(options.out, "--out", trained.config_files)
    for finding in trained.findings:
        say(finding)
    result = distill(trained, options.degree, options.term, options.size)
    write_file(options.out, experiment_text(result.config, result.finding))
    print(printable(str(result)), flush=True)
    for path in data_files(result.config):
        if not (Path(path).exists() or glob.glob(path, recursive=True)):  # noqa: PTH207
            say(f"The run's data is no longer at {path}: correct that path in {options.out}.")
    next_step = " Training it with node-train gives the coefficients' standard errors."
    say(f"Wrote {options.out}.{next_step * result.fits}")
    if result.finding:
        say(render(result.finding))
    return 1 if options.strict and not result.fits else 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), _distill, argv)


if __name__ == "__main__":
    sys.exit(main())
