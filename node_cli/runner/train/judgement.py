"""The findings on a finished fit: its residuals, its convergence and its parameters."""

import math
from collections.abc import Iterator

import numpy as np

from node_cli.checks.rules.missed_effect import missed_effect
from node_cli.data.dataset import Floats
from node_cli.diagnostic import Code, Diagnostic, Severity, summarised
from node_cli.models.config import EquationsConfig, HamiltonianConfig, MlpConfig
from node_cli.ode.problem import Ints
from node_cli.runner.build.assembly import Setup
from node_cli.runner.train.barrier import failure_ahead
from node_cli.runner.train.noisy_starts import noisy_start
from node_cli.runner.train.wrong_noise import judge_noise
from node_cli.tensors import to_host
from node_cli.training.config import LOSSES_WITH_ERRORS
from node_cli.training.loop import Trainer
from node_cli.training.misfit import Grade, Misfit
from node_cli.training.patches import Correlation, Patch, correlation_in_space, worst_patch
from node_cli.training.quantities import observed_quantities
from node_cli.training.review import Review, StopReason
from node_cli.training.simulation import Simulation
from node_cli.training.uncertainty import Uncertainty, on_bounds, shifts

_OF_NOISE = (".sd", ".scale", ".df", ".dispersion")
_NEARLY_ONE = 0.9999
_STILL_MOVING = 3.0  # Standard errors. Fitting the noise alone may move a parameter by about one.
_UNDETERMINED = 0.5  # A standard error, as a share of its value.
_NO_MAGNITUDE = 10.0  # Likewise, on a log scale: the standard error of the logarithm.
_MISSED_IN_SEGMENTS = 1e-3  # A share of the signal.
_SPREAD_FACTOR, _FEWEST_SAMPLES = 5.0, 20
_WORSE_THAN_THE_MEAN = 1.2  # A share of the variance of all columns together.
_OTHER_UNIT = 1000  # A factor between a value and its guess.
_CORRELATED = 0.2  # Errors are then about a fifth larger than stated.


def judge(setup: Setup, trainer: Trainer, review: Review, errors: Uncertainty) -> Iterator[Diagnostic]:
    # Nobody expects a run that was cut short on purpose to fit, and not-converged says so.
    unfinished = review.stop_reason == StopReason.STEPS and _steps_are_the_users(setup)
    if not unfinished:
        yield from filter(None, [noisy_start(setup, review, trainer.horizon)])
    misfit, residuals = review.misfit, review.errors
    patch = worst_patch(residuals) if residuals and not unfinished else None
    if misfit and misfit.grade >= Grade.IMPERFECT and not unfinished:
        yield _poor_fit(setup, trainer, misfit, patch)
    elif patch:
        message = f"The fit is off in one place. {_where(setup, patch)}."
        yield Diagnostic(Code.POOR_FIT, message, _remedy(setup, trainer), _severity(patch))
    elif misfit and misfit.untestable and not unfinished:
        yield _few_samples(misfit, bool(residuals and residuals.unexplained > _WORSE_THAN_THE_MEAN))
    yield from list(_still_moving(setup, trainer, review, errors)) or _not_converged(setup, trainer, review)
    if errors.stderr:
        yield from filter(None, [missed_effect(review)])
    yield from judge_noise(review, errors, setup.config.loss)
    if errors.withheld and not unfinished:
        yield _not_checked(errors.withheld)
    yield from _per_second(setup, trainer, review)
    yield from _on_bounds(review)
    yield from _not_identifiable(review, errors, "advice" if unfinished else "warning")
    if trainer.horizon:
        yield _short_horizon(setup, trainer.horizon)
    if errors.stderr and review.near_minimum:
        yield from _correlated(misfit, correlation_in_space(residuals) if residuals else None)
        if errors.widened:
            yield _unequal_noise(setup, errors.widened)


def _key(name: str) -> str:
    """The estimated noise of a column has a name such as y.sd."""
    return "loss.noise" if name.endswith(_OF_NOISE) else f"model.parameters.{name.partition('[')[0]}"


def _not_checked(reason: str) -> Diagnostic:
    message = (
        f"The fit was not linearised, since {reason}. So there are no standard errors, and nothing shows "
        "that the data determine the parameters."
    )
    fix = "Compare the parameters of runs from other guesses, or fit fewer values, or less of the data."
    return Diagnostic(Code.NOT_CHECKED, message, fix, "warning")


