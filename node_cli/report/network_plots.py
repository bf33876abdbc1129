"""Each network's learned function, over the inputs that the training trajectories gave it."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from node_cli.data.dataset import TRAIN, Floats
from node_cli.diagnostic import DiagnosticError
from node_cli.models.black_box import NetworkField
from node_cli.models.config import EquationsConfig, HamiltonianConfig
from node_cli.models.network import Network
from node_cli.ode.system import Point
from node_cli.report import artists
from node_cli.report.canvas import COLOURS, GREY, Canvas, Plot
from node_cli.report.curves import Curves, drawable
from node_cli.report.series_plots import omitted
from node_cli.tensors import to_host
from node_cli.training.backend import Placement
from node_cli.training.simulation import Simulation, row_points
from node_cli.training.timeline import Flags

_MOST_POINTS, _LINE, _GRID, _MOST_OUTPUTS, _MOST_INPUTS = 1000, 200, 70, 3, 4


@dataclass(frozen=True)
class Learned:
    network: Network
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
        if not len(visited := visited[np.isfinite(drawable(visited)).all(1)]):
            continue
        network, placement = curves.model.networks[name], curves.view.backend.placement
        learned = Learned(network, placement, *_names(curves, name), visited)
        is_energy = isinstance(curves.view.config.model, HamiltonianConfig)
        dimensions = len(curves.model.states) if is_energy else visited.shape[1]
        canvas, caption = {1: _curves, 2: _maps}.get(dimensions, _slices)(learned)
        # The position keeps apart names that a file system would confuse.
        stem = "-".join([f"network{position}", *re.findall("[A-Za-z0-9_]+", name[:40])])
        yield canvas.finish(stem, f"What the network '{name}' learned{caption}")


def _names(curves: Curves, name: str) -> tuple[list[str], list[str]]:
    spec, model = curves.view.config.model, curves.model
    if isinstance(spec, EquationsConfig):
        written = spec.networks[name]
        return [str(text) for text in written.inputs], [f"{name}[{i}]" for i in range(written.outputs)]
    outputs = ["energy"] if isinstance(spec, HamiltonianConfig) else [f"d{s}/dt" for s in model.states]
    return [*model.states, *model.layout.inputs, *model.layout.covariates], outputs


def _points(simulation: Simulation, placement: Placement) -> Point:
    rows = np.flatnonzero(simulation.timeline.split == TRAIN)
    chosen = torch.from_numpy(np.random.default_rng(0).permutation(rows)[:_MOST_POINTS])
    everywhere = row_points(simulation.timeline, placement, simulation.states)
    return Point(*(x[chosen] if x.dim() else x for x in everywhere))


def _visited(curves: Curves) -> dict[str, Floats]:
    """Each network's inputs at the data's rows, which cover every trajectory, and on the denser grid."""
    model, spec, placement = curves.model, curves.view.config.model, curves.view.backend.placement
    coarse, fine = (_points(each.simulation, placement) for each in (curves.rows, curves.smooth))
    points = Point(*(torch.cat([a, b]) if a.dim() else a for a, b in zip(coarse, fine, strict=True)))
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
    return {name: np.concatenate(calls) for name, calls in seen.items() if calls}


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
    canvas = Canvas(len(names), 2, (5.2, 4) if len(names) > 1 else (6.2, 4.6), bars=True)
    for name, heights in zip(names, values.T, strict=False):
        axes = canvas.panel(learned.inputs[0], learned.inputs[1], name)
        if np.isfinite(heights).any():
            filled = axes.contourf(x, y, heights.reshape(x.shape), 14, cmap="viridis")
            filled.set_clip_path(Polygon(outline, transform=axes.transData))
            canvas.colour_bar(axes, filled)
        axes.plot(visited[:, 0], visited[:, 1], "o", markersize=1.3, color="white", alpha=0.8)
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
