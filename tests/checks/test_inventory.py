import linecache

import pytest
import torch
from torch import nn

from node_cli.checks.rehearsal.inventory import misplaced, unconfirmed
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.tensor_list import list_tensors
from node_cli.diagnostic import Code
from tests.checks.planted import load, step

OFFSET = torch.ones(2)
NOT_USED = torch.ones(2)


def shifted(y):
    return y + OFFSET


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 3, bias=False)
        self.register_buffer("mass", torch.ones(()))
        self.scale = torch.ones(2, dtype=torch.float64)
        self.tables = {"k": [torch.ones(4)]}
        self.layers = [nn.Linear(2, 2, bias=False)]
        self.tables["itself"] = self.tables

    def forward(self, t, y):
        return shifted(y)


def test_every_tensor_that_the_model_holds_is_listed_where_it_would_be():
    with Rehearsal("cuda") as rehearsal:
        model, data = nn.ModuleDict({"field": Everything()}).cuda(), {"data.t": torch.ones(5).cuda()}
    rows = list_tensors(model, data, rehearsal.device_of)
    assert [(row["name"], row["device"], row["dtype"], row["shape"], row["kind"]) for row in rows] == [
        ("field.mass", "cuda", "float32", [], "buffer"),
        ("field.net.weight", "cuda", "float32", [3, 2], "parameter"),
        ("field.scale", "cpu", "float64", [2], "attribute"),
        ("field.tables['k'][0]", "cpu", "float32", [4], "attribute"),
        ("field.layers[0].weight", "cpu", "float32", [2, 2], "unregistered"),
        ("OFFSET", "cpu", "float32", [2], "global"),
        ("data.t", "cuda", "float32", [5], "data"),
    ]


@pytest.mark.parametrize(
    ("name", "device", "code", "severity", "tensor"),
    [
        ("PlainAttribute", "cuda", Code.DEVICE_MISMATCH, "warning", "self.scale"),
        ("DerivedFromAttribute", "mps", Code.DEVICE_MISMATCH, "warning", "self.scale"),
        ("GlobalInHelper", "cuda", Code.DEVICE_MISMATCH, "warning", "RATES"),
        ("UnregisteredLayers", "cuda", Code.DEVICE_MISMATCH, "error", "self.layers"),
        ("UnregisteredLayers", "cpu", Code.NO_GRADIENT, "error", "self.layers"),
        ("UnregisteredParameters", "cpu", Code.NO_GRADIENT, "error", "self.gains"),
        ("SilentPromotion", "cpu", Code.UNSUPPORTED_DTYPE, "warning", "self.rates"),
    ],
)
def test_the_static_check_points_at_the_assignment(name, device, code, severity, tensor):
    with Rehearsal(device):
        model = nn.ModuleDict({"field": getattr(load("faulty_fields"), name)()}).to(device)
        (found,) = misplaced(model, device, torch.float32)
    assert (found.code, found.severity, found.tensor) == (code, severity, tensor)
    assert linecache.getline(found.file, found.line).strip().startswith(f"{tensor} = ")


def test_a_plain_attribute_is_no_fault_on_the_cpu():
    assert misplaced(load("faulty_fields").PlainAttribute(), "cpu", torch.float32) == []


def test_what_a_rehearsal_has_confirmed_is_not_said_twice():
    field = load("faulty_fields").PlainAttribute
    with Rehearsal("cuda") as rehearsal:
        suspected = misplaced(field().cuda(), "cuda", torch.float32)
        assert unconfirmed(suspected, rehearsal.findings) == suspected != []
        step(field, "cuda")
    assert unconfirmed(suspected, rehearsal.findings) == []
