import math

import pytest
import torch

from node_cli.diagnostic import DiagnosticError
from node_cli.ode.config import SolverConfig
from node_cli.ode.method import build_method


def test_stiff_with_adjoint_is_refused_with_the_advice_to_interpolate():
    with pytest.raises(DiagnosticError, match="sensitivity=interpolating"):
        build_method(SolverConfig("stiff"), "adjoint", torch.float64)


@pytest.mark.parametrize(
    ("key", "value"),
    [("rtol", -1), ("rtol", math.inf), ("atol", 0), ("step", 0), ("max_step", math.nan), ("max_steps", 0)],
)
def test_a_setting_out_of_range_is_refused_by_its_key(key, value):
    with pytest.raises(DiagnosticError) as caught:
        build_method(SolverConfig(**{key: value}), "backprop", torch.float64)
    assert caught.value.diagnostic.key == f"solver.{key}"


def test_default_tolerances_follow_the_dtype():
    methods = [build_method(SolverConfig(), "backprop", dtype) for dtype in (torch.float64, torch.float32)]
    assert [(method.rtol, method.atol) for method in methods] == [(1e-7, 1e-9), (1e-4, 1e-6)]
