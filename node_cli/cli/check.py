"""node-check"""

import sys
from collections.abc import Sequence

from node_cli.cli import jobs
from node_cli.cli.command import Command

_DESCRIPTION = "Train nothing: rehearse one step for the device, check the gradient, write the diagnostics."


def main(argv: Sequence[str] | None = None) -> int:
    return Command("node-check", _DESCRIPTION, jobs.check, resumes=False).main(argv)


if __name__ == "__main__":
    sys.exit(main())
