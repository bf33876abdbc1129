"""What derivatives would cost, and so how they are taken. See "Large models" in docs/training.md.

Work is in arithmetic operations, and comes from sizes alone. So every run of a job makes the same choices.
"""

from dataclasses import dataclass
from enum import StrEnum

FEW_STATES = 50  # Up to here, whatever is done once for each state is cheap.
MOST_RANK = 64  # Of a sketch.
HEAVY_ALGEBRA = 1e9  # Operations in a step of Levenberg-Marquardt, from which they are its main cost.
MOST_LM_BYTES, MOST_TAPE_BYTES = 2**33, 2**30
_USUAL_RANK, _USUAL_AXES, _MOST_AXES, _SOLVES_A_VJP = 32, 16, 400, 2.5
_CLEARLY = 3  # Differences must be this many times cheaper, since they are less exact.
_VECTOR_SPEED = 4  # Sums of long rows run this many times faster than a model's own operations.
_MOST_ENTRIES, _MOST_ALGEBRA, _MOST_SKETCHED = 2**26, 5e10, 4000
# A Jacobian for a step may cost either of these. Adam and L-BFGS would take about 4,000 solves in all.
_SOLVES_A_STEP, _WORK_A_STEP = 300, 1e10
_ENTRIES_FOR_ERRORS, _SHARED_FOR_ERRORS, _WORK_FOR_ERRORS = 2**27, 4000, 5e11


class Way(StrEnum):
    """Of taking a Jacobian."""

    EXACT = "exact"  # The engine carries it forward: by a VJP for each state, or a JVP for each unknown.
    COLUMNS = "columns"  # A solve for each unknown.
    SKETCH = "sketch"  # A VJP and a solve for each direction in which the weights have any effect.


@dataclass(frozen=True)
class Workload:
    """The sizes of a least-squares task, over all ranks."""

    rows: int
    shared: int
    named: int = 0  # Of the shared unknowns, those that are no weights of a network.
    own: int = 0  # The columns for the unknowns of one trajectory or segment.
    starts: int = 0  # Of those, the initial states, if the task can do without a column for each.
    listed: int = 0  # The per-trajectory parameters of all trajectories together.
    block: int = 0  # The most unknowns that belong to one trajectory, over all its segments.
    states: int = 0
    outputs: int = 0  # At all samples together, scored or not.
    steps: int = 0  # Of one solve of all trajectories. For an adaptive method it is nominal.
    step_work: float = 0.0
    by_jvps: bool = False  # Whether the engine would carry a tangent for each unknown.

    def searches(self, way: Way) -> bool:
        """Whether the initial states get only a few columns, along axes that a search finds."""
        return way != Way.EXACT and self.starts > FEW_STATES

    def solves(self, way: Way) -> float:
        """The work of a Jacobian, in that of a plain solve."""
        if way == Way.EXACT and self.by_jvps:
            return 1 + (self.shared + self.own) * _SOLVES_A_VJP
        if way == Way.EXACT:
            chain_rule = self.states * (self.shared + self.own) / _VECTOR_SPEED / max(self.step_work, 1)
            return (self.states + self.outputs / max(self.steps, 1)) * (_SOLVES_A_VJP + chain_rule)
        shared = self.shared if way == Way.COLUMNS else self.named + _USUAL_RANK * (1 + _SOLVES_A_VJP)
        return shared + self.own + self.searches(way) * (_USUAL_AXES * (1 + _SOLVES_A_VJP) - self.starts)

    def work(self, way: Way) -> float:
        return self.solves(way) * self.steps * self.step_work

    def width(self, way: Way) -> tuple[int, int]:
        """The columns of the Jacobian that all rows share, and those that are a trajectory's own."""
        shared = self.named + MOST_RANK if way == Way.SKETCH else self.shared
        return (shared + self.listed + 2 * _USUAL_AXES, 0) if self.searches(way) else (shared, self.own)

    def entries(self, way: Way) -> int:
        """Of the Jacobian, of the tangents that the exact one carries, and of a trajectory's equations."""
        rows = max(self.rows, self.outputs) + 2 * self.states * (way == Way.EXACT)
        return rows * sum(self.width(way)) + (not self.searches(way)) * self.block**2

    @property
    def most_axes(self) -> int:
        return min(_MOST_AXES, _ENTRIES_FOR_ERRORS // self.rows)

    @property
    def way(self) -> Way:
        """Only a network that is used at many points has far more weights than effects."""
        few = self.by_jvps and self.named == self.shared and not self.searches(Way.COLUMNS)
        if few or self.states <= FEW_STATES:
            return Way.EXACT
        sketch = self.shared <= _MOST_SKETCHED and self.solves(Way.SKETCH) < self.solves(Way.COLUMNS)
        rough = Way.SKETCH if sketch else Way.COLUMNS
        margin = 1 if self.by_jvps or self.is_dearer(Way.EXACT, _WORK_A_STEP) else _CLEARLY
        return rough if margin * self.solves(rough) < self.solves(Way.EXACT) else Way.EXACT

    @property
    def algebra(self) -> float:
        """The multiplications of the normal equations, on whichever side is smaller."""
        (shared, own), rows = self.width(self.way), self.rows
        blocks = rows * own * (shared + own) + bool(own) * self.block**3 / 3
        return rows * (shared + 1) * min(rows, shared + 1) + blocks

    def is_dearer(self, way: Way, work: float) -> bool:
        return self.states > FEW_STATES and self.solves(way) > _SOLVES_A_STEP and self.work(way) > work

    def why_not_lm(self) -> str | None:
        if self.entries(way := self.way) > _MOST_ENTRIES:
            return f"its Jacobian would take {gigabytes(8 * self.entries(way))}"
        if self.algebra > _MOST_ALGEBRA:
            return f"its normal equations would take {self.algebra:.1g} multiplications a step"
        if self.is_dearer(way, _WORK_A_STEP):
            return f"each of its Jacobians would cost {self.solves(way):,.0f} solves"
        return None

    def why_no_equations(self, way: Way | None = None) -> str | None:
        """Why the normal equations at the fit, which standard errors come from, are too dear."""
        way = way or self.way
        unknowns = max(self.shared, self.listed if self.searches(way) else self.block)
        if unknowns > _SHARED_FOR_ERRORS:
            return f"its equations would have {unknowns:,} unknowns, and the limit is {_SHARED_FOR_ERRORS:,}"
        if self.entries(way) > _ENTRIES_FOR_ERRORS:
            size, limit = gigabytes(8 * self.entries(way)), gigabytes(8 * _ENTRIES_FOR_ERRORS)
            return f"its Jacobian would take {size}, and the limit is {limit}"
        if self.is_dearer(way, _WORK_FOR_ERRORS):
            return f"its Jacobian would cost {self.solves(way):,.0f} solves"
        return None


def gigabytes(count: float) -> str:
    """From bytes."""
    return f"{count / 2**30:.2g} GB" if count < 2**36 else f"{count / 2**30:,.0f} GB"
