import numpy as np
import pytest

from node_cli.engines.eager.continuous import ContinuousTape
from tests.checks.jobs import QUICK, source
from tests.sampling import all_but

SECOND = "self.c = nn.Parameter(torch.tensor(0.2))"
SINE = """
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return {factor} * gradient * ctx.saved_tensors[0].cos()
"""
ZEROS = ("+experiment=orbit_rates", "dataset.samples=20", "dataset.until=500", "model.hidden=[8,8]")


def test_a_detached_parameter_is_a_warning_in_a_run_and_the_advised_fix_clears_it(bench):
    outcome = bench.train(
        bench.module("return -self.k * y + self.c.detach()", SECOND), *QUICK, "solver=rk4", "train.steps=1"
    )
    finding = outcome.one("no-gradient")
    assert (outcome.status, outcome.codes, finding.tensor) == (0, ["no-gradient"], "c")
    assert ".detach()" in source(finding) and ".detach()" in finding.message
    assert (
        bench.check(bench.module("return -self.k * y + self.c", SECOND), *QUICK, "solver.step=0.1").codes
        == []
    )


@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:To copy construct")
@pytest.mark.parametrize("cut", ["self.c.item()", "float(self.c)", "torch.tensor(self.c)", "self.c.data"])
def test_each_way_to_cut_a_parameter_off_is_one_error_at_its_line(bench, cut):
    file = bench.module(f"self.last = y.detach()\nc = {cut}\nreturn -self.k * y + c", SECOND)
    outcome = bench.check(file, *QUICK, "solver=rk4")
    assert (outcome.status, outcome.codes) == (1, ["no-gradient"])
    assert source(outcome.findings[0]) == f"c = {cut}"


def test_an_unused_parameter_is_named_where_it_is_declared(bench):
    finding = bench.train(bench.module("return -self.k * y", SECOND), *QUICK, "train.steps=0").one(
        "no-gradient"
    )
    assert source(finding) == SECOND and "does not depend" in finding.message


def test_a_penalty_does_not_hide_an_unused_network(bench):
    networks = {"spare": {"inputs": ["y"], "hidden": [2], "outputs": 1, "penalty": 0.1}}
    file = bench.equations(
        states={"y": 1}, parameters={"k": {"init": 0.7}}, networks=networks, equations={"y": "-k*y"}
    )
    finding = bench.train(file, *QUICK, "train.steps=0").one("no-gradient")
    assert finding.key == "model.networks.spare" and "spare.layers.0.weight" in finding.message


def test_a_network_of_zeros_is_dead_but_for_its_last_bias(bench):
    finding = bench.train(None, *ZEROS, "model.init=zeros", "train.steps=1").one("no-gradient")
    assert "layers.2.weight" in finding.message and "layers.0.bias" in finding.message
    assert "layers.2.bias" not in finding.message and "dead point" in finding.message
    assert bench.train(None, *ZEROS, "model.init=random", "train.steps=1").codes == []


def test_a_product_of_two_zeros_is_a_dead_start(bench):
    parameters = {"a": {"init": 0}, "b": {"init": 0}}
    file = bench.equations(states={"y": 1}, parameters=parameters, equations={"y": "-a*b*y"})
    assert "for a, b:" in bench.train(file, *QUICK, "train.steps=0").one("no-gradient").message


def test_a_layer_that_waits_for_a_zero_last_layer_is_not_dead(bench):
    init = (
        "self.net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))\n"
        "nn.init.zeros_(self.net[2].weight)"
    )
    file = bench.module("return self.net(y) - self.k * y", init)
    assert bench.train(file, *QUICK, "solver=rk4", "loss=huber", "train.steps=0").codes == []


@pytest.mark.parametrize("measured", [[1, 1, 1], [1, 1.5, 0.75]])
def test_a_start_that_is_the_optimum_is_not_dead(bench, measured):
    data = {"t": [0, 1, 2], "y": measured}
    file = bench.equations(data, states={"y": 1}, parameters={"a": {"init": 0}}, equations={"y": "a"})
    outcome = bench.train(file, *QUICK, "solver=euler", "loss.scale=none", "train.steps=0")
    assert outcome.result.parameters["a"]["gradient"] == 0
    assert outcome.codes == []


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_backward_that_is_one_percent_off_is_found_and_the_right_one_passes(bench, dtype):
    def checked(factor):
        file = bench.module("return -Sine.apply(self.k * y)", before=SINE.format(factor=factor))
        return bench.check(file, *QUICK, "solver=rk4", f"dtype={dtype}")

    wrong = checked(1.01)
    assert (wrong.status, wrong.codes) == (1, ["wrong-gradient"])
    assert source(wrong.findings[0]).startswith("return 1.01 *") and wrong.findings[0].operation == "Sine"
    assert checked(1).codes == []


def test_a_backward_that_gives_nothing_is_blamed_once(bench):
    file = bench.module("return Sine.apply(self.c * y) - self.k * y", SECOND, SINE.format(factor=0))
    outcome = bench.check(file, *QUICK, "solver=rk4")
    assert outcome.codes == ["no-gradient"] and source(outcome.findings[0]).startswith("return 0 *")


