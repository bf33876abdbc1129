"""Models with many states: what is estimated, what is done another way, and that the answers stay right."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

from node_cli.diagnostic import DiagnosticError
from node_cli.training import cost
from node_cli.training.backend import Ranks
from node_cli.training.cost import Way, Workload
from node_cli.training.least_squares import Jacobian
from node_cli.training.linearisation import Linearisation
from node_cli.training.misfit import Errors, Grade, worst_misfit
from node_cli.training.quantities import Quantity
from node_cli.training.tasks.solving import SolvingTask
from node_cli.training.variables import ParameterSpace
from tests.fitting import fit

POINTS, T = 128, np.linspace(0, 2, 9)
X = 2 * np.pi * np.arange(POINTS) / POINTS
START = 1 + np.sin(5 * X) + 0.5 * np.cos(17 * X)
LAPLACIAN = -4 * np.sin(np.pi * np.fft.rfftfreq(POINTS)) ** 2  # Its eigenvalues.


def heat(diffusion, decay, start):
    return np.fft.irfft(np.fft.rfft(start) * np.exp(T[:, None] * (diffusion * LAPLACIAN - decay)))


def measured(noise):
    values = heat(1.0, 0.3, START)
    return values + noise * np.random.default_rng(0).standard_normal(values.shape)


def columns(values, t=T):
    return {"t": t, **{f"u{i}": column for i, column in enumerate(values.T)}}


def model(equation="D*laplacian(u, periodic) - k*u", **parameters):
    return {
        "states": {"u": {"shape": [POINTS], "init": None}},
        "parameters": parameters or {"D": {"init": 0.5}, "k": {"init": 0.1}},
        "equations": {"u": equation},
    }


def log_of(run):
    return Path(run.result.folder, "train.log").read_text()


@pytest.fixture
def workloads(monkeypatch):
    """Of the tasks whose Jacobian was taken."""
    seen, jacobian = [], SolvingTask.jacobian
    monkeypatch.setattr(
        SolvingTask, "jacobian", lambda task, *rest: (seen.append(task.workload), jacobian(task, *rest))[1]
    )
    return seen


def test_noisy_first_samples_of_a_pde_are_fitted_with_the_errors_of_the_whole_problem(tmp_path, workloads):
    data = measured(0.1)
    best = least_squares(lambda p: (heat(*p[:2], p[2:]) - data).ravel(), np.r_[1, 0.3, data[0]])
    variance = 2 * best.cost / (data.size - len(best.x))
    errors = np.sqrt(variance * np.linalg.inv(best.jac.T @ best.jac).diagonal())
    run = fit(tmp_path, columns(data), model())
    assert {(each.way, each.searches(each.way)) for each in workloads} == {(Way.COLUMNS, True)}
    for name, value, error in zip("Dk", best.x, errors, strict=False):
        assert run[name] == pytest.approx(value, abs=0.1 * error)
        assert run.result.parameters[name]["stderr"] == pytest.approx(error, rel=0.02)
    assert run.result.converged
    assert not run.warnings


@pytest.mark.exhaustive
def test_a_pde_that_lacks_a_term_is_a_poor_fit_although_each_point_has_few_samples(tmp_path):
    run = fit(tmp_path, columns(measured(0.02)), model("-k*u", k={"init": 0.1}))
    assert [each["code"] for each in run.warnings] == ["poor-fit"]
    assert "variance of u " in run.warnings[0]["message"]


@pytest.mark.exhaustive
def test_a_sketch_of_a_pointwise_network_gives_the_errors_of_the_exact_jacobian(
    tmp_path, monkeypatch, workloads
):
    hybrid = model("D*laplacian(u, periodic) + r[0]", D={"init": 0.5})
    hybrid["networks"] = {"r": {"inputs": ["u"], "hidden": [12, 12], "penalty": 1e-5}}
    data, settings = columns(measured(0.02)), ("optimizer=lm", "train.steps=30")
    monkeypatch.setattr(cost, "_CLEARLY", 1)  # So that a grid which is quick to test gets a sketch.
    sketched = fit(tmp_path, data, hybrid, *settings)
    assert workloads[-1].way == Way.SKETCH
    monkeypatch.setattr(cost, "FEW_STATES", POINTS)
    exact = fit(tmp_path, data, hybrid, *settings)
    assert workloads[-1].way == Way.EXACT
    error = exact.result.parameters["D"]["stderr"]
    assert sketched["D"] == pytest.approx(exact["D"], abs=0.2 * error)
    assert sketched.result.parameters["D"]["stderr"] == pytest.approx(error, rel=0.03)
    assert exact["D"] == pytest.approx(1, abs=3 * error)


@pytest.mark.exhaustive
def test_a_parameter_that_first_order_steps_left_short_is_reported_beside_a_network(tmp_path):
    hybrid = model("D*laplacian(u, periodic) - 0.3*u + r[0]", D={"init": 0.85})
    hybrid["networks"] = {"r": {"inputs": ["u"], "hidden": [3], "scale": 1e-3}}
    for guess, expected in ((0.85, ["D about"]), (1.0, [])):
        hybrid["parameters"]["D"]["init"] = guess
        run = fit(tmp_path, columns(measured(0.02)), hybrid, "optimizer=adam", "train.steps=1")
        assert ["D about" for each in run.findings if "D about" in each["message"]] == expected


def test_a_fit_that_is_too_large_to_linearise_says_so_and_is_in_doubt(tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "_ENTRIES_FOR_ERRORS", 1000)
    run = fit(tmp_path, columns(measured(0.01)), model(), "train.estimate_start=false")
    assert run["D"] == pytest.approx(1, rel=0.02)
    assert run.result.parameters["D"]["stderr"] is None
    assert run.result.doubts == ["noisy-start", "not-checked"]


@pytest.mark.exhaustive
def test_levenberg_marquardt_gives_way_when_it_is_too_dear_and_is_refused_if_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(cost, "_MOST_ENTRIES", 1000)
    run = fit(tmp_path, columns(measured(0)), model())
    assert "Levenberg-Marquardt is passed over, since its Jacobian would take" in log_of(run)
    assert (run["D"], run["k"]) == pytest.approx((1, 0.3), rel=1e-3)
    monkeypatch.setattr("node_cli.training.plan.MOST_LM_BYTES", 1000)
    with pytest.raises(DiagnosticError, match="Jacobian would take"):
        fit(tmp_path, columns(measured(0)), model(), "optimizer=lm")


@pytest.mark.exhaustive
def test_a_large_tape_gives_way_to_checkpoints_with_the_same_steps(tmp_path, monkeypatch):
    job = (tmp_path, columns(measured(0.01)), model(), "optimizer=adam", "train.steps=5")
    plain = fit(*job)
    monkeypatch.setattr("node_cli.runner.train.large.MOST_TAPE_BYTES", 1000)
    lean = fit(*job)
    assert ["so sensitivity=checkpoint is used" in log_of(each) for each in (plain, lean)] == [False, True]
    assert lean["D"] == pytest.approx(plain["D"], rel=1e-10)


@pytest.mark.exhaustive
def test_a_hidden_array_that_starts_at_rest_gets_the_size_that_explains_the_data(tmp_path):
    wave = {
        "states": {"u": {"shape": [POINTS], "init": None}, "v": {"shape": [POINTS], "init": 0}},
        "networks": {"f": {"inputs": ["u"], "hidden": [4]}},
        "equations": {"u": "v/1000", "v": "f[0]"},
    }
    data = START * np.cos(T)[:, None]
    run = fit(tmp_path, columns(data), wave, "train.steps=0")
    state = torch.load(next(Path(run.result.folder).glob("**/last.pt")), weights_only=False)["model"]
    speed = np.sqrt(np.mean((np.diff(data, axis=0) / np.diff(T)[:, None]) ** 2))
    assert state["state_sizes"] == pytest.approx([data.std()] * POINTS + [1000 * speed] * POINTS)


@pytest.mark.exhaustive
def test_a_long_chain_whose_far_states_underflow_is_fitted_from_its_first(tmp_path):
    chain = {
        "states": {"a": 1, **{f"x{i}": 0 for i in range(150)}},
        "parameters": {"k": {"init": 0.3}},
        "equations": {
            "a": "-k*a",
            "x0": "k*(a - x0)",
            **{f"x{i + 1}": f"k*(x{i} - x{i + 1})" for i in range(149)},
        },
    }
    run = fit(tmp_path, {"t": T, "x1": (T / 2) ** 2 / 2 * np.exp(-T / 2)}, chain)
    assert run["k"] == pytest.approx(0.5, rel=1e-5)
    assert not run.warnings


def test_the_columns_of_each_trajectory_count_towards_the_limits():
    few = Workload(10**6, 5, 5, 3, block=3, states=3, outputs=10**6, steps=100, step_work=1e3)
    assert few.why_not_lm() is None
    many = replace(few, own=10_000, block=10_000, states=10_000, step_work=1e6)
    assert "Jacobian would take 75 GB" in many.why_not_lm()
    assert "10,000 unknowns" in many.why_no_equations()
    searched = replace(many, starts=10_000)
    assert (searched.why_not_lm(), searched.why_no_equations()) == (None, None)


@pytest.mark.parametrize("samples", [3, 11])
@pytest.mark.parametrize(("pattern", "grade"), [(0, Grade.GOOD), (0.02, Grade.GOOD), (0.5, Grade.POOR)])
def test_an_array_is_judged_as_a_whole_but_a_faint_pattern_is_no_misfit(samples, pattern, grade):
    smooth = np.outer(np.linspace(1, 0.5, samples), np.sin(np.arange(5000) / 20))
    residuals = pattern * smooth + 0.1 * np.random.default_rng(1).standard_normal(smooth.shape)
    names, whole = [f"u{i}" for i in range(5000)], [Quantity("u", np.arange(5000))]
    errors = Errors(residuals, np.zeros(samples, int), np.ones(5000), names, quantities=whole)
    assert worst_misfit(errors).grade == grade


@pytest.mark.parametrize("rank", [20, 400])
def test_a_jacobian_of_low_rank_gives_the_step_of_the_dense_equations(rank):
    random, (rows, size) = np.random.default_rng(0), (900, 400)
    matrix, residuals = (
        random.standard_normal((rows, rank)) @ random.standard_normal((rank, size)),
        random.random(rows),
    )
    ones, scale = np.ones(size), random.uniform(0.1, 1, size)
    space = ParameterSpace(
        -np.inf * ones, np.inf * ones, ones, 0 * ones, np.arange(size) < 2, np.full(size, -1)
    )
    shared, none = torch.from_numpy(matrix), np.zeros((rows, 0), np.int64)
    model = Linearisation(Jacobian(torch.from_numpy(residuals), shared, shared[:, :0], none), space, Ranks())
    zero = torch.zeros(size, dtype=torch.float64)
    step = model.damped(torch.from_numpy(scale))(model.residuals, zero, zero)
    expected = np.linalg.solve(matrix.T @ matrix + np.diag(scale**-2.0), -matrix.T @ residuals)
    assert (model.range is not None) == (rank < 100)
    assert step.numpy() == pytest.approx(expected, abs=1e-7 * np.abs(expected).max())
