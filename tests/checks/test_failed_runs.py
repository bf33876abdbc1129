import math
import re

import numpy as np
import pytest

from node_cli.checks.rules import replay
from node_cli.runner.build import preparation
from tests.checks.jobs import BROKEN, QUICK, source
from tests.sampling import sampled

K = {"k": {"init": 1}}
ORBIT = ("+experiment=orbit", "model.networks.correction.hidden=[8,8]")
START = ("train.steps=0", "optimizer=adam")


@pytest.mark.parametrize("engine", ["native", "torch", "torchdiffeq"])
def test_a_division_by_a_state_that_reaches_zero_is_named_with_its_trajectory_and_time(bench, engine):
    data = {"id": ["far", "far", "near", "near"], "t": [0, 2, 0, 2], "x": [5, 3, 1, -1], "y": [0, 1, 0, 1]}
    file = bench.equations(data, states={"x": None, "y": None}, parameters=K, equations={"x": -1, "y": "k/x"})
    outcome = bench.train(file, *START, f"engine={engine}", "solver=euler", "solver.step=0.25")
    finding = outcome.one("non-finite")
    assert (outcome.status, outcome.codes, outcome.result.engine) == (1, ["non-finite"], engine)
    assert (finding.key, finding.trajectory, finding.t, finding.phase) == (
        "model.equations.y",
        "near",
        1,
        "forward",
    )
    assert finding.message == "div(1, 0) makes an infinity" and "k/x" in source(finding)


def test_a_divisor_that_an_adaptive_solver_never_quite_reaches_is_named_too(bench):
    file = bench.equations(states={"y": 1}, parameters=K, equations={"y": "-k/y"})
    finding = bench.train(file, *START).one("non-finite")
    assert (finding.key, finding.operation) == ("model.equations.y", "div")
    assert finding.t == pytest.approx(0.5, abs=1e-4)  # y = sqrt(1 - 2 t)


def test_a_root_of_a_negative_state_is_named_at_the_users_line_and_the_advised_bound_works(bench):
    file = bench.module("level = y - t\nreturn 0 * self.k * torch.sqrt(level)")
    outcome = bench.train(file, *START)
    finding = outcome.one("non-finite")
    assert (outcome.result.engine, finding.operation) == ("native", "sqrt")
    assert "torch.sqrt" in source(finding) and finding.t == pytest.approx(1, abs=1e-6)
    file = bench.module("level = (y - t).clamp(min=1e-9)\nreturn -self.k * torch.sqrt(level)")
    assert bench.train(file, *QUICK, *START).status == 0


@pytest.mark.parametrize("optimizer", ["lm", "adam"])
def test_a_derivative_that_is_not_finite_is_named_in_the_backward_pass(bench, optimizer):
    finding = bench.train(BROKEN / "zero_speed.yaml", f"optimizer={optimizer}").one("non-finite")
    assert (finding.key, finding.operation, finding.phase, finding.t) == (
        "model.define.speed",
        "sqrt",
        "backward",
        0,
    )


def test_a_loss_that_is_not_finite_is_traced_to_its_sample(bench):
    file = bench.equations(states={"x": 0.75}, parameters=K, equations={"x": "-k"}, observe={"y": "log(x)"})
    finding = bench.train(file, *QUICK, *START).one("non-finite")
    assert (finding.key, finding.t) == ("model.observe.y", 1) and "log(-0.25)" in finding.message


def test_a_model_with_no_solver_has_its_nan_traced_too(bench):
    file = bench.experiment("coordinate_mlp", {"inputs": ["log(t)"], "outputs": ["y"], "hidden": [2]})
    finding = bench.train(file, *START).one("non-finite")
    assert (finding.key, finding.operation) == ("model.inputs", "log")


@pytest.mark.parametrize("overrides", [(), ("solver=rk4", "solver.step=0.01"), ("dtype=float32",)])
@pytest.mark.exhaustive
def test_a_blow_up_stays_a_failed_solve_near_its_time(bench, overrides):
    file = bench.equations(states={"y": 1}, parameters=K, equations={"y": "k*y^2"})
    outcome = bench.train(file, *START, *overrides)
    assert (outcome.status, outcome.codes) == (1, ["solver-failed"])
    assert outcome.findings[0].t == pytest.approx(1, abs=0.04)


