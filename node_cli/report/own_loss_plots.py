"""The plots of `model=module`: the module's own, and its metrics by step."""

import inspect
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from node_cli.checks.rules.user_errors import explain
from node_cli.data.dataset import SPLITS
from node_cli.report.canvas import COLOURS, DPI, Canvas, Plot, rendered
from node_cli.report.curves import Curves
from node_cli.report.fields import drawable
from node_cli.report.series_plots import MOST_PANELS, omitted
from node_cli.report.training_plots import draw_by_step
from node_cli.runs.loss_log import COLUMNS, VALIDATION_PREFIX
from node_cli.training.tasks.module import ModuleTask

_MOST_ITEMS, _INCHES = 1000, (9, 4)


def learned(curves: Curves) -> Iterator[Plot]:
    """`plot(figure, batch)` gets items of the test set, or else of the validation or the training set."""
    task = curves.view.shown
    if not isinstance(task, ModuleTask) or not callable(plot := getattr(task.own.module, "plot", None)):
        return
    figure = Figure(_INCHES, DPI, layout="constrained")
    chosen = np.sort(np.random.default_rng(0).permutation(task.indices)[:_MOST_ITEMS])
    task.own.effects.begin()
    try:
        with task.solving(), torch.set_grad_enabled(task.own.needs_autograd):
            plot(figure, task.batch(chosen))
        png = rendered(figure)
    except Exception as error:
        cause = task.own.fault(f"raised {type(error).__name__}: {error}", "Correct it.", "plot").diagnostic
        cause = found if (found := explain(error)).file == cause.file else cause
        message = f"The module's plot(figure, batch) could not be drawn. {cause.message}"
        curves.view.findings.append(replace(cause, message=message, severity="advice"))
        return
    finally:
        task.own.effects.restore()
    caption = " ".join((inspect.getdoc(plot) or "The module's own plot.").partition("\n\n")[0].split())
    yield Plot("learned", f"{caption} It was given {SPLITS[task.split]} items.", png, figure.get_figwidth())


def metrics(curves: Curves) -> Iterator[Plot]:
    log = pd.read_csv(curves.view.folder / "loss.csv", dtype=float)
    names = list(dict.fromkeys(x.removeprefix(VALIDATION_PREFIX) for x in log.columns if x not in COLUMNS))
    if not names or log.empty:
        return
    canvas, step, start = Canvas.for_series(len(names[:MOST_PANELS])), log["step"] - 1, log["start"]
    for name in names[:MOST_PANELS]:
        axes = canvas.panel("steps taken", name)
        for split, column, colour in zip(SPLITS, (name, VALIDATION_PREFIX + name), COLOURS, strict=False):
            if column in log:
                draw_by_step(
                    axes, step.to_numpy(), drawable(log[column].to_numpy()), start.to_numpy(), colour
                )
                canvas.legend[split] = Line2D([], [], color=colour)
    canvas.drop_repeated_labels()
    caption = "The module's metrics, on each step's batch and on the validation items."
    yield canvas.finish("loss-metrics", caption + omitted(len(names[:MOST_PANELS]), len(names), "metrics"))
