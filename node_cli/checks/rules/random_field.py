"""A field that gives another result at each call, under a solver that chooses its own steps."""

from contextlib import suppress

import numpy as np
import torch

from node_cli.checks.probing import preserved
from node_cli.compiler.unsupported import Unsupported
from node_cli.compiler.verify import changing_line
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError
from node_cli.engines.native.examples import as_function, definition_of, users_parts
from node_cli.ode.method import Method
from node_cli.ode.system import Point
from node_cli.tensors import to_host
from node_cli.training.backend import Placement
from node_cli.training.probes import measured_states, points_along
from node_cli.training.timeline import Timeline

_POINTS = 16
_ERROR_WEIGHTS = 0.1  # About the Euclidean norm of b - b̂ in an embedded pair: 0.08 in dopri5.
_NOTICED_STEPS, _HOPELESS_STEPS = 10, 10_000


def random_field(timeline: Timeline, placement: Placement, method: Method) -> list[Diagnostic]:
    """A warning; or it raises, if the noise would make every solve all but endless."""
    model = timeline.model
    if not (method.adaptive and model.dynamics and users_parts(model.dynamics.field)):
        return []
    points = points_along(timeline, measured_states(timeline), placement, _POINTS)
    assert points is not None
    steps, place = 0.0, definition_of(model.dynamics.field)
    # If the module raises at these points, training will say so where it matters.
    with preserved(model, placement), torch.no_grad(), suppress(Exception, Unsupported):
        steps = _steps_for_noise(timeline, points, method)
        if steps > _NOTICED_STEPS:
            place = changing_line(as_function(model.dynamics.field, points, model.weights)) or place
    if steps <= _NOTICED_STEPS:
        return []
    file, line = place or (None, None)
    message = (
        "The field gives another result at each call, as dropout or noise does. An adaptive solver takes "
        f"that for its own error, and would need about {float(f'{steps:.1g}'):,.0f} steps for each solve."
    )
    fix = "Use fixed steps, as with solver=rk4 optimizer=adam, or draw the noise once, outside forward."
    if steps > _HOPELESS_STEPS:
        raise DiagnosticError(Diagnostic(Code.RANDOM_FIELD, message, fix, file=file, line=line))
    return [Diagnostic(Code.RANDOM_FIELD, message, fix, "warning", file=file, line=line)]


def _steps_for_noise(timeline: Timeline, points: Point, method: Method) -> float:
    """Noise of size σ adds h σ |b - b̂| to the error estimate of a step h, however short that is."""
    field = timeline.model.system.field
    noise = (to_host(field(points)) - to_host(field(points))) / np.sqrt(2)
    tolerance = np.min(method.atol) + method.rtol * np.abs(to_host(points.y)).max(0)
    scaled = np.nan_to_num(noise / tolerance, posinf=0, neginf=0)
    return float(timeline.time.max() * _ERROR_WEIGHTS * np.sqrt((scaled**2).mean()))
