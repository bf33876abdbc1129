import pytest
import torch

import node_cli
from node_cli.dropin.sites import site_of
from tests.dropin.rig import Counted, T, answer, native, randn
from tests.engines.rig import assert_close


def test_odeint_on_the_gpu_gives_the_cpus_result_and_gradient(device):
    f, y0 = Counted(), randn(3, 2)
    wanted = answer(lambda: native(f, y0), [y0, *f.parameters()])
    f, y0, t = f.cuda(), y0.detach().cuda().requires_grad_(), T.cuda()
    found = answer(lambda: native(f, y0, t), [y0, *f.parameters()])
    assert found[0].is_cuda and list(site_of(f).programs.values())[-1].engine.cuda.programs
    for ours, theirs in zip([found[0], *found[1]], [wanted[0], *wanted[1]], strict=True):
        assert_close(ours.detach().cpu(), theirs.detach(), 1e-9)


def test_a_state_too_large_for_a_gpu_thread_goes_to_torchdiffeq(device):
    with pytest.warns(node_cli.FallbackWarning, match="a GPU thread would need"):
        found = node_cli.odeint(lambda t, y: -y, torch.ones(200).cuda(), T.cuda(), method="rk4")
    assert_close(found[:, 0].cpu(), (-T).exp(), 1e-3)
