"""Faults that only a real device would show, each brought about here as PyTorch would."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.rules.culprit import value_at
from node_cli.checks.rules.non_finite import NonFiniteWatch
from node_cli.config.compose import make_plan
from node_cli.diagnostic import DiagnosticError
from node_cli.engines.jacobians import weight_jacobian
from node_cli.models.user_call import ScalarTimeCall
from node_cli.ode.system import Point, Weights
from node_cli.runner.build import devices
from node_cli.runner.train import ranks
from tests.checks.jobs import QUICK, Bench, source
from tests.gpu.test_device_path import keys, target  # noqa: F401

FULL = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]
every_way_to_be_full = pytest.mark.parametrize("full", FULL, ids=["cuda", "mps", "cublas"])


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def raising(error):
    def call(*arguments, **options):
        raise error

    return call


@pytest.fixture
def device_thread(monkeypatch):
    """Frames end at the backward pass, as on a GPU's own thread, unless autograd's threads are turned off."""
    from node_cli.checks.rules import non_finite

    called_by_autograd = non_finite._called_by_autograd
    monkeypatch.setattr(
        non_finite,
        "_called_by_autograd",
        lambda frame: not torch.autograd.is_multithreading_enabled() and called_by_autograd(frame),
    )


def test_a_nan_in_the_backward_pass_keeps_its_line(bench, target, device_thread):  # noqa: F811
    file = bench.module("root = (self.k * y * 0).sqrt()\nreturn root - y")
    finding = bench.train(file, *QUICK, "train.steps=1", *keys(target)).one("non-finite")
    assert (finding.phase, source(finding)) == ("backward", "root = (self.k * y * 0).sqrt()")
    assert "derivative of sqrt" in finding.message


def test_the_watch_keeps_a_backward_pass_on_its_own_thread(target):  # noqa: F811
    x, seen = torch.ones(2, device="cpu" if target[1] else target[0], requires_grad=True), []
    x.register_hook(lambda _: seen.append(threading.current_thread()))
    with NonFiniteWatch():
        assert not torch.autograd.is_multithreading_enabled()
        (x * x).sum().backward()
    assert seen == [threading.current_thread()] and torch.autograd.is_multithreading_enabled()


def test_describing_a_culprit_on_mps_takes_no_float64():
    with Rehearsal("mps") as rehearsal:
        operand, result = torch.full((3,), -4.0, device="mps"), torch.zeros(2, device="mps")
        assert value_at(operand, result, (0,)) == 4
    assert rehearsal.findings == []


@every_way_to_be_full
@pytest.mark.parametrize("engine", ["torch", "auto"])
def test_running_out_of_memory_in_a_model_is_nobodys_fault(bench, full, engine):
    kind = "torch.OutOfMemoryError" if isinstance(full, torch.OutOfMemoryError) else "RuntimeError"
    outcome = bench.train(bench.module(f"raise {kind}({str(full)!r})"), f"engine={engine}")
    assert (outcome.status, outcome.codes) == (1, ["out-of-memory"])
    assert "train.batch_size" in outcome.findings[0].fix


@every_way_to_be_full
def test_running_out_of_memory_in_our_own_code_is_not_an_internal_error(bench, full, monkeypatch):
    monkeypatch.setattr("node_cli.training.loop.Trainer.step", raising(full))
    outcome = bench.train(bench.module("return -self.k * y"), *QUICK)
    assert (outcome.status, outcome.codes) == (1, ["out-of-memory"])


@every_way_to_be_full
def test_running_out_of_memory_is_not_taken_for_a_refusal_by_vmap(full, monkeypatch):
    monkeypatch.setattr(torch.func, "vmap", lambda *_, **__: raising(full))
    layer, y = nn.Linear(1, 1), torch.ones(3, 1)
    layer.forward = lambda point: point.y * layer.weight
    with pytest.raises(type(full)):
        weight_jacobian(layer, Point(y[0, 0], y[0, 0], y[0, 0], y, y, y), Weights(layer), 1)
    with pytest.raises(type(full)):
        ScalarTimeCall(lambda t, y: t * y)(y[:, 0], y)


@every_way_to_be_full
def test_running_out_of_memory_in_a_collective_is_not_the_loss_of_a_rank(full):
    with pytest.raises(type(full)), ranks._collective():
        raise full


def test_ranks_on_mps_are_refused_before_they_connect(monkeypatch):
    monkeypatch.setattr(ranks, "has_other_ranks", lambda: True)
    config = make_plan(None, ["+experiment=ball", "device=mps"]).config
    with pytest.raises(DiagnosticError, match="no distributed backend for mps"), ranks.joined(config):
        pass


def test_device_index_is_the_current_device_during_a_job(monkeypatch):
    current = []

    @contextmanager
    def selected(device):
        current.append(device)
        yield
        current.pop()

    monkeypatch.setattr(devices, "is_present", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", selected)
    config = make_plan(None, ["+experiment=ball", "device=cuda", "device.index=1"]).config
    with devices.torch_settings(config, devices.choose_placement(config, rehearsing=False)):
        assert current == [torch.device("cuda", 1)]
    assert current == []


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="this machine has no second cuda device")
def test_a_module_that_names_no_index_runs_on_the_second_gpu(bench):
    file = bench.module("return -self.k * y * torch.ones(1, device='cuda')")
    assert bench.train(file, "train.steps=1", "device=cuda", "device.index=1").status == 0
