"""What is on the figures, read from their artists in place of their pixels."""

import numpy as np
import pandas as pd
import pytest

from node_cli.data.dataset import Dataset, Trajectory
from node_cli.report import array_plots, canvas, residual_plots, rest_plots, series_plots, training_plots
from node_cli.report.browser import misfits
from node_cli.report.curves import Curves
from node_cli.report.interval_plots import bands_plot

DECAY = {"states": {"y": 1}, "parameters": {"k": {"init": 1}}, "equations": {"y": "-k*y"}}


@pytest.fixture
def figures(monkeypatch):
    found = []
    monkeypatch.setattr(canvas, "rendered", found.append)
    with canvas.house_style():
        yield found


def named_lines(figure):
    """The first panel's line of each colour in the legend."""
    (legend,) = figure.legends
    lines = {line.get_color(): line.get_xydata().T for line in figure.axes[0].lines}
    pairs = zip(legend.texts, legend.get_lines(), strict=False)
    return {text.get_text().strip(): lines[handle.get_color()] for text, handle in pairs}


def test_each_scenario_has_its_colour_and_its_name(view_of, figures, tmp_path):
    (file := tmp_path / "rates.yaml").write_text(
        "defaults: [override /model: equations, override /dataset: scenarios, override /loss: objective]\n"
        "dataset: {until: 1, each: {rate: [1, 2, 3], same: [5, 5, 5]}}\n"
        "model: {states: {y: 1}, parameters: {k: {init: 1}}, equations: {y: -k*rate*y}}\n"
        "loss: {minimize: y}\n"
    )
    list(series_plots.unmeasured(Curves(view_of("engine=torch", file=file))))
    lines = named_lines(figures[0])
    assert list(lines) == ["0: rate = 1", "1: rate = 2", "2: rate = 3"]
    for rate, (t, y) in enumerate(lines.values(), 1):
        assert y == pytest.approx(np.exp(-rate * t), rel=1e-4)


def bands_of(count):
    rows = [(f"s{i}", t, i + t, i + t - 1, i + t + 1) for i in range(count) for t in (0.0, 1.0)]
    return bands_plot(
        pd.DataFrame(rows, columns=["trajectory", "t", "y", "y_low", "y_high"]), {}, [], None, 0.9
    )


def test_bands_name_their_trajectories_and_say_what_is_left_out(figures):
    assert bands_of(3).caption == ""
    lines = named_lines(figures[0])
    assert {name: y.tolist() for name, (_, y) in lines.items()} == {"s0": [0, 1], "s1": [1, 2], "s2": [2, 3]}
    assert "24 of 25 trajectories" in bands_of(25).caption
    assert [axes.get_title() for axes in figures[1].axes] == [f"s{i}" for i in range(24)]


def test_doses_from_zero_have_plain_labels(view_of, figures):
    table = "id,dose,t,y\n" + "".join(f"d{dose},{dose},inf,{dose}\n" for dose in (0, 0.01, 1, 10))
    model = {**DECAY, "equations": {"y": "dose - k*y"}}
    view = view_of(table=table, model=model, dataset={"trajectory": "id", "covariates": ["dose"]})
    next(rest_plots.steady_states(Curves(view)))
    texts = [each.get_text() for each in figures[0].artists if hasattr(each, "get_text")]
    assert texts[:6] == ["0", "0.01", "0.1", "1", "10", "dose"]


def test_least_squares_are_not_drawn_as_a_likelihood(view_of, figures):
    table = "t,y\n0,1\n1,0.4\n2,0.1\n3,0.05\n"
    view = view_of("train.steps=40", groups={"loss": "likelihood"}, table=table, model=DECAY)
    list(training_plots.loss(Curves(view)))
    squares, likelihood = (np.concatenate([x.get_ydata() for x in axes.lines]) for axes in figures[0].axes)
    assert squares.min() > 0 > likelihood.max() and likelihood[-1] == view.result.loss


@pytest.mark.parametrize(("slope", "times", "whole"), [("k", [10, 10], True), ("k*y", range(10), False)])
def test_only_a_model_that_would_flatten_the_data_is_cropped(view_of, figures, slope, times, whole):
    table = "t,y\n" + "".join(f"{t},{11 + i / 10}\n" for i, t in enumerate(times))
    model = {**DECAY, "equations": {"y": slope}}
    list(series_plots.fit(Curves(view_of("engine=torch", table=table, model=model, dataset={"start": 0}))))
    (axes,) = figures[0].axes
    assert (np.ptp(axes.get_ylim()) >= axes.dataLim.height) == whole


def in_view(axes):
    """The dots that a reader can see."""
    points = np.vstack([line.get_xydata() for line in axes.lines if line.get_marker() == "o"])
    places = (axes.transData + axes.transAxes.inverted()).transform(points)
    return points[((places > 0) & (places < 1)).all(1)]


