"""The few calls of NVIDIA's driver that are needed. Memory and streams are torch's."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.ode.problem import Ints

Handle = Any


class DriverError(RuntimeError):
    """The driver is missing, or refused a call."""


def is_on_gpu(tensor: Tensor) -> bool:
    """By its memory, since in a rehearsal a tensor only claims to be there."""
    return tensor.untyped_storage().device.type == "cuda"


def current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def fetched(results: Tensor) -> Ints:
    """It waits for the kernels, so this is where a fault in one shows."""
    try:
        return results.cpu().numpy()
    except torch.AcceleratorError as error:  # After it, nothing more can run on the GPU in this process.
        message = f"The GPU failed during a compiled solve: {str(error).partition(chr(10))[0]}."
        fix = "Run it again with engine=torch or device=cpu, and please report this."
        raise DiagnosticError(Diagnostic(Code.INTERNAL_ERROR, message, fix)) from error


def _api() -> Any:
    from cuda.bindings import driver

    return driver


def _call(name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(_api(), name)(*arguments)
    except (ImportError, RuntimeError, OSError, ValueError) as error:  # The last is for an unknown status.
        raise DriverError(
            f"the CUDA driver cannot be called ({str(error).partition(chr(10))[0][:200]})"
        ) from None
    if status != _api().CUresult.CUDA_SUCCESS:
        raise DriverError(f"the CUDA driver answered {name} with {status.name}")
    return results[0] if results else None


class Gpu:
    def __init__(self, index: int) -> None:
        _call("cuInit", 0)
        self.index, self.handle = index, _call("cuDeviceGet", index)
        self.context = _call("cuDevicePrimaryCtxRetain", self.handle)  # The one that torch uses.
        self.capability = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute(
            "COMPUTE_CAPABILITY_MINOR"
        )
        self.multiprocessors = self.attribute("MULTIPROCESSOR_COUNT")

    def attribute(self, name: str) -> int:
        key = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", key, self.handle))

    @contextmanager
    def current(self) -> Iterator[None]:
        """The calling thread may have another device's context, or none."""
        _call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def load(self, image: bytes, *names: str) -> list[Handle]:
        """These functions of a cubin or of PTX, which stays loaded."""
        with self.current():
            module = _call("cuModuleLoadData", image)
            return [_call("cuModuleGetFunction", module, name.encode()) for name in names]

    def resident_blocks(self, function: Handle, threads: int) -> int:
        """How many blocks of this many threads run at once."""
        with self.current():
            each = _call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, 0)
        return max(1, int(each)) * self.multiprocessors

    def available_bytes(self) -> int:
        with self.current():
            free = int(_call("cuMemGetInfo"))
        return free + torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)

    def launch(self, function: Handle, blocks: int, threads: int, *arguments: Any) -> None:
        """On torch's current stream. The arguments are ctypes values, which the driver copies at once."""
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape, stream = (blocks, 1, 1, threads, 1, 1), current_stream(self.index)
        with self.current():
            _call("cuLaunchKernel", function, *shape, 0, stream, ctypes.addressof(pointers), 0)


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
