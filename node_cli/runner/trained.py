"""A run folder as a trained model. It reads nothing from outside the folder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from torch import nn

from node_cli.checks.rules.root_at_zero import refuse_negative_bases
from node_cli.config.schema import Config
from node_cli.config.stored import read_job
from node_cli.data.dataset import TEST, Dataset, Floats, Trajectory
from node_cli.data.elements import find_arrays
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config, suggest
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.registry import capabilities_of
from node_cli.models.config import EquationsConfig, ModuleConfig
from node_cli.models.custom import named_scalars
from node_cli.models.model import Model
from node_cli.ode.method import Method
from node_cli.ode.solver import Engine
from node_cli.phases import phase
from node_cli.runner.behaviour import behaviour_findings
from node_cli.runner.build.assembly import build_model, choose_engine, method_of, user_module
from node_cli.runner.build.devices import choose_placement, torch_settings
from node_cli.runner.inference.bands import Bands
from node_cli.runner.inference.changes import Changes, Given, GivenStart, constants_of, trained_values
from node_cli.runner.inference.field import TrajectoryField
from node_cli.runner.inference.grid import Sampling, longest_gap, resample, usual_gap
from node_cli.runner.inference.new_data import read_new_data
from node_cli.runner.inference.prediction import Prediction, as_prediction, problem_at, solve_faithfully
from node_cli.runner.inference.profiling import profile
from node_cli.runner.inference.reopened import Reopened, caveats, reopened
from node_cli.runner.saved_model import PYTHON, SavedModel, read_saved_model
from node_cli.runner.train.side_effects import seeded_globals
from node_cli.runs.checkpoint import read_checkpoint
from node_cli.training.backend import Backend
from node_cli.training.estimate import check_level
from node_cli.training.hidden_starts import with_test_starts
from node_cli.training.intervals import Profile
from node_cli.training.refit import weights_kept
from node_cli.training.simulation import simulation_problem
from node_cli.training.tasks.module import solve_defaults
from node_cli.training.timeline import Timeline

Data = str | Path | Sequence[str | Path] | pd.DataFrame


class TrainedModel:
    """What `node_cli.load` returns: a run's best checkpoint, with its own solver settings."""

    @phase("Reading the run")
    def __init__(self, run: Path, device: str = "cpu") -> None:
        job, saved = read_job(run), read_saved_model(run)
        self.folder, self.dataset = job.folder, saved.dataset
        self.config_files = {file for file, _ in job.places.values()}
        self.config = config = _for_device(job.config, saved, device)
        self.placement = choose_placement(config, rehearsing=False)
        checkpoint, self.findings = read_checkpoint(self.folder, "best")
        with torch_settings(config, self.placement), seeded_globals(config.seed):
            module = user_module(config, [self.folder / PYTHON])
            self.model = build_model(config, self.dataset, module, self.placement)
        try:
            self.model.load_state(checkpoint["model"])
        except RuntimeError as error:
            message = f"The checkpoint in {run} does not fit the model of its config."
            fix = "Undo any edit to the run folder's .hydra/ and model/."
            raise DiagnosticError(Diagnostic(Code.BAD_RUN, message, fix)) from error
        with torch_settings(config, self.placement):
            self.findings += behaviour_findings(checkpoint, self.model, self.dataset, self.placement)
        self.method = method_of(config, self.model, self.placement)
        if own := self.model.own_loss:
            solve_defaults(own, self.method, self.placement).attach(own.module)
        self._given_start: Model | None = None
        self._engine: Engine | None = None
        self._fit: Reopened | None = None

    @property
    def states(self) -> list[str]:
        return list(self.model.states)

    @property
    def observables(self) -> list[str]:
        return list(self.model.observation.names)

    @property
    def trajectories(self) -> list[str]:
        return [each.id for each in self.dataset.trajectories]

    @property
    def parameters(self) -> dict[str, float]:
        """The trained scalars, named as in result.json."""
        if self.model.own_loss:
            return {each.name: each.init for each in named_scalars(self.module)}
        return trained_values(self.model)

    @property
    def arrays(self) -> dict[str, Floats]:
        """The trained arrays that all trajectories share, each in its shape."""
        values, names = self.parameters, (s.name for s in self.model.scalars if s.name.endswith("]"))
        return {a.name: np.reshape([values[n] for n in a.elements], a.shape) for a in find_arrays(names)}

    @property
    def networks(self) -> dict[str, nn.Module]:
        """Each maps a tensor of shape (..., inputs) to (..., outputs), in the equations' own units."""
        return dict(self.model.networks)

    @property
    def module(self) -> nn.Module:
        """Holds every tensor. For `model=custom` and `model=module` it is the user's own module."""
        return self.model.module

    @property
    def field(self) -> TrajectoryField:
        """dy/dt of the first trajectory, as a module with forward(t, y), `t0` and `y0`."""
        return self.field_of(self.trajectories[0])

    def field_of(self, trajectory: str | int) -> TrajectoryField:
        self.require_equations("field")
        if self.model.dynamics is None:
            raise bad_config("model", "This model has no differential equation.", "Use simulate().")
        (chosen,) = _chosen(self.dataset, [trajectory]).trajectories
        timeline = Timeline(self.model, replace(self.dataset, trajectories=[chosen]))
        with torch_settings(self.config, self.placement):
            engine = self._engine_for(timeline) if self.model.system.steady_start else TorchEngine()
            return TrajectoryField(timeline, Backend(self.placement, engine, self.method))

    def simulate(
        self,
        data: Data | None = None,
        *,
        until: float | None = None,
        step: float | None = None,
        times: Sequence[float] | Floats | None = None,
        initial: Given | None = None,
        set: Given | None = None,
        trajectories: Sequence[str | int] | None = None,
        bands: float | None = None,
    ) -> pd.DataFrame:
        """The table that node-predict writes. A failed trajectory raises; `predict` keeps its rows."""
        prediction = self.predict(
            data,
            until=until,
            step=step,
            times=times,
            initial=initial,
            set=set,
            trajectories=trajectories,
            bands=bands,
        )
        if prediction.failure:
            raise DiagnosticError(prediction.failure)
        return prediction.table

    def predict(
        self,
        data: Data | None = None,
        *,
        until: float | None = None,
        step: float | None = None,
        times: Sequence[float] | Floats | None = None,
        initial: Given | None = None,
        set: Given | None = None,
        trajectories: Sequence[str | int] | None = None,
        bands: float | None = None,
    ) -> Prediction:
        """Like `simulate`, but with the events, each trajectory's outcome, any failure, and notes."""
        self.require_equations("simulation")
        sampling = Sampling(until, step, times)
        changes = Changes.of(initial or {}, set or {}, self.model, constants_of(self.config, self.dataset))
        if self.model.dynamics is None and self.model.layout.cells and not sampling.is_default:
            message = "This model maps columns to columns, so it has values only at rows of data."
            raise bad_config("--until, --step", message, "Give the new points with --data.")
        with torch_settings(self.config, self.placement):
            dataset = self._own_data if data is None else self._read(data, changes)
            dataset = changes.in_starts(changes.in_data(_chosen(dataset, trajectories)), self.model)
            model, method = self._changed(changes), self.method if data is None else self.bounded_method
            args = changes.in_args(np.stack([*map(self._args, dataset.trajectories)]), model, dataset)
            gap, width = usual_gap(self.dataset.trajectories), len(model.states) + model.observation.width
            grid, sampled = resample(dataset, sampling, method, gap, width)
            timeline = Timeline(model, grid)
            backend = Backend(self.placement, self._engine_for(timeline), method)
            wanted = (
                None if bands is None else Bands(self._reopened(bands, "--bands").estimate, bands, changes)
            )
            with changes.in_weights(model), phase("Solving"):
                simulation, remarks = solve_faithfully(timeline, sampled, args, backend)
                refuse_negative_bases(simulation, self.placement, args)
                notes = [*self._notes(dataset, sampling, data is not None), *remarks]
                prediction = as_prediction(simulation, dataset, notes)
                if wanted is None:
                    return prediction
                backend = replace(backend, engine=TorchEngine()) if remarks else backend
                problem = problem_at(timeline, sampled, args, backend) if model.dynamics else None
                return wanted.added_to(prediction, simulation, problem, backend, caveats(self.folder))

    def profile(self, parameters: Sequence[str] = (), level: float = 0.95) -> Profile:
        """What node-profile finds: each parameter's interval, by default for all the shared ones."""
        with torch_settings(self.config, self.placement):
            run = self._reopened(level, "--level")
            with weights_kept(run.estimate.task, run.estimate.x):
                return profile(run, [parameters] if isinstance(parameters, str) else parameters, level)

    def _reopened(self, level: float, key: str) -> Reopened:
        check_level(level, key)
        self._fit = self._fit or reopened(self.folder, self.config, self.dataset, self.model, self.placement)
        return self._fit

    def require_equations(self, what: str) -> None:
        """Refuses a run of `model=module`."""
        if self.model.own_loss:
            message = (
                f"This run is of model=module, whose solves are inside its own code, so it has no {what}."
            )
            fix = f"Call the trained module in Python: node_cli.load({str(self.folder)!r}).module"
            raise bad_config("model", message, fix)

    @property
    def bounded_method(self) -> Method:
        """The method with its fixed step limited to the longest gap in the training data.

        With `solver.step: null` it takes one step a sample, which may be far too long for new sample times.
        """
        unbounded = not self.method.adaptive and self.config.solver.step is None
        return replace(self.method, step=longest_gap(self.dataset) or np.inf) if unbounded else self.method

    @cached_property
    def _own_data(self) -> Dataset:
        """With the test record's start estimated again, as the run estimated it."""
        if not self.dataset.has(TEST):
            return self.dataset
        backend = Backend(self.placement, self._engine_for(Timeline(self.model, self.dataset)), self.method)
        return with_test_starts(self.model, self.dataset, backend, self.config.dataset, self.config.loss)[0]

    @phase("Reading the data")
    def _read(self, data: Data, changes: Changes) -> Dataset:
        if not isinstance(data, pd.DataFrame):
            paths = [*map(str, data)] if isinstance(data, list | tuple) else [str(data)]
            return read_new_data(paths, self.config, self.dataset, self.model, changes)
        with TemporaryDirectory() as folder:
            data.to_csv(path := Path(folder, "DataFrame.csv"), index=False)
            return read_new_data([str(path)], self.config, self.dataset, self.model, changes, own_file=True)

    def _args(self, trajectory: Trajectory) -> Floats:
        """The trajectory's arguments.

        A fitted initial state is used only if its id and its data both match.
        """
        model, values = self.model, self.model.args_of(trajectory)
        for column in model.fitted_starts(trajectory):
            name = model.layout.initial[column - model.layout.first_initial]
            fitted = [each.columns[name] for each in self.dataset.trajectories if each.id == trajectory.id]
            if not any(np.array_equal(cells, trajectory.columns[name], equal_nan=True) for cells in fitted):
                values[column] = model.first_value(trajectory, column)
        return values

    def _changed(self, changes: Changes) -> Model:
        model, spec = self.model, self.config.model
        if changes.constants:
            assert isinstance(spec, EquationsConfig)
            config = replace(
                self.config, model=replace(spec, parameters={**spec.parameters, **changes.constants})
            )
            model = build_model(config, self.dataset, None, self.placement)
            model.load_state(self.model.state())
        if not changes.initial:
            return model
        if model is self.model:
            model = self._given_start = self._given_start or self._with_given_start(model)
        else:
            model = self._with_given_start(model)
        assert isinstance(model.system.start, GivenStart)
        model.system.start.assign([changes.initial.get(state) for state in model.states])
        return model

    def _with_given_start(self, model: Model) -> Model:
        assert model.dynamics is not None
        start = GivenStart(model.dynamics.start, len(model.states)).to(self.placement.device)
        return replace(model, dynamics=replace(model.dynamics, start=start))

    def _engine_for(self, timeline: Timeline) -> Engine:
        """Kept from call to call, since it holds the compiled model."""
        engine, solves = self._engine, timeline.model.dynamics is not None
        if (
            engine
            and solves
            and not engine.refusals(simulation_problem(timeline, self.placement), self.method)
        ):
            return engine
        self._engine, _ = choose_engine(self.config.engine, timeline, self.placement, self.method)
        return self._engine

    def _notes(self, dataset: Dataset, sampling: Sampling, new: bool) -> list[str]:
        notes, model = list(dataset.notes), self.model
        if new and model.trajectory_parameters:
            known = sum(each.id in model.learned for each in dataset.trajectories)
            notes.append(
                f"Per-trajectory parameters: {known} of {len(dataset.trajectories)} trajectories have the id "
                "of a trained one and take its values; any others take the training mean."
            )
        if model.observation.combine is not None and (
            sampling.step is not None or sampling.times is not None
        ):
            notes.append("diff and diff2 are taken on the new sample times, and depend on their spacing.")
        return notes


def _for_device(config: Config, saved: SavedModel, device: str) -> Config:
    """The config with the dtype and engine used in training, so that the solver takes the same steps.

    `native` becomes `auto`, since this machine or device may not support it.
    """
    placed = replace(config.device, name=device, rehearse=False, index=None)
    engine = "auto" if capabilities_of(saved.engine).compiled else saved.engine
    if isinstance(config.model, ModuleConfig):
        engine = "auto" if config.engine == "native" else config.engine
    return replace(config, device=placed, dtype=saved.dtype, engine=engine)


def _chosen(dataset: Dataset, ids: Sequence[str | int] | None) -> Dataset:
    if not ids:
        return dataset
    by_id = {each.id: each for each in dataset.trajectories}
    names = dict.fromkeys([ids] if isinstance(ids, str) else map(str, ids))
    for name in names:
        if name not in by_id:
            raise bad_config("--trajectory", f"There is no trajectory '{name}'.", suggest(name, by_id))
    return replace(dataset, trajectories=[by_id[name] for name in names])
