"""A static check of the devices and dtypes of a model's tensors: it runs none of the model's code."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from node_cli.checks.rehearsal import device_mismatch, unsupported_dtype
from node_cli.checks.stack import Place
from node_cli.checks.tensor_list import DeviceOf, dtype_name, its_device
from node_cli.checks.tensor_names import (
    Held,
    assignment_of,
    held_by_model,
    mentions,
    scopes_of,
)
from node_cli.diagnostic import Code, Diagnostic

# A tensor that is read only through these may have any device and dtype.
_CONVERSIONS = {"to", "type_as", "cuda", "item", "tolist", "numpy", "shape", "size", "numel", "ndim", "dtype"}
_CONVERTERS = {"as_tensor", "asarray", "new_tensor", "len", "float", "int", "register_buffer", "Parameter"}


def misplaced(
    module: nn.Module, device: torch.device | str, dtype: torch.dtype, device_of: DeviceOf = its_device
) -> list[Diagnostic]:
    """Findings for the tensors that `module.to(device, dtype)` did not convert.

    A plain attribute or global gets only a warning: the source may not show that it is moved before use.
    """
    findings: dict[tuple[object, str], Diagnostic] = {}
    for held in held_by_model(module):
        finding = _finding_for(held, torch.device(device).type, dtype, device_of(held.tensor).type)
        identity = (held.holder, _local_name(held))
        if finding and identity not in findings:
            place = assignment_of(held) or Place()
            located = replace(finding, file=place.file, line=place.line, created=str(place) or None)
            findings[identity] = replace(located, tensor=_local_name(held))
    return list(findings.values())


def unconfirmed(suspected: Sequence[Diagnostic], observed: Sequence[Diagnostic]) -> list[Diagnostic]:
    """The findings of `misplaced` that running the code did not also report."""
    known = {(finding.code, finding.tensor) for finding in observed}
    return [finding for finding in suspected if (finding.code, finding.tensor) not in known]


def _local_name(held: Held) -> str:
    """The name as the class that holds it writes it: `self.scale` for `self.block.scale`."""
    if isinstance(held.holder, str):
        return held.label
    return f"self.{held.variable}{held.label.removeprefix(held.root)}"


def _finding_for(held: Held, device: str, dtype: torch.dtype, actual: str) -> Diagnostic | None:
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
            return True  # A single element is 0-dim, so it may too.
        node = parent
    return False


def _picks_one(index: ast.expr, tensor: Tensor) -> bool:
    indices = index.elts if isinstance(index, ast.Tuple) else [index]
    return len(indices) == tensor.dim() and all(isinstance(part, ast.Constant) for part in indices)
