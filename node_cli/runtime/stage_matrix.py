"""How the core builds and factorises the matrix I - h gamma J of implicit stages, chosen by estimated work.

See "Large stiff systems" in docs/numerics.md. Work is counted in products of a sparse factor's entries.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from node_cli.compiler.bottlenecks import without_bottlenecks
from node_cli.compiler.kernel import Kernel, build_kernels, cost
from node_cli.compiler.plan import Plan
from node_cli.compiler.sparsity import jacobian_pattern
from node_cli.compiler.trace import Trace
from node_cli.diagnostic import bad_config
from node_cli.ode.method import Method
from node_cli.ode.rules import MOST_FACTOR_ENTRIES, MOST_RANK, MOST_SMALL_STATES, stiff_step_cost
from node_cli.ode.system import Point
from node_cli.runtime.colouring import Probes, probes_of
from node_cli.runtime.description import Fields
from node_cli.runtime.elimination import Elimination, eliminate

_IN_VECTORS = 0.25  # The work of an operation that is one of a vector's.
_IN_BLOCKS, _IN_ROWS = 0.2, 0.35  # Of a product in a sparse factorisation, and in a dense one.
_CALL, _ROW = 30, 7  # Of calling the field, and of starting on one row of the factors.
_ITERATIONS, _STEPS_FOR_FACTORS = 18, 3  # Typically, in one step, and for one factorisation.
_EXPLICIT_STAGES = 6
_FOR_A_KERNEL = 1.5  # A low-rank term must make a step so much cheaper, since it is one more to compile.
_MOST_COMPARED = 1000  # States. With more, a bottleneck would make too large a pattern to be worth finding.
_STATE = Point._fields.index("y")


@dataclass(frozen=True)
class StagePlan:
    """The work is of one call of the field, and of all the rest that it names."""

    states: int
    field_work: float = 0
    probes: Probes | None = None  # None: a VJP for each row.
    elimination: Elimination | None = None  # None: dense.
    sparse_field: Trace | None = None  # If its VJP leaves out a term of this rank.
    rank: int = 0

    @cached_property
    def sparse_kernel(self) -> Kernel | None:
        return build_kernels([self.sparse_field])[0] if self.sparse_field else None

    @property
    def kept(self) -> bool:
        return self.states > MOST_SMALL_STATES

    @property
    def jacobian_work(self) -> float:
        n, probes = self.states, self.probes
        calls, entries = (probes.colours + probes.differences, len(probes.rows)) if probes else (n, 0)
        low_rank = self.rank * (4 * self.field_work + 3 * self.solve_work + 2 * _ROW * n)
        return self.field_work + calls * (2 * self.field_work + 2 * _IN_VECTORS * n) + entries + low_rank

    @property
    def factor_work(self) -> float:
        n, shape = self.states, self.elimination
        if shape is None:
            return _IN_ROWS * n**3 / 3 + _ROW * n**2 / 2
        return _IN_BLOCKS * shape.products + _ROW * (shape.size + 3 * n) + self.rank * self.solve_work

    @property
    def solve_work(self) -> float:
        n, shape = self.states, self.elimination
        entries = 2 * shape.size + 2 * self.rank * n if shape else n**2
        return _IN_VECTORS * entries + _ROW * n

    @property
    def iteration_work(self) -> float:
        return self.field_work + self.solve_work + 6 * _IN_VECTORS * self.states

    @property
    def step_cost(self) -> float:
        """In explicit steps."""
        if not self.kept:
            return stiff_step_cost(self.states)
        work = (
            _ITERATIONS * self.iteration_work + (self.jacobian_work + self.factor_work) / _STEPS_FOR_FACTORS
        )
        return work / (_EXPLICIT_STAGES * (self.field_work + 6 * _IN_VECTORS * self.states))

    def numbers(self) -> Fields:
        """Those of the core's StageMatrix."""
        works = {"jacobian_cost": self.jacobian_work, "factor_cost": self.factor_work}
        return {"kept": int(self.kept)} | {name: work / self.iteration_work for name, work in works.items()}

    def parts(self) -> list[tuple[Fields, Fields]]:
        """The counts and the tables of its Elimination, and those of its Probes."""
        shape, probes = self.elimination, self.probes
        if probes is None:
            return [({"sparse": 0}, {}), ({"colours": 0}, {})]
        rows, columns = probes.rows, probes.columns
        tables = {
            name: getattr(probes, name) for name in ("seed_starts", "seeds", "entry_starts", "elements")
        }
        tables["positions"] = shape.positions(rows, columns) if shape else rows * self.states + columns
        return [
            ({"sparse": 1, "rank": self.rank, "supernodes": len(shape.firsts) - 1}, vars(shape))
            if shape
            else ({"sparse": 0}, {}),
            ({"colours": probes.colours, "differences": probes.differences}, tables),
        ]


_plans: WeakKeyDictionary[Trace, tuple[bytes, StagePlan | None]] = WeakKeyDictionary()


def plan_stages(field: Trace | None, method: Method) -> StagePlan | None:
    """None if no step will be implicit. That includes solver=auto, where the factors would be too large."""
    if field is None or not method.implicit:
        return None
    if (states := len(field.output)) <= MOST_SMALL_STATES:
        return StagePlan(states)
    zeros = (field.constant_values() == 0).numpy().tobytes()  # The pattern takes these for granted.
    if field not in _plans or _plans[field][0] != zeros:
        _plans[field] = zeros, _cheapest(field, states)
    if (plan := _plans[field][1]) is None and not method.automatic:
        message = (
            f"solver=stiff would need more than {MOST_FACTOR_ENTRIES:,} numbers to factorise the Jacobian of "
            f"these {states:,} states, since too many of them depend on each other."
        )
        fix = f"Use fewer states, a layer of at most {MOST_RANK} units between them, or an explicit solver."
        raise bad_config("solver.name", message, fix)
    return plan


def _cheapest(field: Trace, states: int) -> StagePlan | None:
    work = _CALL + _IN_VECTORS * cost(Plan(field))
    split = without_bottlenecks(field, _STATE, MOST_RANK)
    plans = list(_sparse_plans(states, work, *split)) if split else []
    if not plans or states <= _MOST_COMPARED:
        plans += _sparse_plans(states, work, field, 0)
    if states**2 <= MOST_FACTOR_ENTRIES:
        plans.append(StagePlan(states, work))
    return min(plans, key=lambda plan: plan.step_cost * (_FOR_A_KERNEL if plan.rank else 1), default=None)


def _sparse_plans(states: int, work: float, field: Trace, rank: int) -> Iterator[StagePlan]:
    pattern = jacobian_pattern(field, _STATE)
    if pattern is None or pattern.nnz > min(states**2, MOST_FACTOR_ENTRIES) / 2:
        return
    # A difference would not leave the low-rank term out.
    probes = probes_of(pattern, may_difference=not rank)
    if elimination := eliminate(pattern, MOST_FACTOR_ENTRIES):
        yield StagePlan(states, work, probes, elimination, field if rank else None, rank)
    if not rank and states**2 <= MOST_FACTOR_ENTRIES:
        yield StagePlan(states, work, probes)
