"""A user's module with `states`, `initial` and `observe`, against closed forms fitted by SciPy."""

import json
import runpy
import subprocess
import sys
import textwrap
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import node_cli
from node_cli.cli.check import main as check
from node_cli.cli.export import main as export
from node_cli.diagnostic import DiagnosticError
from tests.fitting import assert_least_squares, fit, noisy, train
from tests.runs.problems import record_of
from tests.sampling import sampled
from tests.test_manual import blocks

T = np.linspace(0, 4, 40)
SPRING = """import torch

class Field(torch.nn.Module):
    states = ["v", "x"]

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(1.8))
        {init}

    def forward(self, t, y):
        return torch.stack([-self.w**2 * y[:, 1], y[:, 0]], 1)

{more}
"""
V0 = "self.v0 = torch.nn.Parameter(torch.tensor(0.1))"


def spring(t, w, x0, v0):
    return x0 * np.cos(w * t) + v0 / w * np.sin(w * t)


X = noisy(spring(T, 2, 1, 0.7), 0.02)


def fitted(folder, columns, *overrides, init="", more="", source=SPRING, **dataset):
    (folder / "field.py").write_text(source.format(init=init, more=textwrap.indent(more, "    ")))
    return fit(folder, columns, {"_target_": "field.Field"}, *overrides, kind="custom", **dataset)


def fault_of(run):
    """Whether it warns, ends the run or refuses it."""
    try:
        return min(run().warnings, key=lambda each: each["code"] != "ignored-member")
    except DiagnosticError as error:
        return error.diagnostic.as_json()


def assert_exports_agree(run, folder):
    own = run.table("predictions")
    assert export([run.result.folder, "--format", "torch", "--out", str(folder / "torch")]) == 0
    assert export([run.result.folder, "--format", "c", "--out", str(folder / "c")]) == 0
    sources = sorted(map(str, (folder / "c").glob("*.c")))
    subprocess.run(["cc", "-O0", *sources, "-lm", "-o", str(folder / "main")], check=True)
    printed = subprocess.run([folder / "main"], capture_output=True, text=True, check=True).stdout
    with redirect_stdout(StringIO()) as written, mock.patch.dict(sys.modules):
        sys.modules.pop("field", None)
        runpy.run_path(str(folder / "torch" / "node_model.py"), run_name="__main__")
    for table in (pd.read_csv(StringIO(text)) for text in (printed, written.getvalue())):
        assert list(table) == list(own)
        assert table.iloc[:, 2:].to_numpy() == pytest.approx(own.iloc[:, 2:].to_numpy(), abs=2e-5)


STARTS = {
    "trained by default": ("", "", "initial(v)[0]"),
    "a method": (V0, "def initial(self):\n    return {'v': self.v0}", "v0"),
    "a mapping": (f"{V0}; self.initial = {{'v': self.v0}}", "", "v0"),
    "a list": (V0, "def initial(self, t):\n    return [self.v0 + t, None]", "v0"),
}


@pytest.mark.parametrize("form", sampled(list(STARTS), 9))
def test_a_hidden_state_and_a_measured_start_are_fitted_with_their_errors(tmp_path, form):
    init, more, name = STARTS[form]
    run = fitted(tmp_path, {"t": T, "x": X, "note": "text"}, init=init, more=more)
    best, covariance = curve_fit(spring, T, X, [2, 1, 0.7])
    assert [run["w"], run.table("predictions")["x"][0], run[name]] == pytest.approx(best, rel=1e-4)
    errors = [run.result.parameters[each]["stderr"] for each in ("w", name)]
    assert errors == pytest.approx(np.sqrt(np.diag(covariance))[[0, 2]], rel=0.01)
    assert run.result.engine == "native"
    assert "segments" in Path(run.result.folder, "train.log").read_text()
    assert not run.warnings


@pytest.mark.exhaustive
def test_a_parameter_called_initial_is_the_whole_start(tmp_path):
    run = fitted(tmp_path, {"t": T, "x": X}, init="self.initial = torch.nn.Parameter(torch.ones(2))")
    assert_least_squares(run, spring, T, X, **{"w": 2, "initial[1]": 1, "initial[0]": 0.7})


OBSERVED = """
def initial(self, u):
    return {"v": self.v0 * u[:, 0], "x": 1.0}

def observe(self, t, y):
    return {"light": self.gain * y[:, 1] + 0.1 * t}
"""
GAIN = f"{V0}; self.gain = torch.nn.Parameter(torch.tensor(1.0))"
PUSH, TIMES = np.repeat([1.0, -2.0], len(T)), np.tile(T, 2)


def light(t, w, v0, gain, push=PUSH):
    return gain * spring(t, w, 1, v0 * push) + 0.1 * t


