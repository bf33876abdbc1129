"""Each private torch name behaves as its users assume, and no other module uses one."""

import ast
import io
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from node_cli import torch_compat
from node_cli.torch_compat import DispatchMode, MissingTorchName, internals

PACKAGE = Path(torch_compat.__file__).parent
aten = torch.ops.aten


class Operations(DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.callers = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        self.callers.append(sys._getframe(1).f_code.co_filename)
        return func(*args, **(kwargs or {}))


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        if func is internals.custom_function_call:
            with self:
                return torch_compat.dispatch_custom_function(args, kwargs or {})
        return func(*args, **(kwargs or {}))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.sin(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.fixture
def x():
    return torch.tensor(0.5, requires_grad=True)


def during_backward(result, probe):
    seen = []
    result.grad_fn.register_prehook(lambda _: seen.append(probe()))
    result.backward()
    return seen[0]


def functions_on_stack():
    frame, names = sys._getframe(), []
    while frame := frame.f_back:
        names.append(frame.f_code.co_name)
    return names


def test_a_dispatch_mode_sees_each_operation_with_no_frame_between_it_and_the_caller(x):
    with Operations() as mode:
        x.sin()
    assert isinstance(mode, internals.dispatch_mode)
    assert (mode.seen, mode.callers) == ([aten.sin.default], [__file__])


def test_emptying_the_table_of_gradient_hooks_removes_them(x):
    x.register_hook(torch.zeros_like)
    assert list(torch_compat.gradient_hook_table(x).values()) == [torch.zeros_like]
    torch_compat.gradient_hook_table(x).clear()
    assert torch.autograd.grad(2 * x, x)[0] == 2


def test_disable_dispatch_hides_operations_from_a_dispatch_mode(x):
    with Operations() as mode, internals.disable_dispatch():
        x.sin()
    assert mode.seen == []


def test_disable_torch_function_hides_calls_from_a_function_mode(x):
    with Calls() as mode, internals.disable_torch_function():
        x.sin()
    assert mode.seen == []


def test_torch_function_enabled_follows_that_guard():
    with internals.disable_torch_function():
        assert not internals.torch_function_enabled()
    assert internals.torch_function_enabled()


def test_disable_functorch_leaves_new_tensors_unwrapped(x):
    def function(y):
        wrapped = torch.ones(1)
        with internals.disable_functorch():
            plain = torch.ones(1)
        assert torch.func.debug_unwrap(wrapped) is not wrapped and torch.func.debug_unwrap(plain) is plain
        return y

    torch.func.grad(function)(x)


def test_the_function_mode_stack_lists_the_active_modes():
    with Calls() as mode:
        assert internals.function_mode_stack() == [mode]
    assert internals.function_mode_stack() == []


def test_the_graph_task_id_is_minus_one_outside_a_backward_pass(x):
    assert internals.graph_task_id() == -1 != during_backward(x.sin(), internals.graph_task_id)


@pytest.mark.parametrize("keep", [False, True])
def test_a_backward_pass_says_whether_it_keeps_its_graph(x, keep):
    seen = []
    x.register_hook(lambda _: seen.append(internals.graph_is_kept()))
    x.sum().backward(retain_graph=keep)
    assert seen == [keep]


def test_transforms_and_forward_mode_are_noticed_only_inside_them(x):
    seen = []
    torch.vmap(lambda row: seen.append(internals.transforms_active()) or row)(x[None])
    with torch.autograd.forward_ad.dual_level():
        assert internals.dual_level() == 0
    assert seen == [True] and not internals.transforms_active() and internals.dual_level() == -1


def test_the_current_node_is_the_one_being_differentiated(x):
    result = x.sin()
    assert internals.current_node() is None
    assert during_backward(result, internals.current_node) is result.grad_fn


def test_the_newest_node_has_the_sequence_number_before_the_next(x):
    assert internals.sequence_number_of(x.sin().grad_fn) == internals.next_sequence_number() - 1


def test_every_way_to_differentiate_is_intercepted_until_the_block_ends(x):
    roots = []

    def wrapper(run, outputs, *args, **kwargs):
        roots.append(len(outputs))
        return run(outputs, *args, **kwargs)

    with internals.intercept_backward(wrapper):
        x.sin().backward()
        torch.autograd.grad(x.sin(), x)
        torch.func.grad(torch.sin)(x)
    x.sin().backward()
    assert roots == [1, 1, 1]


def test_the_backward_entry_is_on_the_stack_of_a_backward_pass(x):
    assert torch_compat.BACKWARD_ENTRY in during_backward(x.sin(), functions_on_stack)


def test_a_checkpoint_reads_the_device_in_its_metadata_reader(x):
    readers = set()

    class DeviceReads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func == torch.Tensor.device.__get__:
                readers.add(sys._getframe(1).f_code.co_name)
            return func(*args, **(kwargs or {}))

    def watched(run, *args, **kwargs):
        with DeviceReads():
            return run(*args, **kwargs)

    with internals.intercept_backward(watched):
        checkpoint(torch.sin, x, use_reentrant=False).backward()
    assert torch_compat.CHECKPOINT_METADATA_READER in readers


def test_a_zero_tensor_is_told_from_a_tensor_of_zeros():
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not internals.is_zero_tensor(torch.zeros(2))


def test_a_schema_has_the_name_and_says_what_is_written():
    schema = internals.schema_of(aten.add_.Tensor)
    assert schema.name == "aten::add_" and schema.is_mutable and schema.arguments[0].alias_info.is_write
    assert not internals.schema_of(aten.add.Tensor).is_mutable


def test_a_direct_call_computes_what_its_overload_does(x):
    call = torch_compat.direct_call(aten.sin.default)
    assert call is not aten.sin.default and call(x) == x.sin()


def test_a_function_mode_can_see_inside_a_custom_function_under_torch_func(x):
    with Calls() as mode:
        slope = torch.func.grad(Sine.apply)(x)
    assert slope == x.cos() and internals.custom_function_call in mode.seen and torch.sin in mode.seen


def test_the_kernel_table_lists_operations_and_their_backends():
    table = internals.kernel_table.read_text("utf-8")
    assert "\n- func: sin(" in table and re.search(r"^    [\w, ]*MPS[\w, ]*:", table, re.MULTILINE)


def test_parse_to_gives_device_dtype_non_blocking_and_memory_format():
    assert internals.parse_to("cuda:1", torch.float64) == (torch.device("cuda:1"), torch.float64, False, None)


def test_loading_asks_the_intercepted_function_where_each_storage_goes(x):
    file, asked = io.BytesIO(), []
    torch.save(x, file)
    file.seek(0)

    def wrapper(original, map_location):
        return lambda storage, saved_on: asked.append((map_location, saved_on)) or storage

    with internals.intercept_restore_location(wrapper):
        assert torch.load(file, map_location="cuda") == x
    assert asked == [("cuda", "cpu")]


def test_a_node_names_its_function_class(x):
    assert torch_compat.function_class(Sine.apply(x).grad_fn) is Sine
    assert torch_compat.function_class(x.sin().grad_fn) is None


def test_a_saved_operand_is_read_unless_a_hook_holds_it(x):
    assert torch_compat.saved_operand(x.sin().grad_fn, "self") == x
    assert torch_compat.saved_operand(x.sin().grad_fn, "other") is None
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
        assert torch_compat.saved_operand(x.sin().grad_fn, "self") is None


def test_a_plain_tensor_in_the_parameter_table_replaces_the_parameter():
    layer = nn.Linear(1, 1, bias=False)
    torch_compat.parameter_table(layer)["weight"] = torch.tensor([[3.0]])
    assert layer(torch.ones(1)) == 3


def test_a_missing_name_raises_only_when_it_is_used(monkeypatch):
    monkeypatch.delattr(torch._C, "_DisableFuncTorch")
    fresh = type(internals)()
    assert fresh.graph_task_id() == -1
    with pytest.raises(MissingTorchName, match=r"has no torch\._C\._DisableFuncTorch$"):
        fresh.disable_functorch()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def torch_attributes():
    """The private attributes of the torch objects that node-train handles."""
    x = torch.ones(1, requires_grad=True)
    objects = [x, x.untyped_storage(), (x**x).grad_fn, Sine.apply(x).grad_fn, aten.sin.default, nn.Module()]
    names = {name for each in objects for name in dir(each) if is_private(name)}
    return names | {"_forward_cls", torch_compat.BACKWARD_ENTRY, torch_compat.CHECKPOINT_METADATA_READER}


def private_uses(source):
    """Private parts of a path from `torch`, and torch's private attributes as attributes or as strings."""
    tree, attributes = ast.parse(source), torch_attributes()
    nodes = list(ast.walk(tree))
    attributes -= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    attributes -= {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    roots, paths = {"torch"}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported = [alias for alias in node.names if (prefix + alias.name).split(".")[0] == "torch"]
            paths += [prefix + alias.name for alias in imported]
            roots |= {alias.asname or alias.name for alias in imported}
    paths += [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    parts = (path.split(".") for path in paths if re.fullmatch(r"[\w.]+", path))
    found = {part for first, *rest in parts if first in roots for part in rest if is_private(part)}
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    named |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    return found | (named & attributes)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_leaves",
        "from torch.overrides import _get_current_function_mode_stack",
        "torch._C.DisableTorchFunction()",
        "from torch import nn\nnn.functional._threshold",
        "func._schema",
        "self._modules['layers']",
        "getattr(node, '_saved_self')",
    ],
)
def test_the_scan_sees_each_way_to_use_a_private_name(source):
    assert private_uses(source)


@pytest.mark.parametrize(
    "part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")})
)
def test_no_other_module_uses_a_private_torch_name(part):
    files = [PACKAGE / part] if part.endswith(".py") else (PACKAGE / part).rglob("*.py")
    uses = {file.name: private_uses(file.read_text()) for file in files if file.name != "torch_compat.py"}
    assert {name: found for name, found in uses.items() if found} == {}