DECADES = [0, 1e-4, 1e-3, 1e-2, 0.1, 1]


@pytest.mark.parametrize(
    ("first", "scale"),
    [(0, "symlog"), pytest.param(1e-5, "log", marks=pytest.mark.exhaustive), (-1, "linear")],
)
def test_every_time_is_on_the_axis(view_of, figures, first, scale):
    times = [first, *DECADES[1:]]
    table = "t,y\n" + "".join(f"{t},{2 - t}\n" for t in times)
    curves = Curves(view_of("engine=torch", table=table, model=DECAY, dataset={"start": max(first, 0)}))
    for painter in (series_plots.fit, residual_plots.residuals):
        list(painter(curves))
        (axes,) = figures.pop().axes
        assert (axes.get_xscale(), in_view(axes)[:, 0].tolist()) == (scale, times)


def test_an_array_has_its_first_row_and_the_residuals_of_its_loss(view_of, figures):
    rows = ([t, *[(3 if t else 9) * np.exp(-t)] * 13] for t in DECADES)
    table = pd.DataFrame(rows, columns=["t", *(f"y{i}" for i in range(13))]).to_csv(index=False)
    model = {**DECAY, "states": {"y": {"shape": [13], "init": 1}}}
    curves = Curves(view_of("engine=torch", groups={"loss": "log"}, table=table, model=model))
    list(array_plots.measured_arrays(curves))
    data = figures[0].axes[0]
    assert data.get_xlim()[0] < 0 and data.images[0].get_array()[0, 0] == 9
    list(residual_plots.residuals(curves))
    assert in_view(figures[1].axes[0])[:, 1] == pytest.approx(np.log([9, 3, 3, 3, 3, 3]))


def test_a_loss_of_zero_is_on_the_axis(figures):
    axes, losses = canvas.Canvas(1, 1, (9, 3)).panel(), np.array([1, 1e-3, 1e-9, 0])
    training_plots.draw_by_step(axes, np.arange(4.0), losses, np.ones(4), "k")
    training_plots._scale(axes, losses, 3)
    assert axes.get_yscale() != "linear" and in_view(axes)[:, 1].tolist() == losses.tolist()


def test_logarithmic_bands_keep_an_outlier_in_view(figures):
    t, y = np.arange(5.0), 10.0 ** -np.arange(5)
    table = pd.DataFrame({"trajectory": "a", "t": t, "y": y, "y_low": y / 2, "y_high": 2 * y})
    data = Dataset([Trajectory("a", 0, t, np.zeros(5, np.int8), {"y": y * [1, 1, 1, 1, 0.01]})])
    bands_plot(table, {}, ["y"], data, 0.9)
    (axes,) = figures[0].axes
    assert axes.get_yscale() == "log" and len(in_view(axes)) == 5


def test_a_log_loss_has_its_own_residuals_and_its_own_worst_fit(view_of, figures):
    table = f"id,t,y\nearly,0,1.5\nlate,0,1\nlate,9,{3 * np.exp(-9)}\nlost,0,1\nlost,1,1\n"
    model = {**DECAY, "observe": {"y": "y*(1 - 2*exp(-1000*(t - 1)^2))"}}  # Negative at t = 1.
    dataset = {"trajectory": "id"}
    curves = Curves(
        view_of("engine=torch", groups={"loss": "log"}, table=table, model=model, dataset=dataset)
    )
    (plot,) = residual_plots.residuals(curves)
    assert in_view(figures[0].axes[0])[:, 1] == pytest.approx(np.log([1.5, 1, 3, 1]), abs=1e-4)
    assert "Left out: 1 value " in plot.caption
    assert misfits(curves) == pytest.approx([np.log(1.5) ** 2, np.log(3) ** 2 / 2, np.inf], abs=1e-3)


def test_axes_have_their_units_and_held_out_inputs_are_dashed(view_of, figures):
    table = "id,Time (h),u (W),y (mg)\n" + "".join(f"{i},{t},{t},1\n" for i in ("0", "b") for t in range(3))
    model, dataset = {**DECAY, "equations": {"y": "u - k*y"}}, {"trajectory": "id", "inputs": ["u"]}
    curves = Curves(
        view_of("engine=torch", "dataset.validation=0.5", table=table, model=model, dataset=dataset)
    )
    for painter in (series_plots.fit, residual_plots.residuals, series_plots.unmeasured):
        list(painter(curves))
    panels = [each.axes[-1] for each in figures]
    assert [axes.get_ylabel() for axes in panels] == ["y (mg)", "residual (mg)", "u (W)"]
    assert {axes.get_xlabel() for axes in panels} == {"t (h)"}
    assert [text.get_text().strip() for text in figures[2].legends[0].texts] == [
        "trajectory 0",
        "b",
        "held out",
    ]
    assert sorted(line.get_linestyle() for line in panels[2].lines if len(line.get_xdata())) == ["-", "--"]
