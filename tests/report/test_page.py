import base64
import gc
import re
import signal
from html import unescape
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from PIL import Image

from node_cli import interrupt
from node_cli.report import sections, training_plots
from node_cli.report.model_section import equations
from node_cli.report.page import write_report

DECAY = {"states": {"y": 1}, "parameters": {"k": {"init": 1}}, "equations": {"y": "-k*y"}}
SAMPLES = "t,y\n0,1\n1,0.4\n2,0.1\n3,0.05\n"


class Page(HTMLParser):
    def __init__(self, view):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed((view.folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def plots(view):
    """The plots' names. Asserts that none failed to draw."""
    assert [each.message for each in view.findings if "could not be drawn" in each.message] == []
    return {path.stem for path in view.folder.glob("plots/*.png")}


def test_the_page_holds_its_plots_and_the_textbook_standard_error(view_of):
    t, y = np.arange(1.0, 6), np.array([2.1, 3.9, 6.2, 7.8, 10.1])
    table = "t,y\n" + "".join(f"{a},{b}\n" for a, b in zip(t, y, strict=True))
    model = {**DECAY, "states": {"y": 0}, "equations": {"y": "k"}}
    view = view_of(
        "engine=torch", "train.steps=9", table=table, model=model, dataset={"start": 0}, report=True
    )
    slope = t @ y / (t @ t)
    error = np.sqrt(((y - slope * t) ** 2).sum() / 4 / (t @ t))
    page = Page(view)
    assert page.texts[page.texts.index("std. error") + 1 :][:3] == ["k", f"{slope:.3f}", f"{error:.3f}"]
    assert "job: node-train" in page.texts
    assert page.texts.index("dy/dt =") < page.texts.index("std. error") < page.texts.index("plots/fit.png")
    assert plots(view) == {"fit", "observed", "residuals", "loss"}
    inside = {base64.b64decode(link.partition(",")[2]) for link in page.links if not link.startswith("#")}
    assert inside == {path.read_bytes() for path in view.folder.glob("plots/*")}


@pytest.mark.filterwarnings("error::UserWarning")
def test_users_text_stays_text(view_of):
    ids, column = ["<script>a</script>", r"$\nonsense{$"], "<i>温度$^$"
    table = f"id,t,{column}\n" + "".join(f"{name},{t},{0.5**t}\n" for name in ids for t in range(3))
    model = {
        **DECAY,
        "networks": {"速度": {"inputs": ["y"], "hidden": [2]}},
        "equations": {"y": "速度[0] - k*y"},
        "observe": {column: "y"},
        "events": {"_$^$": {"at": [0.5], "set": {"y": "y/2"}}},
    }
    view = view_of("engine=torch", table=table, model=model, dataset={"trajectory": "id"}, report=True)
    assert plots(view) == {"fit", "observed", "residuals", "loss", "network1"}
    assert not Page(view).tags & {"script", "i"}
    assert f"{column} =" in Page(view).texts


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning:matplotlib")
@pytest.mark.parametrize("slope", ["k*y^2", "sqrt(-k)"])
def test_a_failed_run_has_its_plots_and_its_reason(view_of, slope):
    model = {**DECAY, "states": {"y": 1, "z": 0}, "equations": {"y": slope, "z": "y"}}
    view = view_of("engine=torch", "solver=rk4", "solver.step=0.1", table=SAMPLES, model=model, report=True)
    assert view.result.status == "failed"
    assert plots(view) >= {"fit", "observed", "residuals", "loss"}
    assert view.result.reason in " ".join(" ".join(Page(view).texts).split())


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_rehearsed_run_is_reported_under_the_devices_rules(view_of, device):
    view = view_of(
        *(f"device={device}", "device.rehearse=true", "solver=euler", "solver.step=0.5"),
        groups={"model": "hamiltonian"},
        table="t,a,b\n0,1,0\n1,0.5,-0.8\n2,-0.4,-0.9\n",
        model={"hidden": [3]},
        report=True,
    )
    assert [each for each in view.findings if each.severity == "error"] == []
    assert plots(view) == {"fit", "observed", "residuals", "phase", "loss", "network1-energy"}
    assert f"rehearsing the rules of {device}" in "".join(Page(view).texts)


def test_the_learned_picture_has_the_datas_size_and_the_models_colours(view_of, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 9, 3), np.uint8)).save(tmp_path / "in.png")
    overrides = "+experiment=image", f"dataset.path={tmp_path / 'in.png'}", "model.hidden=[8]"
    view = view_of(*overrides, "train.steps=30", report=True)
    assert plots(view) == {"image", "fit", "residuals", "loss"}
    expected = np.genfromtxt(view.folder / "predictions.csv", delimiter=",", skip_header=1)[:, 3:]
    with Image.open(view.folder / "plots" / "image.png") as image:
        assert np.asarray(image) == pytest.approx(255 * expected.reshape(5, 9, 3), abs=0.51)


