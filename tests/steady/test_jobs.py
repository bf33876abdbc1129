"""Steady states in whole jobs: fitting, predicting, plotting, and what is refused."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import node_cli
from node_cli.runner.inference.exporting import export
from tests.fitting import assert_least_squares, fit, noisy
from tests.problems import dataset, equations, trajectory

exhaustive = pytest.mark.exhaustive
TIMES = np.append(np.linspace(0, 3, 13), [np.inf] * 3)
TURNOVER = {
    "states": {"x": 0},
    "parameters": {"basal": {"init": 1}, "gain": {"init": 1}, "k": {"init": 0.5}, "Epo": 2},
    "equations": {"x": "basal + gain*Epo - k*x"},
    "steady_state": {"Epo": 0},
}


def turnover(t, basal, gain, k, Epo=2):
    return (basal + gain * Epo * (1 - np.exp(-k * t))) / k


MEASURED = {"t": TIMES, "x": noisy(turnover(TIMES, 3, 2, 1.5), 0.02)}


@pytest.fixture(autouse=True)
def no_arithmetic_on_inf():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("steady"), MEASURED, TURNOVER)


def test_a_fit_from_rest_to_rest_is_that_of_the_closed_form(run):
    assert_least_squares(
        run, lambda i, *p: turnover(TIMES, *p), range(16), MEASURED["x"], basal=3, gain=2, k=1.5
    )
    assert run.table("predictions")["t"].tolist() == TIMES.tolist()


@exhaustive
def test_predictions_start_at_the_rest_of_the_values_that_are_set(run):
    trained, p = node_cli.load(run.result.folder), [run[name] for name in ("basal", "gain", "k")]
    np.testing.assert_allclose(trained.simulate()["x"], turnover(TIMES, *p), rtol=1e-6)
    later = trained.simulate(until=5, step=1, set={"basal": 7, "Epo": 1})
    np.testing.assert_allclose(later["x"], turnover(np.arange(6), 7, *p[1:], Epo=1), rtol=1e-6)
    assert trained.simulate(initial={"x": 9})["x"].iloc[[0, -1]].tolist() == pytest.approx(
        [9, turnover(np.inf, *p)]
    )
    again = trained.simulate(data=Path(run.result.folder, "data.csv"))
    np.testing.assert_allclose(again["x"], turnover(TIMES, *p), rtol=1e-6)
    assert trained.field.y0.item() == pytest.approx(p[0] / p[2])


def test_an_export_is_refused_by_name(run, tmp_path):
    with pytest.raises(node_cli.DiagnosticError, match=r"model\.steady_state"):
        export(node_cli.load(run.result.folder), "c", tmp_path, False, False)


@exhaustive
@pytest.mark.parametrize(
    "override", ["train.segment=4", "solver=rk4", "engine=torch", "train.starts=3", "dataset.validation=0.1"]
)
def test_other_ways_to_fit_come_to_the_same(run, tmp_path, override):
    other = fit(tmp_path, MEASURED, TURNOVER, override)
    assert other.result.exit_status == 0 and all(each["code"] == "noisy-start" for each in other.warnings)
    assert other["k"] == pytest.approx(run["k"], rel=0.05)


@exhaustive
def test_a_dose_response_is_fitted_plotted_and_exported(tmp_path):
    dose = np.repeat([0, 0.01, 0.1, 0.3, 1, 3, 10, 100], 2)
    bound = noisy(4 * dose / (dose + 0.5), 0.03)
    model = {
        "states": {"free": "total", "bound": 0},
        "parameters": {"total": {"init": 1}, "K": {"init": 2, "min": 0}},
        "equations": {"free": "K*bound - dose*free", "bound": "dose*free - K*bound"},
    }
    columns = {"id": dose, "dose": dose, "t": "Inf", "bound": bound}
    run = fit(tmp_path, columns, model, trajectory="id", covariates=["dose"])
    assert_least_squares(run, lambda x, total, K: total * x / (x + K), dose, bound, total=4, K=0.5)
    drawn = node_cli.train(tmp_path / "model.yaml", [f"hydra.run.dir={tmp_path}/drawn"])
    assert list(Path(drawn.folder).rglob("steady.png")) and not list(Path(drawn.folder).rglob("fit.png"))
    assert "t = inf are left out" in export(node_cli.load(drawn.folder), "c", tmp_path / "c", False, False)[0]


@exhaustive
def test_a_model_that_never_rests_ends_with_its_finding(tmp_path):
    run = fit(tmp_path, MEASURED, TURNOVER | {"steady_state": {"k": 0}}, "optimizer=lm")
    (finding,) = run.warnings
    assert run.result.exit_status == 1 and finding["code"] == "no-steady-state"
    assert "does not come to rest: it drifts" in finding["message"]


@exhaustive
def test_an_input_that_is_only_observed_may_differ_between_rows_at_rest(tmp_path):
    model = {**TURNOVER, "observe": {"y": "gauge*x"}}
    gauge = 1 + np.arange(16) % 3
    run = fit(
        tmp_path,
        {"t": TIMES, "gauge": gauge, "y": gauge * turnover(TIMES, 3, 2, 1.5)},
        model,
        inputs=["gauge"],
    )
    assert [run["basal"], run["gain"], run["k"]] == pytest.approx([3, 2, 1.5], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"steady_state": {"Ep": 0}}, "Did you mean 'Epo'"),
        ({"steady_state": {"Epo": "x"}}, "not states"),
        ({"steady_state": {"Epo": [1, 2]}}, "steady_state.Epo"),
        ({"steady_state_where": "k > 1"}, "cannot depend on 'k'"),
        ({"steady_state": None, "steady_state_where": 1}, "but none does"),
    ],
)
def test_a_mistake_in_the_config_is_named(change, said):
    with pytest.raises(node_cli.DiagnosticError, match=said):
        equations(dataset(trajectory([0, 1])), **TURNOVER | change)


@pytest.mark.parametrize(
    ("t", "said"),
    [([0, "inf", "inf"], "An input changes between two rows"), ([0, 1, "-inf"], "not a finite")],
)
def test_a_mistake_in_the_data_is_named(tmp_path, t, said):
    model = {"states": {"x": 0}, "parameters": {"k": {"init": 1}}, "equations": {"x": "u - k*x"}}
    with pytest.raises(node_cli.DiagnosticError, match=said):
        fit(tmp_path, {"t": t, "x": 1, "u": [1, 2, 3]}, model, inputs=["u"])
