"""What `make bench ARGS=--device=cuda` times computes the same numbers as on the CPU."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.contenders.ours import Ours
from benchmarks.contenders.torch_peers import Torchdiffeq
from benchmarks.workloads import WORKLOADS
from node_cli.checks.rehearsal.rehearse import Rehearsal


@pytest.mark.exhaustive
def test_the_contenders_on_a_gpu_have_the_cpus_gradient(driver):
    on_cpu = replace(WORKLOADS["batch-16"], trajectories=2)
    on_gpu, wanted = replace(on_cpu, device="cuda"), Ours(on_cpu, "", cold=False).loss_and_gradient()
    ours = Ours(on_gpu, f"device.rehearse={str(not driver.is_real).lower()}", cold=False)
    with nullcontext() if driver.is_real else Rehearsal("cuda") as rehearsal:
        answers = ours.loss_and_gradient(), Torchdiffeq(on_gpu, "1 thread").loss_and_gradient()
    for loss, gradient in answers:
        assert loss == pytest.approx(wanted[0], rel=1e-4)
        np.testing.assert_allclose(gradient, wanted[1], atol=1e-4 * np.abs(wanted[1]).max())
    assert driver.is_real or [each for each in rehearsal.findings if each.severity == "error"] == []
    assert ours.time(1) > 0
