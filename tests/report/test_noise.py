import numpy as np
import pytest
from scipy import stats

from node_cli.report.curves import Curves
from node_cli.report.noise import interval
from node_cli.training.likelihood.distributions import DISTRIBUTIONS

DECAY = {"states": {"y": 4}, "parameters": {"k": {"init": 1}}, "equations": {"y": "-k*y"}}
T, Y, SD = np.arange(4.0), np.array([4.2, 1.3, 0.6, 0.2]), np.array([0.5, 0.4, 0.3, 0.2])
TABLE = "t,y,sd\n" + "".join(f"{t},{y},{sd}\n" for t, y, sd in zip(T, Y, SD, strict=True))
MODEL, MEANS = 4 * np.exp(-T), np.array([0.001, 0.3, 2.5, 40, 1e4])
ONES, TAILS = np.ones(5), np.array([[0.025], [0.975]])


@pytest.mark.parametrize(
    ("name", "further", "law"),
    [
        ("normal", [2], stats.norm(MEANS, 2)),
        ("laplace", [2], stats.laplace(MEANS, 2)),
        ("student", [2, 3], stats.t(3, MEANS, 2)),
        ("poisson", [], stats.poisson(MEANS)),
        ("negative_binomial", [0.4], stats.nbinom(2.5, 2.5 / (2.5 + MEANS))),
        ("negative_binomial", [1e-14], stats.poisson(MEANS)),
    ],
)
def test_a_bar_runs_between_the_noises_quantiles(name, further, law):
    low, high, unit = interval(DISTRIBUTIONS[name], MEANS, *(each * ONES for each in further))
    assert np.array([low, high]) == pytest.approx(law.ppf(TAILS))
    assert unit == pytest.approx(law.std() if DISTRIBUTIONS[name].discrete else 2 * ONES)


@pytest.mark.parametrize("loss", ["mse", "log"])
def test_sigma_is_drawn_about_the_data_in_every_split(view_of, loss):
    config = {"model": DECAY, "loss": {"sigma": {"y": "sd"}}, "dataset": {"validation": 0.25}}
    curves = Curves(view_of("engine=torch", groups={"loss": loss}, table=TABLE, **config))
    noise, working = curves.noise["y"], np.log if loss == "log" else np.asarray
    assert curves.timeline.split.any()
    assert working([noise.low, noise.high]) == pytest.approx(working(Y) + np.array([-SD, SD]))
    assert noise.residuals == pytest.approx((working(Y) - working(MODEL)) / SD, abs=1e-4)


def test_a_likelihoods_noise_is_about_the_model_and_a_censored_value_is_its_limit(view_of):
    noise = {"y": {"distribution": "lognormal", "sd": "k*sd + 0.1*y + t/10", "censored_below": 0.25}}
    view = view_of(
        "engine=torch",
        groups={"loss": "likelihood"},
        table=TABLE.replace("4.2", ">4"),
        model=DECAY,
        loss={"noise": noise},
        report=True,
    )
    curves, sd = Curves(view), SD + 0.1 * MODEL + T / 10
    noise = curves.noise["y"]
    assert [noise.low, noise.high] == pytest.approx(stats.lognorm(sd, scale=MODEL).ppf(TAILS), rel=1e-4)
    assert noise.residuals[1:3] == pytest.approx((np.log(Y / MODEL) / sd)[1:3], abs=1e-4)
    assert np.isnan(noise.residuals[[0, 3]]).all()
    assert (curves.measured["y"].tolist(), curves.sides["y"].tolist()) == ([4, 1.3, 0.6, 0.25], [1, 0, 0, -1])
    page = (view.folder / "report.html").read_text(encoding="utf-8")
    assert "could not be drawn" not in page
    assert all(text in page for text in ("lognormal(sd = ", f"{view.result.aic:.3f}", "1 written as limits"))
