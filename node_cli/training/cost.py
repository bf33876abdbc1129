"""What derivatives would cost, and so how they are taken. See docs/limits.md.

Work is in arithmetic operations, and comes from sizes alone. So every run of a job makes the same choices.
"""

from dataclasses import dataclass
from enum import StrEnum

FEW_STATES = 50  # Up to here, whatever is done once for each state is cheap.
MOST_FITTED_STARTS = 128  # Measured states, whose first samples are each one more column of a Jacobian.
MOST_RANK = 64  # Of a sketch.
_USUAL_RANK, _SOLVES_A_VJP = 32, 2.5
_CLEARLY = 3  # Differences must be this many times cheaper, since they are less exact.
_VECTOR_SPEED = 4  # Sums of long rows run this many times faster than a model's own operations.
_MOST_ENTRIES, _MOST_ALGEBRA, _MOST_SKETCHED = 2**26, 5e10, 4000
# A Jacobian for a step may cost either of these. Adam and L-BFGS would take about 4,000 solves in all.
_SOLVES_A_STEP, _WORK_A_STEP = 300, 1e10
_ENTRIES_FOR_ERRORS, _SHARED_FOR_ERRORS, _WORK_FOR_ERRORS = 2**27, 4000, 5e11
MOST_LM_BYTES = 2**33


class Way(StrEnum):
    """Of taking a Jacobian."""

    EXACT = "exact"  # The engine carries it forward, with a VJP for each state at each step.
    COLUMNS = "columns"  # A solve for each unknown.
    SKETCH = "sketch"  # A VJP and a solve for each direction in which the weights have any effect.


@dataclass(frozen=True)
class Workload:
    """The sizes of a least-squares task, over all ranks."""

    rows: int
    shared: int
    named: int = 0  # Of the shared unknowns, those that are no weights of a network.
    own: int = 0  # The columns for the unknowns of one trajectory or segment.
    block: int = 0  # The most unknowns that belong to one trajectory, over all its segments.
    states: int = 0
    outputs: int = 0  # At all samples together, scored or not.
    steps: int = 0  # Of one solve of all trajectories. For an adaptive method it is nominal.
    step_work: float = 0.0

    @property
    def columns(self) -> int:
        return self.shared + self.own

    def solves(self, way: Way) -> float:
        """The work of a Jacobian, in that of a plain solve."""
        if way == Way.COLUMNS:
            return self.columns
        if way == Way.SKETCH:
            return self.named + self.own + _USUAL_RANK * (1 + _SOLVES_A_VJP)
        chain_rule = self.states * self.columns / _VECTOR_SPEED / max(self.step_work, 1)
        return (self.states + self.outputs / max(self.steps, 1)) * (_SOLVES_A_VJP + chain_rule)

    def work(self, way: Way) -> float:
        return self.solves(way) * self.steps * self.step_work

    def entries(self, way: Way) -> int:
        """Of the Jacobian, and of the tangents that the exact one carries."""
        width = self.named + self.own + MOST_RANK if way == Way.SKETCH else self.columns
        return (max(self.rows, self.outputs) + 2 * self.states * (way == Way.EXACT)) * width

    @property
    def whole_way(self) -> Way:
        """For a Jacobian with all its columns, as standard errors need."""
        dear = self.states > FEW_STATES and self.solves(Way.EXACT) > _CLEARLY * self.solves(Way.COLUMNS)
        return Way.COLUMNS if dear else Way.EXACT

    @property
    def way(self) -> Way:
        """For a step. Only a network that is used at many points has far more weights than effects."""
        whole = self.whole_way
        if self.states <= FEW_STATES or self.shared > _MOST_SKETCHED:
            return whole
        margin = _CLEARLY if whole == Way.EXACT else 1
        return Way.SKETCH if self.solves(whole) > margin * self.solves(Way.SKETCH) else whole

    @property
    def algebra(self) -> float:
        """The multiplications of the normal equations, on whichever side is smaller."""
        width = self.named + MOST_RANK if self.way == Way.SKETCH else self.shared + 1
        return self.rows * (width * min(self.rows, width) + self.own * (width + self.own)) + self.block**3 / 3

    def why_not_lm(self) -> str | None:
        way = self.way
        if self.entries(way) > _MOST_ENTRIES:
            return f"its Jacobian would take {gigabytes(self.entries(way))}"
        if self.algebra > _MOST_ALGEBRA:
            return f"its normal equations would take {self.algebra:.1g} multiplications a step"
        if self.states > FEW_STATES and self.solves(way) > _SOLVES_A_STEP and self.work(way) > _WORK_A_STEP:
            return f"each of its Jacobians would cost {self.solves(way):,.0f} solves"
        return None

    def why_no_equations(self) -> str | None:
        """Why the normal equations at the fit, which standard errors come from, are too dear."""
        way = self.whole_way
        if max(self.shared, self.block) > _SHARED_FOR_ERRORS:
            unknowns = max(self.shared, self.block)
            return (
                f"they would take a matrix of {unknowns:,} unknowns, and the limit is {_SHARED_FOR_ERRORS:,}"
            )
        if self.entries(way) > _ENTRIES_FOR_ERRORS:
            size, limit = gigabytes(self.entries(way)), gigabytes(_ENTRIES_FOR_ERRORS)
            return f"their Jacobian would take {size}, and the limit is {limit}"
        if (
            self.states > FEW_STATES
            and self.solves(way) > _SOLVES_A_STEP
            and self.work(way) > _WORK_FOR_ERRORS
        ):
            return f"their Jacobian would cost {self.solves(way):,.0f} solves"
        return None

    @property
    def is_dear(self) -> bool:
        """Whether the whole Jacobian takes seconds, so that it is worth taking only near a minimum."""
        return self.states > FEW_STATES and self.work(self.whole_way) > _WORK_A_STEP


def gigabytes(entries: float) -> str:
    return f"{8 * entries / 2**30:.2g} GB" if entries < 2**33 else f"{8 * entries / 2**30:,.0f} GB"
