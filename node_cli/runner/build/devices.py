"""Which device and dtype a job runs on. An absent device is an error, never a silent fallback."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from node_cli.config.schema import Config, DeviceConfig
from node_cli.data.config import ImageConfig
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config, suggest
from node_cli.training.backend import Placement

DEVICES = ("cpu", "cuda", "mps", "auto")


def is_present(name: str) -> bool:
    if name == "cuda":
        return torch.cuda.is_available()
    return torch.backends.mps.is_available() if name == "mps" else True


def device_name(config: DeviceConfig) -> str:
    if config.name not in DEVICES:
        raise bad_config("device.name", f"Unknown device '{config.name}'.", suggest(config.name, DEVICES))
    return next(filter(is_present, ("cuda", "mps", "cpu"))) if config.name == "auto" else config.name


def choose_placement(config: Config, rehearsing: bool) -> Placement:
    name = device_name(config.device)
    narrow = name == "mps" or isinstance(config.dataset, ImageConfig)
    dtype = getattr(torch, ("float32" if narrow else "float64") if config.dtype == "auto" else config.dtype)
    if not rehearsing and not is_present(name):
        fix = f"Use device=cpu, or try this device's rules here with device={name} device.rehearse=true."
        raise _unavailable(f"device={name} was asked for, and PyTorch finds no such device here.", fix)
    if name == "mps" and dtype == torch.float64:
        raise bad_config("dtype", "MPS has no float64.", "Use dtype=float32, or device=cpu.")
    return Placement(
        torch.device(name, _index(config.device, rehearsing)) if name == "cuda" else torch.device(name), dtype
    )


def _index(config: DeviceConfig, rehearsing: bool) -> int:
    if rehearsing:
        return 0
    index, count = (
        int(os.environ.get("LOCAL_RANK", 0)) if config.index is None else config.index,
        torch.cuda.device_count(),
    )
    if not 0 <= index < count:
        raise _unavailable(
            f"There is no GPU {index}: PyTorch finds {count}.", f"Give a device.index below {count}."
        )
    return index


def _unavailable(message: str, fix: str) -> DiagnosticError:
    return DiagnosticError(Diagnostic(Code.DEVICE_UNAVAILABLE, message, fix, key="device"))


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype, so that a tensor that the user makes without one has the run's."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def current_device(placement: Placement) -> AbstractContextManager[object]:
    """Makes the job's GPU the one that "cuda" means, for a model that names no index."""
    return (
        torch.cuda.device(placement.device)
        if placement.device.type == "cuda" and is_present("cuda")
        else nullcontext()
    )


@contextmanager
def torch_settings(config: Config, placement: Placement) -> Iterator[None]:
    """Apply the job's device, dtype, threads and seed, and restore the caller's afterwards.

    Backward passes stay on the calling thread on a GPU too, where the checks can see who called them.
    """
    threads = torch.get_num_threads()
    with (
        current_device(placement),
        default_dtype(placement.dtype),
        torch.random.fork_rng(devices=[]),
        torch.autograd.set_multithreading_enabled(False),
    ):
        torch.manual_seed(config.seed)
        torch.set_num_threads(config.threads or threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
