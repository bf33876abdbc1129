"""What a run says of its own fit."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from node_cli.training.misfit import Errors, Grade, worst_misfit
from tests.fitting import assert_least_squares, decay, fit, noisy

T = np.linspace(0, 6, 80)


def severity(run, code):
    return next((each["severity"] for each in run.findings if each["code"] == code), None)


def test_the_wrong_equation_is_a_poor_fit_and_fails_a_strict_run(tmp_path):
    columns = {"t": T, "y": noisy(np.exp(-0.2 * T) * np.cos(2 * T), 0.02)}
    run = fit(tmp_path, columns, decay())
    assert (severity(run, "poor-fit"), run.result.exit_status) == ("warning", 0)
    assert fit(tmp_path, columns, decay(), "optimizer=lm", "train.strict=true").result.exit_status == 1


@pytest.mark.parametrize(("samples", "code"), [(7, "few-samples"), (12, "poor-fit")])
def test_a_short_record_shows_the_wrong_order_of_a_reaction_or_says_that_it_cannot(tmp_path, samples, code):
    t, model = np.linspace(0, 60, samples), decay(k=0.05, y0="y0")
    model["parameters"]["y0"] = {"init": 1}
    run = fit(tmp_path, {"t": t, "y": noisy(1 / (1 + 0.1 * t), 0.003)}, model)
    assert run.codes & {"few-samples", "poor-fit"} == {code}


def test_a_small_pattern_is_only_advice(tmp_path):
    run = fit(tmp_path, {"t": T, "y": noisy(np.exp(-T) + 0.004 * np.sin(3 * T), 0.0005)}, decay())
    assert severity(run, "poor-fit") == "advice"
    assert not run.warnings


@pytest.mark.parametrize("seed", range(3))
def test_a_good_fit_to_very_noisy_data_has_no_warning(tmp_path, seed):
    y = noisy(np.exp(-0.5 * T), 0.5, seed)
    assert_least_squares(fit(tmp_path, {"t": T, "y": y}, decay()), lambda t, k: np.exp(-k * t), T, y, k=0.5)


@pytest.mark.parametrize(
    ("samples", "kind"),
    [*product([6, 15, 60, 1000], ["normal", "heavy tails"]), *product([25, 60, 1000], ["growing"])],
)
def test_independent_noise_is_seldom_graded_poor(samples, kind):
    random, poor = np.random.default_rng(samples), 0
    for _ in range(200):
        noise = random.standard_t(3 if kind == "heavy tails" else 1e3, (samples, 1))
        noise *= np.geomspace(1, 30 if kind == "growing" else 1, samples)[:, None]
        errors = Errors(noise, np.zeros(samples, int), 3 * np.mean(noise**2, 0), ["y"])
        poor += worst_misfit(errors).grade == Grade.POOR
    assert poor <= 2


def test_a_fit_that_is_worse_than_the_mean_is_poor_without_any_pattern():
    residuals = np.random.default_rng(0).standard_normal((100, 1))
    errors = Errors(residuals, np.arange(100), np.mean(residuals**2, 0) / 1.3, ["y"])
    assert worst_misfit(errors).grade == Grade.POOR


@pytest.mark.parametrize(("weight", "grade"), [(1, Grade.POOR), (0.02, Grade.IMPERFECT)])
def test_a_column_that_the_loss_neglects_is_no_cause_for_a_warning(weight, grade):
    residuals = np.column_stack([noisy(0 * T, 0.05), weight * np.sin(T)])
    errors = Errors(residuals, np.zeros(len(T), int), np.array([1, weight**2]), ["large", "small"])
    assert worst_misfit(errors).grade == grade


def test_correlated_noise_puts_a_caution_on_the_standard_errors(tmp_path, capsys):
    t = np.linspace(0, 6, 400)
    drift = lfilter([1], [1, -0.7], noisy(0 * t, 0.004))
    run = fit(tmp_path, {"t": t, "y": np.exp(-0.5 * t) + drift}, decay())
    assert severity(run, "correlated-residuals") == "advice"
    assert run.result.parameters["k"]["stderr"] > 0
    assert "Caution" in capsys.readouterr().out


def test_a_run_that_was_cut_short_has_no_standard_errors(tmp_path):
    columns = {"t": T, "y": noisy(np.exp(-T), 0.01)}
    run = fit(tmp_path, columns, decay(k=0.05), "optimizer=adam", "train.steps=3")
    assert (run.result.converged, run.result.stop_reason) == (False, "steps")
    assert (severity(run, "not-converged"), run.result.parameters["k"]["stderr"]) == ("advice", None)
    assert (fit(tmp_path, columns, decay(k=0.05)).result.stop_reason) == "converged"


def test_the_edge_of_where_solves_succeed_is_no_minimum(tmp_path):
    model = decay(k=0.1)
    model["equations"]["y"] = "-k*y + 0*log(0.4 - k)"
    run = fit(tmp_path, {"t": T, "y": noisy(np.exp(-0.45 * T), 0.002)}, model)
    assert (run.result.converged, run.result.stop_reason) == (False, "failed-solves")
    assert (severity(run, "not-converged"), run.result.parameters["k"]["stderr"]) == ("warning", None)


def test_a_run_that_gets_past_a_refused_trial_and_is_cut_short_ran_out_of_steps(tmp_path, capsys):
    model = decay(k=0.1)
    model["equations"]["y"] = "-k*y + 0*log(0.4 - k)"
    run = fit(tmp_path, {"t": T, "y": noisy(np.exp(-2 * T), 0.002)}, model, "optimizer=lm", "train.steps=2")
    assert run.result.stop_reason == "steps" and "refused" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_fit_that_stops_where_the_rest_is_lost_names_the_trajectory(tmp_path, capsys):
    """Only `high` loses its rest, at k = 1, and `low` asks for k = 3. Replicates at rest make no segments."""
    model = {"states": {"y": 0}, "parameters": {"k": {"init": 0.5}}, "equations": {"y": "k*u - min(y, 1)"}}
    columns = {"id": ["low"] * 40 + ["high"], "u": [0.25] * 40 + [1], "t": np.inf, "y": [0.75] * 40 + [1]}
    run = fit(tmp_path, columns, model, "train.steps=60", trajectory="id", covariates=["u"])
    (finding,) = (each for each in run.findings if each["code"] == "not-converged")
    assert "Trajectory high does not come to rest" in finding["message"] and "guard" not in finding["fix"]
    said = capsys.readouterr().out
    assert "all at t = inf" in said and "Stage 1: lm on all the data" in said


def test_a_run_with_nothing_to_train_announces_no_stage(tmp_path, capsys):
    run = fit(tmp_path, {"t": T, "y": np.exp(-T)}, {"states": {"y": 1}, "equations": {"y": "-y"}})
    assert run.result.stop_reason == "nothing-to-train" and "Stage" not in capsys.readouterr().out


def test_a_fixed_start_with_later_data_is_pointed_out(tmp_path):
    t = np.linspace(2, 20, 19)
    y = noisy(50 * np.exp(-0.12 * t), 0.3)
    run = fit(tmp_path, {"t": t, "y": y}, decay(y0=50))
    assert all(
        "dataset.start=0" in each["fix"] for each in run.findings if each["code"] != "correlated-residuals"
    )
    assert severity(run, "late-start") == "advice"
    cured = fit(tmp_path, {"t": t, "y": y}, decay(y0=50), start=0)
    assert_least_squares(cured, lambda t, k: 50 * np.exp(-k * t), t, y, k=0.12)
    assert not cured.findings


def test_parameters_that_precise_data_fix_are_identifiable_however_correlated(tmp_path):
    def curve(t, a, b):
        return a / b + (12 - a / b) * np.exp(-b * t)

    y = noisy(curve(T, 3.1, 0.25), 1e-5)
    model = {
        "states": {"y": 12},
        "parameters": {"a": {"init": 1}, "b": {"init": 1}},
        "equations": {"y": "a - b*y"},
    }
    run = fit(tmp_path, {"t": T, "y": y}, model, "solver.rtol=1e-10")
    assert run.result.correlations["a"]["b"] > 0.9999
    assert_least_squares(run, curve, T, y, a=3.1, b=0.25)


class Infusion(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.end, self.k = (torch.nn.Parameter(torch.tensor(value)) for value in (2.0, 0.4))

    def forward(self, t, y):
        running = torch.sigmoid((self.end - t) / self.width) if self.width else t < self.end
        return running * 9 / self.end - self.k * y


@pytest.mark.parametrize(("width", "found"), [(0, ["end"]), (0.02, [])], ids=["jump", "smooth"])
def test_a_module_whose_jump_moves_with_a_parameter_is_reported(tmp_path, width, found):
    y = noisy(np.exp(-0.3 * T) + 12 * (np.exp(-0.3 * np.maximum(T - 2.5, 0)) - np.exp(-0.3 * T)), 0.1)
    run = fit(tmp_path, {"t": T, "y": y}, {"_target_": f"{__name__}.Infusion", "width": width}, kind="custom")
    assert [each["tensor"] for each in run.warnings if each["code"] == "wrong-gradient"] == found
    assert run.result.status == "completed"