def lit(folder, *overrides):
    data = {"id": PUSH, "t": TIMES, "push": PUSH, "light": noisy(light(TIMES, 2, 0.7, 3), 0.02)}
    run = fitted(folder, data, *overrides, init=GAIN, more=OBSERVED, trajectory="id", covariates=["push"])
    return run, data["light"]


def test_a_start_from_covariates_and_an_observation_are_fitted_and_predict_new_data(tmp_path):
    run, measured = lit(tmp_path)
    assert_least_squares(run, light, TIMES, measured, w=2, v0=0.7, gain=3)
    assert run.result.engine == "native"
    table = node_cli.load(run.result.folder).simulate(pd.DataFrame({"t": T, "push": 5.0}))
    assert list(table["light"]) == pytest.approx(light(T, run["w"], run["v0"], run["gain"], 5), abs=1e-5)


@pytest.mark.exhaustive
def test_both_exports_have_the_start_and_the_observation(tmp_path):
    assert_exports_agree(lit(tmp_path)[0], tmp_path)


@pytest.mark.exhaustive
def test_a_resumed_run_is_the_same_and_an_edited_observation_is_noticed(tmp_path):
    whole, part = (lit(tmp_path, f"train.steps={steps}")[0].result.folder for steps in (6, 3))
    node_cli.train(None, [f"resume={part}", "train.steps=6"])
    assert record_of(part) == record_of(whole)
    saved = next(Path(part).rglob("field.py"))
    saved.write_text(saved.read_text().replace("0.1 * t", "0.2 * t"))
    assert [finding.code for finding in node_cli.load(part).findings] == ["bad-run"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("returned", "direct"),
    [
        ("{'height': y[:, 1]}", {1: "height"}),
        ("y[:, 1:] * 1", {1: "height"}),
        ("y[:, 1] * self.v0 / 0.1", {}),
        ("y[:, 1].abs()", {}),
        ("y[:, 1] + t", {}),
    ],
)
def test_only_an_observation_that_is_the_state_gives_it_its_start(tmp_path, returned, direct):
    more = f"def observe(self, t, y):\n    return {returned}"
    run = fitted(tmp_path, {"t": T, "height": X}, "train.steps=0", init=V0, more=more)
    assert node_cli.load(run.result.folder).model.observation.states == direct
    assert run.table("predictions")["x"][0] == pytest.approx(X[0] if direct else 0)


@pytest.mark.exhaustive
def test_a_start_may_be_worked_out_from_the_first_observations(tmp_path):
    more = "def initial(self, y0):\n    return torch.cat([self.v0 * y0, y0], 1)"
    size = np.repeat([1.0, 3.0], len(T))
    data = {"id": size, "t": TIMES, "x": size * spring(TIMES, 2, 1, 0.7)}
    run = fitted(tmp_path, data, init=V0, more=more, trajectory="id")
    assert [run["w"], run["v0"]] == pytest.approx([2, 0.7], rel=1e-5)
    table = node_cli.load(run.result.folder).simulate(pd.DataFrame({"t": T, "x": -2.0}))
    assert list(table["x"]) == pytest.approx(-2 * spring(T, 2, 1, 0.7), abs=1e-4)
    assert_exports_agree(run, tmp_path)


DECAYS = """import torch

class Field(torch.nn.Module):
    states = [f"u[{{i}}]" for i in range(3)]

    def __init__(self):
        super().__init__()
        self.k = torch.nn.Parameter(torch.tensor([0.3, 0.4, 0.5]))

    def forward(self, t, y):
        return -self.k * y

    def initial(self):
        return {{"u": torch.arange(1.0, 4.0)}}

    def observe(self, t, y):
        return {{"c": y.cumsum(1)}}
"""


@pytest.mark.exhaustive
def test_an_array_is_started_and_observed_by_its_stem(tmp_path):
    sums = (np.arange(1, 4) * np.exp(-np.outer(T, [0.2, 0.6, 1.0]))).cumsum(1)
    run = fitted(tmp_path, {"t": T, **{f"c{i}": sums[:, i] for i in range(3)}}, source=DECAYS)
    assert [run[f"k[{i}]"] for i in range(3)] == pytest.approx([0.2, 0.6, 1.0], rel=1e-5)
    assert_exports_agree(run, tmp_path)


