"""The hooks that a user's module registers on its parameters.

Left in place, they would see whatever an engine differentiates: one evaluation, one step, or an unscaled sum.
So they are taken off, and called once on the gradient of the loss, as `loss.backward()` would call them.
"""

from torch import Tensor, nn

from node_cli.ode.system import Weights
from node_cli.torch_compat import gradient_hook_table


class GradientHooks:
    def __init__(self, module: nn.Module) -> None:
        tables = {name: gradient_hook_table(tensor) for name, tensor in module.named_parameters()}
        self.by_name = {name: list(table.values()) for name, table in tables.items() if table}
        for table in tables.values():
            table.clear()

    def apply(self, weights: Weights, values: Tensor, gradient: Tensor) -> None:
        """Changes the flat `gradient`, which was taken at the flat `values`."""
        with weights.lock:
            weights.load(values)  # A hook may read its parameter.
            for name, span in weights.spans():
                part = gradient[span].view_as(weights.named[name])
                for hook in self.by_name.get(name, ()):
                    if (changed := hook(part.clone())) is not None:
                        part.copy_(changed.detach())
