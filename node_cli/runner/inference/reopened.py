"""A finished run's fit, made again from its folder."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from node_cli.config.schema import Config
from node_cli.data.dataset import TRAIN, Dataset, Floats
from node_cli.diagnostic import Code
from node_cli.models.model import Model
from node_cli.ode.config import SensitivityConfig
from node_cli.ode.method import Sensitivity
from node_cli.phases import phase
from node_cli.runner.build.assembly import assemble
from node_cli.runs.checkpoint import read_checkpoint
from node_cli.tensors import to_host
from node_cli.training.backend import Placement, Ranks
from node_cli.training.config import LOSSES_WITH_ERRORS
from node_cli.training.estimate import Estimate, no_intervals
from node_cli.training.refit import refitted, weights_kept
from node_cli.training.stages import Stage

_ON_THE_NOISE = (
    Code.CORRELATED_RESIDUALS,
    Code.UNEQUAL_NOISE,
    Code.WRONG_NOISE,
    Code.FEW_SAMPLES,
    Code.NOISY_START,
)


@dataclass(frozen=True)
class Reopened:
    estimate: Estimate
    others: list[Floats]  # Where the run's starts ended, best first, if that is all listed parameters.


@phase("Linearising the fit")
def reopened(folder: Path, config: Config, dataset: Dataset, model: Model, placement: Placement) -> Reopened:
    if config.loss.name not in LOSSES_WITH_ERRORS:
        message = f"loss={config.loss.name} says nothing of the noise, so this run has no intervals."
        raise no_intervals(message, f"Train it with one of the losses {', '.join(LOSSES_WITH_ERRORS)}.")
    if config.sensitivity.name == Sensitivity.ADJOINT:  # It gives no Jacobian.
        config = replace(config, sensitivity=SensitivityConfig())
    trainer, setup = (
        read_checkpoint(folder, "last")[0]["trainer"],
        assemble(config, dataset, model, placement, Ranks()),
    )
    stage = _last_stage(trainer, config)
    task = setup.tasks.get(TRAIN, stage.scope._replace(window=None)).with_penalty(stage.penalty)
    fit = Estimate.at(task, task.start_from(setup.variables.read()))
    if len(fit.x) > setup.variables.size:  # The starts of segments are not kept with the model.
        with weights_kept(task, fit.x):
            fit = Estimate.at(task, refitted(task, fit.x, fit.noise, range(setup.variables.size))[1])
    return Reopened(fit, _other_ends(trainer, fit))


def caveats(folder: Path) -> list[str]:
    """The run's findings that its residuals are not the noise which its intervals take them for."""
    with suppress(OSError, ValueError, LookupError):
        findings = json.loads((folder / "diagnostics.json").read_bytes())["findings"]
        # As advice, wrong-noise is of a noise that is too wide, or of a sigma whose size is not used.
        findings = [f for f in findings if (f["code"], f["severity"]) != (Code.WRONG_NOISE, "advice")]
        codes = dict.fromkeys(each["code"] for each in findings if each["code"] in _ON_THE_NOISE)
        return [
            f"The run's finding {code} holds here too: the intervals may be too narrow." for code in codes
        ]
    return []


def _last_stage(trainer: dict[str, Any], config: Config) -> Stage:
    """Of the start that is reported."""
    best, finishes = trainer["position"]["best_start"], trainer.get("finishes", [])
    if trainer["best"] is not None and best < len(finishes):
        return Stage(**finishes[best]["stages"][-1])
    return (
        Stage(**trainer["route"]["stages"][-1])
        if "route" in trainer
        else Stage("lm", 1, config.train.segment)
    )


def _other_ends(trainer: dict[str, Any], fit: Estimate) -> list[Floats]:
    variables, x = fit.task.variables, to_host(fit.x)
    if not fit.task.space.named.all():
        return []
    places = list(variables.listed.values())
    ends = [
        each["values"]
        for each in sorted(trainer.get("finishes", []), key=lambda each: each["loss"])
        if np.isfinite(each["loss"])
    ]
    ends.append(to_host(trainer["optimizer"]["x"])[places])
    found = np.tile(x, (len(ends), 1))
    found[:, places] = ends
    return list(found)
