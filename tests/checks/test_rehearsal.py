import copy
import gc
import io
import subprocess
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from node_cli.checks.rehearsal.mps_support import missing_on_mps
from node_cli.checks.rehearsal.rehearse import Rehearsal
from node_cli.checks.stack import register_model
from node_cli.diagnostic import Code, DiagnosticError
from node_cli.ode import site
from tests.checks.planted import OUR_FILE, fields_of, has_mps_kernel, load, marks_of, run_as, step


@pytest.fixture
def cuda():
    """A rehearsal that must end with no finding."""
    with Rehearsal("cuda") as rehearsal:
        yield rehearsal
    assert rehearsal.findings == []


def in_field():
    return site.calling("field", np.array([0.25]), ["a"])


def there(*shape):
    return torch.rand(*shape, device="cuda")


MOVES = {
    "to a name": lambda x: x.to("cuda:0"),
    "to a device": lambda x: x.to(torch.device("cuda"), torch.float64, True, True),
    "to an index": lambda x: x.to(0),
    "to by keyword": lambda x: x.to(device="cuda", non_blocking=True),
    "to a tensor": lambda x: x.to(there(1)),
    "cuda": lambda x: x.cuda(),
    "type": lambda x: x.type("torch.cuda.FloatTensor"),
    "type_as": lambda x: x.type_as(there(1)),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
    "from an array": lambda x: torch.as_tensor(x.numpy(), device="cuda"),
    "from a list": lambda x: torch.tensor(x.tolist(), device="cuda"),
    "new_tensor": lambda x: there(1).new_tensor(x.numpy()),
    "copy_": lambda x: there(2).copy_(x),
    "like": lambda x: torch.zeros_like(x, device="cuda") + x.cuda(),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_move_copies_the_values_and_leaves_the_original_behind(cuda, move):
    original = torch.tensor([1.0, 2.0])
    moved = move(original)
    original.zero_()
    assert (moved.device, moved.is_cuda, moved.is_cpu) == (torch.device("cuda:0"), True, False)
    assert (original.device.type, original.is_cuda) == ("cpu", False)
    assert moved.cpu().device.type == "cpu"
    assert moved.tolist() == [1, 2]


def test_a_tensor_that_is_already_there_is_not_copied(cuda):
    x = there(2)
    assert x.to("cuda") is x and x.cuda() is x and torch.as_tensor(x) is x
    assert x.to("cuda", copy=True) is not x


def test_factories_follow_only_their_device_argument(cuda):
    end = there(())
    assert not torch.linspace(0, end, 3).is_cuda and not torch.full((2,), end).is_cuda
    assert not end.new_zeros(2, device="cpu").is_cuda and not torch.eye(2).is_cuda
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda and torch.arange(3).is_cuda


def test_a_gradient_returns_to_the_device_of_its_tensor(cuda):
    vector, scalar = torch.ones(2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    loss = ((2 * vector).cuda() * scalar).sum()
    assert not any(g.is_cuda for g in torch.autograd.grad(loss, [vector, scalar], retain_graph=True))
    loss.backward()
    assert not vector.grad.is_cuda and not scalar.grad.is_cuda
    assert vector.grad.tolist() == [6, 6] and scalar.grad.item() == 4


def test_a_gradient_that_is_handed_over_must_be_on_its_tensors_device():
    with Rehearsal("cuda") as rehearsal:
        x = there(2).requires_grad_()
        torch.autograd.grad(x.sin(), x, there(2))
        x.grad = there(2)
        assert rehearsal.findings == []
        torch.autograd.grad(x.sin(), x, torch.ones(2))
        x.grad = torch.ones(2)
    assert [found.operation for found in rehearsal.findings] == ["grad", "grad"]


def test_a_global_is_reported_by_every_rehearsal_that_meets_it():
    for _ in range(2):
        with Rehearsal("cuda") as rehearsal:
            there(2) * CONSTANT
        assert [found.tensor for found in rehearsal.findings] == ["CONSTANT"]


def test_modules_move_copy_and_load_state(cuda):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.plain = torch.ones(2)
    saved = copy.deepcopy(model.state_dict())
    twin = copy.deepcopy(model.to(device="cuda"))
    twin.load_state_dict(saved)
    assert all(value.is_cuda for value in twin.state_dict().values())
    assert not twin.plain.is_cuda and not any(value.is_cuda for value in saved.values())
    assert twin(there(3, 2)).is_cuda
    assert not twin.cpu()[0].weight.is_cuda and model[0].weight.is_cuda
    assert twin.to(there(1))[0].weight.is_cuda


def test_a_checkpoint_loads_where_it_is_sent_and_without_a_rehearsal():
    def loaded(**options):
        file.seek(0)
        return torch.load(file, weights_only=True, **options)["x"]

    file = io.BytesIO()
    with Rehearsal("cuda") as rehearsal:
        torch.save({"x": torch.ones(2, device="cuda")}, file)
        assert loaded(map_location="cuda").is_cuda and loaded(map_location={"cpu": "cuda:0"}).is_cuda
        assert not loaded(map_location=torch.device("cpu")).is_cuda
        assert (loaded() + there(2)).is_cuda
    assert rehearsal.findings == []
    assert loaded().tolist() == [1, 1]


def linear_algebra(device):
    matrix = (torch.eye(3) + 0.1).to(device).requires_grad_()
    right = torch.ones(3, 1, device=device)
    solutions = [
        torch.cholesky_solve(right, torch.linalg.cholesky_ex(matrix).L),
        torch.linalg.solve_ex(matrix, right).result,
        torch.linalg.lu_solve(*torch.linalg.lu_factor_ex(matrix)[:2], right),
    ]
    (slope,) = torch.autograd.grad(sum(solutions).square().sum(), matrix, create_graph=True)
    return [*solutions, slope, *torch.autograd.grad(slope.square().sum(), matrix)]


def scatters(device):
    values, index = torch.ones(2, device=device, requires_grad=True), torch.tensor([2, 0])
    zeros, moved = torch.zeros(3, device=device), index.to(device)
    results = [zeros.index_put((index,), values), zeros.index_put((moved,), values, accumulate=True)]
    results += [zeros.index_add(0, moved, values), zeros.index_copy(0, moved, values)]
    return [*results, *torch.autograd.grad(sum(results)[index].square().sum(), values)]


def transforms(device):
    model = nn.Linear(2, 2).to(device)
    rows, weights = torch.rand(3, 2).to(device), dict(model.named_parameters())

    def field(weights, row):
        shift = torch.tensor([1.0, 2.0]).to(row.device) + row.new_ones(2)
        return torch.func.functional_call(model, weights, (row * shift,)).tanh()

    value, vjp = torch.func.vjp(lambda row: field(weights, row), rows[0])
    return [
        value,
        *torch.func.vmap(vjp)(torch.eye(2, device=device)),
        *torch.func.vmap(torch.func.grad(lambda w, row: field(w, row).sum()), (None, 0))(
            weights, rows
        ).values(),
        torch.autograd.functional.jacobian(model, rows[0], vectorize=True),
    ]


class Scaled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * torch.tensor([2.0, 3.0]).to(x.device) * CONSTANT.to(x.device)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.tensor([2.0, 3.0]).to(gradient.device) * CONSTANT.to(gradient.device)


CONSTANT = torch.tensor([5.0, 7.0])


def custom_function_under_transforms(device):
    return [torch.func.vmap(torch.func.grad(lambda x: Scaled.apply(x).sum()))(torch.rand(3, 2).to(device))]


class Shifted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + CONSTANT.to(result.device) if func is torch.sin else result


def subclass(device):
    x = torch.rand(2).as_subclass(Shifted).to(device)
    return [nn.functional.softsign(torch.sin(x)).as_subclass(torch.Tensor)]


def checkpointed(device):
    x = torch.rand(2).to(device).requires_grad_()
    y = checkpoint(lambda x: (x * CONSTANT.to(x.device)).sin(), x, use_reentrant=False)
    return torch.autograd.grad(y.sum(), x)


def optimisers(device):
    model, rows = nn.Linear(2, 2).to(device), torch.rand(3, 2).to(device)

    def closure():
        model.zero_grad()
        loss = model(rows).square().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    for kind in (torch.optim.Adam, torch.optim.SGD, torch.optim.LBFGS):
        kind(model.parameters(), lr=0.1).step(closure)
    return list(model.parameters())


@pytest.mark.parametrize(
    "work",
    [
        linear_algebra,
        scatters,
        transforms,
        custom_function_under_transforms,
        subclass,
        checkpointed,
        optimisers,
    ],
)
def test_what_an_engine_does_stays_on_the_device_and_keeps_every_bit(work):
    torch.manual_seed(0)
    expected = work("cpu")
    torch.manual_seed(0)
    with Rehearsal("cuda") as rehearsal:
        results = work("cuda")
        assert all(result.is_cuda for result in results)
    assert rehearsal.findings == []
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_mismatch_under_vmap_and_grad_is_named():
    with Rehearsal("cuda") as rehearsal:
        torch.func.vmap(torch.func.grad(lambda row: (row * CONSTANT.clone()).sum()))(there(3, 2))
    assert [(found.code, found.tensor) for found in rehearsal.findings] == [
        (Code.DEVICE_MISMATCH, "CONSTANT")
    ]


@pytest.mark.parametrize("operation", [torch.index_add, torch.index_copy])
def test_only_indexing_takes_cpu_indices(operation):
    with Rehearsal("cuda") as rehearsal:
        index = torch.tensor([0])
        operation(there(2), 0, index, there(1))
    assert [found.tensor for found in rehearsal.findings] == ["index"]


def test_a_finding_says_where_the_tensor_was_made_and_when_it_was_used():
    def line_of(finding):
        file, _, line = finding.created.rpartition(":")
        return Path(file).read_text().splitlines()[int(line) - 1].strip()

    imported_before = load("faulty_fields")
    for module in (lambda: imported_before, lambda: load("faulty_fields")):
        with Rehearsal("cuda") as rehearsal:
            step(module().Global, "cuda")
            step(module().DerivedFromAttribute, "cuda")
        first, second = rehearsal.findings
        assert line_of(first).startswith("RATES =") and line_of(second).startswith("self.scale =")
        assert (first.operation, first.phase, first.t) == ("mul", "forward", 0.0)
        assert 'register_buffer("scale"' in second.fix


def test_every_fault_is_collected_in_one_pass():
    with Rehearsal("mps") as rehearsal:
        fields = load("faulty_fields")
        chosen = [fields.Global, fields.Item, fields.DoubleOnlyInBackward]
        chosen += [each for each in fields_of(fields).values() if hasattr(each, "kernel")][:1]

        class Chained(nn.Sequential):
            def forward(self, t, y):
                for field in self:
                    y = field(t, y)
                return y

        step(lambda: Chained(*(field() for field in chosen)), "mps")
    marks = sorted(mark[:2] for field in chosen for mark in marks_of(field))
    assert sorted((found.code.value, found.line) for found in rehearsal.findings) == marks
    assert rehearsal.findings[-1].phase == "backward"


def test_torchdiffeq_keeps_time_in_float64_unless_told_otherwise():
    with Rehearsal("mps") as rehearsal:
        torchdiffeq.odeint(lambda t, y: -y, torch.ones(2, device="mps"), torch.tensor([0, 0.1], device="mps"))
    assert [(found.code, found.file) for found in rehearsal.findings] == [(Code.UNSUPPORTED_DTYPE, __file__)]


def test_float64_may_be_converted_on_the_way_to_and_from_mps():
    with Rehearsal("mps") as rehearsal:
        x = torch.ones(2, dtype=torch.float64, requires_grad=True)
        x.to("mps", torch.float32).sin().cpu().double().sum().backward()
    assert rehearsal.findings == []


def test_the_table_of_mps_kernels_is_read_as_pytorch_documents_it():
    for overload in ("linalg_lstsq.out", "linalg_eig", "linalg_matrix_exp", "_linalg_svd.U", "geqrf"):
        assert (overload.partition(".")[0] in missing_on_mps()) != has_mps_kernel(overload)
    assert (
        not {"add", "add_", "mm", "tanh", "linalg_cholesky_ex", "_linalg_solve_ex", "linalg_lu_solve"}
        & missing_on_mps()
    )


def test_a_refused_matmul_is_an_error_and_a_promotion_is_a_warning():
    fields = load("faulty_fields")
    with Rehearsal("cpu") as rehearsal:
        step(fields.MatmulOfTwoDtypes, "cpu")
        step(fields.SilentPromotion, "cpu")
        torch.rand(2) * torch.rand(2, dtype=torch.float64)  # A promotion outside the model is not reported.
    assert [found.severity for found in rehearsal.findings] == ["error", "warning"]


def test_other_errors_are_raised_as_they_are(cuda):
    with pytest.raises(RuntimeError, match="size of tensor a"):
        there(2) + there(3).double()


@pytest.mark.parametrize(
    "wait", [float, bool, repr, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]]
)
def test_a_wait_outside_the_model_is_counted_and_not_reported(cuda, wait):
    wait(torch.ones(1))
    assert cuda.host_syncs == 0
    wait(there(1))
    assert cuda.host_syncs == 1


def test_a_wait_inside_the_model_is_a_warning_and_is_not_counted():
    with Rehearsal("cuda") as rehearsal, in_field():
        there(1).item()
    assert [(found.severity, found.t) for found in rehearsal.findings] == [("warning", 0.25)]
    assert rehearsal.host_syncs == 0


def test_our_own_fault_is_reported_at_our_line_or_at_the_equation():
    with Rehearsal("cuda") as rehearsal:
        run_as(OUR_FILE, "\ntorch.ones(2) + y", y=there(2))
        with site.at_key("model.equations.v"):
            run_as(OUR_FILE, "torch.ones(2) + y", y=there(2))
    places = [(found.file, found.line, found.key) for found in rehearsal.findings]
    assert places == [(OUR_FILE, 2, None), (None, None, "model.equations.v")]


def test_an_installed_model_is_the_users_once_it_is_registered(tmp_path):
    installed = str(tmp_path / "site-packages" / "their_model.py")
    module = types.ModuleType("their_model")
    module.__file__ = installed
    with Rehearsal("cuda") as rehearsal:
        run_as(installed, "torch.ones(2) + y", y=there(2))
        register_model(module)
        run_as(installed, "torch.ones(2) + y", y=there(2))
    assert [Path(found.file).name for found in rehearsal.findings] == ["planted.py", "their_model.py"]


def test_a_rehearsal_can_be_entered_again_and_leaves_nothing_behind():
    before = (torch.autograd._engine_run_backward, torch.serialization.location_tag, list(site.observers))
    rehearsal = Rehearsal("cuda")
    with rehearsal:
        x = there(2)
    assert not x.is_cuda and rehearsal.device_of(x).type == "cuda"
    with pytest.raises(KeyError), rehearsal:
        with rehearsal:
            x + torch.ones(2)
        assert x.is_cuda
        raise KeyError
    assert len(rehearsal.findings) == 1
    assert before == (torch.autograd._engine_run_backward, torch.serialization.location_tag, site.observers)
    assert not _get_current_function_mode_stack() and not _get_current_dispatch_mode_stack()


def test_a_rehearsal_keeps_no_tensor_alive():
    gc.disable()
    try:
        with Rehearsal("cuda"):
            faulty = torch.ones(2, requires_grad=True)
            with in_field():
                result = there(2) * faulty + faulty.cuda()
            result.sum().backward()
            storage = weakref.ref(result.untyped_storage())
            del result
            assert storage() is None
    finally:
        gc.enable()


def test_an_unknown_device_is_refused():
    with pytest.raises(DiagnosticError, match="Did you mean 'cuda'"):
        Rehearsal("cdua")


def test_the_checks_do_not_import_dynamo():
    script = """
import sys, torch
from node_cli.checks.rules.non_finite import NonFiniteWatch
from node_cli.checks.rehearsal.rehearse import Rehearsal
with Rehearsal("mps"), NonFiniteWatch():
    torch.nn.Linear(2, 2).to("mps")(torch.ones(2, device="mps")).sum().backward()
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
