import pytest
import torch

from node_cli.checks.rehearsal.inventory import misplaced
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.render import render
from node_cli.checks.rules.non_finite import NonFiniteWatch
from tests.checks.planted import fields_of, load, marks_of, midpoint, odeint, odeint_adjoint, step

FAULTY = fields_of(load("faulty_fields"))
MARKS = {name: marks_of(field) for name, field in FAULTY.items()}
NON_FINITE = [name for name, marks in MARKS.items() if marks[0][0] == "non-finite"]
REHEARSED = [name for name in FAULTY if name not in NON_FINITE]
# NumPy and torch raise these on the planted code itself, with or without the checks.
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array_wrap__", "ignore:Converting a tensor", "ignore:`torch.jit"
)
VALID = fields_of(load("valid_fields"))


def assert_as_marked(findings, name):
    assert sorted((found.code.value, found.line) for found in findings) == [mark[:2] for mark in MARKS[name]]
    names = {(found.code.value, found.line): found.tensor for found in findings}
    for code, line, tensor in MARKS[name]:
        assert tensor in (None, names[code, line])
    for found in findings:
        assert found.file.endswith("faulty_fields.py")
        assert found.operation and found.fix and found.phase
        lines = render(found).splitlines()
        assert len(lines) <= 12 and max(map(len, lines)) <= 80


@pytest.mark.parametrize("solve", [midpoint, odeint, odeint_adjoint])
@pytest.mark.parametrize("name", REHEARSED)
def test_a_rehearsal_reports_each_planted_fault_once_at_its_line(name, solve):
    device, dtype = FAULTY[name].device, getattr(torch, FAULTY[name].dtype)
    with Rehearsal(device) as rehearsal:
        step(getattr(load("faulty_fields"), name), device, dtype, solve)
    assert_as_marked(rehearsal.findings, name)


@pytest.mark.parametrize("solve", [midpoint, odeint_adjoint])
@pytest.mark.parametrize("name", NON_FINITE)
def test_the_watch_reports_each_planted_nan_once_at_its_line(name, solve):
    with NonFiniteWatch() as watch:
        step(FAULTY[name], "cpu", solve=solve)
    assert_as_marked(watch.findings, name)
    assert watch.findings[0].trajectory == "a"
    assert 0 <= watch.findings[0].t < 0.21


@pytest.mark.parametrize(
    ("device", "dtype", "solve"),
    [
        ("cuda", torch.float64, midpoint),
        ("cuda", torch.float32, odeint_adjoint),
        ("mps", torch.float32, odeint),
    ],
)
@pytest.mark.parametrize("name", VALID)
def test_a_valid_pattern_has_no_finding_and_keeps_every_bit(name, device, dtype, solve):
    expected = step(VALID[name], "cpu", dtype, solve)
    with Rehearsal(device) as rehearsal:
        results = step(VALID[name], device, dtype, solve)
        assert {result.device.type for result in results} == {device}
    assert rehearsal.findings == []
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", VALID)
def test_a_valid_pattern_passes_the_static_check_and_the_watch(name):
    with Rehearsal("cuda") as rehearsal, NonFiniteWatch() as watch:
        field = getattr(load("valid_fields"), name)
        step(field, "cuda", torch.float64)
        assert misplaced(field().to("cuda", torch.float64), "cuda", torch.float64) == []
    assert watch.findings == rehearsal.findings == []
    assert rehearsal.host_syncs == 0
