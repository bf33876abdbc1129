"""The planted faults and the valid patterns, each through the whole of node-check.

test_planted_faults.py rehearses every one, so a sample is enough for the quick tests here.
"""

import shutil

import pytest

from tests.checks.jobs import QUICK
from tests.checks.planted import FOLDER, ROWS, START, fields_of, load, marks_of
from tests.sampling import sampled

FAULTY, VALID = fields_of(load("faulty_fields")), fields_of(load("valid_fields"))
MARKS = {name: marks_of(field) for name, field in FAULTY.items()}
DATA = {
    "id": [row for row in ROWS for _ in range(2)],
    "t": [0, 0.2] * 3,
    **{name: [row[i] + shift for row in START for shift in (0, 0.1)] for i, name in enumerate("pq")},
}
# These use their layer only in part, or times zero, which is rightly a no-gradient warning.
WITH_SPARE_WEIGHTS = ("Columns", "SafeSquareRoot", "NormOfZeroVector")
# These jump or are fast, so one midpoint step is rightly a coarse-step warning.
NEED_ADAPTIVE_STEPS = ("MaskSetToANumber", "MaskAsFactor", "BranchOnCpuScalar", "OneHot")
pytestmark = pytest.mark.filterwarnings(
    "ignore:__array_wrap__", "ignore:Converting a tensor", "ignore:`torch.jit"
)


def checked(bench, module, name, *overrides):
    shutil.copy(FOLDER / f"{module}.py", bench.folder / f"users_{module}.py")
    file = bench.experiment("custom", {"_target_": f"users_{module}.{name}"}, DATA)
    return bench.check(file, *QUICK, *overrides)


@pytest.mark.parametrize("name", sampled(FAULTY, 5))
def test_node_check_finds_each_planted_fault_once_at_its_line(bench, name):
    field = FAULTY[name]
    outcome = checked(bench, "faulty_fields", name, f"device={field.device}", f"dtype={field.dtype}")
    # A fault such as a trip through NumPy really cuts the gradient too.
    found = [each for each in outcome.findings if not each.code.value.endswith("-gradient")]
    assert sorted((each.code.value, each.line) for each in found) == [mark[:2] for mark in MARKS[name]]
    assert all(each.file.endswith("faulty_fields.py") for each in found)
    names = {(each.code.value, each.line): each.tensor for each in found}
    assert all(tensor in (None, names[code, line]) for code, line, tensor in MARKS[name])
    assert outcome.status == any(each.severity == "error" for each in outcome.findings)


@pytest.mark.parametrize("name", sampled(VALID, 5))
def test_node_check_passes_each_valid_pattern(bench, name):
    number = list(VALID).index(name)
    solver = ("solver=bosh3", "solver.rtol=0.03") if name in NEED_ADAPTIVE_STEPS else ()
    outcome = checked(bench, "valid_fields", name, f"device={('cuda', 'mps')[number % 2]}", *solver)
    assert outcome.status == 0
    assert set(outcome.codes) == ({"no-gradient"} if name in WITH_SPARE_WEIGHTS else set())
