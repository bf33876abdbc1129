"""Which plots a run gets."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from node_cli import interrupt
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.report import (
    array_plots,
    module_plots,
    network_plots,
    own_loss_plots,
    path_plots,
    regression_plots,
    residual_plots,
    rest_plots,
    series_plots,
    training_plots,
)
from node_cli.report.browser import browser
from node_cli.report.canvas import Plot, house_style
from node_cli.report.curves import Curves
from node_cli.report.markup import Html
from node_cli.report.view import View

Painter = Callable[[Curves], Iterator[Plot]]


def draw(view: View) -> tuple[list[Plot], Html]:
    """The plots, and the browser of trajectories.

    What cannot be drawn is a warning: it must not cost the run its result, or the other plots.
    """
    plots, panels = [], Html()
    with house_style():
        curves = Curves(view)
        for painter in _painters(curves):
            interrupt.poll()
            try:
                for plot in painter(curves):
                    plots.append(plot)
                    interrupt.poll()
            except Exception as error:
                view.findings.append(_not_drawn(painter.__name__, error))
        try:
            panels = browser(curves)
        except Exception as error:
            view.findings.append(_not_drawn("trajectories", error))
    return plots, panels


def _painters(curves: Curves) -> list[Painter]:
    if curves.model.own_loss:
        return [own_loss_plots.learned, training_plots.loss, own_loss_plots.metrics]
    if curves.dataset.image_shape and curves.model.dynamics is None:
        return [
            regression_plots.picture,
            regression_plots.pixel_residuals,
            training_plots.loss,
            training_plots.waterfall,
        ]
    if curves.model.dynamics is None:
        return [
            regression_plots.regression,
            residual_plots.observed,
            residual_plots.residuals,
            training_plots.loss,
            training_plots.waterfall,
        ]
    hidden = [series_plots.unmeasured, array_plots.hidden_arrays]
    if curves.measured:
        first = [
            series_plots.fit,
            rest_plots.steady_states,
            array_plots.measured_arrays,
            array_plots.profiles,
            path_plots.plane,
            residual_plots.observed,
            residual_plots.residuals,
            *hidden,
        ]
    else:
        first = [*hidden, path_plots.ends]
    trained = [
        training_plots.loss,
        training_plots.waterfall,
        training_plots.parameters,
        training_plots.array_parameters,
    ]
    if not curves.in_time:
        return [rest_plots.steady_states, network_plots.networks, *trained]
    return [*first, path_plots.phase, network_plots.networks, module_plots.learned, *trained]


def _not_drawn(name: str, error: Exception) -> Diagnostic:
    lead = f"The plot '{name}' could not be drawn."
    if isinstance(error, DiagnosticError):
        return replace(error.diagnostic, message=f"{lead} {error.diagnostic.message}", severity="warning")
    fix = "The results are not affected, and predictions.csv has the numbers. Please report this."
    return Diagnostic(Code.INTERNAL_ERROR, f"{lead} {type(error).__name__}: {error}", fix, "warning")
