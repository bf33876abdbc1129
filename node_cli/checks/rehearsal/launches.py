"""How many kernels the torch engine would launch."""

from collections.abc import Mapping, Sequence
from typing import Any

from node_cli.checks.rehearsal.operations import describe
from node_cli.torch_compat import DispatchMode, internals


class LaunchCounter(DispatchMode):
    """Counts torch's operations but for views and allocations. On a GPU, each is a launch or a copy."""

    launches = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        operation = describe(func)
        self.launches += not (operation.is_view or operation.makes_fresh or "empty" in operation.aten_name)
        with internals.disable_torch_function():
            return operation.run(*args, **(kwargs or {}))
