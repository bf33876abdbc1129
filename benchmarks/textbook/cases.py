"""One system and one seed as a user's files: noisy data in random units, and guesses or a black box."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from scipy.optimize import least_squares

from benchmarks.textbook.reference import DIFFERENCE_STEP, observed, solve
from benchmarks.textbook.system import System, Values

STATE_DECADES, TIME_DECADES, GUESS_FACTOR = 9, 6, 10
NOISE_RANGE, BOX_NOISE = (0.01, 0.1), 0.05  # As shares of each clean column's standard deviation.
BOX_TRAJECTORIES, BOX_SAMPLES = 4, 70


def _log_uniform(random: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


class Case(ABC):
    mode: str
    times: np.ndarray
    data: np.ndarray  # (trajectories, samples, columns), in natural units.

    def __init__(self, system: System, seed: int, natural_units: bool) -> None:
        self.system, self.seed = system, seed
        self.random = np.random.default_rng([zlib.crc32(f"{self.mode} {system.name}".encode()), seed])
        decades = {base: TIME_DECADES if base == "T" else STATE_DECADES for base in system.base_dimensions}
        drawn = {base: 10 ** self.random.uniform(-most, most) for base, most in decades.items()}
        self.units = dict.fromkeys(drawn, 1.0) if natural_units else drawn
        self.factors = system.factors(self.units)

    @abstractmethod
    def write(self, folder: Path) -> Path:
        """Write input.csv, and return fit.yaml beside it."""

    def _add_noise(self, clean: np.ndarray, share: float) -> np.ndarray:
        return clean + share * clean.std((0, 1)) * self.random.standard_normal(clean.shape)

    def _table(self, values: np.ndarray, columns: list[str]) -> pd.DataFrame:
        count, samples, _ = values.shape
        natural = {"t": np.tile(self.times, count)} | dict(zip(columns, np.vstack(values).T, strict=True))
        scaled = {name: column * self.factors[name] for name, column in natural.items()}
        return pd.DataFrame({"id": np.repeat(np.arange(count), samples)} | scaled)

    def _write(self, folder: Path, table: pd.DataFrame, kind: str, **sections: dict[str, Any]) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        table.to_csv(folder / "input.csv", index=False)
        dataset = {"path": "input.csv", "time": "t", "trajectory": "id"} | sections.pop("dataset", {})
        defaults = [{"override /model": kind}, {"override /dataset": "table"}]
        text = yaml.safe_dump({"defaults": defaults, "dataset": dataset, **sections}, sort_keys=False)
        (folder / "fit.yaml").write_text(text, encoding="utf-8")
        return folder / "fit.yaml"


class KnownEquations(Case):
    """Half of the cases bound their parameters below by zero. The others leave that unsaid.

    Constants and known starts are covariates, so that new units need no new compiled code, unless `literal`.
    """

    mode = "equations"

    def __init__(
        self,
        system: System,
        seed: int,
        natural_units: bool = False,
        noise: float | None = None,
        literal: bool = False,
    ) -> None:
        super().__init__(system, seed, natural_units)
        drawn = _log_uniform(self.random, *NOISE_RANGE)
        self.noise, self.literal, self.times = noise or drawn, literal, system.times
        self.positive = bool(self.random.integers(2))
        self.guess = {name: self._guess(name) * self.factors[name] for name in system.truth}
        self.data = self._add_noise(observed(system, system.truth), self.noise)

    def _guess(self, name: str) -> float:
        truth, highest = self.system.truth[name], self.system.max.get(name, np.inf)
        return _log_uniform(self.random, truth / GUESS_FACTOR, min(truth * GUESS_FACTOR, highest))

    def bounds(self, name: str) -> dict[str, float]:
        """In the case's units. A parameter with an upper bound always has the lower one."""
        if name in self.system.max:
            return {"min": 0.0, "max": self.system.max[name] * self.factors[name]}
        return {"min": 0.0} if self.positive else {}

    def natural(self, parameters: Values) -> dict[str, float]:
        return {name: float(parameters[name]) / self.factors[name] for name in self.system.truth}

    def residuals(self, parameters: Values) -> np.ndarray:
        """At parameters in natural units, with each column over its standard deviation, as in `loss=mse`."""
        return ((observed(self.system, parameters) - self.data) / self.data.std((0, 1))).ravel()

    def optimum(self, cache: Path) -> dict[str, Any]:
        """The least squares nearest the truth: `sse`, `variance`, and each `value` and `stderr`."""
        key = hashlib.sha256(repr(self.system).encode() + self.data.tobytes()).hexdigest()[:20]
        path = cache / f"{self.system.name}-{key}.json"
        if not path.is_file():
            unfinished = path.with_suffix(".part")
            unfinished.write_text(json.dumps(self._least_squares), encoding="utf-8")
            unfinished.replace(path)
        return json.loads(path.read_bytes())

    @cached_property
    def _least_squares(self) -> dict[str, Any]:
        names, truth = list(self.system.truth), np.array(list(self.system.truth.values()))

        def named(values: np.ndarray) -> dict[str, float]:
            return dict(zip(names, values.tolist(), strict=True))

        highest = np.array([self.system.max.get(name, np.inf) for name in names]) / truth
        fit = least_squares(
            lambda ratios: self.residuals(named(ratios * truth)),
            np.ones(len(names)),
            bounds=(0, highest),
            diff_step=DIFFERENCE_STEP,
            ftol=1e-6,
        )
        variance = 2 * fit.cost / (self.data.size - len(names))
        stderr = np.sqrt(variance * np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))
        found = {"value": named(fit.x * truth), "stderr": named(stderr * truth)}
        return {"sse": 2 * fit.cost, "variance": variance, **found}

    def write(self, folder: Path) -> Path:
        system, table = self.system, self._table(self.data, list(self.system.observe))
        constants = pd.DataFrame(system.constants)
        parameters: dict[str, Any] = {
            name: {"init": x, **self.bounds(name)} for name, x in self.guess.items()
        }
        covariates = []
        for name, values in constants.items():
            if self.literal and values.nunique() == 1:
                parameters[name] = float(values[0] * self.factors[name])
            else:
                table[name] = np.repeat(values.to_numpy(), len(self.times)) * self.factors[name]
                covariates.append(name)
        model = {
            "states": system.starts,
            "parameters": parameters,
            "define": system.define,
            "equations": system.equations,
            "observe": system.observe if set(system.observe) - set(system.starts) else {},
            "events": system.events,
        }
        model = {key: part for key, part in model.items() if part}
        return self._write(folder, table, "equations", dataset={"covariates": covariates}, model=model)