@pytest.mark.parametrize(
    ("init", "more", "words"),
    [
        ("", "def intial(self): return {'v': 0}", "Did you mean `initial`"),
        ("", "def initial_state(self): return {'v': 0}", "Did you mean `initial`"),
        ("", "def obsreve(self, t, y): return y", "Did you mean `observe`"),
        ("", "def penality(self): return self.w", "Did you mean `penalty`"),
        ("self.event = {}", "", "Did you mean `events`"),
        ("self.states = 2", "", "`states` is 2"),
        ("self.states = ['x', 'x']", "", "'x' twice"),
        ("self.penalty = 0.1", "", "`penalty` is 0.1"),
        ("self.observe = {'x': 1}", "", "Write a method observe"),
        ("self.initial = {'v': 2 * self.w}", "", "only once"),
        ("", "def initial(self): return {'vv': 0}", "Did you mean 'v'"),
        ("", "def initial(self): return torch.zeros(3)", "shape (3,), where"),
        ("", "def initial(self): return {'v': torch.zeros(3, 3)}", "'v' is given shape (3, 3)"),
        ("", "def initial(self): return [1, 2, 3]", "a list of 3 values"),
        ("", "def initial(self): pass", "gives None"),
        ("", "def initial(self, batch): pass", "an argument 'batch'"),
        ("", "def initial(self, u): pass", "no inputs or covariates"),
        ("", "def observe(self, y): return y", "takes the wrong arguments"),
        ("", "def observe(self, t, y): return y", "the data measure x"),
        ("", "def observe(self, t, y): return {'xx': y[:, 0]}", "Did you mean 'x'"),
        ("", "def observe(self, t, y): return {'x': y[0]}", "'x' is given shape (2,)"),
        ("", "def observe(self, t, y): return y[:, 5]", "IndexError"),
        ("", "def penalty(self, t, y): return y", "integral(NAME)"),
        ("", "def penalty(self): return self.w.expand(2)", "Return one number"),
        ("", "def penalty(self): return self.w.item()", "no gradient"),
        pytest.param(
            "",
            "def penalty(self): return torch.tensor([self.w**2]).sum()",
            "by w is not that of its value",
            marks=pytest.mark.exhaustive,
        ),
        ("", "def observe(self, t, y): return {'x': y[:, 1] / y[:, 1].mean()}", "other rows are beside it"),
    ],
)
def test_a_member_that_would_be_ignored_or_misread_is_reported(tmp_path, init, more, words):
    fault = fault_of(lambda: fitted(tmp_path, {"t": T, "x": X}, init=init, more=more))
    assert words in f"{fault['message']} {fault['fix']}"
    assert (Path(fault["file"]).name, fault["line"]) == ("field.py", 14) if more else fault["key"] == "model"


@pytest.mark.exhaustive
def test_node_check_reports_a_misspelt_member_too(tmp_path, capsys):
    fault_of(lambda: fitted(tmp_path, {"t": T, "x": X}, more="def intial(self): pass"))
    capsys.readouterr()
    assert check([str(tmp_path / "model.yaml"), f"hydra.run.dir={tmp_path / 'check'}"]) == 0
    assert "Did you mean `initial`" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_names_that_the_module_reads_itself_are_its_own(tmp_path):
    source = SPRING.replace("-self.w**2", "-self.w**2 * self.penalty * self.state")
    run = fitted(tmp_path, {"t": T, "x": X}, init="self.penalty, self.state = 2.0, 2", source=source)
    assert abs(run["w"]) == pytest.approx(1, rel=0.01)


def test_an_initial_that_forward_reads_is_no_start_unless_the_states_are_named(tmp_path):
    source = SPRING.replace('states = ["v", "x"]', "").replace(
        "torch.stack([-self.w**2 * y[:, 1], y[:, 0]], 1)", "-self.w * y / self.initial"
    )
    run = fitted(
        tmp_path, {"t": T, "x": 5 * np.exp(-T)}, init="self.initial = torch.tensor([2.0])", source=source
    )
    assert run["w"] == pytest.approx(2, rel=1e-4) and "ignored-member" in run.codes


@pytest.mark.exhaustive
def test_the_field_and_each_network_are_drawn(tmp_path):
    layers = "torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)"
    source = SPRING.replace("* y[:, 1],", "* y[:, 1] + self.drag(y[:, :1])[:, 0],")
    run = fitted(
        tmp_path,
        {"t": T, "x": X},
        "train.steps=0",
        init=f"self.drag = torch.nn.Sequential({layers})",
        source=source,
    )
    folder = tmp_path / "drawn"
    node_cli.train(tmp_path / "model.yaml", ["train.steps=1", f"hydra.run.dir={folder}"])
    assert {"field.png", "network1-drag.png"} <= {path.name for path in (folder / "plots").iterdir()}
    findings = json.loads((folder / "diagnostics.json").read_text())["findings"]
    assert run.result.exit_status == 0
    assert not [each for each in findings if "could not be drawn" in each["message"]]


@pytest.mark.exhaustive
def test_the_manuals_controller_is_the_linear_quadratic_regulator(tmp_path):
    page = Path(__file__).parents[2] / "docs" / "custom.md"
    (tmp_path / "cart.py").write_text("import torch\n" + blocks(page, "python")[-1])
    (tmp_path / "fit.yaml").write_text(blocks(page, "yaml")[-1])
    run = train(tmp_path, tmp_path / "fit.yaml")
    assert [run["gains[0]"], run["gains[1]"]] == pytest.approx([1, np.sqrt(3)], rel=1e-4)
    assert run.result.engine == "native"
    assert not run.warnings
