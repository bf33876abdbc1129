"""What a run says as it goes."""

import sys
from collections.abc import Sequence

from node_cli.checks.render import printable, render
from node_cli.diagnostic import Diagnostic
from node_cli.runs.result import Result
from node_cli.training.loop import Row
from node_cli.training.stages import Stage


class Terminal:
    def say(self, line: str) -> None:
        print(printable(line), flush=True)

    def finding(self, finding: Diagnostic) -> None:
        print(render(finding), file=sys.stderr, flush=True)

    def begin(self, stages: Sequence[Stage], steps: int | None, starts: int) -> None:
        """Training is about to start."""

    def progress(self, row: Row, seconds: float) -> None:
        """Called a few times a second, with the latest step."""
        self.say(f"step {row.step}  stage {row.stage}  loss {row.loss:.6g}  {seconds:.1f} s")

    def end(self) -> None:
        """Training is over, for whatever reason."""

    def summary(self, result: Result) -> None:
        self.say(f"{result.status} after {result.steps} steps: loss {result.loss}, {result.metrics}")
        for name, parameter in list(result.parameters.items())[:12]:
            self.say(f"  {name} = {parameter['value']} +- {parameter['stderr']}")
        self.say(f"Files are in {result.folder}")