def _on_bounds(review: Review) -> Iterator[Diagnostic]:
    bound, variables = on_bounds(review.task, review.x), review.task.variables
    if names := [
        name for name, i in variables.listed.items() if bound[i] and not variables.scalars[i].of_noise
    ]:
        message = f"On a bound, and so with no standard error: {summarised(names)}."
        fix = "Widen the bound if values beyond it are possible; if not, make the parameter a constant."
        yield Diagnostic(Code.AT_BOUND, message, fix, "warning", key=_key(names[0]))


def _per_second(setup: Setup, trainer: Trainer, review: Review) -> Iterator[Diagnostic]:
    """The fit may be right, but in seconds, where the guesses were in hours or days."""
    if not setup.dataset.unit_doubt:
        return
    guesses, values = np.abs(to_host(trainer.guess)), np.abs(to_host(review.x))
    for name, place in setup.variables.listed.items():
        least, most = sorted([guesses[place], values[place]])
        if 0 < _OTHER_UNIT * least < most:
            message = f"{name} ended over {_OTHER_UNIT:,} times from its guess, with the time in seconds."
            yield Diagnostic(Code.AMBIGUOUS_TIME, message, setup.dataset.unit_doubt, "advice", key=_key(name))
            return


def _not_identifiable(review: Review, errors: Uncertainty, severity: Severity) -> Iterator[Diagnostic]:
    """Precise data can fix two values however correlated they are, so their errors have the last word."""
    values = {name: abs(float(review.x[i])) for name, i in review.task.variables.listed.items()}
    twins = [
        name
        for name, row in (errors.correlations or {}).items()
        if any(other != name and abs(r) > _NEARLY_ONE for other, r in row.items())
        and errors.stderr.get(name, math.inf) > _UNDETERMINED * values[name]
    ]
    if names := list(dict.fromkeys([*errors.inseparable, *twins])):
        message = "Other trained values can make up for a change in these, so the data cannot fix them"
        ways = ["Make one a constant", "fit their combination", "measure another state"]
        ways += ["penalise the network"] * bool(review.task.variables.model.networks)
        fix = f"{', '.join(ways[:-1])}, or {ways[-1]}."
        yield Diagnostic(
            Code.NOT_IDENTIFIABLE, f"{message}: {summarised(names)}.", fix, severity, key=_key(names[0])
        )
    variables = review.task.variables
    logs = (
        name
        for name, i in variables.listed.items()
        if variables.scalars[i].logarithmic and not variables.scalars[i].of_noise
    )
    if names := [n for n in logs if errors.stderr.get(n, 0) > _NO_MAGNITUDE * values[n] and n not in names]:
        message = "These are so small or so large that the data cannot fix even their order of magnitude"
        fix = (
            "Remove the term or make the value a constant. If it may be zero or negative, leave out `scale`."
        )
        yield Diagnostic(
            Code.NOT_IDENTIFIABLE, f"{message}: {summarised(names)}.", fix, severity, key=_key(names[0])
        )


def _steps_are_the_users(setup: Setup) -> bool:
    config = setup.config
    return config.train.steps is not None or (config.optimizer.name == "auto" and bool(config.train.stages))


def _not_converged(setup: Setup, trainer: Trainer, review: Review) -> Iterator[Diagnostic]:
    reason, shortfall = review.stop_reason, review.shortfall
    if reason.converged:
        return
    severity: Severity = "warning"
    if reason == StopReason.FAILED_SOLVES:
        message = "Training stopped against points where the model cannot be solved, not at a minimum."
        fix = (
            "Bound the parameters to where the equations hold, or guard the term that fails, as in max(x, 0)."
        )
        if failure := failure_ahead(review):
            message += f" Just beyond: {failure.message}"
            fix = fix if failure.code == Code.NON_FINITE else failure.fix
    elif reason == StopReason.STALLED:
        message = "No step lowers the loss, although its slope is not zero."
        fix = "Look for a parameter that has run far from its guess, and bound it; or tighten solver.rtol."
    else:
        message = "Training ran out of steps before it reached a minimum."
        fix = (
            "Resume the run with a larger train.steps"
            + ", or use optimizer=auto" * (not trainer.automatic)
            + "."
        )
        # A network can always improve, and an objective has no measure of how far there is to go.
        harmless = review.near_minimum if shortfall is not None or review.misfit else True
        severity = "advice" if harmless or _steps_are_the_users(setup) else "warning"
    if shortfall is not None and setup.config.loss.name in LOSSES_WITH_ERRORS:
        message += f" The minimum seems about {math.sqrt(shortfall):.2g} standard errors away."
    yield Diagnostic(Code.NOT_CONVERGED, message, fix, severity)


