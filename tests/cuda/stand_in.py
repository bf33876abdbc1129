"""A stand-in for NVIDIA's driver, beneath the real cuda.bindings, which runs kernels on the emulator.

Tensors are on the GPU by a rehearsal's tags. A kernel may touch only those that are there and alive, so a
pointer to the host's memory or to a freed tensor is a fault, as on a device.
"""

import ctypes
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch

from node_cli import interrupt
from node_cli.compiler import nvrtc
from node_cli.compiler.toolchain import ToolchainError
from node_cli.engines.native.cuda import gpu, source
from tests.cuda import emulator
from tests.cuda.emulator import Module, Order

SUCCESS, INVALID_VALUE, INVALID_DEVICE, INVALID_CONTEXT, LAUNCH_FAILED = 0, 1, 101, 201, 719
CONTEXT, STREAM = 0xC0, 0x57
_INT, _HANDLE, _SIZE = POINTER(c_int), POINTER(c_void_p), POINTER(c_size_t)
SIGNATURES = {
    "cuInit": (c_uint,),
    "cuDeviceGet": (_INT, c_int),
    "cuDeviceGetAttribute": (_INT, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_HANDLE, c_int),
    "cuCtxPushCurrent": (c_void_p,),
    "cuCtxPopCurrent": (_HANDLE,),
    "cuModuleLoadData": (_HANDLE, c_void_p),
    "cuModuleGetFunction": (_HANDLE, c_void_p, c_char_p),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (_INT, c_void_p, c_int, c_size_t),
    "cuMemGetInfo": (_SIZE, _SIZE),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE),
}
_NEED_A_CONTEXT = tuple(SIGNATURES)[5:]


def why_unavailable():
    try:
        nvrtc.installed()
    except ToolchainError as error:
        return error.reason
    return None if emulator.COMPILER else "there is no C++ compiler for the emulator"


class RealDriverInUse(Exception):
    """One process cannot have both."""


def has_stood_in():
    return bool(_connected.cache_info().currsize)


@dataclass
class Device:
    """Its fields may be changed between launches."""

    capability: int = 75
    multiprocessors: int = 2
    blocks_each: int = 8
    free_bytes: int = 2**32
    order: Order = Order.LOCKSTEP
    finds_races: bool = False
    watchdog: int = 20 * 10**8  # Instructions of one block in one launch.
    refused: dict[str, int] = field(default_factory=dict)  # The error that a function answers with.
    edit: object = staticmethod(lambda ptx: ptx)  # Applied to each module as it is loaded.
    is_real: bool = False  # Then it only holds settings, for a test that also runs on a real GPU.

    def __post_init__(self):
        self.modules, self.functions, self.launches, self.longest = [], [], Counter(), 0
        self.faults = []  # Exceptions, which cannot pass through the driver's C interface.
        self.ptx_of, self.memory, self.thread = {}, weakref.WeakSet(), threading.local()

    def answer(self, name, *arguments):
        if name in _NEED_A_CONTEXT and not getattr(self.thread, "contexts", None):
            return INVALID_CONTEXT
        try:
            return self.refused.get(name) or getattr(self, name)(*arguments) or SUCCESS
        except BaseException as error:
            self.fault(error)
            return LAUNCH_FAILED

    def fault(self, error):
        self.faults.append(error)

    def cuInit(self, flags):
        return INVALID_VALUE if flags else SUCCESS

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal
        return INVALID_DEVICE if ordinal else SUCCESS

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {16: self.multiprocessors, 75: self.capability // 10, 76: self.capability % 10}[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        vars(self.thread).setdefault("contexts", []).append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self.thread.contexts.pop()

    def cuModuleLoadData(self, module, image):
        """The emulator cannot run a cubin, so it takes the PTX from which that one was made."""
        if ctypes.string_at(image, 4) == b"\x7fELF":
            made = (ptx for cubin, ptx in self.ptx_of.items() if _holds(image, cubin))
            ptx = next(made)
        else:
            ptx = ctypes.string_at(image).decode()
        self.modules.append(Module(self.edit(ptx)))
        module[0] = len(self.modules)

    def cuModuleGetFunction(self, function, module, name):
        assert self.modules[module - 1].program.functions[name.decode()].is_kernel
        self.functions.append((self.modules[module - 1], name.decode()))
        function[0] = len(self.functions)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared_bytes):
        blocks[0] = self.blocks_each

    def cuMemGetInfo(self, free, total):
        free[0] = total[0] = self.free_bytes

    def cuLaunchKernel(self, function, *rest):
        blocks, *_, threads, _, _ = shape = rest[:6]
        shared_bytes, stream, arguments, extra = rest[6:]
        assert blocks >= 1 and 1 <= threads <= 32 and shape == (blocks, 1, 1, threads, 1, 1)
        assert stream == STREAM and not shared_bytes and not extra
        module, name = self.functions[function - 1]
        values = [ctypes.string_at(arguments[i], size) for i, size in enumerate(module.parameter_sizes(name))]
        memory = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in self.memory if each.nbytes()]
        cycles = module.launch(
            name, blocks, threads, values, memory, self.order, self.finds_races, self.watchdog
        )
        self.launches[name] += 1
        self.longest = max(self.longest, cycles)


