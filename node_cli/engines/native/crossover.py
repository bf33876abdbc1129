"""Where torch's own matrix products overtake the compiled ones. The scaling benchmark checks it."""

from node_cli.diagnostic import Code, Diagnostic
from node_cli.engines.native.lanes import can_use_lanes
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem

# Once the weights outgrow a core's cache, their cost is in fetching them: torch does so once for all rows,
# and the native engine once for each trajectory or lane group. With few rows, torch's overhead dominates.
_FEWEST_ROWS, _BYTES_ALONE, _BYTES_IN_LANES = 32, 1e6, 6e6


def torch_is_faster(problem: Problem, method: Method, batch_size: int | None) -> list[Diagnostic]:
    count, weights = len(problem.schedule), problem.system.weights.size
    rows = min(count, batch_size or count)
    limit = _BYTES_IN_LANES if rows == count and can_use_lanes(problem, method) else _BYTES_ALONE
    if rows < _FEWEST_ROWS or weights * problem.table.element_size() < limit:
        return []
    message = (
        f"The torch engine runs this job: it is faster with {weights:,} weights and {rows} trajectories."
    )
    return [Diagnostic(Code.ENGINE_FALLBACK, message, "Set engine=native to compare.", "advice")]
