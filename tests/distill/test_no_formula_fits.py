import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from node_cli.cli.distill import main
from node_cli.config.compose import compose_config
from node_cli.distill.adequacy import Comparison, Errors, Misfit
from tests.fitting import fit

HILL = "x^4/(1 + x^4)"


@pytest.fixture(scope="module")
def hill_run(tmp_path_factory):
    t, starts = np.linspace(0, 6, 25), [0.3, 0.7, 0.9, 1.2, 4.0]
    paths = solve_ivp(lambda _, x: 2.5 * x**4 / (1 + x**4) - x, (0, 6), starts, t_eval=t, rtol=1e-10).y
    noisy = paths.ravel() + np.random.default_rng(0).normal(0, 0.002, paths.size)
    columns = {
        "x0": np.repeat(starts, len(t)),
        "id": np.repeat(range(5), len(t)),
        "t": np.tile(t, 5),
        "x": noisy,
    }
    model = {
        "states": {"x": "x0"},
        "networks": {"made": {"inputs": ["x"], "hidden": [6]}},
        "equations": {"x": "made - x"},
    }
    run = fit(tmp_path_factory.mktemp("hill"), columns, model, trajectory="id", covariates=["x0"])
    assert run.result.metrics["train"]["rmse"]["x"] < 0.003
    return run.result.folder


def distilled(run, out, capsys, *options):
    status = main([run, "--out", str(out), *options])
    printed, said = capsys.readouterr()
    return status, printed, " ".join(said.split())


def test_no_polynomial_fits_a_hill_term(hill_run, tmp_path, capsys):
    status, printed, said = distilled(hill_run, out := tmp_path / "cubic.yaml", capsys)
    assert status == 0 and "chosen" not in printed and "it does not fit" in printed
    assert "warning[poor-fit]: No formula fits" in said and "--term" in said and "standard errors" not in said
    assert "# warning[poor-fit]: No formula fits" in out.read_text()
    assert compose_config(out).model.parameters
    assert distilled(hill_run, out, capsys, "--strict")[0] == 1


def test_the_advised_term_fits(hill_run, tmp_path, capsys):
    status, printed, said = distilled(
        hill_run, out := tmp_path / "hill.yaml", capsys, "--term", HILL, "--strict"
    )
    assert status == 0 and "<- chosen" in printed and "poor-fit" not in said + out.read_text()
    (coefficient,) = compose_config(out).model.parameters.values()
    assert coefficient.init == pytest.approx(2.5, rel=0.002)


def test_a_size_that_is_too_small_does_not_fit(hill_run, tmp_path, capsys):
    status, _, said = distilled(
        hill_run, tmp_path / "none.yaml", capsys, "--term", HILL, "--size", "0", "--strict"
    )
    assert status == 1 and "times the network's error" in said


def errors(train, **held_out):
    return Errors(train**2, {("x", split): error for split, error in {"train": train, **held_out}.items()})


WHITE, WEAK, PATTERNED = (Misfit({"x": 1.0}, r, patterned=r > 0.2) for r in (0.05, 0.4, 0.9))
NOISE_FITTED = Comparison(errors(0.002), errors(0.01), {0: 1.0, 1: 1e-4}, WHITE, 2, True, True)
OBJECTIVE = {"misfit": None, "network": Errors(-10, {}), "losses": {0: 0.0, 1: -9.5}}


@pytest.mark.parametrize(
    ("change", "severity", "says"),
    [
        ({}, "advice", "mostly noise"),
        ({"misfit": WEAK, "network": errors(0.005)}, "advice", "mostly noise"),
        ({"misfit": WEAK, "network": errors(0.001)}, "warning", "10 times"),
        ({"misfit": PATTERNED}, "warning", "falls short: it has 5.0 times"),
        ({"can_fit_noise": False}, "warning", "5.0 times"),
        ({"misfit": PATTERNED, "losses": {1: 1e-4, 3: 5e-6}}, "warning", "--size 3"),
        ({"misfit": PATTERNED, "network": errors(0.009)}, None, ""),
        ({"misfit": PATTERNED, "network": errors(1e-12), "formula": errors(1e-7)}, None, ""),
        ({"network": errors(0.002, test=0.02), "formula": errors(0.01, test=0.01)}, None, ""),
        (
            {"network": errors(0.01, test=0.01), "formula": errors(0.01, test=0.3)},
            "warning",
            "test error in x is 0.3",
        ),
        (
            {"network": errors(0.01, test=0.01), "formula": errors(0.01, test=math.nan)},
            "warning",
            "be solved",
        ),
        (
            {"misfit": PATTERNED, "network": errors(0.5), "formula": errors(0.4)},
            "warning",
            "40% of the data's",
        ),
        ({"misfit": PATTERNED, "network": errors(0.5), "formula": errors(0.4), "whole": False}, None, ""),
        ({"network": errors(0.5), "formula": errors(0.5)}, None, ""),
        (OBJECTIVE | {"formula": Errors(-9.5, {})}, None, ""),
        (OBJECTIVE | {"formula": Errors(-6, {}), "losses": {0: 0.0, 1: -6}}, "warning", "its loss is -6"),
    ],
)
def test_a_misfit_is_told_from_a_network_that_fitted_noise(change, severity, says):
    finding = replace(NOISE_FITTED, **change).finding()
    assert (finding and finding.severity) == severity
    assert says in str(finding)
