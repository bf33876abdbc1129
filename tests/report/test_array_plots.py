import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import node_cli
from benchmarks.sizes import experiment
from node_cli.data.elements import families
from node_cli.expressions.shapes import element_names
from node_cli.report import array_plots, digest
from node_cli.report.canvas import Canvas, house_style
from node_cli.report.curves import Curves
from node_cli.report.images import Scale, paint_matrix, paint_over_time, time_bins
from node_cli.report.module_plots import learned
from tests.predict.array_runs import ARRAYS, TIMES, heat, wide
from tests.predict.runs import write_files

RING = {
    "states": {"u": {"shape": [16], "init": None}},
    "parameters": {"w": {"init": [1, -2, 1]}},
    "equations": {"u": "conv(u, w, periodic)"},
}


def pixels_of(paint, *arguments):
    with house_style():
        canvas = Canvas(1, 1, (4, 3))
        paint(canvas, axes := canvas.panel(), *arguments)
    return axes.images[0].get_array().filled(np.nan), axes


def test_an_array_is_one_picture_and_one_row_of_errors(view_of):
    data = heat(16)
    data[2, 5], data[3, 9] = np.nan, data[3, 9] + 0.25
    view = view_of(table=wide(data), model=RING, report=True)
    plots = {path.stem for path in (view.folder / "plots").iterdir()}
    assert plots == {"fit", "profiles", "observed", "residuals", "loss", "parameters-arrays"}
    assert digest.error_table(view.result).rows[0] == ["RMSE u[...]", f"{0.25 / 79**0.5:.4g}"]
    metrics = json.loads((view.folder / "result.json").read_text())["metrics"]["train"]
    assert metrics["rmse"]["u[9]"] == pytest.approx(0.25 / 5**0.5, abs=1e-6)
    assert "u[7]" not in (view.folder / "report.html").read_text()
    curves = Curves(view)
    record = array_plots.record_of(curves, curves.fields[0], 0)
    np.testing.assert_allclose(record.layers["data − model"], data - heat(16), atol=1e-6)


def test_the_files_have_no_entry_for_each_point_of_a_large_grid(view_of):
    view = view_of(table=wide(heat(300)), model=RING | {"states": {"u": {"shape": [300], "init": None}}})
    assert [row[0] for row in digest.error_table(view.result).rows] == ["RMSE u[...]", "sum of squares"]
    for name in ("result.json", "diagnostics.json", "diagnostics.md"):
        assert "[123" not in (view.folder / name).read_text()


def test_an_observed_array_is_drawn_whole_though_it_is_measured_in_part(view_of):
    data = np.where(np.arange(16) == 4, np.nan, 2 * heat(16))
    model = RING | {"states": {"u": heat(16)[0].tolist()}, "observe": {"y": "2*u"}}
    curves = Curves(view_of(table=wide(data, header="y{}"), model=model))
    assert [(each.name, each.data is None) for each in curves.fields] == [("u", True), ("y", False)]
    assert not curves.columns and not curves.unmeasured
    np.testing.assert_allclose(array_plots.record_of(curves, curves.fields[1], 0).model, data, atol=1e-6)


def test_species_of_unlike_sizes_are_each_drawn_in_their_own_units(view_of):
    sizes = 10.0 ** (np.arange(16) % 4)
    model = RING | {"equations": {"u": "w[1]*u"}}
    curves = Curves(view_of(table=wide(np.exp(-2 * TIMES)[:, None] * sizes), model=model))
    with house_style():
        (plot,) = array_plots.measured_arrays(curves)
    assert "units of its own largest size" in plot.caption and not list(array_plots.profiles(curves))


def test_data_and_model_share_a_scale_that_marks_where_the_model_leaves_it():
    data = np.array([[0.0, 4.0]])
    layers = {"data": data, "model": np.array([[-0.5, 90.0]]), "data − model": np.array([[0.5, -86.0]])}
    scales = array_plots.scales_of([array_plots.Record("", TIMES[:1], np.zeros(1), layers)])
    assert scales["data"] is scales["model"]
    assert (scales["data"].colours.get_clim(), scales["data"].extend) == ((-0.5, 5), "max")
    assert scales["data − model"].colours.get_clim() == (-86, 86)


def test_each_sample_is_drawn_at_its_own_time_and_a_long_gap_stays_empty():
    t = np.array([0, 1, 2, 2.5, 4, 30, 31, 32.0])
    pixels, axes = pixels_of(paint_over_time, t, t[:, None], Scale.between(0, 32))
    low, high = axes.get_xlim()
    at = lambda time: pixels[0, ((time - low) / (high - low) * pixels.shape[1]).astype(int)]  # noqa: E731
    assert at(t).tolist() == t.tolist()
    assert np.isnan(at(np.arange(8, 27))).all()


@pytest.mark.parametrize(
    "t", [[3.0], [0, 0, 1.0], np.arange(5000.0), 1.5 ** np.arange(20), 2.0 ** np.arange(9)]
)
def test_regular_and_steadily_widening_times_leave_no_gap(t):
    ends, first, far = time_bins(np.array(t), 300)
    assert ends[0] < t[0] <= t[-1] < ends[1] and first[0] <= 1 and not far.any()


def test_one_large_residual_among_millions_is_not_averaged_away():
    values = np.full((1500, 1400), 0.01)
    values[777, 333] = -5
    for pixels, axes in (
        pixels_of(paint_matrix, values, Scale.about_zero(5)),
        pixels_of(paint_over_time, np.arange(1500.0), values, Scale.about_zero(5)),
    ):
        assert pixels.min() == -5 and (pixels.shape <= axes.bbox.size[::-1]).all()


def test_a_few_numbered_names_are_species_and_many_are_a_grid():
    assert len(families(f"x{i}" for i in range(20))) == 20
    assert list(families([*(f"x{i}" for i in range(30)), *element_names("u", (13,))])) == ["x...", "u[...]"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mixed", {"profiles", "array2-v", "states", "network1-roll_", "parameters-arrays"}),
        ("sheet", {"array2-v", "network1-r", "parameters-arrays"}),
        ("convolved", {"profiles", "field", "network1-each"}),
    ],
)
def test_every_kind_of_array_model_gets_its_plots(name, expected, tmp_path):
    node_cli.train(write_files(tmp_path, ARRAYS[name]), [f"hydra.run.dir={tmp_path / 'run'}"])
    plots = {path.stem for path in (tmp_path / "run" / "plots").iterdir()}
    assert plots == {"fit", "observed", "residuals", "loss", *expected}


@pytest.mark.exhaustive
def test_drawing_a_modules_network_takes_no_memory_for_each_pair_of_points(tmp_path):
    """A copy of all 400 states for each of their 120,000 inputs would be 385 MB."""
    job, peaks = experiment(tmp_path, "module", 400, 0.01), []

    def measured(curves):
        tracemalloc.start()
        yield from learned(curves)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    with mock.patch("node_cli.report.module_plots.learned", measured):
        node_cli.train(job, ["train.steps=0", f"hydra.run.dir={tmp_path / 'run'}"])
    assert (tmp_path / "run/plots/network1-reaction.png").is_file() and peaks[0] < 1.5e8
