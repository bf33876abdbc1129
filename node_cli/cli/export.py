"""node-export"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from node_cli.cli.on_run import run_command, run_parser, say
from node_cli.diagnostic import bad_config
from node_cli.phases import phase


def make_parser() -> argparse.ArgumentParser:
    parser = run_parser("node-export", "Write a trained model in a form that runs without this package.")
    add = parser.add_argument
    add(
        "--format",
        choices=("c", "torch"),
        required=True,
        help="C99 with a stepper, or a field for torchdiffeq",
    )
    add("--out", metavar="DIR", type=Path, required=True, help="the folder to write")
    add("--overwrite", action="store_true", help="replace files of the same names in it")
    add("--without-events", action="store_true", help="for torch: export the field between the events")
    return parser


def _export(options: argparse.Namespace) -> int:
    if options.without_events and options.format != "torch":
        raise bad_config("--without-events", "The C solver always applies the events.", "Leave this out.")
    with phase("Loading PyTorch"):
        from node_cli.runner.inference.exporting import export
        from node_cli.runner.trained import TrainedModel

    trained = TrainedModel(options.run)
    trained.require_equations("field to export")
    remarks = export(trained, options.format, options.out, options.without_events, options.overwrite)
    for message in (*trained.findings, *remarks, f"Wrote {options.out}. Its README.md says how to use it."):
        say(message)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), _export, argv)


if __name__ == "__main__":
    sys.exit(main())