def _holds(address, content):
    """Piece by piece, so as not to read past the end of a shorter image."""
    pieces = ((at, content[at : at + 64]) for at in range(0, len(content), 64))
    return all(ctypes.string_at(address + at, len(piece)) == piece for at, piece in pieces)


_current = []


@cache
@interrupt.unbroken  # As in the real driver, a signal raises nothing during a call.
def _connected():
    """Makes cuda.bindings call the current Device. It looks the driver up once in a process."""
    from cuda.bindings import driver
    from cuda.bindings._internal import driver as loader

    callbacks = {
        name: CFUNCTYPE(c_int, *types)(lambda *arguments, name=name: _current[-1].answer(name, *arguments))
        for name, types in SIGNATURES.items()
    }
    addresses = {name.encode(): ctypes.cast(each, c_void_p).value for name, each in callbacks.items()}
    find = CFUNCTYPE(c_void_p, c_char_p)(addresses.get)
    library = emulator.built(Path(__file__).with_name("libcuda.cc"))
    c_void_p.in_dll(library, "find_function").value = ctypes.cast(find, c_void_p).value
    with patch.object(
        loader, "load_nvidia_dynamic_lib", lambda _: SimpleNamespace(_handle_uint=library._handle)
    ):
        driver.cuInit(0)
    if loader._inspect_function_pointer("__cuInit") != addresses[b"cuInit"]:
        raise RealDriverInUse
    return callbacks, find


def _is_tagged(storage):
    return getattr(storage, "rehearsal_tag", None) == "cuda"


@contextmanager
def standing_in(device):
    """Within it, tensors that a rehearsal of CUDA puts on the device reach the CUDA kernel."""
    data_ptr, build_image = torch.Tensor.data_ptr, source.build_image

    def noted_data_ptr(tensor):
        if _is_tagged(storage := tensor.untyped_storage()):
            device.memory.add(storage)
        return data_ptr(tensor)

    def noted_image(*arguments):
        image = build_image(*arguments)
        device.ptx_of |= {image.cubin: image.ptx} if image.cubin else {}
        return image

    with ExitStack() as stack:
        _current.append(device)
        stack.callback(_current.pop)
        _connected()
        gpu.gpu.cache_clear()
        stack.callback(gpu.gpu.cache_clear)
        stack.enter_context(patch.object(torch.Tensor, "data_ptr", noted_data_ptr))
        stack.enter_context(patch.object(source, "build_image", noted_image))
        stack.enter_context(
            patch.object(gpu, "is_on_gpu", lambda tensor: _is_tagged(tensor.untyped_storage()))
        )
        stack.enter_context(
            patch.object(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
        )
        try:
            yield device
        finally:
            if device.faults:
                raise device.faults[0]
