"""Each plotted curve is compared with a closed-form solution."""

import numpy as np
import pytest

from node_cli.report import artists, network_plots, path_plots
from node_cli.report.curves import Curves

DECAY = {"states": {"y": 1}, "parameters": {"k": {"init": 1}}, "equations": {"y": "-k*y"}}
SAMPLES = "t,y\n0,1\n1,0.4\n2,0.1\n3,0.05\n"


def test_the_curve_between_samples_is_the_solution(view_of):
    smooth = Curves(view_of("engine=torch", table=SAMPLES, model=DECAY)).smooth
    assert len(smooth.t) > 100
    assert smooth.states["y"] == pytest.approx(np.exp(-smooth.t), rel=1e-5)


def test_a_coarse_fixed_step_is_drawn_as_it_was_trained(view_of):
    view = view_of("engine=torch", "solver=euler", "solver.step=0.5", table=SAMPLES, model=DECAY)
    smooth = Curves(view).smooth
    assert smooth.t == pytest.approx(np.arange(7) / 2)
    assert smooth.states["y"] == pytest.approx(0.5 ** np.arange(7))


def test_inputs_and_doses_act_on_the_curve_as_on_the_samples(view_of):
    events = {"dose": {"rows": "amount", "set": {"y": "y + amount"}}}
    model = {**DECAY, "equations": {"y": "k*u"}, "events": events}
    table = "t,y,u,amount\n0,1,1,\n1,,0,5\n2,7,-2,\n3,5,0,\n"
    curves = Curves(view_of("engine=torch", table=table, model=model, dataset={"inputs": ["u"]}))
    t = curves.smooth.t
    assert len(t) > 100
    assert curves.smooth.states["y"] == pytest.approx(np.where(t < 1, 1 + t, np.minimum(7, 11 - 2 * t)))
    assert curves.events["dose"][1].tolist() == [1]


def test_a_scenario_is_drawn_from_its_start_to_its_stop(view_of):
    model = {
        "states": {"h": "h0", "v": 0},
        "parameters": {"g": {"init": 2}},
        "equations": {"h": "v", "v": "-g"},
        "events": {"ground": {"when": "h", "stop": True}},
    }
    view = view_of(
        "engine=torch",
        groups={"dataset": "scenarios", "loss": "objective"},
        model=model,
        dataset={"until": 50, "each": {"h0": [1, 4]}},
        loss={"minimize": "t"},
        report=True,
    )
    smooth = Curves(view).smooth
    for index, height in enumerate([1, 4]):
        t, h = (each[smooth.owner == index] for each in (smooth.t, smooth.states["h"]))
        assert len(t) > 100
        assert (t[0], t[-1]) == pytest.approx((0, height**0.5))
        assert h == pytest.approx(height - t**2, abs=1e-6)
    assert {path.stem for path in view.folder.glob("plots/*")} == {"fit", "ends", "phase", "loss"}


@pytest.mark.parametrize(
    ("times", "logarithmic"), [([0, 1e-4, 1e-3, 1e-2, 0.1, 1], True), (np.linspace(0, 1, 2000), False)]
)
def test_time_is_logarithmic_only_where_samples_crowd_at_the_start(view_of, times, logarithmic):
    table = "t,y\n" + "".join(f"{t},{1 - t}\n" for t in times)
    assert Curves(view_of("engine=torch", table=table, model=DECAY)).log_time == logarithmic


def test_the_plane_is_in_the_datasets_own_names(view_of, monkeypatch):
    dataset = {
        "states": {"a": 0},
        "parameters": {"radius": 3},
        "define": {"c": "cos(a)"},
        "equations": {"a": 1},
        "until": 2,
        "samples": 5,
        "plane": ["radius*c", "radius*sin(a)"],
    }
    model = {"states": {"a": 0}, "parameters": {"radius": {"init": 2}}, "equations": {"a": "radius"}}
    curves = Curves(view_of("engine=torch", groups={"dataset": "simulated"}, dataset=dataset, model=model))
    drawn = {}
    monkeypatch.setattr(path_plots, "_data", lambda *args: drawn.update(data=args[-2] + 1j * args[-1]))
    monkeypatch.setattr(path_plots, "_paths", lambda *args: drawn.update(model=args[-2] + 1j * args[-1]))
    assert [plot.name for plot in path_plots.plane(curves)] == ["plane"]
    assert drawn["data"] == pytest.approx(3 * np.exp(1j * np.linspace(0, 2, 5)))
    assert drawn["model"] == pytest.approx(3 * np.exp(2j * curves.smooth.t))


@pytest.mark.exhaustive
def test_a_network_is_drawn_over_the_arguments_that_it_was_given(view_of):
    networks = {"f": {"inputs": ["t"], "hidden": [2]}}
    model = {**DECAY, "networks": networks, "equations": {"y": "f(10 + t)[0] - k*y"}}
    visited = network_plots._visited(Curves(view_of("engine=torch", table=SAMPLES, model=model)))["f"]
    assert (visited.min(), visited.max()) == (10, 13)


def test_a_long_line_keeps_its_spikes_and_its_ends():
    values = np.zeros(130_001)
    values[[777, 99_999, 5]] = 4, -3, np.nan
    kept = artists.envelope(values)
    assert len(kept) < 4000
    assert {0, 777, 99_999, 130_000} <= set(kept)