def _still_moving(
    setup: Setup, trainer: Trainer, review: Review, errors: Uncertainty
) -> Iterator[Diagnostic]:
    """Beside a network, the residuals can be noise while a parameter is still far from where it will end."""
    if not errors.stderr or review.ending != StopReason.STEPS or trainer.stages[-1].optimizer == "lm":
        return
    if review.shortfall is not None or review.equations is None or review.exact or not review.near_minimum:
        return
    moves = shifts(review.task, review.x, review.equations)
    distance, name = max((moves[name] / (error or math.inf), name) for name, error in errors.stderr.items())
    if distance > _STILL_MOVING:
        message = (
            f"Training ran out of steps with {name} about {distance:.2g} standard errors from a minimum."
        )
        severity: Severity = "warning" if trainer.automatic and not _steps_are_the_users(setup) else "advice"
        yield Diagnostic(Code.NOT_CONVERGED, message, "Resume the run with a larger train.steps.", severity)


def _left(misfit: Misfit) -> str:
    return f"{100 * misfit.unexplained:.2g}%" if misfit.unexplained < 0.995 else "all"


def _poor_fit(setup: Setup, trainer: Trainer, misfit: Misfit, patch: Patch | None) -> Diagnostic:
    message = f"The fit leaves {_left(misfit)} of the variance of {misfit.column} unexplained"
    if misfit.ratio > 2:
        times = f"{math.sqrt(misfit.ratio):.2g} times" if misfit.ratio < 1e4 else "over 100 times"
        message += f", in a pattern: its residuals are {times} the noise"
    if trainer.finishes:
        message += f". It is the best of {len(trainer.finishes) + 1} starts"
    weight = "The loss gives this column almost no weight; loss.scale=std makes the columns equal."
    fix = weight if misfit.minor and setup.config.loss.scale == "none" else _remedy(setup, trainer)
    if hidden := bool(trainer.horizon) and not misfit.minor and misfit.missed > _MISSED_IN_SEGMENTS:
        message += ". That is in short segments, which hide most of a model's error"
    if patch:
        message += f". {_where(setup, patch)}"
    severity: Severity = "warning" if misfit.grade == Grade.POOR or hidden else _severity(patch)
    return Diagnostic(Code.POOR_FIT, f"{message}.", fix, severity)


def _severity(patch: Patch | None) -> Severity:
    return "warning" if patch and patch.material else "advice"


def _where(setup: Setup, patch: Patch) -> str:
    timeline, (first, last) = setup.tasks.timeline, patch.rows
    elements = ", ".join(f"{start}:{end}" if end > start + 1 else f"{start}" for start, end in patch.spans)
    when = f"t = {timeline.t[first]:g}" + f" to {timeline.t[last]:g}" * (last > first)
    if len(timeline.trajectories) > 1:
        when += f" in trajectory {timeline.trajectories[timeline.owner[first]].id}"
    return (
        f"Over {patch.array}[{elements}] at {when}, the model is {'above' if patch.mean > 0 else 'below'} "
        f"the data by {100 * abs(patch.mean):.3g}% of their spread, which noise does not explain"
    )


def _few_samples(misfit: Misfit, worse_than_mean: bool) -> Diagnostic:
    message = (
        f"The fit leaves {_left(misfit)} of the variance of {misfit.column} unexplained. "
        f"With {misfit.samples} samples, that cannot be told from noise even if the equations are wrong."
    )
    fix = "Compare the RMSE with the noise that you expect, and see plots/residuals.png."
    message += " The data's own mean fits them better." * worse_than_mean
    return Diagnostic(Code.FEW_SAMPLES, message, fix, "warning" if worse_than_mean else "advice")


def _remedy(setup: Setup, trainer: Trainer) -> str:
    spec, look = setup.config.model, "See plots/residuals.png."
    if setup.config.loss.add or setup.model.penalty:
        look += (
            " The further terms may be pulling the fit from the data: compare with smaller factors on them."
        )
    if not trainer.planner.adapts:
        return (
            f"{look} It may be a local minimum: try optimizer=auto with no train.stages, or train.starts=16."
        )
    if isinstance(spec, MlpConfig | HamiltonianConfig):
        hidden = "model.latent=1 for a state that is not measured, " * isinstance(spec, MlpConfig)
        return f"{look} Try {hidden}dataset.inputs for what drives the system, or a wider model.hidden."
    differ = isinstance(spec, EquationsConfig) and len(setup.dataset.trajectories) > 1
    own = ", and make a parameter per_trajectory if they differ" * (
        differ and not setup.model.trajectory_parameters
    )
    others = "or try other guesses, or train.starts=32"
    return f"{look} Check the equations, the initial values and the units{own}; {others}."