def test_a_parameter_just_short_of_its_branch_is_not_called_detached(bench):
    file = bench.module("return (self.c - 0.205).relu() + (0.195 - self.c).relu() - self.k * y", SECOND)
    outcome = bench.check(file, *QUICK, "solver=rk4")
    assert outcome.status == 0 and "does not depend on c near the start" in outcome.one("no-gradient").message


def test_a_detached_state_is_blamed_and_a_logged_copy_is_not(bench):
    forward = "self.last = y.detach()\nrate = self.k * y.detach()\nreturn -rate"
    outcome = bench.check(bench.module(forward), *QUICK, "solver=rk4")
    assert source(outcome.one("wrong-gradient")) == "rate = self.k * y.detach()"


@pytest.mark.exhaustive
def test_a_parameter_that_acts_only_late_is_still_compared(bench):
    forward = "return -self.k * y + torch.where(t > 1.9, Sine.apply(self.c), 0)"
    file = bench.module(forward, SECOND, SINE.format(factor=2))
    assert bench.check(file, *QUICK, "solver=euler", "solver.step=0.01").one("wrong-gradient").tensor == "c"


BOUNCE = {"bounce": {"when": "y", "direction": "down", "set": {"v": "-k*v"}}}
HARD = {
    "kinks": ({"y": "-y + max(z, 0) - max(-z*k, 0) + abs(y - 1)*k"}, {}, ()),
    "a jump in the field": ({"y": "where(y > 0.5, -k, -z - 0.1)"}, {}, ("solver.rtol=1e-4",)),
    "an event": ({"y": "v", "v": "-2 - z"}, BOUNCE, ()),
    "an event on a sample": ({"y": "-k*y"}, {"dose": {"at": ["1 + z"], "set": {"y": "y + 1"}}}, ()),
    "loose tolerances": ({"y": "-5*k*y^3 + z"}, {}, ("solver=bosh3", "solver.rtol=0.1", "solver.atol=0.1")),
    "loose implicit stages": ({"y": "-9*k*y^3 + z"}, {}, ("solver=stiff", "solver.rtol=0.03")),
    "float32": ({"y": "-k*y + z"}, {}, ("dtype=float32",)),
    "a coarse adjoint": ({"y": "-2*k*y^2 + z"}, {}, ("solver=euler", "sensitivity=interpolating")),
    "another grid": (
        {"y": "-2*k*y^2 + z"},
        {},
        ("engine=torchdiffeq", "sensitivity=adjoint", "solver=euler"),
    ),
}


@pytest.mark.parametrize("case", all_but(HARD, "kinks"))
def test_a_right_gradient_raises_no_alarm(bench, case):
    equations, events, overrides = HARD[case]
    file = bench.equations(
        states={name: int(name == "y") for name in equations},
        parameters={"k": {"init": 0.7}, "z": {"init": 0, "min": 0}},
        equations=equations,
        events=events,
    )
    outcome = bench.check(file, "engine=torch", "optimizer=adam", *overrides)
    assert outcome.status == 0 and "wrong-gradient" not in outcome.codes
    assert "The gradient agrees with finite differences for " in outcome.log


def test_noise_in_the_field_raises_no_alarm(bench):
    file = bench.module("return -self.k * y * (1 + 0.1 * torch.randn_like(y) + 0.1 * np.random.rand())")
    outcome = bench.check(file, *QUICK)
    assert outcome.status == 0 and "agrees with finite differences for all" in outcome.log


def test_a_sensitivity_whose_error_does_not_shrink_with_the_step_is_wrong(bench, monkeypatch):
    def doubled(*arguments, right=ContinuousTape.vjp):
        grad_weights, *rest = right(*arguments)
        return 2 * grad_weights, *rest

    monkeypatch.setattr(ContinuousTape, "vjp", doubled)
    file = bench.module("return -self.k * y")
    finding = bench.check(file, *QUICK, "sensitivity=interpolating").one("wrong-gradient")
    assert finding.key == "sensitivity"
    assert bench.check(file, *QUICK, *finding.fix.rstrip(".").split()[1:]).status == 0


@pytest.mark.exhaustive
def test_a_drifting_adjoint_is_reported_and_the_advised_sensitivity_is_right(bench):
    data = {"t": [0, 2], "y": [0, np.cos(2)]}
    file = bench.equations(
        data, states={"y": 0}, parameters={"k": {"init": 50}}, equations={"y": "-k*(y - cos(t))"}
    )
    common = ("engine=torch", "optimizer=adam", "train.steps=0", "solver.rtol=1e-3", "solver.atol=1e-5")
    assert (
        "sensitivity=checkpoint" in bench.train(file, *common, "sensitivity=adjoint").one("adjoint-drift").fix
    )
    assert bench.train(file, *common, "sensitivity=checkpoint").codes == []
