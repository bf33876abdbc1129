"""A function in the user's Python as a module of a Point, with what it returns checked."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.expressions.shapes import Shape
from node_cli.models.layout import Layout
from node_cli.models.user_call import ScalarTimeCall
from node_cli.ode.system import Point

Extra = Callable[[Point], list[Tensor]]
_COLUMNS = "y has a row for each trajectory and a column for each state: use y[:, i]."
_OWN_VALUES = (
    "Rows come in any order and number. To train a start for each trajectory, leave it out of `initial`."
)


def fault_in(function: Any, message: str, fix: str) -> DiagnosticError:
    """At the line that defines the function."""
    code = getattr(inspect.unwrap(called(function)), "__code__", None)
    file, line = (code.co_filename, code.co_firstlineno) if code else (None, None)
    key = None if code else "model"
    return DiagnosticError(Diagnostic(Code.USER_EXCEPTION, message, fix, file=file, line=line, key=key))


def called(function: Any) -> Any:
    return function.forward if isinstance(function, nn.Module) else function


def accepts(function: Any, count: int) -> bool:
    try:
        inspect.signature(called(function)).bind(*range(count))
    except TypeError:
        return False
    return True


def what_it_is(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def drivers_for(function: Any, name: str, layout: Layout) -> Extra:
    """`u` comes after t and y, if the data has any and the function takes it."""
    has_drivers = bool(layout.inputs or layout.covariates)
    if has_drivers and accepts(function, 3):
        return lambda point: [torch.stack(layout.drivers(point), 1)]
    if accepts(function, 2):
        return lambda point: []
    fix = f"Write {name}(self, t, y). Where the data has inputs or covariates, `u` may follow."
    raise fault_in(function, f"`{name}` takes the wrong arguments.", fix)


class UserFunction(nn.Module):
    """Calls function(t, y, *extra), which must return the shape of y."""

    def __init__(self, owner: nn.Module, function: Any, extra: Extra) -> None:
        super().__init__()
        self.owner, self.extra = owner, extra
        self.call = ScalarTimeCall(partial(self.checked, function))
        self.user_function = called(function)

    def forward(self, point: Point) -> Tensor:
        return self.call(point.t, point.y, *self.extra(point))

    def checked(self, function: Any, t: Tensor, y: Tensor, *extra: Tensor) -> Tensor:
        # A copy, since it may be a buffer that the next call fills again.
        return self.as_rows(function(t, y, *extra), y).to(y.dtype, copy=True)

    def as_rows(self, result: Any, y: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != y.shape:
            raise self.wrong_shape(result, tuple(y.shape))
        return result

    def wrong_shape(self, result: object, wanted: Shape, lead: str = "This returned") -> DiagnosticError:
        message = f"{lead} {what_it_is(result)}, where a tensor of shape {wanted} is needed."
        return self.fault(message, _COLUMNS)

    def fault(self, message: str, fix: str) -> DiagnosticError:
        return fault_in(self.user_function, message, fix)


class UserValue(UserFunction):
    """One number for each row."""

    def as_rows(self, result: Any, y: Tensor) -> Tensor:
        if not isinstance(result, Tensor) or result.shape not in [(len(y),), (len(y), 1), ()]:
            raise self.wrong_shape(result, (len(y),))
        return result.reshape(-1, 1).expand(len(y), 1)


class UserCondition(UserValue):
    def as_rows(self, result: Any, y: Tensor) -> Tensor:
        if isinstance(result, Tensor) and result.dtype == torch.bool:
            message = "`when` takes a function that crosses zero, not a true-or-false condition."
            raise self.fault(message, "For y[:, 0] < 1, return y[:, 0] - 1, with the direction `down`.")
        return super().as_rows(result, y)


class UserColumns(UserFunction):
    """A mapping from names to values, laid side by side. The name None stands for a bare tensor."""

    def __init__(self, owner: nn.Module, function: Any, extra: Extra, shapes: dict[Any, Shape]) -> None:
        super().__init__(owner, function, extra)
        self.shapes = shapes  # Of one row's value.

    def as_rows(self, result: Any, y: Tensor) -> Tensor:
        named = result if isinstance(result, Mapping) else {None: result}
        if named.keys() != self.shapes.keys():
            raise self.fault("This returned other names than it did at first.", "Return the same each time.")
        return torch.cat([self.columns(name, named[name], y) for name in self.shapes], 1)

    def columns(self, name: Any, value: Any, y: Tensor) -> Tensor:
        """A value may be the same for all rows, and an array's may be flat or one number."""
        shape, rows = self.shapes[name], len(y)
        size = math.prod(shape)
        if isinstance(value, Real) and name is not None:
            return y.new_full((rows, size), float(value))
        each = {shape, (size,), ()} if size == 1 else {shape, (size,)}
        allowed = {(*lead, *rest) for lead in ((), (1,), (rows,)) for rest in each}
        if isinstance(value, Tensor) and not value.dim() and name is not None:
            return value.to(y.dtype).expand(rows, size)
        if not isinstance(value, Tensor) or value.shape not in allowed:
            lead = "This returned" if name is None else f"'{name}' is given"
            fault = self.wrong_shape(value, (rows, *shape), lead)
            raise (
                self.fault(fault.diagnostic.message, _OWN_VALUES)
                if isinstance(value, nn.Parameter)
                else fault
            )
        return value.to(y.dtype).reshape(-1, size).expand(rows, size)
