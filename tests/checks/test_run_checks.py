"""What a run, a rehearsed run and node-check say about devices, dtypes and settings."""

import re
from pathlib import Path

import pytest
import torch

from node_cli.diagnostic import Code
from node_cli.runner.build.devices import is_present
from node_cli.runner.check import one_step
from node_cli.runner.check import run as check
from node_cli.runner.train import run as train
from node_cli.training.backend import Placement
from tests.checks.jobs import QUICK, source

FINE = (*QUICK, "solver=rk4")
DECAY = "return -self.k * y"
TWO = "self.scale = torch.ones(1)\nself.shift = torch.zeros(1)"


def test_one_pass_finds_the_faults_before_and_after_a_line_that_raises(bench):
    forward = "a = y * self.scale\nb = y[:, 5]\nreturn self.k * a + self.shift"
    outcome = bench.check(bench.module(forward, TWO), "device=cuda")
    assert outcome.status == 1
    assert [(each.code.value, each.tensor) for each in outcome.findings] == [
        ("device-mismatch", "self.scale"),
        ("user-exception", None),
        ("device-mismatch", "self.shift"),
    ]


def test_one_pass_finds_a_mismatch_and_a_nan(bench):
    file = bench.module("a = y * self.scale\nreturn self.k * (a - 2).log()", TWO)
    assert bench.check(file, *QUICK, "device=cuda").codes == ["device-mismatch", "non-finite"]


@pytest.mark.exhaustive
def test_a_fault_in_a_late_branch_or_an_event_that_has_not_fired_is_found(bench):
    init = TWO + "\nself.events = {'never': {'when': lambda t, y: y + 9, 'set': lambda t, y: y + self.shift}}"
    file = bench.module("return -self.k * y * (self.scale if t > 1.9 else 1)", init)
    outcome = bench.check(
        file, "optimizer=adam", "engine=torch", "solver=rk4", "solver.step=0.04", "device=cuda"
    )
    assert {each.tensor for each in outcome.findings if each.severity == "error"} == {
        "self.scale",
        "self.shift",
    }


def test_a_global_says_where_it_was_made_and_the_advised_buffer_passes(bench):
    finding = bench.check(
        bench.module(f"{DECAY} * G", before="G = torch.ones(1)"), *FINE, "device=cuda"
    ).findings[0]
    assert finding.created.endswith(".py:5") and 'self.register_buffer("g", G)' in finding.fix
    file = bench.module(f"{DECAY} * self.g", 'self.register_buffer("g", G)', "G = torch.ones(1)")
    assert bench.check(file, *FINE, "device=cuda").codes == []


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_model_that_names_its_device_passes_for_it_and_fails_at_that_line_on_the_cpu(bench, device):
    file = bench.module(f"one = torch.ones(1, device='{device}')\n{DECAY} * one")
    outcome = bench.check(file, *FINE, f"device={device}")
    assert outcome.codes == [] and "agrees with finite differences" in outcome.log
    outcome = bench.train(file)
    assert (outcome.status, outcome.codes) == (1, ["device-mismatch"])
    assert source(outcome.findings[0]).startswith("one =") and "the run is on cpu" in outcome.result.reason


def test_where_the_device_is_present_the_step_is_taken_outside_the_rehearsal_too(bench, monkeypatch):
    monkeypatch.setattr(check, "is_present", lambda name: True)
    monkeypatch.setattr(
        one_step, "choose_placement", lambda *_, **__: Placement(torch.device("cpu"), torch.float64)
    )
    assert "Took one step on cpu itself" in bench.check(bench.module(DECAY), *FINE, "device=cuda").log


@pytest.mark.parametrize(
    ("code", "wrong", "advised", "right"),
    [
        ("host-sync", "np.sin(t.item())", "torch.sin", "torch.sin(t)"),
        (
            "unsupported-dtype",
            "y.new_ones(1, dtype=torch.double).float()",
            "dtype=y.dtype",
            "y.new_ones(1, dtype=y.dtype)",
        ),
    ],
)
@pytest.mark.exhaustive
def test_the_advised_form_clears_the_finding(bench, code, wrong, advised, right):
    assert advised in bench.check(bench.module(f"{DECAY} * {wrong}"), *FINE, "device=mps").one(code).fix
    assert bench.check(bench.module(f"{DECAY} * {right}"), *FINE, "device=mps").codes == []


