"""What the commands that take no Hydra config share: from arguments to an exit status."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path

from node_cli import notices
from node_cli.cli.process import begin_command, discard_output
from node_cli.diagnostic import Code, DiagnosticError
from node_cli.phases import progress_shown

INTERRUPTED = 130


def run_parser(program: str, description: str) -> argparse.ArgumentParser:
    parser = command_parser(program, description)
    parser.add_argument("run", metavar="RUN", type=Path, help="a folder that node-train wrote")
    return parser


def command_parser(program: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"{program} {metadata.version('node-train')}")
    return parser


def say(text: object) -> None:
    """Messages go to standard error. Control characters from users' files do not reach the terminal."""
    print(printable(str(text)), file=sys.stderr)


def relay(notice: notices.Notice) -> None:
    if not isinstance(notice, notices.KernelBuilt):
        say(notice if isinstance(notice, str) else notice.finding)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _recall_doubts(run: Path) -> None:
    """A run that is unfinished, unreadable or older than `doubts` has none to recall."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if doubts := json.loads((run / "result.json").read_bytes())["doubts"]:
            say(f"This run's result is in doubt ({', '.join(doubts)}): see {run / 'diagnostics.md'}.")


def run_command(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], int], argv: Sequence[str] | None
) -> int:
    if argv is None:
        begin_command()
    try:
        options = parser.parse_args(argv)
        if "run" in options:
            _recall_doubts(options.run)
        with progress_shown(say, "Working") if argv is None else nullcontext():
            return action(options)
    except SystemExit as leaving:
        return int(leaving.code or 0)
    except DiagnosticError as error:
        say(error.diagnostic)
        return error.exit_status
    except KeyboardInterrupt:
        say("Interrupted.")
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        discard_output()
        return 0
    except Exception as error:
        from node_cli.checks.rules.user_errors import explain

        finding = explain(error)
        if finding.code == Code.INTERNAL_ERROR:
            traceback.print_exception(error)
        say(finding)
        if argv is None and finding.code == Code.WRITE_FAILED:
            discard_output()
        return 1
