"""node-train"""

import sys
from collections.abc import Sequence

from node_cli import interrupt
from node_cli.cli import jobs
from node_cli.cli.command import Command

_DESCRIPTION = "Build the problem that the config describes, train it, and write a run folder."


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        interrupt.leave_at_once()
    return Command("node-train", _DESCRIPTION, jobs.train).main(argv)


if __name__ == "__main__":  # For `torchrun -m`.
    sys.exit(main())
