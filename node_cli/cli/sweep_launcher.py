"""Wraps Hydra's launcher, so that every job ends as a row of the summary, even if it fails or crashes."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from node_cli.cli.sweep_job import Progress, StopFile
from node_cli.cli.sweep_space import SearchSpace
from node_cli.cli.sweep_summary import EarlierBest, Row, write_summary
from node_cli.config import interpolation, stored
from node_cli.config.compose import Plan, check_files, folder_setting, open_job
from node_cli.config.hints import UnknownKeyError
from node_cli.config.loader import Loader
from node_cli.diagnostic import DiagnosticError
from node_cli.runs import folder as folders
from node_cli.runs.result import Result

_FOLDER = "hydra.sweep.subdir="  # The one override that a launcher is given for a job.


class SweepStopped(BaseException):
    """Not an Exception, which a sweeper would take for one failed trial."""


class PreparedLoader(Loader):
    """Gives launchers a job's config from the folder that the sweep has prepared for it."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        if not sweep_overrides or not sweep_overrides[0].startswith(_FOLDER):
            # The sweeper is checking that its jobs compose. Pass: a bad config becomes a failed row later.
            return master_config
        folder = Path(sweep_overrides[0].removeprefix(_FOLDER))
        config = copy.deepcopy(master_config)
        interpolation.attach(interpolation.escaped(stored.read_document(folder).data), config)
        config.hydra.sweep.subdir = interpolation.escaped(str(folder))
        config.hydra.overrides.task = interpolation.escaped(stored.read_overrides(folder))
        return config


@dataclass
class Supervisor:
    launcher: Any
    space: SearchSpace
    compose: Callable[[Sequence[str]], Plan]
    master: DictConfig
    folder: Path
    stop: StopFile
    rows: list[Row] = field(default_factory=list)
    earlier: EarlierBest | None = None

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        rows = [self._row(initial_job_idx + index, each) for index, each in enumerate(job_overrides)]
        plans = [self._plan(row) for row in rows]
        if not self.rows:
            self._raise_command_errors(plans)
        threads = self._threads(sum(isinstance(plan, Plan) for plan in plans))
        for row, plan in zip(rows, plans, strict=True):
            self._prepare(row, plan, threads)
        self.rows += rows
        try:
            self._run(rows)
        finally:
            _collect(rows)
            write_summary(self.rows, self.folder)
        if self.stop.signal():
            raise SweepStopped
        return [
            JobReturn(row.overrides, status=JobStatus.COMPLETED, _return_value=row.objective) for row in rows
        ]

    def _row(self, number: int, assignments: Sequence[str]) -> Row:
        point = self.space.point(assignments)
        return Row(number, self.space.job_overrides(point), {each.key: each.text or "" for each in point})

    def _plan(self, row: Row) -> Plan | DiagnosticError:
        if self.stop.signal():
            raise SweepStopped
        try:
            plan = self.compose(row.overrides)
            check_files(plan)
        except DiagnosticError as error:
            return error
        return plan

    def _raise_command_errors(self, plans: list[Plan | DiagnosticError]) -> None:
        """If every job is invalid, raise a misspelt key or an error that no swept key causes."""
        errors = [plan for plan in plans if isinstance(plan, DiagnosticError)]
        if len(errors) < len(plans):
            return
        swept = tuple(each.key for each in self.space.swept.values())
        for error in errors:
            if isinstance(error, UnknownKeyError):
                raise error
        if not any((error.diagnostic.key or "").startswith(swept) for error in errors):
            raise errors[0]

    def _threads(self, jobs: int) -> int | None:
        """Each job's share of the cores under a parallel local launcher; None under any other launcher."""
        settings = self.master.hydra.launcher
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if settings._target_.endswith("JoblibLauncher"):
            from joblib import effective_n_jobs

            jobs = min(jobs, effective_n_jobs(settings.n_jobs))
        elif not settings._target_.endswith("LocalLauncher"):
            return None
        return max(1, cores // max(1, jobs))

    def _prepare(self, row: Row, plan: Plan | DiagnosticError, threads: int | None) -> None:
        try:
            if isinstance(plan, DiagnosticError):
                raise plan
            plan.root.hydra.job.num = plan.root.hydra.job.id = row.number
            plan.root.hydra.sweep.dir = self.master.hydra.sweep.dir
            subfolder, _ = folder_setting(plan.root, "hydra.sweep.subdir")
            plan = replace(plan, config=replace(plan.config, threads=plan.config.threads or threads))
            row.folder = open_job(plan, self.folder / subfolder).folder
        except DiagnosticError as error:
            reason = f"{error.diagnostic.message} {error.diagnostic.fix}".strip()
            row.result = Result("failed", "", error.exit_status, reason)
        else:
            Progress().write(row.folder)
            folders.release(row.folder)

    def _run(self, rows: list[Row]) -> None:
        """A dead worker aborts the launcher's whole batch, so unfinished jobs are rerun one at a time."""
        if self._launch([row for row in rows if row.result is None]) is None:
            return
        for row in rows:
            if row.result is None and not self.stop.signal():
                failure = self._launch([row])
                if row.result is None and not self.stop.signal():
                    started = row.folder and Progress.read(row.folder).started
                    what = "The job's process died" if started else "The job could not be launched"
                    row.result = Result("failed", str(row.folder), 1, f"{what}: {failure}")

    def _launch(self, rows: list[Row]) -> str | None:
        """What went wrong with the launcher itself, if anything did."""
        try:
            if rows:
                jobs = [[f"{_FOLDER}{row.folder}"] for row in rows]
                for row, returned in zip(rows, self.launcher.launch(jobs, rows[0].number), strict=True):
                    if returned.status is JobStatus.FAILED:
                        row.result = Result("failed", str(row.folder), 1, _one_line(returned._return_value))
        except Exception as error:
            return _one_line(error)
        finally:
            _collect(rows)
        return None


def _collect(rows: list[Row]) -> None:
    for row in rows:
        if row.folder and row.result is None:
            row.result = Progress.read(row.folder).result


def _one_line(error: Exception) -> str:
    if isinstance(error, DiagnosticError):
        return error.diagnostic.message
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
