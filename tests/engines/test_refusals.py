"""What the native engine cannot take, it names, with the line."""

import inspect
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from node_cli.compiler import toolchain
from node_cli.diagnostic import DiagnosticError
from tests.engines.custom_rig import Field, custom


def unknown_operation(self, t, y):
    y = self.k * y
    return torch.special.bessel_j0(y)  # here


def branch_on_the_state(self, t, y):
    if y.sum() > 0:  # here
        return -y
    return y


def time_as_a_number(self, t, y):
    now = t.item()  # here
    return y * now


def moving_mask(self, t, y):
    y[y < 0] = y[y < 0] * 2  # here
    return y


def dropout(self, t, y):
    y = F.dropout(y, 0.5)  # here
    return -y


def python_randomness(self, t, y):
    y = -self.k * y
    return y + random.random()  # here


def changed_buffer(self, t, y):
    self.total += 1  # here
    return -y


def changed_attribute(self, t, y):
    self.calls += 1
    y = -self.k * y
    return y * (1 + 1e-3 * self.calls)  # here


def remembered_tensor(self, t, y):
    self.total = self.total + 1  # here
    return -y * self.total


def coupled_rows(self, t, y):
    y = self.k * y
    centre = y.mean(0)  # here
    return centre - y


def numpy_round_trip(self, t, y):
    values = np.sin(y.detach().numpy())  # here
    return torch.from_numpy(values)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (unknown_operation, "special_bessel_j0"),
        (branch_on_the_state, "depends on a tensor's value"),
        (time_as_a_number, "depends on a tensor's value"),
        (moving_mask, "mask"),
        (dropout, "random numbers"),
        (python_randomness, "another result each time"),
        (changed_buffer, "outlives the call"),
        (changed_attribute, "another result each time"),
        (remembered_tensor, "another result each time"),
        (coupled_rows, "rows depend on each other"),
        (numpy_round_trip, "out of torch"),
    ],
)
def test_refused_names_its_cause_and_line(function, reason):
    rig = custom(Field(function, calls=0, total=torch.zeros((), dtype=torch.float64)))
    (finding,) = rig.refusals("native")
    lines, first = inspect.getsourcelines(function)
    assert finding.code == "engine-fallback" and reason in finding.message
    assert (finding.file, finding.line) == (
        __file__,
        first + ["# here" in line for line in lines].index(True),
    )
    assert torch.equal(rig.model.module.k.detach(), rig.weights[0]) and not rig.refusals("torch")


def plain():
    return custom(Field(lambda self, t, y: -self.k * y))


def test_a_counter_of_calls_that_changes_no_result_is_no_objection():
    def counted(self, t, y):
        self.calls += 1
        return -self.k * y

    assert custom(Field(counted, calls=0)).refusals("native") == []


def test_binding_a_model_that_cannot_be_compiled_raises_its_finding():
    with pytest.raises(DiagnosticError, match="random numbers"):
        custom(Field(dropout)).solver("native")


@pytest.mark.parametrize(
    ("method", "reason"), [({"sensitivity": "adjoint"}, "sensitivity=adjoint"), ({"name": "tsit"}, "tsit5")]
)
def test_a_method_that_it_lacks_is_refused(method, reason):
    assert reason in str(plain().refusals("native", **method)[0])


def test_no_compiler_is_refused(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    (finding,) = plain().refusals("native")
    assert finding.message == "there is no C compiler" and "zig" in finding.fix


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("no-such-cc", "not found"),
        ("false", "failed"),
        ("true", "failed"),
        ("cc --nonsense", "nonsense"),
        ("'cc", "cannot be read"),
    ],
)
def test_a_broken_cc_is_refused_each_time(monkeypatch, command, reason):
    monkeypatch.setenv("CC", command)
    rig = plain()
    assert all(reason in rig.refusals("native")[0].message for _ in range(2))


def test_a_cache_entry_is_used_again_and_a_damaged_one_is_rebuilt(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = "int answer(void) { return 42; }"
    assert toolchain.build(source, 64).answer() == 42
    (entry,) = (tmp_path / "node-train" / "compiled").iterdir()
    whole, inode = entry.read_bytes(), entry.stat().st_ino
    assert toolchain.build(source, 64).answer() == 42 and entry.stat().st_ino == inode
    for damaged in (b"", whole[: len(whole) // 2], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.unlink()  # This process has the old file mapped.
        entry.write_bytes(damaged)
        toolchain.build(source, 64)
        load = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).answer())"
        assert entry.read_bytes() != damaged
        assert subprocess.run([sys.executable, "-c", load, os.fspath(entry)]).returncode == 42
