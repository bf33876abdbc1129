"""A kernel that is loaded on a GPU, and the mirror of the structures in launch.h."""

import ctypes
from typing import NamedTuple

import torch

from node_cli.compiler.nvrtc import Image
from node_cli.compiler.team import WARP
from node_cli.compiler.toolchain import ToolchainError
from node_cli.engines.native import abi
from node_cli.engines.native.cuda.gpu import Gpu, fetched
from node_cli.engines.native.cuda.source import Source


class Launch(abi.Closed):
    __slots__ = ()
    _fields_ = (
        ("job", abi.Job),
        ("call", abi.Call),
        *abi.fields(
            counts="resuming cycles team_bytes tape_bytes scratch_tape_bytes",
            pointers="team_memory tape_memory scratch_tape_memory first_sample prepared partial_sums reports",
        ),
    )


class Sizes(NamedTuple):
    """In bytes, as the kernel itself lays its memory out."""

    launch: int
    private: int
    team: int
    prepared: int
    entry: int  # On a tape, of anything but a step.
    step: int
    checkpoint: int


class Program:
    def __init__(self, gpu: Gpu, source: Source, image: Image) -> None:
        self.gpu, self.team, self.private_bytes = gpu, source.team, source.private_bytes
        self._describe, self._prepare, self._run = gpu.load(image.loadable, "describe", "prepare", "run")
        self.resident_teams = gpu.resident_blocks(self._run, WARP) * (WARP // self.team)
        self.trusted = False  # Whether it has agreed with the CPU.

    def sizes(self, job: abi.Job) -> Sizes:
        found = torch.zeros(len(Sizes._fields), dtype=torch.int64, device=f"cuda:{self.gpu.index}")
        self.gpu.launch(self._describe, 1, self.team, Launch(job), ctypes.c_void_p(found.data_ptr()))
        sizes = Sizes(*fetched(found).tolist())
        if sizes.launch != ctypes.sizeof(Launch) or sizes.private > self.private_bytes:
            raise ToolchainError("the CUDA kernel does not lay out its memory as the host expects")
        return sizes

    def prepare(self, launch: Launch) -> None:
        self.gpu.launch(self._prepare, 1, self.team, launch)

    def run(self, launch: Launch) -> None:
        """A block is one warp. Teams of one thread diverge, so they share warps only once the GPU is busy."""
        teams = launch.call.teams
        in_a_block = 1 if self.team == WARP else min(WARP, -(-teams // (4 * self.gpu.multiprocessors)))
        self.gpu.launch(self._run, -(-teams // in_a_block), in_a_block * self.team, launch)
