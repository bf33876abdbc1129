"""Every private torch name that node-train uses. Any torch release may rename one.

Nothing is looked up at import, so a missing name affects only the code that needs it. The names of ATen
operations, such as `_to_copy`, are not here: they are only keys of tables, and are never looked up in torch.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

Value = TypeVar("Value")
Function = Callable[..., Any]
Guard = Callable[[], AbstractContextManager[Any]]
Interceptor = Callable[[Function], AbstractContextManager[None]]

# Functions that are recognised on the Python stack by name.
BACKWARD_ENTRY = "_engine_run_backward"  # Every backward(), autograd.grad and torch.func gradient calls it.
CHECKPOINT_METADATA_READER = "_default_meta_extractor"  # torch.utils.checkpoint reads `.device` in it.


class MissingTorchName(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"this version of PyTorch has no {name}")
        self.name = name


@contextmanager
def replacing(holder: object, name: str, wrapper: Function) -> Iterator[None]:
    """Route a library's function through `wrapper`, which gets the original as its first argument."""
    original = getattr(holder, name)
    setattr(holder, name, partial(wrapper, original))
    try:
        yield
    finally:
        setattr(holder, name, original)


def _interceptor(path: str) -> Interceptor:
    pkgutil.resolve_name(path)
    module, _, name = path.partition(":")
    return partial(replacing, pkgutil.resolve_name(module), name)


def _accessor(make: Callable[[str], Any], path: str) -> Any:
    """For an attribute of instances. `path` leads to it on one example, to show that it exists."""
    pkgutil.resolve_name(path)
    return make(path.rpartition(".")[2])


def _variable(path: str) -> Callable[[], Any]:
    pkgutil.resolve_name(path)
    module, _, name = path.partition(":")
    return partial(getattr, pkgutil.resolve_name(module), name)


def _packaged_file(path: str) -> Traversable:
    package, _, name = path.partition("/")
    if not (file := files(package).joinpath(name)).is_file():
        raise FileNotFoundError(path)
    return file


class _Lazy(Generic[Value]):
    """Looked up on first use. It is then a plain instance attribute, so it adds no call and no frame."""

    def __init__(self, path: str, load: Callable[[str], Any] = pkgutil.resolve_name) -> None:
        self.path, self.load = path, load

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Value:
        try:
            value: Value = self.load(self.path)
        except (ImportError, AttributeError, FileNotFoundError) as error:
            raise MissingTorchName(self.path.replace(":", ".")) from error
        setattr(instance, self.name, value)
        return value


class _Internals:
    # Modes, and the guards that switch them off.
    dispatch_mode = _Lazy[type]("torch.utils._python_dispatch:TorchDispatchMode")
    disable_dispatch = _Lazy[Guard]("torch._C:_DisableTorchDispatch")
    disable_torch_function = _Lazy[Guard]("torch._C:DisableTorchFunction")
    disable_functorch = _Lazy[Guard]("torch._C:_DisableFuncTorch")
    torch_function_enabled = _Lazy[Callable[[], bool]]("torch._C:_is_torch_function_enabled")
    function_mode_stack = _Lazy[Callable[[], list[Any]]]("torch.overrides:_get_current_function_mode_stack")

    # Autograd. Outside a backward pass, the graph task's id is -1 and the node is None.
    graph_task_id = _Lazy[Callable[[], int]]("torch._C:_current_graph_task_id")
    current_node = _Lazy[Callable[[], Any]]("torch._C:_current_autograd_node")
    graph_is_kept = _Lazy[Callable[[], bool]]("torch._C:_autograd._get_current_graph_task_keep_graph")
    next_sequence_number = _Lazy[Callable[[], int]]("torch._C:_autograd._get_sequence_nr")
    sequence_number_of = _Lazy[Callable[[Any], int]](
        "torch.autograd.graph:Node._sequence_nr", partial(_accessor, methodcaller)
    )
    intercept_backward = _Lazy[Interceptor](f"torch.autograd:{BACKWARD_ENTRY}", _interceptor)
    is_zero_tensor = _Lazy[Callable[["Tensor"], bool]]("torch:Tensor._is_zerotensor")

    # Whether one of torch.func's transforms is running; and forward-mode AD's level, which is -1 outside it.
    transforms_active = _Lazy[Callable[[], bool]]("torch._C:_are_functorch_transforms_active")
    dual_level = _Lazy[Callable[[], int]]("torch.autograd.forward_ad:_current_level", _variable)

    # The dispatcher.
    schema_of = _Lazy[Function]("torch:ops.aten.add.Tensor._schema", partial(_accessor, attrgetter))
    custom_function_call = _Lazy[Any]("torch._functorch.autograd_function:custom_function_call")
    compute_keyset = _Lazy[Function]("torch._ops:_compute_keyset")
    kernel_table = _Lazy[Traversable]("torchgen/packaged/ATen/native/native_functions.yaml", _packaged_file)

    # Devices: the arguments of `.to`, and where `torch.load` puts a storage.
    parse_to = _Lazy[Function]("torch._C:_nn._parse_to")
    intercept_restore_location = _Lazy[Interceptor]("torch.serialization:_get_restore_location", _interceptor)


internals = _Internals()


def require(names: Iterable[str]) -> None:
    """Look up these attributes of `internals` now, so that none raises MissingTorchName midway."""
    for name in names:
        getattr(internals, name)


class DispatchMode:
    """Subclass this in place of TorchDispatchMode, which becomes a base class at the first instantiation."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        mode: type = cls
        instance: Self = object.__new__(_with_torch_base(mode))
        return instance

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default wraps the handler in a guard against torch.compile, which is slow to import and run."""
        return False

    if TYPE_CHECKING:

        def __enter__(self) -> Self: ...

        def __exit__(self, *exception: Any) -> None: ...


@cache
def _with_torch_base(mode: type) -> type:
    return type(mode.__name__, (mode, internals.dispatch_mode), {})


def direct_call(overload: Function) -> Function:
    """The C++ function of an ATen overload, which saves a Python call; or else the overload itself."""
    return getattr(overload, "_op", overload)


def dispatch_custom_function(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `custom_function_call` without passing through the function modes again."""
    call = internals.custom_function_call
    keys = internals.compute_keyset(args, kwargs, call.non_fallthrough_keys)
    return call.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)


def function_class(node: Any) -> Any:
    """The autograd.Function subclass that made this node, or None."""
    return getattr(node, "_forward_cls", None)


def saved_operand(node: Any, name: str) -> Any:
    """What an autograd node saved under this name, or None.

    A tensor behind an unpack hook is not read, because a checkpoint gives each tensor out only once.
    """
    with suppress(AttributeError, RuntimeError):
        if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is None:
            return getattr(node, f"_saved_{name}")
    return None


def gradient_hook_table(tensor: Tensor) -> dict[int, Function]:
    """The hooks that `register_hook` put on a leaf, in their order. Emptying the table removes them."""
    return getattr(tensor, "_backward_hooks", None) or {}


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Unlike `setattr`, it accepts a tensor that is no Parameter."""
    try:
        return module._parameters
    except AttributeError as error:
        raise MissingTorchName("torch.nn.Module._parameters") from error
