"""Our own code on cuda and mps: under each device's rules, and on the device where there is one."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

import node_cli
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.config.compose import make_plan
from node_cli.runner.build.assembly import assemble, build_model, load_dataset
from node_cli.runner.build.devices import choose_placement, is_present, torch_settings
from node_cli.runner.check import run as check
from node_cli.training.backend import Ranks
from tests.checks.jobs import Bench
from tests.sampling import all_but

CONF = Path(node_cli.__file__).resolve().parents[1] / "conf"
SMALLER = {
    "ball": ("dataset.samples=9", "dataset.until=2"),
    "image": ("model.hidden=[8,8]",),
    "kicks": ("dataset.count=3", "dataset.samples=3", "dataset.until=24"),
    "landing": ("dataset.count=3", "solver.rtol=0.03", "solver.atol=0.03"),
    "lorenz": ("dataset.samples=9", "dataset.until=0.16", "solver.rtol=0.01", "solver.atol=0.01"),
    "orbit": ("dataset.samples=9", "dataset.until=40"),
    "orbit_rates": ("dataset.samples=9", "dataset.until=200"),
    "orbit_waveform": ("dataset.samples=5", "dataset.until=320"),
    "pendulum": ("dataset.samples=3", "dataset.until=0.5", "solver.rtol=0.01"),
    "robertson": ("dataset.times=[0,1e-4,2e-4]", "solver.rtol=0.1", "solver.atol=1e-5"),
}
LOOSE = ("solver.rtol=0.01", "solver.atol=0.01")
EVENTS = {
    "floor": {"when": "y - 0.8", "direction": "down", "set": {"y": "y + 0.3"}},
    "dose": {"at": ["k/3"], "set": {"y": "y + 0.1"}},
}


def options(group):
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))


def on_real(device):
    absent = pytest.mark.skipif(not is_present(device), reason=f"this machine has no {device} device")
    return pytest.param((device, False), marks=[pytest.mark.gpu, absent], id=device)


def targets(*cuda_marks):
    rehearsed_cuda = pytest.param(("cuda", True), marks=cuda_marks, id="rehearsed-cuda")
    return [rehearsed_cuda, pytest.param(("mps", True), id="rehearsed-mps"), *map(on_real, ("cuda", "mps"))]


# Rehearsals are slow, and mps has the stricter rules, so the long lists are quick tests there alone.
long_list = pytest.mark.parametrize("target", targets(pytest.mark.exhaustive), indirect=True)


@pytest.fixture(params=targets())
def target(request):
    """A device, and whether it is only rehearsed."""
    return request.param


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def keys(target):
    return f"device={target[0]}", f"device.rehearse={str(target[1]).lower()}"


def assert_passes(outcome, target):
    faults = {"device-mismatch", "unsupported-dtype", "host-sync"}
    assert [each for each in outcome.findings if each.severity == "error" or each.code in faults] == []
    assert outcome.status == 0
    assert outcome.diagnostics["device"]["used"] == ("cpu" if target[1] else target[0])
    assert {row["device"] for row in outcome.diagnostics["tensors"]} == {target[0]}


def small(bench, events=None):
    """Two trajectories on their own grids, with their own parameters, an input and a gap at the start."""
    data = {
        "id": list("aaabbb"),
        "t": [0, 0.2, 0.4, 0, 0.1, 0.3],
        "y": [1, 0.8, 0.7, "", 0.8, 0.6],
        "u": [0, 1] * 3,
    }
    return bench.equations(
        data,
        states={"y": None},
        parameters={"k": {"init": 1, "min": 0}, "own": {"init": 0.1, "per_trajectory": True}},
        equations={"y": "own*u - k*y"},
        events=events or {},
    ), "dataset.inputs=[u]"


QUICK = {"ball", "classifier", "image", "orbit", "pendulum"}


@long_list
@pytest.mark.parametrize("name", all_but(options("experiment"), *set(options("experiment")) - QUICK))
def test_each_experiment_takes_a_step(bench, target, name, monkeypatch):
    monkeypatch.setattr(check, "_examine_somewhere", lambda *arguments: None)  # That part is on the CPU.
    outcome = bench.check(None, f"+experiment={name}", *SMALLER.get(name, LOOSE), *keys(target))
    assert_passes(outcome, target)
    assert "Took one step" in outcome.log


@long_list
@pytest.mark.parametrize(
    "choice",
    [
        *(f"optimizer={name} solver=heun" for name in options("optimizer")),
        *(f"solver={name}" for name in options("solver")),
        *(f"loss={name} solver=euler optimizer=lm" for name in ("log", "mae", "huber", "norm")),
        "solver=euler train.batch_size=1 train.starts=2",
        "solver=euler optimizer=lm train.segment=2",
        "solver=euler dataset.validation=0.5",
    ],
)
def test_each_optimiser_solver_and_loss_trains(bench, target, choice):
    overrides = ("optimizer=adam", "train.steps=1", *choice.split(), *LOOSE, *keys(target))
    outcome = bench.train(*small(bench), *overrides)
    assert_passes(outcome, target)
    assert outcome.result.steps >= 1


@long_list
@pytest.mark.parametrize("name", options("sensitivity"))
def test_each_sensitivity_gives_the_cpus_gradient_through_events(bench, target, name):
    job = (*small(bench, EVENTS), f"sensitivity={name}", "solver=heun", "loss=mae", "train.steps=0")
    outcome, reference = bench.train(*job, *keys(target)), bench.train(*job, "engine=torch")
    assert_passes(outcome, target)
    found, expected = (each.result.parameters["k"]["gradient"] for each in (outcome, reference))
    assert found == pytest.approx(expected, rel=1e-3)


@long_list
@pytest.mark.parametrize("choice", ["solver=dopri5 sensitivity=adjoint", "solver=rk4 optimizer=lm"])
def test_the_torchdiffeq_engine_trains(bench, target, choice):
    data = {"t": [0, 0.1, 0.2], "y": [1, 0.9, 0.8]}
    file = bench.module("return -self.k * y", data=data)
    overrides = ("engine=torchdiffeq", "optimizer=adam", "train.steps=1", *choice.split(), *LOOSE)
    assert_passes(bench.train(file, *overrides, *keys(target)), target)


def host_syncs(file, overrides, target):
    config = make_plan(file, [*overrides, "engine=torch", *keys(target)]).config
    placement, dataset = choose_placement(config, target[1]), load_dataset(config, None)
    with torch_settings(config, placement), Rehearsal(target[0]) if target[1] else nullcontext() as rehearsal:
        setup = assemble(config, dataset, build_model(config, dataset, None, placement), placement, Ranks())
        task, x = setup.tasks.get(), setup.variables.read()
        if rehearsal:

            def waits():  # On mps, each copy of a step's times does wait.
                return rehearsal.host_syncs + rehearsal.blocking_uploads * (target[0] == "cuda")

            before = waits()
            steps = task.gradient(x).accepted
            assert rehearsal.findings == []
            return waits() - before, steps
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                steps = task.gradient(x).accepted
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(caught), steps


@pytest.mark.parametrize("sensitivity", ["backprop", "checkpoint"])
def test_a_fixed_step_solve_makes_no_host_sync_in_its_loop(bench, target, sensitivity):
    if target == ("mps", False):
        pytest.skip("PyTorch counts the syncs of CUDA alone")
    events = {"dose": EVENTS["dose"], "kick": {"every_step": True, "set": {"y": "y + dt"}}}
    file, inputs = small(bench, events)
    few, many = (
        host_syncs(file, [inputs, "solver=heun", f"solver.step={step}", f"sensitivity={sensitivity}"], target)
        for step in (0.2, 0.02)
    )
    assert many[1] > 5 * few[1] and many[0] == few[0]


def test_an_adaptive_solve_does_sync_at_each_step(bench):
    file, inputs = small(bench)
    counts = [
        host_syncs(file, [inputs, f"solver.max_step={step}"], ("cuda", True))[0] for step in (0.2, 0.01)
    ]
    assert np.diff(counts) >= 5
