"""Where a model's functions find each number that comes from the data."""

from dataclasses import dataclass

from torch import Tensor

from node_cli.ode.system import Point

TERMS = {"previous": 1, "linear": 2, "cubic": 4}


@dataclass(frozen=True)
class Layout:
    # The columns of Point.args, in this order:
    trajectory_parameters: tuple[str, ...] = ()  # Per-trajectory parameters.
    covariates: tuple[str, ...] = ()
    initial: tuple[str, ...] = ()  # Columns that a state starts from; fitted if the first row is empty.
    firsts: tuple[str, ...] = ()  # Columns whose first observation is used as it is.
    # The columns of Point.row: each input's polynomial, lowest power first, then cells for `rows` events.
    inputs: tuple[str, ...] = ()
    hold: str = "previous"
    cells: tuple[str, ...] = ()

    @property
    def terms(self) -> int:
        return TERMS[self.hold]

    @property
    def first_initial(self) -> int:
        return len(self.trajectory_parameters) + len(self.covariates)

    @property
    def args_width(self) -> int:
        return self.first_initial + len(self.initial) + len(self.firsts)

    @property
    def first_cell(self) -> int:
        return len(self.inputs) * self.terms

    @property
    def row_width(self) -> int:
        return self.first_cell + len(self.cells)

    def input_value(self, point: Point, index: int) -> Tensor:
        first = index * self.terms
        value = point.row[:, first + self.terms - 1]
        for power in reversed(range(self.terms - 1)):
            value = value * point.since + point.row[:, first + power]
        return value

    def input_slope(self, point: Point, index: int) -> Tensor:
        first = index * self.terms
        slope = point.row[:, first + self.terms - 1] * (self.terms - 1)
        for power in reversed(range(1, self.terms - 1)):
            slope = slope * point.since + point.row[:, first + power] * power
        return slope

    def drivers(self, point: Point) -> list[Tensor]:
        """The inputs and then the covariates, a column each."""
        covariates = [point.args[:, len(self.trajectory_parameters) + i] for i in range(len(self.covariates))]
        return [*(self.input_value(point, i) for i in range(len(self.inputs))), *covariates]
