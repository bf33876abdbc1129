"""Jacobians of a model function, one for each row. Rows are trajectories, so they are independent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from node_cli.ode.system import Point, Weights
from node_cli.tensors import is_out_of_memory
from node_cli.torch_compat import MissingTorchName, parameter_table


def gradients(total: Tensor, leaves: list[Tensor], retain: bool = False) -> list[Tensor]:
    """Like autograd.grad, with zeros for whatever the total does not depend on."""
    wanted = [leaf for leaf in leaves if leaf.requires_grad] if total.requires_grad else []
    found = torch.autograd.grad(total, wanted, allow_unused=True, retain_graph=retain) if wanted else ()
    known = {id(leaf): gradient for leaf, gradient in zip(wanted, found, strict=True)}
    return [torch.zeros_like(leaf) if (g := known.get(id(leaf))) is None else g for leaf in leaves]


def row_jacobians(output: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """For each leaf of shape (rows, k), the Jacobian (rows, outputs, k)."""
    columns = [gradients(output[:, j].sum(), leaves, retain=True) for j in range(output.shape[1])]
    return [torch.stack(parts, 1) for parts in zip(*columns, strict=True)]


def state_jacobian(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = y.detach().requires_grad_()
        return row_jacobians(function(leaf), [leaf])[0]


def weight_jacobian(module: nn.Module, point: Point, weights: Weights, outputs: int) -> Tensor:
    """Shape (rows, outputs, weights)."""
    point = Point(*(part.detach() for part in point))
    held = {id(tensor) for tensor in module.parameters() if tensor.requires_grad}
    if not held:
        return point.y.new_zeros((len(point.y), outputs, weights.size))
    try:
        found = _mapped(module, point, {id(w): w.detach() for w in weights.tensors if id(w) in held})
    except (RuntimeError, TypeError, ValueError, MissingTorchName) as error:
        if is_out_of_memory(error):
            raise
        # vmap refuses Python control flow and autograd.grad, so take the rows one at a time.
        return torch.stack([_one_row(module, _row(point, i), weights) for i in range(len(point.y))])
    blocks = [
        found[id(w)].reshape(len(point.y), outputs, w.numel())
        if id(w) in held
        else point.y.new_zeros((len(point.y), outputs, w.numel()))
        for w in weights.tensors
    ]
    return torch.cat(blocks, -1)


@contextmanager
def _substituted(module: nn.Module, values: dict[int, Tensor]) -> Iterator[None]:
    """Replace parameters, given by id, with other tensors for the block.

    torch.func.functional_call would fail to restore a submodule that is held under two names.
    """
    tables = [parameter_table(part) for part in module.modules()]
    places = [(table, name, old) for table in tables for name, old in table.items() if id(old) in values]
    try:
        for table, name, old in places:
            table[name] = values[id(old)]
        yield
    finally:
        for table, name, old in places:
            table[name] = old


def _mapped(module: nn.Module, point: Point, values: dict[int, Tensor]) -> dict[int, Tensor]:
    def one_row(values: dict[int, Tensor], row: Point) -> tuple[Tensor, Tensor]:
        alone = Point(*row[:3], *(part[None] for part in row[3:]))
        with _substituted(module, values):
            output = module(alone)[0]
        return output, output

    along = Point(*(0 if part.dim() else None for part in point))  # type: ignore[arg-type]
    with torch.enable_grad():
        found, output = torch.func.vmap(torch.func.jacrev(one_row, has_aux=True), (None, along))(
            values, point
        )
    if output.requires_grad:
        raise RuntimeError("the module reaches a weight by another way than its own attributes")
    return found  # type: ignore[no-any-return]


def _row(point: Point, i: int) -> Point:
    return Point(
        *(part[i] if part.dim() else part for part in point[:3]), *(part[i : i + 1] for part in point[3:])
    )


def _one_row(module: nn.Module, point: Point, weights: Weights) -> Tensor:
    with torch.enable_grad():
        output = module(point)[0]
        return torch.stack(
            [weights.flatten(gradients(value, weights.tensors, True), output) for value in output]
        )
