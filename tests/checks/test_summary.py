import json
from dataclasses import replace

import pytest

from node_cli.checks.render import render
from node_cli.checks.summary import write_diagnostics
from node_cli.diagnostic import Code, Diagnostic

TENSORS = [{"name": "a|b", "device": "cpu", "dtype": "float32", "shape": [2]}]


@pytest.fixture
def finding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "field.py"
    file.write_text("self.scale = torch.ones(2)\n        return self.scales * self.scale\n")
    details = {
        "operation": "mul",
        "tensor": "self.scale",
        "created": f"{file}:1",
        "phase": "forward",
        "t": 0.0,
    }
    return Diagnostic(
        Code.DEVICE_MISMATCH, "it is on the CPU", "Register it.", file=str(file), line=2, **details
    )


def test_a_finding_shows_its_source_line_and_marks_the_tensor(finding):
    assert render(finding).splitlines() == [
        "error[device-mismatch]: it is on the CPU",
        "  --> field.py:2",
        " 2 | return self.scales * self.scale",
        "   |                      ^^^^^^^^^^",
        "   = during: mul, forward pass, t = 0",
        "   = made: self.scale, at field.py:1",
        "   = fix: Register it.",
    ]


def test_a_finding_needs_no_place_and_no_readable_file():
    bare = Diagnostic(Code.STIFF, "stiff", severity="advice")
    assert render(bare) == "advice[stiff]: stiff"
    assert render(replace(bare, file="gone.py", line=3, key="solver")).endswith("--> gone.py:3, solver")


def test_a_data_file_that_is_not_utf8_does_not_stop_the_finding(tmp_path):
    file = tmp_path / "data.csv"
    file.write_bytes(b"t,\xb5m\n1,x\n")
    assert "not a number" in render(Diagnostic(Code.BAD_DATA, "not a number", file=str(file), line=2))


def test_control_characters_do_not_reach_the_terminal(finding):
    assert "\x1b" not in render(replace(finding, message="\x1b[2J", trajectory="\x1b[31m"))


def test_the_diagnostics_files_are_strict_and_say_that_a_rehearsal_is_not_a_run(tmp_path, finding):
    device = {"requested": "cuda", "used": "cpu", "rehearsed": True}
    advice = replace(finding, severity="advice", message="```", t=float("nan"))
    write_diagnostics(tmp_path, device, TENSORS, [advice, finding])
    diagnostics = json.loads((tmp_path / "diagnostics.json").read_text(), parse_constant=pytest.fail)
    assert (diagnostics["format"], diagnostics["device"], diagnostics["tensors"]) == (1, device, TENSORS)
    assert diagnostics["findings"][0] == finding.as_json() and diagnostics["findings"][1]["t"] is None
    page = (tmp_path / "diagnostics.md").read_text()
    assert "not a run on `cuda`" in page and "torch.cuda.is_available()" in page
    assert render(finding) in page and "````text" in page and r"| a\|b |" in page


def test_a_real_run_is_not_called_a_rehearsal(tmp_path):
    write_diagnostics(tmp_path, {"requested": "cpu", "used": "cpu", "rehearsed": False}, [], [])
    assert "rehearsal" not in (tmp_path / "diagnostics.md").read_text()