class BlackBox(Case):
    """A few trajectories from random starts, with every state measured."""

    mode = "black-box"

    def __init__(
        self, system: System, seed: int, natural_units: bool = False, noise: float | None = None
    ) -> None:
        super().__init__(system, seed, natural_units)
        self.noise, self.times = (
            noise or BOX_NOISE,
            np.linspace(0, system.box_until or system.until, BOX_SAMPLES),
        )
        low, high = np.array([system.box[state] for state in system.starts]).T
        starts = self.random.uniform(low, high, (BOX_TRAJECTORIES, len(low)))
        values = system.constants[0] | system.truth
        self.clean = np.array([solve(system, values, self.times, start) for start in starts])
        self.data = self._add_noise(self.clean, self.noise)

    def distance(self, predictions: pd.DataFrame) -> float:
        """The root mean square from the clean paths, in units of the noise. Infinite if rows are missing."""
        states = list(self.system.starts)
        paths = predictions.sort_values(["trajectory", "t"])[states].to_numpy()
        if paths.size != self.clean.size or not np.isfinite(paths).all():
            return np.inf
        errors = paths / [self.factors[state] for state in states] - np.vstack(self.clean)
        return float(np.sqrt(np.mean((errors / (self.noise * self.clean.std((0, 1)))) ** 2)))

    def write(self, folder: Path) -> Path:
        """truth.csv has the clean paths."""
        states = list(self.system.starts)
        file = self._write(folder, self._table(self.data, states), "mlp")
        self._table(self.clean, states).to_csv(folder / "truth.csv", index=False)
        return file