def test_a_replay_that_runs_out_of_time_says_so_and_leaves_the_solvers_finding(bench, monkeypatch):
    monkeypatch.setattr(replay, "SECONDS", 0.0)
    outcome = bench.train(bench.equations(states={"y": 1}, parameters=K, equations={"y": "-k/y"}), *START)
    assert outcome.codes == ["solver-failed"] and "was given up" in outcome.log


def test_an_exception_in_the_field_is_one_finding_with_its_traceback_in_the_log_alone(bench, capsys):
    outcome = bench.train(bench.module("return self.k * y[:, 3]"))
    assert (outcome.status, outcome.codes) == (1, ["user-exception"])
    assert (
        len(outcome.diagnostics["findings"]) == 1 and source(outcome.findings[0]) == "return self.k * y[:, 3]"
    )
    assert "Traceback" in outcome.log and "Traceback" not in "".join(capsys.readouterr())


def test_a_late_exception_has_its_time(bench):
    file = bench.module("if t > 1.2:\n    raise ValueError('too late')\nreturn -self.k * y")
    finding = bench.train(file, *QUICK).one("user-exception")
    assert (finding.t, finding.trajectory, finding.message) == (1.25, "0", "ValueError: too late")


def test_a_fault_of_our_own_says_so(bench, monkeypatch):
    monkeypatch.setattr(preparation, "assemble", None)
    outcome = bench.train(bench.module("return -self.k * y"))
    assert (outcome.status, outcome.codes) == (1, ["internal-error"]) and "Traceback" in outcome.log


def test_van_der_pol_is_found_stiff_and_the_advised_solver_works(bench):
    outcome = bench.train(BROKEN / "van_der_pol.yaml")
    assert outcome.codes == ["solver-failed", "stiff"] and outcome.one("stiff").fix == "Use solver=stiff."
    for solver in ("stiff", "auto"):
        fixed = bench.train(BROKEN / "van_der_pol.yaml", f"solver={solver}")
        assert (fixed.status, fixed.codes) == (0, [])


@pytest.mark.parametrize(
    ("override", "advice"),
    [("sensitivity=adjoint", "sensitivity=interpolating"), ("engine=torchdiffeq", "engine=auto")],
)
@pytest.mark.exhaustive
def test_the_advice_on_stiffness_also_replaces_what_cannot_go_with_it(bench, override, advice):
    job = (BROKEN / "van_der_pol.yaml", "dataset.until=1", "solver.max_steps=100", "solver.rtol=0.01")
    job += ("solver.atol=1e-4", override)
    assert bench.train(*job).one("stiff").fix == f"Use solver=stiff {advice}."
    assert bench.train(*job, "solver=stiff", advice).status == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("solver", "codes"), [("auto", ["solver-failed", "stiff"]), ("dopri5", ["solver-failed"])]
)
def test_steps_that_run_out_beyond_the_stiff_methods_limit_are_explained(bench, monkeypatch, solver, codes):
    monkeypatch.setattr("node_cli.engines.eager.stepper.MOST_TORCH_STIFF_STATES", 1)
    job = (BROKEN / "van_der_pol.yaml", "dataset.until=1", "solver.max_steps=100", "engine=torch")
    outcome = bench.train(*job, f"solver={solver}")
    assert outcome.codes == codes
    assert solver != "auto" or "could not change method" in outcome.one("stiff").message


def test_a_rehearsed_run_replays_its_failure_too(bench):
    outcome = bench.train(BROKEN / "zero_speed.yaml", *QUICK, "device=mps", "device.rehearse=true")
    assert outcome.codes == ["non-finite"] and outcome.findings[0].key == "model.define.speed"


def test_a_solve_that_is_only_slow_from_stiffness_gets_the_advice_and_finishes(bench):
    outcome = bench.train(BROKEN / "van_der_pol.yaml", "dataset.until=20")
    assert (outcome.status, outcome.codes) == (0, ["stiff"])


@pytest.mark.parametrize(("until", "codes"), [(3000, []), (100_000, ["solver-failed"])])
def test_a_long_solve_that_is_not_stiff_is_not_called_so(bench, until, codes):
    outcome = bench.train(BROKEN / "van_der_pol.yaml", "model.parameters.mu.init=1", f"dataset.until={until}")
    assert outcome.codes == codes and not any("stiff" in finding.fix for finding in outcome.findings)


