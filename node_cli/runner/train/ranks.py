"""The processes that torchrun starts for one job: connecting them, and ending all when one ends."""

import itertools
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from node_cli import interrupt
from node_cli.checks.rules.user_errors import explain
from node_cli.config.schema import Config
from node_cli.config.stored import to_plain
from node_cli.data.tabulate import NO_FILE, fingerprint
from node_cli.diagnostic import Diagnostic, DiagnosticError, bad_config
from node_cli.runner.build.assembly import Setup
from node_cli.runner.build.devices import choose_placement, device_name, is_present
from node_cli.runs.folder import has_other_ranks, is_first_rank
from node_cli.tensors import is_out_of_memory
from node_cli.training.backend import Ranks

Value = TypeVar("Value")

_ENDING, _SECONDS_BETWEEN_LOOKS = "ending", 0.1
_LAUNCH = "torchrun --nproc-per-node 2 -m node_cli.cli.train FILE.yaml"
_PER_MACHINE_KEYS = ("dataset", "device", "threads", "resume")  # These may differ from machine to machine.
_jobs = itertools.count()  # Numbers this process's jobs, to keep their keys in the store apart.


@dataclass(frozen=True)
class _Connected(Ranks):
    def sum(self, *tensors: Tensor) -> list[Tensor]:
        with _collective():
            return super().sum(*tensors)

    def gather(self, value: Value) -> list[Value]:
        with _collective():
            return super().gather(value)


class _RankLost(interrupt.Interrupted):
    """Another rank has gone. It is handled like the SIGTERM that torchrun will send next."""

    def __str__(self) -> str:
        return f"the loss of another rank ({' '.join(str(self.__cause__).split())[:200]})"


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        interrupt.poll()
        raise _RankLost(signal.SIGTERM) from error


def agree(setup: Setup, step: int | None) -> None:
    """Refuse ranks whose config, data or checkpoint differ, since their sums would be silently wrong.

    Starting values may differ in the last bit between machines, so all take the first rank's.
    """
    ranks = setup.backend.ranks
    if ranks.count == 1:
        return
    config = {key: value for key, value in to_plain(setup.config).items() if key not in _PER_MACHINE_KEYS}
    config["train"] |= {"init_from": bool(setup.config.train.init_from)}
    data = {name: digest for name, digest in fingerprint(setup.dataset).items() if name != NO_FILE}
    facts = {"config": config, "data": data, "checkpoint": step}
    first, *others = ranks.gather(facts)
    for rank, theirs in enumerate(others, start=1):
        for name in (name for name in first if theirs[name] != first[name]):
            fix = "Give every machine the same command, the same files and, to resume, the same run folder."
            raise bad_config(None, f"Ranks 0 and {rank} differ in their {name}.", fix)
    setup.model.load_state(ranks.gather(setup.model.state() if ranks.rank == 0 else {})[0])


@contextmanager
def joined(config: Config) -> Iterator[Ranks]:
    """Join the process group for the block. An error or a signal on one rank is raised on all."""
    if not has_other_ranks():
        yield Ranks()
        return
    if config.device.name == "mps":
        fix = "Use device=cpu, or start the job without torchrun."
        raise bad_config(
            "device", "PyTorch has no distributed backend for mps, so ranks cannot share it.", fix
        )
    on_gpus = not config.device.rehearse and device_name(config.device) == "cuda" and is_present("cuda")
    store, rank, count = _connect("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    try:
        with _watching(store):
            if on_gpus:
                torch.cuda.set_device(choose_placement(config, rehearsing=False).device)
            yield _Connected(rank, count)
    except BaseException as error:
        cause = _first_ending(store, rank, error)
        if not on_gpus:  # It unblocks ranks that wait in a collective. With NCCL it would hang instead.
            dist.destroy_process_group()
        if cause is error:
            raise
        raise cause from error
    dist.destroy_process_group()


def _connect(backend: str) -> tuple[Store, int, int]:
    try:
        shared, rank, count = _rendezvous()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = PrefixStore(f"node-train/{attempt}/{next(_jobs)}", shared)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    except (ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        message = f"RANK and WORLD_SIZE are set, but the other processes cannot be joined: {reason}"
        refusal = bad_config(None, message, f"Unset them, or start the job with: {_LAUNCH}")
        if not is_first_rank():  # It cannot reach the first rank, which normally prints.
            print(refusal.diagnostic, file=sys.stderr)
        raise refusal from error
    return store, rank, count


@cache
def _rendezvous() -> tuple[Store, int, int]:
    return next(rendezvous("env://"))  # type: ignore[no-any-return]


@contextmanager
def _watching(store: Store) -> Iterator[None]:
    """Poll the store, and request an interrupt once another rank has ended.

    Otherwise this rank would not notice until its next collective.
    """
    done = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # The store's host has gone; the next collective raises.
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                if store.check([_ENDING]):
                    interrupt.requested.value = interrupt.requested.value or signal.SIGTERM

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _first_ending(store: Store, rank: int, error: BaseException) -> BaseException:
    """Publish why this rank ends, unless another rank has already. Returns the exception to raise."""
    ending: dict[str, Any] = {"rank": rank}
    if isinstance(error, interrupt.Interrupted):
        ending["signal"] = error.exit_status - 128
    else:
        ending |= {"finding": explain(error).as_json(), "trace": "".join(traceback.format_exception(error))}
    with suppress(RuntimeError):
        ending = json.loads(store.compare_set(_ENDING, "", json.dumps(ending)))
    if ending["rank"] == rank or not isinstance(error, interrupt.Interrupted):
        return error
    if "signal" in ending:
        return interrupt.Interrupted(ending["signal"])
    finding = Diagnostic.from_json(ending["finding"])
    theirs = DiagnosticError(replace(finding, message=f"On rank {ending['rank']}: {finding.message}"))
    theirs.add_note(ending["trace"])  # For the log, which only the first rank keeps.
    return theirs
