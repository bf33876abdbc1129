"""Each network's learned function, over the inputs that the training trajectories gave it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from torch import Tensor

from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import DiagnosticError
from node_cli.models.black_box import NetworkField
from node_cli.models.config import EquationsConfig, HamiltonianConfig
from node_cli.ode.system import Point
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, Canvas, Plot, file_stem
from node_cli.report.curves import Curves
from node_cli.report.fields import drawable
from node_cli.report.images import Scale, known_range, paint_matrix
from node_cli.report.series_plots import omitted
from node_cli.tensors import to_host
from node_cli.training.backend import Placement
from node_cli.training.simulation import Simulation, row_points
from node_cli.training.timeline import Flags

_MOST_POINTS, _LINE, _GRID, _MOST_OUTPUTS, _MOST_INPUTS = 1000, 200, 70, 3, 4
_MOST_CELLS, _MOST_VISITS, _WIDE, _MOST_IN_JACOBIAN = 200_000, 4000, 32, 256


@dataclass(frozen=True)
class Learned:
    network: Callable[[Tensor], Tensor]
    placement: Placement
    inputs: list[str]
    outputs: list[str]
    visited: Floats

    def at(self, inputs: Floats) -> Floats:
        with torch.no_grad():
            return drawable(to_host(self.network(self.placement.tensor(inputs))))

    def sweep(self, index: int, count: int, margin: float = 0.0) -> Floats:
        low, high = self.visited[:, index].min(), self.visited[:, index].max()
        room = margin * (high - low) if high - low > 1e-9 * abs(high) else 0.05 * (abs(high) or 1)
        return np.linspace(low - room, high + room, count)


def networks(curves: Curves) -> Iterator[Plot]:
    if not curves.model.networks:
        return
    for position, (name, visited) in enumerate(_visited(curves).items(), start=1):
        network, placement = curves.model.networks[name], curves.view.backend.placement
        learned = Learned(network, placement, *_names(curves, name), visited)
        is_energy = isinstance(curves.view.config.model, HamiltonianConfig)
        stem, title = file_stem(f"network{position}", name), f"What the network '{name}' learned"
        yield from drawn(learned, stem, title, len(curves.model.states) if is_energy else None)


def drawn(learned: Learned, stem: str, title: str, dimensions: int | None = None) -> Iterator[Plot]:
    """Over that many leading inputs, or all. There is no plot if no input was finite."""
    if len(visited := learned.visited[np.isfinite(drawable(learned.visited)).all(1)]):
        dimensions = dimensions or visited.shape[1]
        painter = {1: _curves, 2: _maps}.get(dimensions, _slices if dimensions <= _WIDE else _jacobian)
        canvas, caption = painter(replace(learned, visited=_thinned(visited)))
        yield canvas.finish(stem, title + caption)


def _thinned(visited: Floats) -> Floats:
    """A sample of the many inputs that a network gets at the elements of an array, with the extremes."""
    if len(visited) <= _MOST_VISITS:
        return visited
    sample = np.random.default_rng(0).choice(len(visited), _MOST_VISITS, replace=False)
    return visited[np.union1d(sample, [visited.argmin(0), visited.argmax(0)])]


def _names(curves: Curves, name: str) -> tuple[list[str], list[str]]:
    spec, model = curves.view.config.model, curves.model
    if isinstance(spec, EquationsConfig):
        written = spec.networks[name]
        return [str(text) for text in written.inputs], [f"{name}[{i}]" for i in range(written.outputs)]
    outputs = ["energy"] if isinstance(spec, HamiltonianConfig) else [f"d{s}/dt" for s in model.states]
    return [*model.states, *model.layout.inputs, *model.layout.covariates], outputs


def _points(simulation: Simulation, placement: Placement) -> Point:
    rows = np.flatnonzero(simulation.timeline.split == TRAIN)
    most = max(1, min(_MOST_POINTS, _MOST_CELLS // max(1, simulation.states.shape[1])))
    sample = np.random.default_rng(0).permutation(rows)[:most]
    chosen = torch.from_numpy(np.union1d(sample, np.append(rows[:1], rows[-1:])))
    everywhere = row_points(simulation.timeline, placement, simulation.states)
    return Point(*(x[chosen] if x.dim() else x for x in everywhere))


def visited_points(curves: Curves) -> Point:
    """At the data's rows, which cover every trajectory, and on the denser grid."""
    placement = curves.view.backend.placement
    coarse, fine = (_points(each.simulation, placement) for each in (curves.rows, curves.smooth))
    return Point(*(torch.cat([a, b]) if a.dim() else a for a, b in zip(coarse, fine, strict=True)))


def _visited(curves: Curves) -> dict[str, Floats]:
    """Each network's inputs."""
    model, spec, points = curves.model, curves.view.config.model, visited_points(curves)
    with torch.no_grad():
        if isinstance(field := model.system.field, NetworkField):
            return {name: to_host(field.features(points)) for name in model.networks}
        if not isinstance(spec, EquationsConfig) or model.function_of is None:
            return {}
        seen = _arguments(curves, points)
        for name in [name for name in seen if not seen[name]]:  # Only events or initial values use it.
            with suppress(DiagnosticError):  # Inputs such as a dose exist only in an event: no plot.
                texts = [(text, f"model.networks.{name}.inputs") for text in spec.networks[name].inputs]
                seen[name].append(to_host(model.function_of(texts)(points)))
    return {
        name: np.concatenate([x.reshape(-1, x.shape[-1]) for x in calls])
        for name, calls in seen.items()
        if calls
    }


