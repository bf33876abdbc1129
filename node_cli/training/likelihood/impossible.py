"""Errors that name the row at which a likelihood cannot be evaluated."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from torch import Tensor

from node_cli.diagnostic import Code, Diagnostic
from node_cli.expressions.shapes import element_names
from node_cli.ode.problem import Ints
from node_cli.training.likelihood.density import Group
from node_cli.training.likelihood.measurements import Measurements, at_row
from node_cli.training.likelihood.noise import NoiseParameters
from node_cli.training.timeline import Flags, Timeline


def refuse_blank_cells(
    noise: NoiseParameters, measurements: Measurements, scored: Flags, timeline: Timeline
) -> None:
    for entry, reads in zip(measurements.entries, noise.reads, strict=True):
        measured, grid = scored[:, entry.quantity.columns], entry.quantity.grid
        for name, shape in reads.items():
            columns = element_names(name, shape)
            if elementwise := grid is not None and shape == grid.shape:
                columns = [columns[i] for i in np.flatnonzero(np.asarray(grid) >= 0)]
            needed = measured if elementwise else measured.any(1, keepdims=True)
            for row, element in np.argwhere(needed & np.isnan(timeline.columns(columns))).tolist():
                message = f"The noise of {entry.quantity.name} needs '{columns[element]}', which is empty"
                raise at_row(timeline, row, message, "Fill in the cell, or leave the measurement out.")


def why_impossible(
    parts: Iterable[tuple[Group, Tensor]], measurements: Measurements, timeline: Timeline, rows: Ints
) -> Diagnostic | None:
    """From each group's raw values. A prediction that is not finite is left to the search for its cause."""
    for group, raw in parts:
        values, bounded = raw.numpy(), group.distribution.discrete or group.distribution.logarithmic
        bad = ~((values > 0) & np.isfinite(values))
        bad[:, 0] = bounded & (values[:, 0] <= 0) & ~group.allows_zero.numpy()
        for cell, index in np.argwhere(bad & np.isfinite(values[:, :1])).tolist():
            entry, row = measurements.entries[int(group.quantities[cell])], int(rows[group.samples[cell]])
            name, value = timeline.model.observation.names[group.columns[cell]], values[cell, index]
            if index:
                key = entry.parameter_keys[index - 1]
                found = "zero" if value == 0 else "negative" if value < 0 else "not finite"
                message = f"The {key} of {name} must be above zero, and it is {found}"
                fix = (
                    f"Add a floor to {entry.key}.{key}, as in sqrt(a^2 + (b*{name})^2), or change the guess."
                )
                if entry.config.distribution == "student" and key == "sd":
                    fix += " With a df of 2 or less there is no sd: give `scale`."
            else:
                measured = measurements.values[row, group.columns[cell]]
                message = f"{name} is {entry.config.distribution}, and cannot be {measured:g} where "
                message += f"the model has {value:g}"
                fix = "Change the guess or the start, add a background to the prediction, or skip the row."
            return replace(at_row(timeline, row, message, fix).diagnostic, code=Code.NON_FINITE)
    return None
