"""How the core builds and factorises the matrix I - h gamma J of implicit stages, chosen by estimated work.

See "Large stiff systems" in docs/numerics.md. Work is counted in products of a sparse factor's entries.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from node_cli.compiler.kernel import cost
from node_cli.compiler.plan import Plan
from node_cli.compiler.sparsity import jacobian_pattern
from node_cli.compiler.trace import Trace
from node_cli.diagnostic import bad_config
from node_cli.ode.method import Method
from node_cli.ode.rules import MOST_FACTOR_ENTRIES, MOST_SMALL_STATES, stiff_step_cost
from node_cli.ode.system import Point
from node_cli.runtime.colouring import Probes, probes_of
from node_cli.runtime.description import Fields
from node_cli.runtime.elimination import Elimination, eliminate

_IN_VECTORS = 0.25  # The work of an operation that is one of a vector's.
_CALL, _ROW = 30, 6  # Of calling the field, and of starting on one row of the factors.
_ITERATIONS, _STEPS_FOR_FACTORS = 15, 4  # Typically, in one step, and for one factorisation.
_EXPLICIT_STAGES = 6


@dataclass(frozen=True)
class StagePlan:
    """The work is of one call of the field, and of all the rest that it names."""

    states: int
    field_work: float = 0
    probes: Probes | None = None  # None: a VJP for each row.
    elimination: Elimination | None = None  # None: dense.

    @property
    def kept(self) -> bool:
        return self.states > MOST_SMALL_STATES

    @property
    def jacobian_work(self) -> float:
        n, probes = self.states, self.probes
        calls, entries = (probes.colours + probes.differences, len(probes.rows)) if probes else (n, 0)
        return self.field_work + calls * (2 * self.field_work + 2 * _IN_VECTORS * n) + entries

    @property
    def factor_work(self) -> float:
        if self.elimination is None:
            return _IN_VECTORS * self.states**3 / 3 + _ROW * self.states**2 / 2
        return self.elimination.products / 2 + 3 * self.elimination.size + _ROW * self.states

    @property
    def iteration_work(self) -> float:
        solve = self.elimination.size if self.elimination else _IN_VECTORS * self.states**2
        return self.field_work + solve + (_ROW + 6 * _IN_VECTORS) * self.states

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
            ({"sparse": 1, "supernodes": len(shape.firsts) - 1}, vars(shape)) if shape else ({"sparse": 0}, {}),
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
        fix = "Use solver=dopri5 or fewer states. A sum over all states makes the Jacobian full."
        raise bad_config("solver.name", message, fix)
    return plan


def _cheapest(field: Trace, states: int) -> StagePlan | None:
    work = _CALL + _IN_VECTORS * cost(Plan(field))
    pattern, plans = jacobian_pattern(field, Point._fields.index("y")), []
    is_sparse = pattern is not None and pattern.nnz <= min(states**2, MOST_FACTOR_ENTRIES) / 2
    probes = probes_of(pattern) if is_sparse else None
    if is_sparse and (elimination := eliminate(pattern, MOST_FACTOR_ENTRIES)):
        plans.append(StagePlan(states, work, probes, elimination))
    if states**2 <= MOST_FACTOR_ENTRIES:
        plans.append(StagePlan(states, work, probes))
    return min(plans, key=lambda plan: plan.step_cost, default=None)