def _correlated(misfit: Misfit | None, in_space: Correlation | None) -> Iterator[Diagnostic]:
    found, factor = list[str](), 1.0
    if misfit and misfit.patterned and misfit.correlation > _CORRELATED:
        correlation = min(misfit.correlation, 0.99)
        found.append(f"residuals of {misfit.column} are correlated ({correlation:.2f})")
        factor = math.sqrt((1 + correlation) / (1 - correlation))
    if in_space and in_space.neighbours > _CORRELATED:
        found.append(f"elements of {in_space.array} have correlated residuals ({in_space.neighbours:.2f})")
        factor = max(factor, in_space.factor)
    if found:
        message = (
            f"Neighbouring {', and neighbouring '.join(found)}, which the standard errors do not allow for. "
            f"They may be about {factor:.2g} times too small."
        )
        fix = "Model what the residuals show, or treat the standard errors as lower bounds."
        yield Diagnostic(Code.CORRELATED_RESIDUALS, message, fix, "advice")


def _unequal_noise(setup: Setup, widened: dict[str, float]) -> Diagnostic:
    factor, name = max((factor, name) for name, factor in widened.items())
    message = (
        "The noise is not of one size, as the loss takes it to be. The standard errors were widened to allow "
        f"for that, by up to {factor:.2g} times ({name}). A loss that matches the noise gives closer values."
    )
    return Diagnostic(Code.UNEQUAL_NOISE, message, _weighting(setup), "advice")


def _weighting(setup: Setup) -> str:
    loss, quantities = setup.config.loss, observed_quantities(setup.model)
    if loss.sigma:
        return "Compare loss.sigma with plots/residuals.png. A floor that is too high has this effect."
    if loss.name == "log":
        return "Small values may be noisier than a share of their size. Try loss=mse with loss.sigma."
    y = quantities[0].name
    fix = (
        f"Give the noise's size, as in 'loss.sigma.{y}=sqrt({y} + 1)' for counts; or use loss=log if it is a "
        "share of the signal"
    )
    if loss.scale != "column" and any(len(each.columns) > 1 for each in quantities):
        fix += ", or loss.scale=column if it differs between an array's elements"
    return f"{fix}."


def horizon_time(setup: Setup, samples: int) -> float:
    timeline = setup.tasks.timeline
    return (samples - 1) * float(np.mean(np.diff(timeline.time)[np.diff(timeline.owner) == 0]))


def _short_horizon(setup: Setup, samples: int) -> Diagnostic:
    message = (
        "The dynamics are chaotic or unstable, so the model is fitted, scored and drawn in segments of "
        f"{samples} samples (a time of {horizon_time(setup, samples):.3g}). The whole path in "
        "predictions.csv parts from the data after a few of those."
    )
    fix = "Judge long forecasts by their range and rhythm, not point by point."
    return Diagnostic(Code.SHORT_HORIZON, message, fix, "advice")


def lost_attractor(whole: Simulation, segments: Simulation) -> list[Diagnostic]:
    """A model of chaos cannot follow the data for long, but it must go on moving about as much as they do.

    The fitted segments stand for the data, as they have none of its noise.
    """
    timeline, names = whole.timeline, whole.timeline.model.observation.names
    late = np.arange(len(timeline)) >= ((timeline.offsets[:-1] + timeline.offsets[1:]) / 2)[timeline.owner]
    for name, free, fitted in zip(names, whole.observables.T, segments.observables.T, strict=True):
        rows = late & np.isfinite(timeline.column(name) + free + fitted)
        spreads = [_spread(values[rows], timeline.owner[rows]) for values in (free, fitted)]
        if rows.sum() >= _FEWEST_SAMPLES and max(spreads) > _SPREAD_FACTOR * min(spreads):
            message = (
                "The model fits short segments, but left to itself it does not move as the data do. Late "
                f"in the record the spread of {name} is {spreads[0]:.2g}, not {spreads[1]:.2g}."
            )
            fix = "Compare predictions.csv with the data, and check the equations."
            return [Diagnostic(Code.POOR_FIT, message, fix, "warning")]
    return []


def _spread(values: Floats, owner: Ints) -> float:
    """The standard deviation about each trajectory's own mean."""
    means = np.bincount(owner, values) / np.maximum(np.bincount(owner), 1)
    return math.sqrt(np.sum((values - means[owner]) ** 2) / max(len(values), 1))
