"""Whether autograd is running a backward pass."""

from node_cli.diagnostic import Phase
from node_cli.torch_compat import internals


def in_backward() -> bool:
    return internals.graph_task_id() != -1


def current_phase() -> Phase:
    return "backward" if in_backward() else "forward"
