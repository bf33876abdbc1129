"""What node-train and node-check share: from arguments to an exit status."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import run_job
from hydra.types import HydraContext

from node_cli.cli import jobs
from node_cli.cli.arguments import Arguments, Parser
from node_cli.cli.process import begin_command, discard_output, write_data
from node_cli.cli.shells import completion_script
from node_cli.config.compose import Plan, make_plan
from node_cli.config.interpolation import escaped
from node_cli.config.job import Job
from node_cli.config.loader import Loader, hydra_state, make_callbacks
from node_cli.config.sources import ROOT
from node_cli.diagnostic import DiagnosticError, write_failure
from node_cli.runs.result import Result

INTERRUPTED = 130


@dataclass(frozen=True)
class Command:
    program: str
    description: str
    runner: jobs.Runner
    resumes: bool = True  # False reads the config of `resume=RUN`, and leaves that folder alone.

    def main(self, argv: Sequence[str] | None = None) -> int:
        if argv is None:
            begin_command()
        parser = Parser(self.program, self.description)
        try:
            with hydra_state():
                return self._dispatch(parser, parser.read(sys.argv[1:] if argv is None else argv))
        except DiagnosticError as error:
            print(error.diagnostic, file=sys.stderr)
            return error.exit_status
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return INTERRUPTED
        except OSError as error:
            if not (finding := write_failure(error)):
                raise
            print(finding, file=sys.stderr)
            if argv is None:
                discard_output()
            return 1

    def plan(self, arguments: Arguments, overrides: Sequence[str]) -> Plan:
        plan = make_plan(arguments.file, overrides, arguments.conf)
        return plan if self.resumes else replace(plan, config=replace(plan.config, resume=None))

    def _dispatch(self, parser: Parser, arguments: Arguments) -> int:
        flags = arguments.flags
        if flags.version:
            print(f"{self.program} {metadata.version('node-train')}")
        elif flags.shell_completion:
            write_data(completion_script(flags.shell_completion))
        elif flags.help or flags.hydra_help or flags.cfg or flags.info:
            _show(parser, arguments)
        elif flags.package or flags.resolve:
            parser.error("--package and --resolve go with --cfg")
        else:
            return self._run(arguments)
        return 0

    def _run(self, arguments: Arguments) -> int:
        if not (arguments.flags.multirun or "hydra.mode=MULTIRUN" in arguments.overrides):
            plan = self.plan(arguments, arguments.overrides)
            if plan.root.hydra.mode is None or plan.root.hydra.mode.name == "RUN" or arguments.flags.run:
                runner = partial(_under_hydra, plan, make_callbacks(plan.root), self.runner)
                return jobs.run_plan(plan, runner).exit_status
        from node_cli.cli.sweep import run_sweep

        return run_sweep(arguments, partial(self.plan, arguments), self.runner)


def _show(parser: Parser, arguments: Arguments) -> None:
    from node_cli.cli import show

    if arguments.flags.help:
        print(show.help_page(parser, arguments), end="")
    elif arguments.flags.hydra_help:
        print(show.hydra_help_page(arguments), end="")
    elif arguments.flags.cfg:
        write_data(show.config_text(arguments))
    else:
        show.print_info(arguments)


def _under_hydra(plan: Plan, callbacks: Callbacks, runner: jobs.Runner, job: Job) -> Result:
    """Run through Hydra's `run_job`, which applies its callbacks, logging, `env_set` and `chdir`."""
    root = plan.root
    root.hydra.run.dir, root.hydra.output_subdir = escaped(str(job.folder)), None
    callbacks.on_run_start(config=root, config_name=ROOT)
    context = HydraContext(Loader([]), callbacks)
    outcome = run_job(lambda _: runner(job), root, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=root, config_name=ROOT, job_return=outcome)
    result: Result = outcome.return_value
    return result