def test_a_small_budget_is_advised_to_grow_and_then_suffices(bench):
    job = (BROKEN / "van_der_pol.yaml", "model.parameters.mu.init=1", "dataset.until=10")
    assert (
        "Raise solver.max_steps above 20" in bench.train(*job, "solver.max_steps=20").one("solver-failed").fix
    )
    assert bench.train(*job, "solver.max_steps=200").status == 0


def test_fixed_steps_that_are_unstable_are_told_from_a_blow_up(bench):
    outcome = bench.train(BROKEN / "van_der_pol.yaml", "dataset.until=20", "solver=rk4", "solver.step=0.1")
    assert outcome.codes == ["solver-failed", "coarse-step"]


@pytest.mark.parametrize("steps", sampled([20, 0], 2))
@pytest.mark.exhaustive
def test_the_orbit_at_step_25_is_too_coarse_and_at_the_advised_step_or_5_is_not(bench, steps):
    finding = bench.train(None, *ORBIT, "solver.step=25", f"train.steps={steps}").one("coarse-step")
    for step in (re.search(r"solver\.step=[\d.]+", finding.fix)[0], "solver.step=5"):
        assert bench.train(None, *ORBIT, step, f"train.steps={steps}").codes == []


@pytest.mark.exhaustive
def test_node_check_sees_a_coarse_step(bench):
    assert bench.check(
        None, *ORBIT, "solver.step=25", "optimizer=adam", "model.networks.correction.hidden=[]"
    ).codes == ["coarse-step"]


@pytest.mark.parametrize(("noise", "codes"), [(0, ["coarse-step"]), (0.1, [])])
def test_an_error_that_is_lost_in_the_noise_is_not_coarse(bench, noise, codes):
    t = np.linspace(0, 2, 21)
    data = {"t": t, "y": np.exp(-t) + noise * np.random.default_rng(0).standard_normal(21)}
    file = bench.equations(data, states={"y": 1}, parameters=K, equations={"y": "-k*y"})
    outcome = bench.train(file, *QUICK, *START)
    assert outcome.codes == codes
    # Each midpoint step multiplies y by 0.905.
    exact = math.sqrt(np.mean((0.905 ** np.arange(21) - np.exp(-t)) ** 2))
    for finding in outcome.findings:
        assert float(re.search(r"about (\S+),", finding.message)[1]) == pytest.approx(exact, rel=0.1)


@pytest.mark.exhaustive
def test_the_rounding_of_float32_is_not_taken_for_a_coarse_step_and_hides_none(bench):
    t = np.linspace(0, 2, 5)
    for start, codes in ((1e6, []), (1, ["coarse-step"])):
        data = {"t": t, "y": start + np.sin(t)}
        file = bench.equations(data, states={"y": None}, parameters=K, equations={"y": "k*cos(t)"})
        step = "solver.step=0.05" if start > 1 else "solver.step=0.5"
        assert bench.train(file, *QUICK, *START, "dtype=float32", "loss=mae", step).codes == codes


def test_a_solution_that_depends_on_the_steps_by_design_is_not_coarse(bench):
    events = {"kick": {"every_step": True, "set": {"y": "y + dt"}}}
    file = bench.equations(states={"y": 1}, parameters=K, equations={"y": "-k*y"}, events=events)
    assert bench.train(file, *QUICK, *START).codes == []


def test_refused_trial_points_and_failed_starts_each_get_a_line(bench):
    t = np.linspace(0, 0.95, 6)
    parameters = {"k": {"init": 0.5, "min": 0, "max": 3}}
    file = bench.equations(
        {"t": t, "y": 1 / (1 - t)}, states={"y": 1}, parameters=parameters, equations={"y": "k*y^2"}
    )
    outcome = bench.train(file, "optimizer=lm", "train.starts=4")
    assert outcome.result.parameters["k"]["value"] == pytest.approx(1, abs=1e-4)
    assert re.search(r"\d+ trial points? w\w+ refused", outcome.log)
    assert re.search(r"\d of 4 starts failed", outcome.log)
