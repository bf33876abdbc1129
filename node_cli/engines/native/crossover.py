"""Where torch's own matrix products overtake the compiled ones. The scaling benchmark checks it."""

from node_cli.diagnostic import Code, Diagnostic
from node_cli.engines.native.lanes import can_use_lanes
from node_cli.ode.method import Method
from node_cli.ode.problem import Problem

# Once the weights outgrow a core's cache, their cost is in fetching them: torch does so once for all rows,
# and the native engine once for each trajectory or lane group. With few rows, torch's overhead dominates.
_FEWEST_ROWS, _BYTES_ALONE, _BYTES_IN_LANES = 32, 1e6, 6e6
# On a GPU each warp fetches them all, while torch's launches take about 0.3 ms a call, whatever the rows.
# That is the time for this many bytes from the GPU's cache. It is an estimate: no GPU has been timed.
_BYTES_ON_A_GPU, _WARPS_AT_FULL_SPEED, _FEWEST_WEIGHTS = 5e8, 64, 10_000


def _has_overtaken(problem: Problem, method: Method, rows: int) -> bool:
    weights = problem.system.weights.size
    size = weights * problem.table.element_size()
    if problem.table.is_cuda:
        return weights >= _FEWEST_WEIGHTS and max(rows, _WARPS_AT_FULL_SPEED) * size >= _BYTES_ON_A_GPU
    in_lanes = rows == len(problem.schedule) and can_use_lanes(problem, method)
    return rows >= _FEWEST_ROWS and size >= (_BYTES_IN_LANES if in_lanes else _BYTES_ALONE)


def torch_is_faster(problem: Problem, method: Method, batch_size: int | None) -> list[Diagnostic]:
    count, weights = len(problem.schedule), problem.system.weights.size
    rows = min(count, batch_size or count)
    if not _has_overtaken(problem, method, rows):
        return []
    message = (
        f"The torch engine runs this job: it is faster with {weights:,} weights and {rows} trajectories."
    )
    return [Diagnostic(Code.ENGINE_FALLBACK, message, "Set engine=native to compare.", "advice")]
