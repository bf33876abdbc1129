"""Experiments that learn in a few seconds, and the real-data examples against published figures."""

from pathlib import Path

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from tests.fitting import train

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(tmp_path, shared, name, data):
    return train(tmp_path, EXAMPLES / f"{name}.yaml", f"dataset.path={shared / 'data' / data}")


def loss_reduction(tmp_path, name, steps, *overrides):
    """The untrained model's loss over the trained one's, both on all of the training data.

    Each is scored by a run of no steps, since a stage's own loss may be on segments or a minibatch.
    """

    def run(*more):
        result = train(tmp_path, None, f"+experiment={name}", *overrides, *more).result
        assert result.status == "completed", result.reason
        return result

    trained = run(f"train.steps={steps}")
    return run("train.steps=0").loss / run("train.steps=0", f"train.init_from={trained.folder}").loss


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_spiral(tmp_path, dtype):
    run = train(tmp_path, None, "+experiment=spiral", f"dtype={dtype}")
    data = run.table("data")
    rotation = np.array([[-0.1, 2], [-2, -0.1]])
    truth = solve_ivp(
        lambda t, u: u**3 @ rotation, (0, 1.5), [2, 0], t_eval=data["t"], rtol=1e-12, atol=1e-12
    ).y
    np.testing.assert_allclose(data[["x", "y"]].T, truth, atol=1e-9)
    assert run.result.engine == "native"
    assert run.result.metrics["train"]["sse"] <= 1e-4


@pytest.mark.exhaustive
def test_waveform(tmp_path):
    run = train(tmp_path, None, "+experiment=orbit_waveform", "train.steps=30")
    np.testing.assert_allclose(run.table("data")["h"][:3], [-0.02435407, -0.02355838, -0.02276269], atol=1e-8)
    assert run.result.metrics["train"]["sse"] <= 1e-9


def test_ball(tmp_path):
    run = train(tmp_path, None, "+experiment=ball")
    assert (run["g"], run["e"]) == pytest.approx((9.81, 0.8), rel=0.01)


def test_robertson(tmp_path):
    run = train(tmp_path, None, "+experiment=robertson")
    assert (run["k1"], run["k2"]) == pytest.approx((0.04, 3e7), rel=0.01)


def test_orbit_learns(tmp_path):
    assert loss_reduction(tmp_path, "orbit", 24, "dataset.until=4250", "dataset.samples=171") > 1e7


@pytest.mark.exhaustive
def test_kicks_learns(tmp_path):
    smaller = "dataset.count=4", "dataset.until=32", "dataset.samples=3"
    assert loss_reduction(tmp_path, "kicks", 60, *smaller) > 50


def test_landing_learns(tmp_path):
    """The objective includes twice the flight time, which no pilot can remove, so it falls only fourfold."""
    assert loss_reduction(tmp_path, "landing", 150, "dataset.count=40") > 3


def test_pendulum_learns(tmp_path):
    assert loss_reduction(tmp_path, "pendulum", 30, "dataset.count=5") > 1e7


def test_lynx_and_hare(tmp_path, shared):
    found = example(tmp_path, shared, "lynx_hare", "hudson-bay-lynx-hare.csv").result.parameters
    rates = [found[name] for name in ("alpha", "beta", "gamma", "delta")]
    assert [rate["value"] for rate in rates] == pytest.approx([0.5402, 0.02717, 0.7964, 0.02369], rel=3e-4)
    assert [rate["stderr"] for rate in rates] == pytest.approx([0.0595, 0.00384, 0.0839, 0.00329], rel=2e-3)


def test_alpha_pinene(tmp_path, shared):
    run = example(tmp_path, shared, "alpha_pinene", "alpha_pinene.csv")
    assert run.result.metrics["train"]["sse"] == pytest.approx(19.872, abs=5e-4)
    assert [run[f"k{i}"] * 1e5 for i in range(1, 6)] == pytest.approx(
        [5.926, 2.963, 2.047, 27.45, 3.998], rel=3e-4
    )


def test_theophylline(tmp_path, shared):
    run = example(tmp_path, shared, "theophylline", "Theoph.csv")
    found = [run[f"{name}[{subject}]"] for subject in (1, 9) for name in ("lKe", "lKa", "lCl")]
    assert found == pytest.approx([-2.92, 0.575, -3.92, -2.45, 2.182, -3.42], abs=5e-3)


def test_phenobarbital(tmp_path, shared):
    run = example(tmp_path, shared, "phenobarbital", "Phenobarb.csv")
    assert (run["clearance"], run["volume"]) == pytest.approx((0.004941, 0.9993), rel=1e-4)
    assert run.result.metrics["train"]["sse"] == pytest.approx(4403.69, abs=0.01)


def test_landing_time_has_its_closed_form(tmp_path, shared):
    result, falls = (
        train(tmp_path, shared / "cases" / "landing_time.yaml").result,
        np.sqrt([2 / 9.8, 10 / 9.8]).sum(),
    )
    assert result.loss == pytest.approx((falls + 2) / 3, rel=1e-10)
    assert result.parameters["g"]["gradient"] == pytest.approx(-falls / (6 * 9.8), rel=1e-9)
    assert result.outcomes == {"ground": 2, "reached_end": 1}