def test_float64_for_mps_is_a_finding_beside_the_others(bench):
    outcome = bench.check(bench.module(f"{DECAY} * self.scale", TWO), *FINE, "device=mps", "dtype=float64")
    assert (outcome.status, outcome.codes) == (1, ["unsupported-dtype", "device-mismatch"])
    assert outcome.findings[0].key == "dtype"


def test_a_run_reports_a_silent_change_of_dtype_once(bench):
    file = bench.module(f"{DECAY} * self.rate", "self.rate = torch.from_numpy(np.array([0.3]))")
    outcome = bench.train(file, *FINE, "dtype=float32", "train.steps=1")
    assert (outcome.status, outcome.codes) == (0, ["unsupported-dtype"])
    assert source(outcome.findings[0]).endswith("* self.rate")
    file = bench.module(
        f"{DECAY} * self.rate", "self.register_buffer('rate', torch.from_numpy(np.array([0.3])))"
    )
    assert bench.train(file, *FINE, "dtype=float32", "train.steps=1").codes == []


def test_tensors_have_the_users_names_and_the_rehearsed_device(bench):
    diagnostics = bench.check(bench.module(f"{DECAY} * self.scale", TWO), *QUICK, "device=mps").diagnostics
    assert diagnostics["device"] == {"requested": "mps", "used": "cpu", "rehearsed": True}
    rows = {row["name"]: (row["device"], row["dtype"], row["shape"]) for row in diagnostics["tensors"]}
    assert rows == {
        "field.k": ("mps", "float32", []),
        "field.scale": ("cpu", "float32", [1]),
        "field.shift": ("cpu", "float32", [1]),
        "state": ("mps", "float32", [1, 1]),
        "data.y": ("mps", "float32", [5]),
    }


def test_the_tensors_of_equations_go_by_their_names(bench):
    file = bench.equations(
        states={"y": "y0"},
        parameters={"k": {"init": 1}, "y0": {"init": 1, "per_trajectory": True}},
        networks={"drag": {"inputs": ["y"], "hidden": [2], "outputs": 1}},
        equations={"y": "drag[0] - k*y"},
    )
    names = {row["name"] for row in bench.train(file, *QUICK, "train.steps=0").diagnostics["tensors"]}
    assert {"k", "y0", "drag.layers.0.weight", "state", "data.y"} <= names


@pytest.mark.exhaustive
@pytest.mark.parametrize("declared", [False, True])
def test_numbered_columns_have_a_row_each_unless_they_are_a_declared_array(bench, declared):
    columns = [f"u{i}" for i in range(30)]
    states = {"u": {"shape": [30], "init": None}} if declared else dict.fromkeys(columns)
    data = {name: [0, 1] for name in ["t", *columns]}
    file = bench.equations(data, states=states, equations=dict.fromkeys(states, "1"))
    rows = bench.train(file, *QUICK, "train.steps=0").diagnostics["tensors"]
    assert [row["shape"] for row in rows if row["kind"] == "data"] == ([[2, 30]] if declared else [[2]] * 30)


def test_a_rehearsed_run_ends_on_the_values_of_a_cpu_run(bench):
    file = bench.module(DECAY)
    plain = bench.train(file, *FINE, "train.steps=3")
    rehearsed = bench.train(file, *FINE, "train.steps=3", "device=cuda", "device.rehearse=true")
    assert (rehearsed.status, rehearsed.codes, rehearsed.result.steps) == (0, [], 3)
    assert rehearsed.result.parameters == plain.result.parameters
    assert "not a run on `cuda`" in (Path(rehearsed.result.folder) / "diagnostics.md").read_text()


