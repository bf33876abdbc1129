"""The parameters of the noise at each sample, as a module. Those that have no expression are trained."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from node_cli.data.dataset import TRAIN, Dataset, Floats
from node_cli.diagnostic import bad_config
from node_cli.expressions.parser import NAME, Node, parse
from node_cli.expressions.scope import Keyed
from node_cli.expressions.shapes import Shape, element_names
from node_cli.models.formulas import Formulas, Learned, SymbolTable
from node_cli.models.model import NOISE_TENSOR, Model, Scalar
from node_cli.ode.problem import Ints
from node_cli.ode.system import Point
from node_cli.training.config import NoiseConfig
from node_cli.training.likelihood.entries import Entry
from node_cli.training.likelihood.measurements import read_measurements
from node_cli.training.timeline import Timeline

# The guess and bounds of a parameter that has no expression. A scale's are shares of the data's spread.
_RANGES = {"df": (5.0, 0.5, 200.0), "dispersion": (0.1, 1e-6, 1e3)}
_SCALE_RANGE = (0.2, 1e-8, math.inf)
# From a key that is written, to the distribution's own parameter.
_CONVERSIONS = {
    ("laplace", "sd"): "sd / sqrt(2)",
    ("loglaplace", "sd"): "sd / sqrt(2)",
    ("student", "sd"): "sd * sqrt(1 - 2/df)",
    ("negative_binomial", "size"): "1 / size",
}


def add_estimated_noise(model: Model, noise: Mapping[str, NoiseConfig], dataset: Dataset) -> None:
    """Gives the model a trained value for each parameter of the noise that has no expression."""
    if model.dynamics is None or model.observation.combine is not None:
        what = "a model with no equations" if model.dynamics is None else "diff() and diff2() in `observe`"
        raise bad_config("loss", f"loss=likelihood cannot fit {what}.", "Use loss=mse with loss.sigma.")
    timeline = Timeline(model, dataset)
    measurements, scalars = read_measurements(noise, timeline), list[Scalar]()
    training = measurements.working[timeline.split == TRAIN]
    for entry in measurements.entries:
        size = _spread(entry.quantity.of(training))
        for key in entry.estimated:
            init, low, high = _RANGES.get(key) or (size * share for share in _SCALE_RANGE)
            scalars.append(Scalar(entry.name_of(key), init, low, high, NOISE_TENSOR, len(scalars), True))
    # A user's module may have been through here before.
    model.scalars = [each for each in model.scalars if not each.of_noise] + scalars
    if scalars:
        model.module.register_parameter(NOISE_TENSOR, nn.Parameter(torch.tensor([s.init for s in scalars])))


def _spread(values: Floats) -> float:
    values = values[np.isfinite(values)]
    return float(max(values.std(), 1e-3 * np.abs(values).max()) or 1.0) if len(values) else 1.0


def _substituted(node: Node, by: Mapping[str, Node]) -> Node:
    if node.op == "name":
        return by.get(node.name, node)
    return replace(node, args=tuple(_substituted(each, by) for each in node.args)) if node.args else node


def _parameters(entry: Entry, predictions: Mapping[str, Node]) -> Iterator[Keyed]:
    """The distribution's own, in its order."""
    given = {
        key: _substituted(written[0], predictions)
        if (written := entry.written(key))
        else Node("name", name=entry.name_of(key))
        for key in entry.parameter_keys
    }
    for key in given:
        conversion = parse(_CONVERSIONS.get((entry.config.distribution, key), key), entry.key)
        yield _substituted(conversion, given), f"{entry.key}.{key}"


