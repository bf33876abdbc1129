"""node-train, through its public entry point. A step's time is read from the run's own loss.csv."""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import yaml

import node_cli
from benchmarks.contenders.contender import Contender
from benchmarks.contenders.torch_field import load_layers
from benchmarks.workloads import EQUATIONS, LEARNING_RATE, Workload
from node_cli.config.compose import compose_config
from node_cli.models.network import Network
from node_cli.runner.build import assembly
from node_cli.runner.build.devices import choose_placement, torch_settings
from node_cli.training.backend import Ranks

_WARM_UP = 2


def model_config(workload: Workload) -> dict[str, Any]:
    if workload.as_module:
        return {"_target_": "benchmarks.contenders.torch_field.Field", "workload": workload.name}
    states = [f"y{i}" for i in range(workload.states)]
    inputs, slopes = EQUATIONS[workload.physics] or (states, [f"n[{i}]" for i in range(len(states))])
    *hidden, outputs = workload.sizes[1:]
    network = {
        "inputs": inputs,
        "hidden": hidden,
        "outputs": outputs,
        "activation": workload.activation,
        "scale": 1,
    }
    events = (
        {"ground": {"when": "y1", "direction": "down", "stop": True}} if workload.physics == "fall" else {}
    )
    equations = dict(zip(states, slopes, strict=True))
    return {
        "states": dict.fromkeys(states),
        "networks": {"n": network},
        "equations": equations,
        "events": events,
    }


def write_experiment(workload: Workload, folder: Path) -> Path:
    count, samples = workload.trajectories, len(workload.times)
    values = workload.targets.transpose(1, 0, 2).reshape(count * samples, -1)
    leading = {"id": np.repeat(np.arange(count), samples), "t": np.tile(workload.times, count)}
    pd.DataFrame(leading | {f"y{i}": column for i, column in enumerate(values.T)}).to_csv(
        folder / "data.csv", index=False
    )
    groups = {
        "model": "custom" if workload.as_module else "equations",
        "dataset": "table",
        "optimizer": "adam",
        "device": workload.device,
    }
    experiment = {
        "defaults": [
            {f"override /{group}": name} for group, name in (groups | {"solver": workload.solver}).items()
        ],
        "dtype": workload.dtype,
        "dataset": {"path": "data.csv", "trajectory": "id"},
        "model": model_config(workload),
        "solver": {"step": workload.step}
        if workload.solver == "rk4"
        else {"rtol": workload.rtol, "atol": workload.atol},
        "optimizer": {"lr": LEARNING_RATE},
        "loss": {"scale": "none"},
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(experiment, sort_keys=False))
    return folder / "experiment.yaml"


class Ours(Contender):
    """The setting is a list of overrides."""

    def __init__(self, workload: Workload, setting: str, cold: bool = True) -> None:
        super().__init__(workload, setting)
        self.folder = tempfile.TemporaryDirectory()
        self.file = write_experiment(workload, Path(self.folder.name))
        if cold:
            os.environ["XDG_CACHE_HOME"] = self.folder.name  # Nothing has been compiled yet.

    @contextlib.contextmanager
    def given_weights(self) -> Iterator[None]:
        """A network would otherwise draw its own weights, and scale its inputs."""
        with (
            mock.patch.object(
                Network, "reset_parameters", lambda network: load_layers(network.linear, self.workload)
            ),
            mock.patch.object(Network, "fit_inputs", lambda network, inputs: None),
        ):
            yield

    def evaluate(self) -> tuple[float, np.ndarray, float, str]:
        config = compose_config(self.file, self.setting.split())
        placement = choose_placement(config, config.device.rehearse)
        with self.given_weights(), torch_settings(config, placement):
            module = assembly.user_module(config, [])
            dataset = assembly.load_dataset(config, module)
            model, began = assembly.build_model(config, dataset, module, placement), time.perf_counter()
            setup = assembly.assemble(config, dataset, model, placement, Ranks())
            found = setup.tasks.get().gradient(setup.variables.read())
            gradient = found.gradient.cpu().numpy()
        return found.loss, gradient, time.perf_counter() - began, setup.backend.engine.name

    def loss_and_gradient(self) -> tuple[float, np.ndarray]:
        return self.evaluate()[:2]

    def first_step(self) -> float:
        return self.evaluate()[2]

    def engine(self) -> str:
        return self.evaluate()[3]

    def time(self, steps: int) -> float:
        with (
            tempfile.TemporaryDirectory() as run,
            self.given_weights(),
            contextlib.redirect_stdout(quiet := io.StringIO()),
            contextlib.redirect_stderr(quiet),
        ):
            with mock.patch("node_cli.runner.train.run.write_report"):  # It comes after the last step.
                overrides = [*self.setting.split(), f"train.steps={_WARM_UP + steps}", f"hydra.run.dir={run}"]
                result = node_cli.train(self.file, overrides)
            assert result.status == "completed", result.reason
            assert self.workload.device == "cpu" or result.engine == "native", quiet.getvalue()
            seconds = pd.read_csv(Path(run, "loss.csv"))["seconds"]
        return float(seconds.iloc[-1] - seconds.iloc[_WARM_UP - 1]) / steps