def _arguments(curves: Curves, points: Point) -> dict[str, list[Floats]]:
    """Recorded by hooks, since the equations may call a network on other than its declared inputs."""
    model = curves.model
    seen: dict[str, list[Floats]] = {name: [] for name in model.networks}
    with ExitStack() as hooks:
        for network, calls in zip(model.networks.values(), seen.values(), strict=True):
            hook = network.register_forward_pre_hook(lambda _, args, to=calls: to.append(to_host(args[0])))
            hooks.enter_context(hook)
        model.system.field(points)
        model.observation.channels(points)
    return seen


def _curves(learned: Learned) -> tuple[Canvas, str]:
    names, x = learned.outputs[: 2 * _MOST_OUTPUTS], learned.sweep(0, _LINE)
    canvas = Canvas(len(names), 3, (3.5, 3) if len(names) > 2 else (4.6, 3.4))
    for name, values in zip(names, learned.at(x[:, None]).T, strict=False):
        axes = canvas.panel(learned.inputs[0], name)
        axes.plot(x, values, color=COLOURS[0])
    return canvas, ", over the range that training visited." + omitted(
        len(names), len(learned.outputs), "outputs"
    )


def _maps(learned: Learned) -> tuple[Canvas, str]:
    """Over the first two inputs, with any others at their medians."""
    names, visited = learned.outputs[: 2 * _MOST_OUTPUTS], learned.visited
    x, y = np.meshgrid(learned.sweep(0, _GRID, 0.08), learned.sweep(1, _GRID, 0.08))
    grid = np.tile(np.median(visited, axis=0), (x.size, 1))
    grid[:, 0], grid[:, 1] = x.ravel(), y.ravel()
    outline, near = _padded_hull(grid[:, :2], visited[:, :2])
    values = np.where(near[:, None], learned.at(grid), np.nan)
    opacity = 0.8 if len(visited) < _MOST_VISITS else 0.2  # Or they would hide what matters most.
    canvas = Canvas(len(names), 2, (5.2, 4) if len(names) > 1 else (6.2, 4.6), bars=True)
    for name, heights in zip(names, values.T, strict=False):
        axes = canvas.panel(learned.inputs[0], learned.inputs[1], name)
        if np.isfinite(heights).any():
            filled = axes.contourf(x, y, heights.reshape(x.shape), 14, cmap="viridis")
            filled.set_clip_path(Polygon(outline, transform=axes.transData))
            canvas.colour_bar(axes, filled)
        axes.plot(visited[:, 0], visited[:, 1], "o", markersize=1.3, color="white", alpha=opacity)
    caption = ", with its other inputs at their medians" * (visited.shape[1] > 2)
    caption += ". White dots are inputs that training visited; away from them the data say little."
    return canvas, caption + omitted(len(names), len(learned.outputs), "outputs")


def _padded_hull(grid: Floats, visited: Floats) -> tuple[Floats, Flags]:
    """The visited points' convex hull with a margin, and a mask of the grid points that cover it."""
    angles, size = np.linspace(0, 2 * np.pi, 96, endpoint=False), np.ptp(grid, axis=0)
    directions = np.array([np.cos(angles), np.sin(angles)])
    projections = (visited / size) @ directions
    near: Flags = ((grid / size) @ directions <= projections.max(0) + 0.07).all(1)
    return visited[projections.argmax(0)] + 0.045 * directions.T * size, near


def _slices(learned: Learned) -> tuple[Canvas, str]:
    names, visited = learned.outputs[:_MOST_OUTPUTS], learned.visited
    sweeps = [learned.sweep(index, _LINE) for index in range(visited.shape[1])]
    middle, unit = np.median(visited, axis=0), np.eye(len(sweeps), dtype=bool)
    slices = np.array([learned.at(np.where(unit[i], x[:, None], middle)) for i, x in enumerate(sweeps)])
    effects = np.ptp(np.nan_to_num(slices), axis=1)
    strongest = np.sort(np.argsort(-np.nan_to_num(effects / effects.max(0)).max(1))[:_MOST_INPUTS])
    canvas, values = Canvas(len(names) * len(strongest), len(strongest), (2.8, 2.4)), learned.at(visited)
    for output, name in enumerate(names):
        for index in strongest:
            axes = canvas.panel(learned.inputs[index], name)
            artists.dots(axes, visited[:, index], values[:, output], GREY)
            axes.plot(sweeps[index], slices[index, :, output], color=COLOURS[0])
    canvas.legend["at visited inputs"] = artists.dot_handle(GREY)
    canvas.legend["others at their medians"] = Line2D([], [], color=COLOURS[0])
    caption = ", one input at a time." + omitted(len(strongest), len(sweeps), "inputs, with the most effect")
    return canvas, caption + omitted(len(names), len(learned.outputs), "outputs")


def _jacobian(learned: Learned) -> tuple[Canvas, str]:
    """For a network of a whole array, where it shows which elements act on which. By central differences."""
    visited, count = learned.visited, min(len(learned.visited.T), _MOST_IN_JACOBIAN)
    spread, middle = visited.std(0), np.median(visited, axis=0)
    steps = 0.01 * np.where(spread > 1e-3 * spread.max(), spread, spread.max() or 1)[:count, None]
    moves = np.eye(count, len(middle)) * steps
    slopes = ((learned.at(middle + moves) - learned.at(middle - moves)) / (2 * steps)).T
    shown, canvas = slopes[:_MOST_IN_JACOBIAN], Canvas(1, 1, (6.2, 5.2), bars=True)
    axes, scale = canvas.panel("input", "output"), Scale.about_zero(*known_range(shown))
    paint_matrix(canvas, axes, shown, scale)
    scale.add_bar(canvas, axes)
    caption = ": the slope of each output in each input, at the median of the inputs that training visited."
    return canvas, caption + omitted(count, len(middle), "inputs") + omitted(
        len(shown), len(slopes), "outputs"
    )