class NoiseParameters(nn.Module):
    """An output for each parameter of each entry, and for each element of an array.

    After the model's own columns, the table has the `cells` that it reads, a column for each prediction, and
    one for each of its outputs. An output is computed only where that column is not zero.
    """

    def __init__(self, model: Model, entries: list[Entry], dataset: Dataset) -> None:
        super().__init__()
        channels, self.holder = model.observation.channels, model.module
        self.of_equations = isinstance(channels, Formulas)
        if isinstance(channels, Formulas):
            symbols, predictions = channels.symbols, _predictions(channels, entries)
        else:
            symbols, predictions = SymbolTable(Learned([], []), model.layout, [], [], {}, {}), {}
        written = [list(_parameters(entry, predictions)) for entry in entries]
        expressions = [each for parameters in written for each in parameters]
        trees = (node for node, _ in (*expressions, *symbols.defines.values()))
        names = dict.fromkeys(name for tree in trees for name in tree.names())
        self.states = len(model.states) * self.of_equations
        self.predicted = (
            {} if self.of_equations else {e.quantity.name: e for e in entries if e.quantity.name in names}
        )
        self.tensors = self.tensor_leaves(model, names)
        shapes = {name: entry.shape for name, entry in self.predicted.items()}
        shapes |= {name: shape for name, (_, _, shape) in self.tensors.items()}
        symbols = replace(symbols, states=[*symbols.states, *shapes])
        scope = symbols.scope("rows")
        cells = _cells([name for name in names if not scope.declares(name)], entries, dataset)
        symbols = replace(
            symbols,
            layout=replace(model.layout, cells=(*model.layout.cells, *cells)),
            shapes={name: shape for name, shape in {**symbols.shapes, **shapes, **cells}.items() if shape},
        )
        self.cells = [column for name, shape in cells.items() for column in element_names(name, shape)]
        self.first_mask = model.layout.row_width + len(self.cells) + len(model.observation.names)
        sizes = [entry.shape for entry, parameters in zip(entries, written, strict=True) for _ in parameters]
        plain = symbols.function(expressions, "rows", sizes)
        self.formulas, self.width = plain.masked(self.first_mask), sum(map(math.prod, sizes))
        self.positions = _positions(entries, len(model.observation.names))
        self.describe(model, plain, [len(each) for each in written])

    def tensor_leaves(self, model: Model, names: Mapping[str, None]) -> dict[str, tuple[str, int, Shape]]:
        """The estimated noise and a module's own named parameters: their tensor, first element and shape."""
        leaves = {each.name: (each.tensor, each.element, ()) for each in model.scalars if each.of_noise}
        paths = [] if self.of_equations else [each.tensor for each in model.scalars if not each.of_noise]
        sizes = {path: model.module.get_parameter(path).shape for path in paths if NAME.fullmatch(path)}
        own = {
            path: (path, 0, tuple(size) * (size.numel() > 1)) for path, size in sizes.items() if path in names
        }
        return {**leaves, **{name: leaf for name, leaf in own.items() if name not in self.predicted}}

    def describe(self, model: Model, plain: Formulas, counts: list[int]) -> None:
        """What the expressions depend on."""
        kinds, program = {name: kind for name, kind, _ in plain.leaves}, plain.program
        ends = np.cumsum(counts).tolist()
        leaves = [
            {name for index in range(end - count, end) for name in program.uses("leaf", index)}
            for end, count in zip(ends, counts, strict=True)
        ]
        shapes = plain.symbols.shapes
        # For each entry: the columns that it reads, and whether it has anything trained of its own.
        self.reads = [{n: shapes.get(n, ()) for n in sorted(each) if kinds[n] == "cell"} for each in leaves]
        scalars = [*model.scalars, *model.trajectory_parameters]
        trained = {each.name.partition("[")[0]: each for each in scalars}
        channels = model.observation.channels  # What the predictions read is theirs, not the noise's.
        theirs = {name for name, _, _ in channels.leaves} if isinstance(channels, Formulas) else set()
        self.is_estimated = [bool(each & trained.keys() - theirs) for each in leaves]
        self.trained = kinds.keys() & trained.keys()
        self.by_factors = all(trained[name].logarithmic for name in self.trained)
        self.reads_states = any(kind == "state" and name not in self.tensors for name, kind in kinds.items())

    def forward(self, point: Point, predictions: Tensor) -> Tensor:
        rows = len(predictions)
        parts = [point.y[:, : self.states]]
        parts += [predictions[:, each.quantity.columns.tolist()] for each in self.predicted.values()]
        for path, first, shape in self.tensors.values():
            # Not by get_parameter: a Jacobian puts plain tensors in the parameters' places.
            values = getattr(self.holder, path).flatten()[first : first + math.prod(shape)]
            parts.append(values.expand(rows, -1))
        return self.formulas(point._replace(y=torch.cat(parts, 1)))  # type: ignore[no-any-return]


def _predictions(channels: Formulas, entries: list[Entry]) -> dict[str, Node]:
    """The expression of each, for all its elements, measured or not."""
    return {
        entry.quantity.name: node if len(entry.quantity.columns) == math.prod(entry.shape) else node.args[0]
        for entry, (node, _) in zip(entries, channels.written, strict=True)
    }


def _cells(names: list[str], entries: list[Entry], dataset: Dataset) -> dict[str, Shape]:
    """Those that are a column of the data, or an array of columns in the shape of one that is fitted."""
    columns, shapes = set(dataset.columns), dict.fromkeys([(), *(entry.shape for entry in entries)])
    found = ((name, shape) for name in names for shape in reversed(shapes))
    return {name: shape for name, shape in found if not columns.isdisjoint(element_names(name, shape))}


def _positions(entries: list[Entry], columns: int) -> Ints:
    """(columns, parameters): the output for each, or -1."""
    positions, first = np.full((columns, max(len(e.distribution.keys) for e in entries)), -1), 0
    for entry in entries:
        grid = entry.quantity.grid
        for index in range(len(entry.distribution.keys)):
            positions[entry.quantity.columns, index] = first + (
                0 if grid is None else np.flatnonzero(grid >= 0)
            )
            first += math.prod(entry.shape)
    return positions
