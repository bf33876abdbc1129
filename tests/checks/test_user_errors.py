import linecache
import runpy

import hydra.utils
import pytest
import torch
import torchdiffeq

from node_cli.checks.rules.user_errors import explain
from node_cli.diagnostic import Code, bad_data
from tests.checks.planted import OUR_FILE, run_as


def explained(function, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        function(*args, **kwargs)
    return explain(caught.value)


def source(finding):
    return linecache.getline(finding.file, finding.line).strip()


def test_an_exception_is_shown_at_the_users_line_between_solver_and_torch():
    def field(t, y):
        return torch.nn.Linear(3, 2)(y)

    found = explained(torchdiffeq.odeint, field, torch.ones(1, 2), torch.tensor([0.0, 1.0]))
    assert (found.code, source(found)) == (Code.USER_EXCEPTION, "return torch.nn.Linear(3, 2)(y)")
    assert found.message.startswith("RuntimeError: mat1 and mat2 shapes")


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (lambda: torch.eye(2) @ torch.eye(2).double(), Code.UNSUPPORTED_DTYPE),
        (lambda: torch.nn.Linear(2, 2)(torch.eye(2).double()), Code.UNSUPPORTED_DTYPE),
        (lambda: torch.ones(2).dot(torch.ones(2).double()), Code.UNSUPPORTED_DTYPE),
        (lambda: torch.ones(2, device="meta") + torch.ones(2), Code.DEVICE_MISMATCH),
        (lambda: torch.ones(2, device="meta").numpy(), Code.DEVICE_MISMATCH),
        (lambda: {}["same device"], Code.USER_EXCEPTION),
    ],
)
def test_torchs_own_device_and_dtype_errors_get_their_codes(fault, code):
    assert explained(fault).code == code


def test_a_syntax_error_is_shown_in_the_file_that_has_it(tmp_path):
    file = tmp_path / "field.py"
    file.write_text("import torch\ndef forward(:\n")
    found = explained(runpy.run_path, str(file))
    assert (found.code, found.file, found.line) == (Code.USER_EXCEPTION, str(file), 2)


def test_hydras_wrapper_is_seen_through(tmp_path, monkeypatch):
    (tmp_path / "wrapped_field.py").write_text("def build():\n    return 1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = {"_target_": "wrapped_field.build"}
    found = explained(run_as, OUR_FILE, "build(config)", build=hydra.utils.instantiate, config=config)
    assert (found.message, source(found)) == ("ZeroDivisionError: division by zero", "return 1 / 0")


def test_with_no_frame_of_the_users_the_fault_is_ours():
    found = explained(run_as, OUR_FILE, "\ntorch.ones(2) + torch.ones(3)")
    assert (found.code, found.file, found.line) == (Code.INTERNAL_ERROR, OUR_FILE, 2)


def test_a_diagnostic_passes_through():
    error = bad_data("no rows")
    assert explain(error) is error.diagnostic
