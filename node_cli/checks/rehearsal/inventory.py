"""The tensors that a model holds, and a check of where they are that runs none of its code."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from node_cli.checks.rehearsal import device_mismatch, unsupported_dtype
from node_cli.checks.rehearsal.diagnostic_log import dtype_name
from node_cli.checks.stack import Place
from node_cli.checks.tensor_names import (
    Held,
    assignment_of,
    global_names,
    held_by_globals,
    held_by_module,
    mentions,
    scopes_of,
    source_file,
)
from node_cli.diagnostic import Code, Diagnostic

DeviceOf = Callable[[Tensor], torch.device]

_its_device: DeviceOf = attrgetter("device")
# After one of these, it no longer matters where the tensor was or what its dtype was.
_CONVERSIONS = {"to", "type_as", "cuda", "item", "tolist", "numpy", "shape", "size", "numel", "ndim", "dtype"}
_CONVERTERS = {"as_tensor", "asarray", "new_tensor", "len", "float", "int", "register_buffer", "Parameter"}


def list_tensors(
    module: nn.Module, extra: Mapping[str, Tensor], device_of: DeviceOf = _its_device
) -> list[dict[str, Any]]:
    """A row for each tensor of the model, of the globals that it uses, and of `extra`."""
    rows = [(held.name.removeprefix("self."), held.tensor, str(held.kind)) for held in _holdings(module)]
    rows += [(name, tensor, "data") for name, tensor in extra.items()]
    return [
        {
            "name": name,
            "device": device_of(tensor).type,
            "dtype": dtype_name(tensor),
            "shape": list(tensor.shape),
            "kind": kind,
        }
        for name, tensor, kind in rows
    ]


def misplaced(
    module: nn.Module, device: torch.device | str, dtype: torch.dtype, device_of: DeviceOf = _its_device
) -> list[Diagnostic]:
    """What `module.to(device, dtype)` has left behind.

    A plain tensor earns only a warning: the source does not always show whether it is moved before use.
    """
    findings: dict[tuple[object, str], Diagnostic] = {}
    for held in _holdings(module):
        finding = _judge(held, torch.device(device).type, dtype, device_of(held.tensor).type)
        identity = (held.holder, _local_name(held))
        if finding and identity not in findings:
            place = assignment_of(held) or Place()
            located = replace(finding, file=place.file, line=place.line, created=str(place) or None)
            findings[identity] = replace(located, tensor=_local_name(held))
    return list(findings.values())


def unconfirmed(suspected: Sequence[Diagnostic], observed: Sequence[Diagnostic]) -> list[Diagnostic]:
    """The findings of `misplaced` that a run of the code has not reported as well."""
    known = {(finding.code, finding.tensor) for finding in observed}
    return [finding for finding in suspected if (finding.code, finding.tensor) not in known]


def _local_name(held: Held) -> str:
    """The name inside the class that holds it, wherever that is in the model."""
    if isinstance(held.holder, str):
        return held.label
    return f"self.{held.variable}{held.label.removeprefix(held.root)}"


def _judge(held: Held, device: str, dtype: torch.dtype, actual: str) -> Diagnostic | None:
    tensor, name = held.tensor, _local_name(held)
    registered = held.kind in ("parameter", "buffer")
    fix = device_mismatch.fix_for(held._replace(root=name) if held.kind == "unregistered" else held)
    if held.kind == "unregistered" and tensor.requires_grad:
        message = f"{name} is not registered with the model, so it will never train"
        if actual == device:
            return Diagnostic(Code.NO_GRADIENT, message, fix)
        return Diagnostic(Code.DEVICE_MISMATCH, f"{message}, and it stays on {actual}", fix)
    if tensor.dim() == 0 and actual == "cpu":
        return None
    if actual != device and (registered or _used_as_it_is(held)):
        message = f"{name} is on {actual}, but the model runs on {device}"
        return Diagnostic(Code.DEVICE_MISMATCH, message, fix, "error" if registered else "warning")
    if _has_other_dtype(tensor, dtype) and (registered or _used_as_it_is(held)):
        message = f"{name} is {dtype_name(tensor)}, but the model runs in {str(dtype).removeprefix('torch.')}"
        return Diagnostic(Code.UNSUPPORTED_DTYPE, message, unsupported_dtype.fix_for(held), "warning")
    return None


def _has_other_dtype(tensor: Tensor, dtype: torch.dtype) -> bool:
    differs = tensor.is_floating_point() and tensor.dtype != dtype
    return differs and not unsupported_dtype.widens_exactly(tensor, dtype)


def _used_as_it_is(held: Held) -> bool:
    """Whether some function other than `__init__` computes with the tensor without converting it."""
    for _, scope in scopes_of(held):
        for function in ast.walk(scope):
            if isinstance(function, ast.FunctionDef) and function.name != "__init__":
                parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
                reads = (node for node in mentions(held, function) if isinstance(node.ctx, ast.Load))
                if not all(_is_converted(node, parents, held.tensor) for node in reads):
                    return True
    return False


def _is_converted(node: ast.AST, parents: Mapping[ast.AST, ast.AST], tensor: Tensor) -> bool:
    while isinstance(parent := parents.get(node), ast.expr):
        if isinstance(parent, ast.Attribute) and parent.attr in _CONVERSIONS:
            return True
        if isinstance(parent, ast.Call) and ast.unparse(parent.func).rpartition(".")[2] in _CONVERTERS:
            return True
        if isinstance(parent, ast.Subscript) and node is parent.slice:
            return True  # An index may stay on the CPU.
        if isinstance(parent, ast.Subscript) and _picks_one(parent.slice, tensor):
            return True  # So may one element.
        node = parent
    return False


def _picks_one(index: ast.expr, tensor: Tensor) -> bool:
    indices = index.elts if isinstance(index, ast.Tuple) else [index]
    return len(indices) == tensor.dim() and all(isinstance(part, ast.Constant) for part in indices)


def _holdings(module: nn.Module) -> Iterator[Held]:
    seen = set()
    for held in held_by_module(module):
        seen.add(id(held.tensor))
        yield held
    for function in _users_functions(module):
        for held in held_by_globals(function.__code__, function.__globals__):
            if id(held.tensor) not in seen:
                seen.add(id(held.tensor))
                yield held


def _users_functions(module: nn.Module) -> list[FunctionType]:
    """Each `forward` of the user's, and the methods and functions of theirs that it names, in turn."""
    found: list[FunctionType] = []
    for kind in dict.fromkeys(type(part) for part in module.modules()):
        waiting: list[Any] = [kind.forward]
        while waiting:
            function = inspect.unwrap(waiting.pop())
            if isinstance(function, FunctionType) and function not in found and source_file(function):
                found.append(function)
                for name in global_names(function.__code__):
                    named = (function.__globals__.get(name), getattr(kind, name, None))
                    waiting += filter(inspect.isfunction, named)
    return found