def test_a_callers_matplotlib_settings_neither_apply_nor_change(view_of):
    view = view_of("engine=torch", table=SAMPLES, model=DECAY, report=True)
    usual = (view.folder / "plots" / "fit.png").read_bytes()
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "red", "font.size": 30}):
        before = dict(dict.items(matplotlib.rcParams))
        write_report(view)
        assert dict(dict.items(matplotlib.rcParams)) == before
    assert plots(view) and (view.folder / "plots" / "fit.png").read_bytes() == usual
    assert gc.isenabled()


def test_a_plot_that_fails_is_a_warning_and_the_others_are_kept(view_of, monkeypatch):
    def loss(curves):
        raise ValueError("no ink")

    monkeypatch.setattr(training_plots, "loss", loss)
    view = view_of("engine=torch", table=SAMPLES, model=DECAY, report=True)
    assert view.result.status == "completed"
    assert {path.stem for path in view.folder.glob("plots/*")} == {"fit", "observed", "residuals"}
    assert "no ink" in (view.folder / "diagnostics.md").read_text()
    assert "no ink" in "".join(Page(view).texts)


def test_a_signal_stops_the_drawing(view_of, monkeypatch):
    view = view_of("engine=torch", table=SAMPLES, model=DECAY)
    monkeypatch.setattr(interrupt.requested, "value", signal.SIGINT)
    with pytest.raises(interrupt.Interrupted):
        write_report(view)


def test_a_start_after_the_last_row_is_drawn_and_dated(view_of):
    view = view_of(table="t,y\n0,4\n1,2\n2,1\n", model=DECAY, dataset={"start": 3}, report=True)
    assert "fit" in plots(view)
    assert " at t = 3" in (view.folder / "report.html").read_text(encoding="utf-8")


def test_a_plot_that_fails_is_in_the_log(view_of, monkeypatch):
    def fit(curves):
        raise IndexError("no such row")

    monkeypatch.setattr("node_cli.report.plots._painters", lambda curves: [fit])
    view = view_of(table="t,y\n0,4\n1,2\n2,1\n", model=DECAY, report=True)
    assert "The plot 'fit' could not be drawn" in (view.folder / "train.log").read_text(encoding="utf-8")


def words(*sections):
    return unescape(re.sub("<[^>]*>", "", "".join(each for section in sections for each in section)))


@pytest.mark.parametrize("fitted", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_page_says_which_starts_are_fitted_and_what_atol_is(view_of, fitted):
    table = "id,t,y,z\n" + "".join(f"{i},{t},{0.5**t},{t / 1e4}\n" for i in "abc" for t in range(3))
    model = {**DECAY, "states": {"y": None, "z": None}, "equations": {"y": "-k*y", "z": "y/1e4"}}
    config = {"table": table, "model": model, "dataset": {"trajectory": "id", "validation": 0.34}}
    view = view_of("engine=torch", f"train.estimate_start={fitted}", **config)
    text = words([equations(view)], sections.method(view))
    assert "y/1e4 from its first observation" in text  # A first sample of zero is exact.
    assert ("-k*y from a fitted value in 2 of 3 trajectories" in text) == fitted
    assert ("3 trained values: 1 shared, 2 fitted starts" if fitted else ", 1 trained valueSolver") in text
    low, high = view.backend.method.atols(2)[::-1]
    assert low < 1e-3 * high and f"atol {low:.3g} to {high:.3g}, from each state's size" in text


def test_a_test_records_start_is_listed_and_no_censored_cell_is_a_measurement(view_of, tmp_path):
    rows = (f"{t},{y}\n" for t, y in enumerate([3, 3 / np.e, 0.01, 0.01, 0.01]))
    (tmp_path / "test.csv").write_text("t,y\n" + "".join(rows))
    view = view_of(
        "engine=torch",
        groups={"loss": "likelihood"},
        table=SAMPLES,
        model=DECAY,
        dataset={"test": {"path": "test.csv", "estimate_start": 3}},
        loss={"noise": {"y": {"sd": 0.1, "censored_below": 0.1}}},
    )
    text = words([equations(view)], sections.data(view))
    assert "y = 3 from its first 3 rows" in text and "4 train, 5 test (2 scored)" in text
    assert view.result.metrics["train"]["rmse"]["y"] == pytest.approx((0.4 - 1 / np.e) / 2**0.5, rel=1e-4)
    assert view.result.metrics["test"] == {"sse": None, "rmse": {}}
