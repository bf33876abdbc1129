"""The wrapper against plain torchdiffeq, and that library's traps."""

import numpy as np
import pytest
import torch
import torchdiffeq

from node_cli.diagnostic import DiagnosticError
from node_cli.engines.diffeq import METHODS
from tests.engines.custom_rig import Field, custom
from tests.engines.rig import Rig, assert_close, trained
from tests.problems import dataset, trajectory

TIMES = np.linspace(0, 1, 5)


def decay(*rates, t=TIMES):
    data = dataset(*(trajectory(t, str(i), covariates={"rate": rate}) for i, rate in enumerate(rates)))
    return Rig.of(data, states={"y": 1}, parameters=trained(k=1), equations={"y": "-k*rate*y"})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", METHODS)
def test_every_method_solves_and_differentiates(name):
    method = {"name": name, "rtol": 1e-5, "atol": 1e-7, "max_step": 0.025}
    for sensitivity in ("backprop", "adjoint"):
        solution = decay(0.3).gradient("torchdiffeq", sensitivity, **method)
        y, tolerance = np.exp(-0.3 * TIMES), 1e-2 if name == "euler" else 2e-4
        assert_close(solution.outputs[:, 0], y, tolerance)
        assert_close(solution.grad_weights, [-(0.3 * TIMES * y).sum()], 5 * tolerance)
        assert not solution.findings


def test_it_reproduces_a_plain_call_of_the_library():
    module = Field(lambda self, t, y: self.k * y.flip(1).sin() - t * y)
    rig, y = custom(module, dataset(trajectory(TIMES, a=1, b=2))), torch.tensor([[1.0, 2]]).double()
    for name, options in (("dopri5", None), ("rk4", {"step_size": 0.125})):
        wanted = torchdiffeq.odeint(module, y, torch.tensor(TIMES), method=name, options=options)
        found = rig.solve("torchdiffeq", name=name, step=0.125).outputs[:, :2]
        assert_close(found[:-1], wanted.detach()[:-1, 0], 1e-13)
        # It lands on the end, and the library passes it.
        assert_close(found[-1], wanted.detach()[-1, 0], 1e-6)


def test_fixed_steps_land_on_uneven_samples():
    t = np.array([0, 0.03, 0.37, 1])
    solution = decay(1, t=t).solve("torchdiffeq", name="rk4", step=0.1)
    assert solution.counts[0].tolist() == [0, 1 + 4 + 7, 0]
    assert_close(solution.outputs[:, 0], np.exp(-t), 1e-6)


def test_easy_trajectories_do_not_hide_a_hard_one():
    alone, among = (decay(9, *[0] * others).solve("torchdiffeq") for others in (0, 99))
    assert among.counts[0].tolist() == alone.counts[0].tolist()
    assert_close(among.outputs[:5], alone.outputs, 1e-13)


def test_a_backward_solve_that_gives_up_is_an_error_with_the_way_out():
    rig = Rig.of([0, 2], states={"y": 0}, parameters=trained(k=50), equations={"y": "-k*(y - cos(t))"})
    with pytest.raises(DiagnosticError, match=r"(?s)adjoint-drift.*sensitivity=interpolating"):
        rig.gradient("torchdiffeq", "adjoint", rtol=1e-4, max_steps=100)


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ({"name": "tsit5"}, "tsit5"),
        ({"name": "stiff"}, "stiff"),
        ({"sensitivity": "checkpoint"}, "checkpoint"),
    ],
)
def test_a_method_that_it_lacks_is_refused(method, reason):
    (finding,) = decay(1).refusals("torchdiffeq", **method)
    assert reason in finding.message


def test_events_and_inputs_are_refused():
    data = dataset(trajectory([0, 1], u=1), inputs=("u",))
    rig = Rig.of(data, states={"y": 1}, equations={"y": "u"}, events={"end": {"when": "y", "stop": True}})
    reasons = [finding.message for finding in rig.refusals("torchdiffeq")]
    assert reasons == ["it has no events", "it has no inputs from data columns"]