@pytest.mark.parametrize(("condition", "steps"), [("True", 0), ("self.k > 0.745", 5)])
def test_an_error_ends_a_rehearsed_run_as_soon_as_it_shows(bench, condition, steps):
    file = bench.module(f"{DECAY} * (self.scale if {condition} else 1)", TWO)
    outcome = bench.train(file, *FINE, "train.steps=1000", "device=cuda", "device.rehearse=true")
    assert (outcome.status, outcome.result.steps) == (1, steps)
    assert [each.tensor for each in outcome.findings if each.severity == "error"] == ["self.scale"]
    assert outcome.codes.count("device-mismatch") == 1


@pytest.mark.skipif(is_present("mps"), reason="this machine has the device")
def test_an_absent_device_is_refused_and_the_advised_rehearsal_runs(bench):
    outcome = bench.train(file := bench.module(DECAY), "device=mps")
    assert (outcome.status, outcome.codes) == (2, ["device-unavailable"])
    advised = re.findall(r"device=mps|device\.rehearse=true", outcome.findings[0].fix)
    assert bench.train(file, *FINE, "train.steps=1", *advised).status == 0


def test_a_tolerance_below_the_dtypes_rounding_is_a_warning_that_each_advised_fix_clears(bench):
    file, overrides = (
        bench.module(DECAY),
        ("engine=torch", "train.steps=0", "solver.rtol=1e-8", "solver.atol=1e-9"),
    )
    finding = bench.train(file, *overrides, "dtype=float32").one("tolerance-too-fine")
    assert finding.fix == "Use solver.rtol=1e-5, or dtype=float64."
    assert bench.train(file, *overrides, "dtype=float32", "solver.rtol=1e-5").codes == []
    assert bench.train(file, *overrides, "dtype=float64").codes == []


def test_a_small_model_is_advised_to_use_the_cpu_and_a_large_batch_is_not(bench):
    file = bench.module(DECAY)
    assert bench.check(file, *FINE, "device=cuda").one("too-small-for-gpu").fix.startswith("Use device=cpu.")
    assert bench.check(file, *FINE, "device=cpu").diagnostics["findings"] == []
    assert (
        bench.check(None, "+experiment=image", "model.hidden=[96,96]", "device=cuda").diagnostics["findings"]
        == []
    )


@pytest.mark.exhaustive
def test_a_model_that_cannot_be_compiled_says_why_and_the_advised_form_compiles(bench):
    outcome = bench.train(bench.module("if t > 1:\n    return -y\n" + DECAY), "train.steps=0")
    assert source(outcome.one("engine-fallback")) == "if t > 1:"
    outcome = bench.train(bench.module("return torch.where(t > 1, -y, -self.k * y)"), "train.steps=0")
    assert (outcome.codes, outcome.result.engine) == ([], "native")


def test_the_checks_leave_a_run_bit_for_bit_as_it_would_be_without_them(bench, monkeypatch):
    init = "self.spare = nn.Parameter(torch.ones(1))\nself.register_buffer('calls', torch.zeros(()))"
    file = bench.module(
        f"self.calls += 1\n{DECAY} + 0.1 * torch.rand_like(y) + 1e-4 * self.calls.clone()", init
    )
    checked = bench.train(file, *QUICK, "train.steps=3")
    monkeypatch.setattr(train, "before_training", lambda *arguments: None)
    monkeypatch.setattr("node_cli.runner.build.preparation._try_module", lambda *arguments: [])
    plain = bench.train(file, *QUICK, "train.steps=3")
    assert "no-gradient" in checked.codes and "no-gradient" not in plain.codes
    assert checked.result.parameters == plain.result.parameters


def test_node_check_leaves_no_checkpoint_and_none_of_torchs_settings(bench):
    state = torch.get_rng_state()
    outcome = bench.check(bench.module(DECAY), *QUICK, "device=mps")
    assert not (Path(outcome.result.folder) / "checkpoints").exists() and outcome.result.steps == 0
    assert torch.equal(state, torch.get_rng_state()) and torch.get_default_dtype() == torch.float32


def test_the_docs_have_one_entry_for_each_code_and_no_other():
    page = (Path(__file__).resolve().parents[2] / "docs" / "diagnostics.md").read_text()
    assert sorted(re.findall(r"^### `(.+)`$", page, re.MULTILINE)) == sorted(code.value for code in Code)
