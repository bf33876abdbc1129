"""What is on the figures, read from their artists in place of their pixels."""

import numpy as np
import pandas as pd
import pytest

from node_cli.report import canvas, rest_plots, series_plots, training_plots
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
