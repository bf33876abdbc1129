"""--multirun: Hydra's sweepers and launchers, ending with a summary whatever the jobs do."""

import logging
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from node_cli import interrupt
from node_cli.cli.arguments import Arguments
from node_cli.cli.jobs import Runner
from node_cli.cli.sweep_job import StopFile, Task
from node_cli.cli.sweep_launcher import PreparedLoader, Supervisor, SweepStopped
from node_cli.cli.sweep_space import SearchSpace, is_swept
from node_cli.cli.sweep_summary import print_summary
from node_cli.config.compose import Plan, find_file, folder_setting, sort_overrides
from node_cli.config.interpolation import escaped
from node_cli.config.loader import make_callbacks
from node_cli.config.overrides import Override
from node_cli.config.sources import ROOT, config_sources
from node_cli.config.yaml_text import join
from node_cli.diagnostic import DiagnosticError, bad_config
from node_cli.runs import folder as folders

Compose = Callable[[Sequence[str]], Plan]
_NEW_STUDY = "A study keeps its kinds of value and its choices. Give another hydra.sweeper.study_name."
# Hydra and Optuna have no exception types for these errors.
_FIXES = {
    "INTERVAL": "An interval needs hydra/sweeper=optuna.",
    **dict.fromkeys(("dynamic value space", "different distribution", "different log"), _NEW_STUDY),
}


def run_sweep(arguments: Arguments, compose: Compose, runner: Runner) -> int:
    if folders.has_other_ranks():
        raise bad_config(
            None, "A sweep cannot run under torchrun.", "Use hydra/launcher= to spread its jobs."
        )
    typed = [Override.parse(each) for each in arguments.overrides]
    loader = PreparedLoader(config_sources(find_file(arguments.file), arguments.conf))
    loader.search(typed)
    master = _master(loader, compose, [str(each) for each in typed if not is_swept(each)])
    space = SearchSpace(typed, _take_params(master.hydra.sweeper))
    wanted, from_clock = folder_setting(master, "hydra.sweep.dir")
    is_new = from_clock or not wanted.exists()
    folder = folders.claim_fresh(wanted) if from_clock else folders.claim(wanted)
    master.hydra.sweep.dir = escaped(str(folder))
    stop = StopFile(folder / folders.SETTINGS / "stop")
    stop.path.unlink(missing_ok=True)
    supervisor = Supervisor(None, space, compose, master, folder, stop)
    try:
        with _stopping(stop), suppress(SweepStopped, KeyboardInterrupt):
            _sweep(supervisor, HydraContext(loader, make_callbacks(master)), Task(runner, stop))
    finally:
        number = stop.signal()
        folders.release(folder)
        if not supervisor.rows:
            _remove(folder, is_new)
    return _finish(supervisor, number)


def _master(loader: PreparedLoader, compose: Compose, fixed: list[str]) -> DictConfig:
    """The config of the sweep as a whole."""
    try:
        master = compose(fixed).root
    except DiagnosticError:  # It may need the swept values; if not, the first jobs will say so.
        master, _ = loader.load(sort_overrides(loader, fixed)[0])
    master.hydra.mode = RunMode.MULTIRUN
    master.hydra.output_subdir = None  # We write .hydra/ ourselves, atomically.
    if "max_failure_rate" in master.hydra.sweeper:
        master.hydra.sweeper.max_failure_rate = 1.0
        # Silence Optuna's warning for each failed trial: the summary gives the reason.
        logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
    return master


def _take_params(sweeper: DictConfig) -> dict[Any, Any]:
    if not sweeper.get("params"):
        return {}
    params: Any = OmegaConf.to_container(sweeper.params)
    sweeper.params = None
    return dict(_dotted(params))


def _dotted(params: dict[Any, Any], key: str = "") -> Iterator[tuple[str, Any]]:
    """An override such as +hydra.sweeper.params.optimizer.lr=... nests its key."""
    for name, value in params.items():
        if isinstance(value, dict):
            yield from _dotted(value, join(key, name))
        else:
            yield join(key, name), "null" if value is None else value


def _sweep(supervisor: Supervisor, context: HydraContext, task: Task) -> None:
    master = supervisor.master
    context.callbacks.on_multirun_start(config=master, config_name=ROOT)
    if master.hydra.sweeper.get("storage"):
        from node_cli.cli.sweep_study import open_study

        supervisor.earlier = open_study(master.hydra.sweeper, supervisor.space)
    try:
        sweeper: Any = Plugins.instance().instantiate_sweeper(
            config=master, hydra_context=context, task_function=task
        )
        # A plugin's sweeper delegates to an inner one, which holds the launcher.
        inner = getattr(sweeper, "sweeper", sweeper)
        supervisor.launcher, inner.launcher = inner.launcher, supervisor
        sweeper.sweep(arguments=supervisor.space.arguments())
    except (HydraException, ValueError) as error:
        if not supervisor.rows:
            fixes = (fix for words, fix in _FIXES.items() if words in str(error))
            fix = next(fixes, "--cfg hydra shows its keys.")
            message = f"The sweep cannot start: {' '.join(str(error).splitlines()[:2])}"
            raise bad_config("hydra", message, fix) from None
        if any(row.objective is not None for row in supervisor.rows):
            raise  # Otherwise a search found no best trial, as the summary will show.
    context.callbacks.on_multirun_end(config=master, config_name=ROOT)


@contextmanager
def _stopping(stop: StopFile) -> Iterator[None]:
    """The first signal asks every job to save and end. A second stops waiting for them."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        stop.request(number)
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, handle) for number in interrupt.SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _remove(folder: Path, is_new: bool) -> None:
    """Leave nothing of a sweep that was refused before its first job."""
    (folder / "multirun.yaml").unlink(missing_ok=True)
    if is_new:
        shutil.rmtree(folder, ignore_errors=True)


def _finish(supervisor: Supervisor, signal_number: int) -> int:
    if rows := supervisor.rows:
        print_summary(rows, supervisor.folder, supervisor.earlier)
    if signal_number:
        print("The sweep was stopped. `node-train resume=FOLDER` carries on any of its jobs.")
        return 128 + signal_number
    return 0 if all(row.outcome.status == "completed" and not row.outcome.exit_status for row in rows) else 1
