"""How a call is spread over warps, launches and memory. None of it may change a bit of the result."""

import threading

import numpy as np
import pytest

from node_cli import interrupt
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.diagnostic import Code, DiagnosticError
from node_cli.engines.native.cuda import gpu, warps
from node_cli.engines.native.cuda.program import Program
from tests.cuda.emulator import Order
from tests.cuda.rig import Pair, assert_same_bits
from tests.engines import test_gradient_matrix
from tests.engines.test_agreement import data_of, everything

RK4, DOPRI5 = {"name": "rk4", "step": 0.25}, {"name": "dopri5", "rtol": 1e-4, "atol": 1e-6}


@pytest.fixture
def launched(monkeypatch):
    """For each launch of the main kernel: its teams, whether it has checkpoints, and its tape's bytes."""
    seen, run = [], Program.run

    def noted(program, launch):
        seen.append((launch.call.teams, launch.call.checkpoints, launch.tape_bytes))
        run(program, launch)

    monkeypatch.setattr(Program, "run", noted)
    return seen


@pytest.mark.parametrize("team", ["warp", "thread"])
def test_no_bit_depends_on_the_number_of_teams(device, team, launched):
    if team == "warp":
        pair, indices = Pair(everything().on(data_of(11, True)), **RK4), None
    else:
        pair, indices = Pair(test_gradient_matrix.rig_of("when"), **DOPRI5), np.arange(70) % 2
    pair.gpu.driver.most_chunks, device.finds_races = 50 if team == "thread" else 7, True
    first = pair.assert_agree("gradient", indices)
    for teams in (1, 3):
        for program in pair.kernels.programs.values():
            program.resident_teams = teams
        assert_same_bits(pair.on_gpu("gradient", indices), first)
    assert [teams for teams, *_ in launched] == [pair.gpu.driver.most_chunks, 1, 3]


@pytest.mark.parametrize(
    ("call", "method"),
    [
        ("solve", RK4),
        ("gradient", DOPRI5),
        ("gradient", DOPRI5 | {"sensitivity": "checkpoint"}),
        ("jacobian", DOPRI5),
        ("gradient", DOPRI5 | {"name": "stiff"}),
    ],
    ids=["solve", "backprop", "checkpoint", "jacobian", "stiff"],
)
def test_a_launch_may_end_after_any_pass_and_the_next_goes_on(device, call, method, launched, monkeypatch):
    pair = Pair(everything(), **method)
    pair.gpu.driver.most_chunks = 2  # So that a team also pauses between two trajectories.
    whole = pair.on_gpu(call)
    monkeypatch.setattr(warps, "LAUNCH_CYCLES", 1)
    assert_same_bits(pair.on_gpu(call), whole)
    assert len(launched) > whole.counts[:, 1].max()


def test_lanes_with_different_clocks_pause_together(emulated, launched, monkeypatch):
    emulated.order, emulated.finds_races = Order.SHUFFLED, True
    pair = Pair(everything(), **RK4)
    whole = pair.on_gpu("gradient")
    monkeypatch.setattr(warps, "LAUNCH_CYCLES", 300_000)
    assert_same_bits(pair.on_gpu("gradient"), whole)
    assert len(launched) > 5


def test_a_launch_is_short_however_long_the_solve(emulated, monkeypatch):
    monkeypatch.setattr(warps, "LAUNCH_CYCLES", 200_000)
    emulated.watchdog = 260_000
    Pair(everything(), name="rk4", step=0.01).assert_agree("gradient")
    assert emulated.launches["run"] > 10


def test_a_signal_ends_an_endless_solve(device, monkeypatch):
    monkeypatch.setattr(warps, "LAUNCH_CYCLES", 10**6)
    Pair(everything(), **RK4).on_gpu("solve")  # So that the signal does not come during a compilation.
    pair, run = Pair(everything(), name="rk4", step=1e-10), Program.run
    monkeypatch.setattr(Program, "run", lambda *each: (run(*each), setattr(interrupt.requested, "value", 15)))
    try:
        with pytest.raises(interrupt.Interrupted):
            pair.on_gpu("solve")
    finally:
        interrupt.requested.value = 0


@pytest.mark.parametrize("call", ["gradient", "record"])
def test_a_tape_that_overflows_is_grown(device, call, launched):
    pair = Pair(everything(), **DOPRI5)
    pair.gpu.driver.steps = 1
    pair.assert_agree(call)
    tapes = [size for *_, size in launched]
    assert len(tapes) > 1 and tapes == sorted(set(tapes))
    pair.on_gpu(call)
    assert len(launched) == len(tapes) + 1


def test_too_many_checkpoints_are_given_more_room(device, launched):
    pair = Pair(everything(), name="rk4", step=0.002, sensitivity="checkpoint")
    pair.gpu.driver.steps = 100
    pair.assert_agree("gradient", np.array([1, 2]))
    assert len({size for *_, size in launched}) > 1


def test_scarce_memory_leads_to_checkpoints_then_fewer_teams_then_an_error(device, launched, monkeypatch):
    pair = Pair(everything(), name="rk4", step=0.02)
    whole, free = pair.on_gpu("gradient"), []
    monkeypatch.setattr(warps, "SURELY_FREE", 0)
    monkeypatch.setattr(gpu.Gpu, "available_bytes", lambda _: free[-1])
    with pytest.raises(DiagnosticError) as error:
        for share in 0.7 ** np.arange(30):
            free.append(int(6 * launched[0][2] * share))
            assert_same_bits(pair.on_gpu("gradient"), whole)
    assert error.value.diagnostic.code == Code.OUT_OF_MEMORY
    ways = list(dict.fromkeys(way[:2] for way in launched))
    assert ways[:2] == [(3, False), (3, True)] and ways[-1] == (1, True)


def test_it_asks_the_driver_how_much_memory_is_free(emulated, monkeypatch):
    monkeypatch.setattr(warps, "SURELY_FREE", 0)
    (pair := Pair(everything(), **RK4)).assert_agree("gradient")
    emulated.free_bytes = 1000
    with pytest.raises(DiagnosticError, match="of the GPU's memory"):
        pair.on_gpu("gradient")


def test_another_thread_may_launch(emulated):
    """It has no context of its own, nor the rehearsal."""
    pair, found = Pair(everything(), **RK4), []
    wanted = pair.on_gpu("solve")

    def solve():
        with Rehearsal("cuda"):
            found.append(pair.on_gpu("solve"))

    (thread := threading.Thread(target=solve)).start()
    thread.join()
    assert_same_bits(found[0], wanted)
