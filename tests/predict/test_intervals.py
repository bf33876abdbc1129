"""Profiles and bands, against closed forms and SciPy."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import brentq, curve_fit, minimize_scalar

import node_cli
from node_cli.cli import predict, profile, train
from tests.fitting import fit, noisy

T = np.linspace(0, 5, 12)
Y = noisy(2 * np.exp(-0.7 * T), 0.2)
DECAY = {
    "states": {"y": "a"},
    "parameters": {"k": {"init": 0.5}, "a": {"init": 1}},
    "equations": {"y": "-k*y"},
}
POISSON = ("loss=likelihood", "loss.noise={y: {distribution: poisson}}")
slow = pytest.mark.exhaustive


def curve(t, k, a):
    return a * np.exp(-k * t)


def loaded(folder, columns, model, *overrides, **dataset):
    return node_cli.load(fit(folder, columns, model, *overrides, **dataset).result.folder)


def changed(equation="-k*y", **parameters):
    return DECAY | {"parameters": DECAY["parameters"] | parameters, "equations": {"y": equation}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Path(fit(tmp_path_factory.mktemp("decay"), {"t": T, "y": Y}, DECAY).result.folder)


def squares(k):
    shape = np.exp(-k * T)
    return Y @ Y - (shape @ Y) ** 2 / (shape @ shape)


def crossings(cost, rise):
    best = minimize_scalar(cost, (0.3, 1), tol=1e-12)
    return [brentq(lambda k: cost(k) - best.fun - rise(best.fun), best.x, end) for end in (0.01, 10)]


def test_a_least_squares_profile_is_the_f_tests_interval(run, capsys):
    assert profile.main([str(run), "--parameter", "k", "--level", "0.9"]) == 0
    found = json.loads((run / "profile.json").read_bytes())
    assert found["level"] == 0.9 and list(found["parameters"]) == ["k"]
    wanted = crossings(squares, lambda least: least / 10 * stats.f.ppf(0.9, 1, 10))
    assert [found["parameters"]["k"][end] for end in ("low", "high")] == pytest.approx(wanted, rel=1e-3)
    assert (run / "plots" / "profile.png").stat().st_size and f"{wanted[0]:.2f}"[
        :3
    ] in capsys.readouterr().out


@slow
@pytest.mark.parametrize("scale", ["linear", "log"])
def test_a_likelihoods_profile_is_the_ratio_tests_interval(tmp_path, scale):
    counts = np.random.default_rng(1).poisson(curve(T, 0.7, 12))

    def nll(k):
        shape = np.exp(-k * T)
        return -stats.poisson.logpmf(counts, shape * counts.sum() / shape.sum()).sum()

    trained = loaded(tmp_path, {"t": T, "y": counts}, changed(k={"init": 0.5, "scale": scale}), *POISSON)
    found = trained.profile("k").parameters["k"]
    assert [found.low, found.high] == pytest.approx(
        crossings(nll, lambda _: stats.chi2.ppf(0.95, 1) / 2), rel=1e-3
    )


def test_an_estimated_sd_has_the_degrees_of_freedom_of_least_squares(tmp_path, run):
    fitted = fit(tmp_path, {"t": T, "y": Y}, DECAY, "loss=likelihood")
    errors, (k, a) = [fitted.result.parameters[name]["stderr"] for name in "ka"], curve_fit(curve, T, Y)[0]
    shape, left = np.exp(-k * T), curve(T, k, a) - Y
    slopes = np.array([-a * T * shape, shape])
    # The second derivatives, which Gauss-Newton leaves out.
    bends = np.array([[a * T**2 * shape, -T * shape], [-T * shape, 0 * T]]) @ left
    covariance = left @ left / 10 * np.linalg.inv(slopes @ slopes.T + bends)
    assert errors == pytest.approx(np.sqrt(covariance.diagonal()), rel=2e-3)
    both = node_cli.load(fitted.result.folder), node_cli.load(run)
    reach = stats.t.ppf(0.975, 10) * np.sqrt((slopes * (covariance @ slopes)).sum(0))
    np.testing.assert_allclose(both[0].simulate(bands=0.95)["y_high"], curve(T, k, a) + reach, atol=1e-3)
    ours, plain = (each.profile("k").parameters["k"] for each in both)
    assert [ours.low, ours.high] == pytest.approx([plain.low, plain.high], rel=2e-3)


@slow
def test_noise_that_is_given_needs_no_allowance(tmp_path):
    model = DECAY | {"observe": {"v": "k*y"}}  # The noise reads k, but only through the prediction.
    noise = ("loss=likelihood", "loss.noise.v.sd=0.1+0.1*v")
    found = loaded(tmp_path, {"t": T, "v": Y}, model, *noise).profile("k")
    assert found.threshold == pytest.approx(stats.chi2.ppf(0.95, 1))


@slow
@pytest.mark.parametrize("settings", [{}, {"scale": "log"}, {"min": 0.01, "max": 100}])
def test_factors_of_a_product_are_flat_and_its_band_is_not(tmp_path, run, settings):
    factor = {"init": 0.8, **settings}
    trained = loaded(tmp_path, {"t": T, "y": Y}, changed("-k*j*y", k=factor, j=factor))
    found = trained.profile().parameters
    assert [(each.shape, each.low, each.high) for each in (found["k"], found["j"])] == [
        ("flat", None, None)
    ] * 2
    assert found["a"].shape == "closed"
    assert any("only roughly" in note for note in trained.predict(bands=0.95).notes)
    assert not any("only roughly" in note for note in node_cli.load(run).predict(bands=0.95).notes)
    ours, plain = (each.simulate(bands=0.95) for each in (trained, node_cli.load(run)))
    np.testing.assert_allclose(ours["y_high"] - ours["y"], plain["y_high"] - plain["y"], rtol=0.08)
    assert np.isinf(trained.simulate(bands=0.95, set={"k": 1})["y_high"][1:]).all()


@slow
def test_a_value_that_ran_far_out_along_a_plateau_has_its_end_found(tmp_path):
    def high_end(**scale):
        model = changed("-k*y - q*y^2", q={"init": 0.1, "min": 0, **scale})
        y = noisy(2 * np.exp(-0.3 * T - 0.08 * T**2), 0.02)
        trained = loaded(tmp_path, {"t": T, "y": y}, model, "loss=likelihood", "loss.noise.y.sd=0.1")
        return trained.profile("q").parameters["q"]

    by_factors, plain = high_end(scale="log", min=1e-30), high_end()
    assert by_factors.value < 1e-7 * plain.high and by_factors.high == pytest.approx(plain.high, rel=0.01)


@slow
def test_ends_that_come_from_anothers_bounds_say_so(tmp_path):
    model = changed("-k*j*y", j={"init": 0.8, "min": 0.5, "max": 1})
    found = loaded(tmp_path, {"t": T, "y": Y}, model).profile("k").parameters["k"]
    low, high = crossings(squares, lambda least: least / 9 * stats.f.ppf(0.95, 1, 9))
    ends = [float(each) for each in re.findall(r"bounds of j keep it \w+ (\d\.\d+)", found.note)]
    assert found.shape == "flat" and ends == pytest.approx([low, 2 * high], rel=2e-3)


@slow
def test_the_folder_of_a_real_sweep_is_an_ensemble(tmp_path, run):
    sweep = ["-m", str(run / ".hydra/config.yaml"), "seed=0,1", f"hydra.sweep.dir={tmp_path / 'seeds'}"]
    assert train.main(sweep) == 0
    assert predict.main([str(tmp_path / "seeds"), "--bands", "0.9", "--out", str(tmp_path / "out.csv")]) == 0
    assert "y_high" in pd.read_csv(tmp_path / "out.csv")


@slow
def test_a_decay_that_is_over_by_the_second_sample_is_open_above(tmp_path):
    y = noisy(curve(T, 8, 2), 0.05, seed=0)
    found = (
        loaded(tmp_path, {"t": T, "y": y}, changed(k={"init": 3, "scale": "log"}))
        .profile("k")
        .parameters["k"]
    )
    assert (found.shape, found.high) == ("open", None) and 4 < found.low < 8 and "Open above" in found.note


@slow
def test_a_run_that_stopped_short_is_profiled_about_the_minimum(tmp_path, run):
    found = loaded(tmp_path, {"t": T, "y": Y}, DECAY, "optimizer=lm", "train.steps=1").profile("k")
    assert found.found_better_fit
    assert found.parameters["k"].low == pytest.approx(
        node_cli.load(run).profile("k").parameters["k"].low, rel=1e-3
    )


@slow
def test_an_equally_good_fit_elsewhere_is_named(tmp_path):
    model = changed("-k^2*y", k={"init": 1, "min": -2, "max": 2})
    found = loaded(tmp_path, {"t": T, "y": Y}, model, "train.starts=6").profile("k").parameters["k"]
    assert f"as good, with the value {-found.value:.4g}" in found.note


@pytest.mark.parametrize("engine", ["native", pytest.param("torch", marks=slow)])
def test_a_band_is_the_delta_methods(tmp_path, run, engine):
    trained = (
        node_cli.load(run)
        if engine == "native"
        else loaded(tmp_path, {"t": T, "y": Y}, DECAY, "engine=torch")
    )
    (k, a), covariance = curve_fit(curve, T, Y, [0.5, 1])
    table, before = trained.simulate(until=9, step=0.5, bands=0.8), trained.parameters
    t = table["t"].to_numpy()
    slopes = np.column_stack([-t * curve(t, k, a), curve(t, k, 1)])
    half = stats.t.ppf(0.9, 10) * np.sqrt(((slopes @ covariance) * slopes).sum(1))
    np.testing.assert_allclose(table[["y_low", "y_high"]].T, curve(t, k, a) + [[-1], [1]] * half, atol=1e-4)
    given = trained.simulate(until=9, step=0.5, bands=0.8, initial={"y": 1})
    half = stats.t.ppf(0.9, 10) * t * curve(t, k, 1) * np.sqrt(covariance[0, 0])
    np.testing.assert_allclose(given["y_high"] - given["y"], half, atol=1e-4)
    assert trained.parameters == before


@slow
def test_each_trajectory_has_the_band_of_its_own_start_and_parameter(tmp_path):
    ys = [noisy(curve(T, k, a), 0.05, seed) for seed, (k, a) in enumerate([(0.4, 2), (0.9, 3)])]
    data = {"id": np.repeat(["p", "q"], 12), "t": np.tile(T, 2), "y": np.concatenate(ys)}
    model = {
        "states": {"y": None},
        "parameters": {"k": {"init": 0.5, "per_trajectory": True}},
        "equations": {"y": "-k*y"},
    }
    table = loaded(tmp_path, data, model, trajectory="id").simulate(bands=0.95, trajectories=["q"])
    (*_, k, a), covariance = curve_fit(
        lambda _, *p: np.r_[curve(T, *p[:2]), curve(T, *p[2:])], T, data["y"], [1] * 4
    )
    slopes = np.column_stack([-T * curve(T, k, a), curve(T, k, 1)])
    half = stats.t.ppf(0.975, 20) * np.sqrt(((slopes @ covariance[2:, 2:]) * slopes).sum(1))
    np.testing.assert_allclose(table["y_high"] - table["y"], half, rtol=1e-3)


@slow
def test_what_the_data_never_saw_has_an_infinite_band(tmp_path):
    trained = loaded(tmp_path, {"t": T, "y": Y}, changed("-k*y + where(t > 6, b, 0)", b={"init": 1}))
    prediction = trained.predict(until=8, step=0.5, bands=0.95)
    assert (np.isinf(prediction.table["y_high"]) == (prediction.table["t"] > 6)).all()
    assert any("infinite" in note for note in prediction.notes)


@slow
def test_a_band_passes_through_finite_differences(tmp_path):
    model = DECAY | {"observe": {"v": "2*diff(y)"}}
    v = noisy(2 * np.gradient(curve(T, 0.7, 2), T, edge_order=2), 0.05)
    table = loaded(tmp_path, {"t": T, "v": v}, model).simulate(bands=0.95)
    best, covariance = curve_fit(
        seen := lambda t, *p: 2 * np.gradient(curve(t, *p), t, edge_order=2), T, v, [1, 1]
    )
    slopes = np.column_stack([(seen(T, *(best + 1e-7 * e)) - seen(T, *best)) / 1e-7 for e in np.eye(2)])
    half = stats.t.ppf(0.975, 10) * np.sqrt(((slopes @ covariance) * slopes).sum(1))
    np.testing.assert_allclose(table["v_high"] - table["v"], half, rtol=1e-3)


@slow
def test_a_sweeps_band_is_its_members_quantiles(tmp_path, capsys):
    ends = []
    for job in range(3):
        run = fit(tmp_path, {"t": T, "y": noisy(curve(T, 0.7, 2), 0.05, job)}, DECAY)
        shutil.copytree(run.result.folder, tmp_path / "sweep" / str(job))
        ends.append(curve(7, run["k"], run["a"]))
    (tmp_path / "sweep" / "3" / ".hydra").mkdir(parents=True)
    (tmp_path / "sweep" / ".hydra").mkdir()  # For its lock.
    out = tmp_path / "out.csv"
    assert predict.main([str(tmp_path / "sweep"), "--bands", "0.5", "--until", "7", "--out", str(out)]) == 0
    last = pd.read_csv(out).iloc[-1]
    assert [last["y_low"], last["y"], last["y_high"]] == pytest.approx(
        np.quantile(ends, [0.25, 0.5, 0.75]), rel=1e-4
    )
    assert "the jobs 3" in capsys.readouterr().err and (tmp_path / "sweep" / "plots" / "bands.png").exists()


@pytest.mark.parametrize(
    ("command", "arguments", "words"),
    [
        (profile, ["--parameter", "kk"], "'k'"),
        (profile, ["--level", "95"], "such as 0.95"),
        (predict, ["--bands", "0"], "such as 0.95"),
        (predict, ["--plot", "a.png"], "--bands"),
    ],
)
def test_bad_options_are_refused(run, capsys, command, arguments, words):
    assert command.main([str(run), *arguments]) == 2
    assert words in capsys.readouterr().err


@slow
def test_a_loss_with_no_noise_model_has_no_intervals(tmp_path):
    with pytest.raises(node_cli.DiagnosticError, match="loss=mae"):
        loaded(tmp_path, {"t": T, "y": Y}, DECAY, "loss=mae").profile()
