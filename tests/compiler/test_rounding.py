"""Operations that jump must jump where torch's do, to the last bit."""

import itertools

import pytest
import torch

from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.trace import trace
from tests.compiler.harness import function_of

DIVIDENDS = [0.0, 0.3, 0.5, 0.6, 0.7, 1.0, 1.5, 2.5, 6.0, 24.0, 1e-30, 1e-200, 1e15, 1e30]
DIVISORS = [0.0, 0.1, 0.2, 0.3, 0.5, 1.0, 3.0, 1e-30, 1e-200, float("inf")]
OPERATIONS = [
    lambda a, b: torch.div(a, b, rounding_mode="floor"),
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    lambda a, b: torch.div(a, 0.1, rounding_mode="floor"),
    lambda a, b: torch.div(a, -0.1, rounding_mode="trunc"),
    torch.floor_divide,
    lambda a, b: a // 0.1,
    lambda a, b: 1 // b,
    torch.remainder,
    lambda a, b: a % 0.1,
    lambda a, b: 1 % b,
    torch.fmod,
    lambda a, b: torch.fmod(a, 0.1),
    *(lambda a, b, f=f: f(a / b) for f in (torch.floor, torch.ceil, torch.round, torch.trunc, torch.sign)),
    lambda a, b: torch.floor(a / 0.1),
    lambda a, b: torch.round(a * 5),
    lambda a, b: (a.clamp(-99, 99).long() // -4 + a.clamp(-99, 99).long() % 7).to(a.dtype),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_divisions_and_roundings_equal_torchs_exactly(dtype):
    def call(t, y):
        return torch.stack([operation(y[:, 0].detach(), y[:, 1].detach()) for operation in OPERATIONS], 1)

    signed = ([sign * value for value in values for sign in (1, -1)] for values in (DIVIDENDS, DIVISORS))
    rows = torch.tensor(list(itertools.product(*signed)), dtype=dtype)
    (kernel,), wanted = build_kernels([trace(function_of(call, 2, dtype=dtype))]), call(None, rows)
    found, _ = kernel.evaluate_rows(rows.new_zeros(0), [rows[:, 0], rows], torch.zeros_like(wanted))
    # Where a quotient overflows, torch's own vector and scalar code disagree.
    usual = (rows[:, 0] / rows[:, 1]).isfinite() | (rows[:, 1] == 0)
    torch.testing.assert_close(found[usual], wanted[usual], rtol=0, atol=0, equal_nan=True)
    assert found[(rows == rows.new_tensor([1, 0.1])).all(1), 0] == 1.0 // 0.1 == 9
