"""`node-distill`: from a trained model to equations with a short formula in place of each network."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from node_cli.config.schema import Config, DeviceConfig
from node_cli.data.dataset import TRAIN, Dataset
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config
from node_cli.distill.adequacy import Comparison, Errors, Misfit
from node_cli.distill.as_equations import as_equations, shape_in, started_at
from node_cli.distill.library import Library, Term
from node_cli.distill.refit import Candidate, Refitter
from node_cli.distill.search import Evidence, Front, Search, independent_samples, nearly_as_good
from node_cli.distill.summary import Distilled
from node_cli.distill.visits import imitation, visited_arguments
from node_cli.engines.registry import capabilities_of
from node_cli.expressions.parser import parse
from node_cli.models.config import EquationsConfig
from node_cli.models.model import Model
from node_cli.models.paths import reads_path
from node_cli.ode.config import SensitivityConfig
from node_cli.ode.method import Method
from node_cli.phases import phase
from node_cli.runner.build.assembly import Setup, assemble, build_model
from node_cli.runner.build.devices import torch_settings
from node_cli.runner.inference.grid import Sampling, resample
from node_cli.runner.trained import TrainedModel
from node_cli.training.backend import Ranks
from node_cli.training.config import OptimizerConfig, TrainConfig
from node_cli.training.plan import estimates_start
from node_cli.training.simulation import Simulation, simulate
from node_cli.training.tasks.task import Scope, Task
from node_cli.training.terms import added_texts, path_texts

_FEWEST_VISITS, _MOST_TERMS_EACH = 300, 8
_FEWEST_VALUES_A_WEIGHT = 4  # With this many, fitting the noise lowers the loss by about a quarter at most.


def distill(trained: TrainedModel, degree: int | None, extra: Sequence[str], size: int | None) -> Distilled:
    config, dataset = _plain(trained.config), trained.dataset
    spec = as_equations(config.model, trained.model)
    _check_terms(config, trained.model)
    library = Library(
        spec, config.loss.minimize, dataset.columns, degree, extra, partial(shape_in, trained.model)
    )
    with torch_settings(config, trained.placement), phase("Distilling"):
        original = assemble(config, dataset, trained.model, trained.placement, Ranks())
        return _Distiller(original, library).result(size)


def _check_terms(config: Config, model: Model) -> None:
    """The search follows a network neither into an integral nor into a further term."""
    for text, key in [*path_texts(config.loss, model), *added_texts(config.loss)]:
        names = {node.name for node in parse(text, key).walk()}
        if reads_path(text, key, model) or (key != "loss.minimize" and names & model.networks.keys()):
            message = (
                "A run cannot be distilled if its loss has final(), integral() or a network in loss.add."
            )
            raise bad_config(
                key, message, "Fit again without that term, with train.init_from set to this run."
            )


def _plain(config: Config) -> Config:
    """The config with default training settings, on the CPU: only a few coefficients are refitted."""
    method = Method(config.solver.name)
    ours = method.has_tableau and not capabilities_of(config.engine).takes_three_eighths_rule(method)
    return replace(
        config,
        sensitivity=SensitivityConfig(),
        device=DeviceConfig(),
        optimizer=OptimizerConfig(),
        train=TrainConfig(
            segment=config.train.segment, estimate_start=estimates_start(config.optimizer, config.train)
        ),
        dtype="auto" if config.dtype == "float64" else config.dtype,
        engine="auto" if ours else config.engine,
        resume=None,
    )


def _with_formulas(config: Config, library: Library, values: dict[Term, float]) -> Config:
    spec, objective = library.with_formulas(values)
    return replace(config, model=spec, loss=replace(config.loss, minimize=objective))


def _errors(setup: Setup, task: Task, x: Tensor) -> Errors:
    penalty = 0.0 if task.ridge is None else float(task.ridge @ x.square())
    loss = task.value(x).loss - penalty
    setup.variables.write(x)
    return Errors.of(loss, simulate(setup.model, setup.dataset, setup.backend))


class _Distiller:
    def __init__(self, original: Setup, library: Library) -> None:
        self.library, self.config, self.segment = library, original.config, original.config.train.segment
        self.power = 1 if self.config.loss.name in ("mae", "norm") else 2
        task = original.tasks.get(TRAIN, Scope(self.segment), squares=True)
        self.can_fit_noise = task.terms < _FEWEST_VALUES_A_WEIGHT * original.variables.size
        self.before = _errors(original, task, task.start_from(original.variables.read()))
        everything = _with_formulas(self.config, library, dict.fromkeys(library.terms, 0.0))
        assert isinstance(everything.model, EquationsConfig)
        self.terms = [term for term in library.terms if term.coefficient in everything.model.parameters]
        if not self.terms:
            raise bad_config("model.networks", "No equation uses a network.", "It is a formula already.")
        visits = visited_arguments(
            original.model, _visited(original), original.backend, self.config.loss.minimize
        )
        self.imitation = imitation(library, self.terms, original.model, visits)
        self.setup = self._library_model(original)
        self.task = self.setup.tasks.get(TRAIN, Scope(self.segment), squares=True)
        places = [self.setup.variables.listed[term.coefficient] for term in self.terms]
        self.refitter = Refitter(self.task, places)
        self.start = self._start(places)

    def _library_model(self, original: Setup) -> Setup:
        """A coefficient's `init` tells the optimisers its typical size."""
        typical = dict(zip(self.terms, (1 / self.imitation.norms).tolist(), strict=True))
        config, placement = _with_formulas(self.config, self.library, typical), original.backend.placement
        model = build_model(config, original.dataset, None, placement)
        model.learned, model.state_sizes = original.model.learned, original.model.state_sizes
        return assemble(config, original.dataset, model, placement, Ranks())

    def _start(self, places: list[int]) -> Tensor:
        """The run's trained values, with the coefficients of the formula that best fits its networks."""
        x = self.setup.variables.read()
        x[places] = torch.from_numpy(self.imitation.coefficients(frozenset(range(len(places))))).to(x)
        return self.task.start_from(x)

    def result(self, size: int | None) -> Distilled:
        if size is not None and not 0 <= size <= len(self.terms):
            message = f"The library has {len(self.terms)} terms, so no formula has {size}."
            raise bad_config("--size", message, "Give fewer, or raise --degree.")
        usual = min(len(self.terms), _MOST_TERMS_EACH * len({term.output for term in self.terms}))
        search = Search(self.refitter, self.imitation, self.start)
        front = search.run(usual, self.choose) if size is None else search.run(size, None)
        if not front or (size is not None and size not in front):
            message = "No formula from this library could be solved along the training trajectories."
            fix = "Try another --degree or --size, or add the terms that you expect with --term."
            raise DiagnosticError(Diagnostic(Code.SOLVER_FAILED, message, fix))
        chosen = self.refitter.refitted(self.choose(front) if size is None else front[size], fully=True)
        return self._distilled(chosen, front | {len(chosen.terms): chosen})

    def choose(self, front: Front) -> Candidate:
        if not self.task.residuals:
            return nearly_as_good(front, self.before.loss)
        best = min(front.values(), key=lambda each: each.loss)
        others = self.setup.variables.size - len(self.terms)  # Each takes one degree of freedom.
        samples = independent_samples(self._simulated(best), max(1, self.task.terms - others))
        floor = self._solver_error(best) ** (self.power / 2)
        return min(front.values(), key=Evidence(samples, len(self.terms), self.power, floor).cost)

    def _simulated(self, candidate: Candidate) -> Simulation:
        self.setup.variables.write(candidate.x)
        return simulate(self.setup.model, self.setup.dataset.training(), self.setup.backend)

    def _solver_error(self, candidate: Candidate) -> float:
        """The loss that comes of each coefficient being wrong by about the solver's tolerance."""
        model = self.refitter.linearised(candidate)
        effects = 0.0 if model is None else model.norms * self.refitter.coefficients(candidate.x)
        return float(np.sum(np.square(10 * self.setup.backend.method.rtol * effects)))

    def _distilled(self, chosen: Candidate, front: Front) -> Distilled:
        imitating = self.refitter.placed(chosen.terms, self.start, self.imitation.coefficients(chosen.terms))
        errors = partial(_errors, self.setup, self.task)
        table = {"network": self.before, "formula": errors(imitating.x), "refitted": errors(chosen.x)}
        values = self.refitter.coefficients(chosen.x).tolist()
        coefficients = {self.terms[i]: values[i] for i in sorted(chosen.terms)}
        config = _with_formulas(self.config, self.library, coefficients)
        assert isinstance(config.model, EquationsConfig)
        config = replace(config, model=started_at(config.model, self.setup.model))
        losses = {size: each.loss for size, each in front.items()}
        misfit = Misfit.of(self._simulated(chosen)) if self.task.residuals else None
        comparison = Comparison(
            self.before,
            table["refitted"],
            losses,
            misfit,
            self.power,
            self.can_fit_noise,
            self.segment is None,
        )
        return Distilled(config, self.library, coefficients, losses, table, comparison.finding())


def _visited(setup: Setup) -> Dataset:
    """The training rows, with more times between them where they are few."""
    dataset = setup.dataset.training()
    count, span = len(dataset.trajectories), max(each.span for each in dataset.trajectories)
    if (dataset.measured and sum(map(len, dataset.trajectories)) >= _FEWEST_VISITS) or not span:
        return dataset
    sampling = Sampling(step=span / max(20, _FEWEST_VISITS // count))
    return resample(dataset, sampling, setup.backend.method, None)[0]
