"""node-profile"""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from node_cli import notices
from node_cli.cli.on_run import printable, relay, run_command, run_parser, say
from node_cli.phases import phase


def make_parser() -> argparse.ArgumentParser:
    parser = run_parser("node-profile", "Confidence intervals from each parameter's profile likelihood.")
    add = parser.add_argument
    add("--parameter", metavar="NAME", action="append", default=[], help="only this one; repeatable")
    add("--level", metavar="SHARE", type=float, default=0.95, help="of confidence (default: 0.95)")
    return parser


def _profile(options: argparse.Namespace) -> int:
    with phase("Loading PyTorch"):
        from node_cli.report.interval_plots import profile_plot
        from node_cli.report.terminal import profile_lines
        from node_cli.runner.inference.reopened import caveats
        from node_cli.runner.trained import TrainedModel
        from node_cli.runs.files import FORMAT, write_bytes, write_json

    with redirect_stdout(sys.stderr), notices.listening(relay):  # A custom model may print.
        trained = TrainedModel(options.run)
        trained.require_equations("likelihood to profile")
        for message in (*trained.findings, *caveats(options.run)):
            say(message)
        profile = trained.profile(options.parameter, options.level)
    print(printable("\n".join(profile_lines(profile))), flush=True)
    write_json(table := options.run / "profile.json", {"format": FORMAT, **profile.as_json()})
    write_bytes(plot := options.run / "plots" / "profile.png", profile_plot(profile).png)
    say(f"Wrote {table} and {plot}.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), _profile, argv)


if __name__ == "__main__":
    sys.exit(main())
