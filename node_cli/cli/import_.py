"""node-import"""

import argparse
import math
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from node_cli.cli.on_run import command_parser, run_command, say
from node_cli.diagnostic import bad_config
from node_cli.runs.files import write_text

_UNTIL = 100.0


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser("node-import", "Turn a PEtab problem or an SBML model into an experiment file.")
    add = parser.add_argument
    add("source", metavar="FILE", type=Path, help="a PEtab problem's YAML file, or an SBML file")
    add("--out", metavar="DIR", type=Path, required=True, help="the folder to write")
    add("--overwrite", action="store_true", help="replace files of the same names in it")
    add(
        "--until", metavar="T", type=float, help=f"for SBML alone: the time to simulate (default: {_UNTIL:g})"
    )
    return parser


def _import(options: argparse.Namespace) -> int:
    if not (find_spec("libsbml") and find_spec("petab")):
        message = "Importing needs the petab and libsbml libraries."
        raise bad_config(None, message, "Install them: pip install 'node-train[petab]'")
    from node_cli.importer.translate import is_problem, translate

    if options.until is not None and (is_problem(options.source) or not 0 < options.until < math.inf):
        raise bad_config(
            "--until", "This is the end time of a model without data.", "Give SBML and a time above 0."
        )
    if options.out.exists() and not options.out.is_dir():
        raise bad_config("--out", f"{options.out} is a file.", "Name a folder.")
    imported = translate(options.source, options.until or _UNTIL)
    paths = {options.out / name: text for name, text in imported.files.items()}
    for path in (path for path in paths if path.exists()):
        if path.samefile(options.source):
            raise bad_config("--out", f"{path} is the file that is being imported.", "Name another folder.")
        if not options.overwrite:
            raise bad_config("--out", f"{path} exists already.", "Name another folder, or add --overwrite.")
    for path, text in paths.items():
        write_text(path, text)
    experiment = next(iter(paths))
    for message in (*imported.notes, f"Wrote {experiment} ({imported.summary}). Run it with node-train."):
        say(message)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), _import, argv)


if __name__ == "__main__":
    sys.exit(main())
