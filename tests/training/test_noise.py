"""Noise of unequal size, noise that is correlated in space, and a misfit in one place."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter

from node_cli.runner.inference.reopened import caveats
from node_cli.training.backend import Ranks
from node_cli.training.least_squares import Jacobian, NormalEquations, dense_columns
from node_cli.training.misfit import Errors
from node_cli.training.patches import correlation_in_space, worst_patch
from node_cli.training.quantities import Quantity
from tests.fitting import decay, fit

T, SIZES = np.linspace(0, 6, 120), np.geomspace(1, 1e-3, 16)
TRUTH = np.exp(-0.5 * T)[:, None] * SIZES
DRAWS = np.random.default_rng(0).standard_normal(TRUTH.shape)
MODEL = {
    "states": {"c": {"shape": [16], "init": "exp(-log(1000)*arange(16)/15)"}},
    "parameters": {"k": {"init": 0.3}},
    "equations": {"c": "-k*c"},
}


def table(**arrays):
    return {
        "t": T,
        **{f"{name}{i}": each for name, cells in arrays.items() for i, each in enumerate(cells.T)},
    }


def stderr(run):
    return run.result.parameters["k"]["stderr"]


def true_error(slope, sigma):
    """Of plain least squares with one parameter."""
    return np.linalg.norm(slope * sigma) / np.sum(slope**2)


@pytest.mark.parametrize("width", [2, 10])
def test_leverages_and_influences_are_those_of_the_dense_problem(width):
    random, groups = np.random.default_rng(0), np.r_[-1, -1, np.arange(3).repeat(width)]
    positions = 2 + width * np.arange(3).repeat(20)[:, None] + np.arange(width)
    positions[:20, 0] = -1
    residuals, shared, own = (torch.tensor(random.normal(size=s)) for s in (60, (60, 2), (60, width)))
    scale, chosen = torch.tensor(random.uniform(0.5, 2, len(groups))), torch.tensor([1, 3, len(groups) - 1])
    equations = NormalEquations(Jacobian(residuals, shared, own, positions), groups, Ranks())
    whole = torch.cat([shared, dense_columns(own, positions - 2, 3 * width)], 1)
    moves = whole @ torch.linalg.inv(whole.T @ whole + torch.diag(scale**-2))
    leverages, on = equations.influences(scale)
    torch.testing.assert_close(leverages, (moves * whole).sum(1))
    torch.testing.assert_close(on(chosen), moves[:, chosen])


@pytest.mark.parametrize(("sigma", "unequal"), [(0.05 * TRUTH, True), (0.01, False)])
def test_an_array_has_its_true_standard_error_whether_or_not_its_noise_is_equal(tmp_path, sigma, unequal):
    run = fit(tmp_path, table(c=TRUTH + sigma * DRAWS), MODEL)
    drawn = sigma * DRAWS if unequal else sigma  # The few values that count show only their own noise.
    assert stderr(run) == pytest.approx(true_error(T[:, None] * TRUTH, drawn), rel=0.05)
    assert run.codes == ({"unequal-noise"} if unequal else set())


def test_one_column_has_its_true_standard_error_when_its_noise_grows_with_it(tmp_path):
    y = np.exp(0.8 * T)
    run = fit(tmp_path, {"t": T, "y": y * (1 + 0.05 * DRAWS[:, 0])}, decay(k=-0.6))
    assert stderr(run) == pytest.approx(true_error(T * y, 0.05 * y), rel=0.35)  # The plain one is 0.4 of it.
    assert run.codes == {"unequal-noise"}


@pytest.mark.parametrize("text", ["0.05*c + 1e-7*t", "sd", "sd*one"])
def test_an_arrays_uncertainty_is_taken_element_by_element(tmp_path, text):
    data = TRUTH * (1 + 0.05 * DRAWS)
    sigma = 0.05 * data + 1e-7 * T[:, None]
    run = fit(tmp_path, table(c=data, sd=sigma) | {"one": 1 + 0 * T}, MODEL, f"loss.sigma.c={text}")
    fitted = np.exp(-run["k"] * T)[:, None] * SIZES
    assert run.result.loss == pytest.approx(np.mean(((fitted - data) / sigma) ** 2), rel=1e-4)
    assert not {"unequal-noise", "wrong-noise"} & run.codes


@pytest.mark.parametrize(
    ("loss", "sigma"), [("mse", "sd"), pytest.param("log", "0.05", marks=pytest.mark.exhaustive)]
)
def test_a_sigma_that_the_residuals_belie_is_advice_and_changes_no_error(tmp_path, loss, sigma):
    data = {"t": T, "y": TRUTH[:, 0] * (1 + 0.05 * DRAWS[:, 0]), "sd": 0.05 * TRUTH[:, 0]}
    right, *wrong = (
        fit(tmp_path, data, decay(), f"loss={loss}", "optimizer=lm", f"loss.sigma.y={factor}*{sigma}")
        for factor in (1, 0.1, 10)
    )
    assert not right.codes
    for run, words in zip(wrong, ("are ", "are only "), strict=True):
        (found,) = run.findings
        assert (found["code"], found["severity"], found["key"]) == ("wrong-noise", "advice", "loss.sigma.y")
        assert f"{words}{float(f'{run.result.loss**0.5:.2g}'):g} times" in found["message"]
        assert stderr(run) == pytest.approx(stderr(right), rel=1e-4)
        assert not caveats(Path(run.result.folder))


def test_an_uncertainty_that_the_table_lacks_is_refused(tmp_path):
    with pytest.raises(Exception, match="no column 'sd'"):
        fit(tmp_path, table(c=TRUTH), MODEL, "loss.sigma.c=sd")


def test_a_run_says_that_its_noise_is_correlated_in_space(tmp_path):
    noise = 0.01 * gaussian_filter(DRAWS, (0, 1.2), mode="wrap")
    run = fit(tmp_path, table(c=TRUTH + noise), MODEL)
    assert (run.codes, run.warnings) == ({"correlated-residuals"}, [])


def test_a_run_says_where_it_is_off(tmp_path):
    data = TRUTH + 0.03 * DRAWS
    data[64:96, 8:12] += 0.04
    (warning,) = fit(tmp_path, table(c=data), MODEL).warnings
    assert warning["code"] == "poor-fit"
    assert f"c[8:12] at t = {T[64]:g} to {T[95]:g}, the model is below" in warning["message"]


def movie(values):
    grid = np.arange(values[0].size).reshape(values.shape[1:])
    whole, names = [Quantity("u", grid.ravel(), grid)], [f"u{i}" for i in grid.ravel()]
    rows = values.reshape(len(values), -1)
    return Errors(rows, np.zeros(len(values), int), np.full(grid.size, 100.0), names, quantities=whole)


NOISES = {
    "white": lambda e, random: e,
    "heavy tails": lambda e, random: random.standard_t(3, e.shape),
    "rare counts": lambda e, random: random.poisson(mean := np.geomspace(0.01, 20, 32), e.shape) - mean,
    "blurred": lambda e, random: gaussian_filter(e, (0, 1.2, 1.2), mode="wrap"),
    "drifting": lambda e, random: lfilter([1], [1, -0.8], e, axis=0),
    "flickering": lambda e, random: e + 0.3 * random.standard_normal((len(e), 1, 1)),
}


@pytest.mark.parametrize("kind", NOISES)
def test_noise_is_no_local_misfit(kind):
    for random in map(np.random.default_rng, range(5)):
        errors = movie(NOISES[kind](random.standard_normal((16, 32, 32)), random))
        assert worst_patch(errors) is None
        found = correlation_in_space(errors)
        if kind == "blurred":  # A Gaussian kernel's squares sum to 1/(4 pi width^2).
            assert found.factor == pytest.approx(1.2 * np.sqrt(4 * np.pi), rel=0.1)
        else:
            assert found is None or found.neighbours < 0.2


def test_a_spot_is_found_in_a_movie():
    values = np.random.default_rng(0).standard_normal((16, 32, 32))
    values[4:12, 8:12, 20:24] += 1.2
    patch = worst_patch(movie(values))
    assert (patch.spans, patch.rows, patch.material) == (((8, 12), (20, 24)), (4, 11), True)
