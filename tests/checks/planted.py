"""Loading the fields with planted faults, reading their marker comments, and taking a step with them."""

import importlib.util
import inspect
import re
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torchdiffeq

import node_cli
from node_cli.ode.site import calling
from node_cli.torch_compat import internals

FOLDER = Path(__file__).parent
OUR_FILE = str(Path(node_cli.__file__).parent / "engines" / "pretend.py")
MARK = re.compile(r"# (device-mismatch|unsupported-dtype|host-sync|non-finite)(?: (\S+))?$")
ROWS = ("a", "b", "c")
START = [[0.5, 1.5], [1.2, 0.4], [0.8, 0.9]]


def load(name):
    """A fresh copy of a module of fields, so that its globals are made under the current rehearsal."""
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_as(filename, source, **names):
    exec(compile(source, filename, "exec"), {"torch": torch, **names})


@cache
def has_mps_kernel(overload):
    """Each release of torch adds some."""
    table = internals.kernel_table.read_text("utf-8")
    return "MPS" in table.split(f"\n- func: {overload}(")[1].partition("\n\n")[0]


def fields_of(module):
    """Without those whose fault is a missing `kernel` that this torch has."""
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, module.Field) and value is not module.Field
        if not (hasattr(value, "kernel") and has_mps_kernel(value.kernel))
    }


def marks_of(field):
    """(code, line, tensor or None) for each mark in a field's class and in the helpers that it names."""
    module = vars(inspect.getmodule(field))
    helpers = [module.get(name) for name in field.forward.__code__.co_names]
    marks = []
    for part in [field, *(x for x in helpers if inspect.isfunction(x) or inspect.isclass(x))]:
        lines, first = inspect.getsourcelines(part)
        matches = ((number, MARK.search(line)) for number, line in enumerate(lines, first))
        marks += [(match[1], number, match[2]) for number, match in matches if match]
    return sorted(marks)


class Announced(torch.nn.Module):
    """Calls a field as the engines do."""

    def __init__(self, field):
        super().__init__()
        self.field = field

    def forward(self, t, y):
        with torch._C.DisableTorchFunction():  # As in an engine, reading the times must not count as a sync.
            times = np.full(len(y), t.tolist())
        with calling("field", times, ROWS[: len(y)]) as call:
            call.result = self.field(t, y)
        return call.result


def midpoint(field, y, times):
    for start, end in pairwise(times):
        step = end - start
        y = y + step * field(start + step / 2, y + step / 2 * field(start, y))
    return y


def odeint(field, y, times):
    return torchdiffeq.odeint(field, y, times, rtol=1e-2, atol=1e-2, options={"dtype": y.dtype})[-1]


def odeint_adjoint(field, y, times):
    return torchdiffeq.odeint_adjoint(field, y, times, method="midpoint")[-1]


def step(field_class, device, dtype=torch.float32, solve=midpoint):
    """The loss and the gradients of a solve from 0 to 0.2."""
    torch.manual_seed(0)
    field = Announced(field_class()).to(device, dtype)
    start = torch.tensor(START, device=device, dtype=dtype)
    loss = solve(field, start, torch.tensor([0, 0.1, 0.2], device=device, dtype=dtype)).square().mean()
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in field.parameters() if weight.grad is not None)]
