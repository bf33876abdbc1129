"""The driver for a GPU: gives a kernel its memory, and launches it until it is done.

Only the trajectories' counts come back to the host, in one copy for each launch.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.native import abi
from node_cli.engines.native.abi import Call, Mode, Outcome
from node_cli.engines.native.cuda.gpu import fetched
from node_cli.engines.native.cuda.program import Launch, Program, Sizes
from node_cli.engines.native.cuda.source import PURPOSES, Purpose
from node_cli.engines.native.job import Job
from node_cli.engines.native.solver import Driver, Inputs
from node_cli.ode.method import Method
from node_cli.ode.problem import Floats, Ints, Problem

LAUNCH_CYCLES = 10**8  # 0.1 s at 1 GHz. A display's watchdog allows 2 s or more.
SURELY_FREE = 2**26  # Bytes that are taken without asking how many there are.
_PARTIAL_SUMS = 2**24  # Numbers, in the chunks' gradients together.
_FEWEST_CHUNKS = 256
_FIRST_STEPS, _GROWTH = 64, 4  # The room on an adaptive solve's first tape, and its factor after an overflow.
_FIRST_SPACING = 16  # Of checkpoints, as in the core.


@dataclass
class _Tapes:
    memory: list[Tensor] = field(default_factory=list)  # The core's Tape structures, then their contents.
    checkpoints: bool = False


@dataclass(frozen=True)
class _Room:
    teams: int
    tape: int  # Bytes of each.
    scratch_tape: int
    checkpoints: bool = False


class WarpDriver(Driver[_Tapes]):
    def __init__(
        self, programs: Callable[[Purpose], Program], job: Job, problem: Problem, method: Method
    ) -> None:
        self.programs, self.job, self.schedule = programs, job, problem.schedule
        self.device, schedule = problem.table.device, problem.schedule
        self.sizes: dict[Program, Sizes] = {}
        self.most_chunks = max(_FEWEST_CHUNKS, _PARTIAL_SUMS // max(1, problem.system.weights.size))
        self.first_samples = self.uploaded(schedule.samples_before[schedule.offsets[:-1]])
        self.points, span = int(np.diff(schedule.offsets).max()), float((schedule.end - schedule.start).max())
        # A guess of the longest trajectory's, which grows whenever a tape overflows. No result depends on it.
        self.steps = _FIRST_STEPS if method.adaptive else self.points
        self.steps += int(min(span / method.longest_step, method.budget(schedule)))

    def uploaded(self, values: Ints) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device, non_blocking=True)

    def bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.device)

    def new_tapes(self, count: int) -> _Tapes:
        return _Tapes()

    def solve(
        self, call: Call, inputs: Inputs, tapes: _Tapes | None = None, gradient: Tensor | None = None
    ) -> tuple[Ints, Floats]:
        if not inputs.count and gradient is not None:
            gradient.zero_()
        found = self.run(call, inputs, tapes, gradient)
        counts, end, reports = np.split(found, [3 * inputs.count, 5 * inputs.count])
        call.stiff_steps = int(reports[1::2].sum())
        return counts.reshape(-1, 3), end.view(np.float64).reshape(-1, 2)

    def run(self, call: Call, inputs: Inputs, tapes: _Tapes | None, gradient: Tensor | None) -> Ints:
        """Each trajectory's counts, then their ends, then each team's report."""
        if not inputs.count:
            return np.zeros(0, np.int64)
        program, call.chunks = self.programs(PURPOSES[call.mode]), min(inputs.count, self.most_chunks)
        if program not in self.sizes:
            self.sizes[program] = program.sizes(self.job.structure)
        sums = None if gradient is None else gradient.new_empty((call.chunks, len(gradient)))
        while (found := self.attempt(call, inputs, tapes, sums, program)) is None:
            self.steps *= _GROWTH
        if sums is not None:
            torch.sum(sums, 0, out=gradient)
        return found

    def attempt(
        self, call: Call, inputs: Inputs, tapes: _Tapes | None, sums: Tensor | None, program: Program
    ) -> Ints | None:
        """None if a tape overflowed."""
        if tapes and call.mode == Mode.RECORD:
            tapes.memory.clear()
        sizes, count = self.sizes[program], inputs.count
        room = _fitting(self.rooms(call, sizes, tapes, program), program, sizes, count if tapes else 0)
        call.teams, call.checkpoints = room.teams, room.checkpoints
        held = {
            "team_memory": self.bytes(room.teams * sizes.team),
            "tape_memory": self.bytes((count if tapes else room.teams) * room.tape),
            "scratch_tape_memory": self.bytes(room.teams * room.scratch_tape),
            "prepared": self.bytes(sizes.prepared),
            "first_sample": self.chosen(call, inputs),
            "partial_sums": sums,
        }
        if tapes and call.mode == Mode.RECORD:
            tapes.memory += [self.bytes(count * ctypes.sizeof(abi.Tape)), held["tape_memory"]]  # type: ignore[list-item]
            tapes.checkpoints = room.checkpoints
        call.tapes = tapes.memory[0].data_ptr() if tapes else None
        pointers = {name: tensor.data_ptr() for name, tensor in held.items() if tensor is not None}
        lengths = sizes.team, room.tape, room.scratch_tape
        return self.launched(
            Launch(self.job.structure, call, False, LAUNCH_CYCLES, *lengths, **pointers), program
        )

    def chosen(self, call: Call, inputs: Inputs) -> Tensor:
        """Where each trajectory's outputs begin. Any indices follow in the same tensor."""
        if inputs.indices is None:
            return self.first_samples
        samples = self.schedule.sample_counts[inputs.indices]
        both = self.uploaded(np.stack([np.cumsum(samples) - samples, inputs.indices]))
        call.indices = both[1].data_ptr()
        return both

    def launched(self, launch: Launch, program: Program) -> Ints | None:
        count, teams = launch.call.count, launch.call.teams
        results = torch.empty(5 * count + 2 * teams, dtype=torch.int64, device=self.device)
        launch.call.counts, launch.call.end, launch.reports = (
            part.data_ptr() for part in results.tensor_split([3 * count, 5 * count])
        )
        program.prepare(launch)
        while True:
            interrupt.poll()
            program.run(launch)
            found = fetched(results)
            outcomes = found[5 * count :: 2]
            if Outcome.OUT_OF_MEMORY in outcomes:
                return None
            if Outcome.INTERRUPTED not in outcomes:
                return found
            launch.resuming = True

    def rooms(self, call: Call, sizes: Sizes, tapes: _Tapes | None, program: Program) -> list[_Room]:
        """The ways to give a call its tapes, fastest first."""
        teams = min(call.chunks, program.resident_teams)
        # A pass writes at most a step, an action, and the samples after a stop. One more is being drafted.
        one_pass, passes = sizes.step + 2 * sizes.entry, 2 * self.steps + self.points
        spacing = max(_FIRST_SPACING, 2 ** math.ceil(math.log2(passes / 8) / 2))
        stretches = _Room(teams, (4 * spacing + 1) * sizes.checkpoint, (2 * spacing + 1) * one_pass, True)
        whole = _Room(teams, (self.steps + 2) * sizes.step + (self.steps + self.points) * sizes.entry, 0)
        if call.mode in (Mode.SOLVE, Mode.JACOBIAN):
            return [_Room(teams, 0, 2 * one_pass)]
        if call.mode == Mode.VJP:
            return [replace(stretches if tapes and tapes.checkpoints else whole, tape=0)]
        return [stretches] if call.checkpoints else [whole, stretches]


def _fitting(rooms: list[_Room], program: Program, sizes: Sizes, kept: int) -> _Room:
    """The first that takes at most half of the free memory, or else the last with fewer teams.

    `kept` trajectories have a tape each; if none do, each team has one.
    """
    for room in rooms:
        fixed, each = kept * room.tape, sizes.team + room.scratch_tape + (0 if kept else room.tape)
        needed = fixed + room.teams * each
        if needed <= SURELY_FREE or needed <= (allowed := program.gpu.available_bytes() // 2):
            return room
    if fixed + each > allowed:
        least = (fixed + each) / 1e6
        message = f"This solve needs {least:,.0f} MB of the GPU's memory, and may take {allowed / 1e6:,.0f}."
        fix = "Use a smaller train.batch_size, shorter stretches with train.segment, or device=cpu."
        raise DiagnosticError(Diagnostic(Code.OUT_OF_MEMORY, message, fix))
    return replace(room, teams=(allowed - fixed) // each)
