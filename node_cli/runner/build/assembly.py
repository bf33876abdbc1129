"""From a config to a dataset, a model and the engine that solves it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torch import nn

from node_cli.checks.rules.random_field import random_field
from node_cli.checks.stack import register_model
from node_cli.config.hints import plain
from node_cli.config.schema import Config
from node_cli.config.tree import leaves
from node_cli.data.config import (
    CustomDatasetConfig,
    ImageConfig,
    ScenariosConfig,
    SimulatedConfig,
    TableConfig,
)
from node_cli.data.dataset import Dataset, Wanted
from node_cli.data.elements import find_arrays
from node_cli.data.items import load_items
from node_cli.diagnostic import Code, Diagnostic, DiagnosticError, bad_config
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.crossover import torch_is_faster
from node_cli.engines.native.engine import NativeEngine, runs_on
from node_cli.engines.registry import ENGINES
from node_cli.expressions.columns import names_in
from node_cli.expressions.conditions import RowCondition
from node_cli.expressions.parser import NAME
from node_cli.expressions.shapes import element_names
from node_cli.models.black_box import build_black_box
from node_cli.models.config import CoordinateMlpConfig, CustomConfig, EquationsConfig, ModuleConfig
from node_cli.models.coordinates import build_coordinates, wanted_coordinates
from node_cli.models.custom import build_custom, dose_columns, in_mode
from node_cli.models.equations import build_equations
from node_cli.models.importing import instantiate, instantiate_model
from node_cli.models.members import declared_observe, declared_states, ignored_members
from node_cli.models.model import Model
from node_cli.models.names import declared
from node_cli.models.naming import named_function
from node_cli.models.values import Files, read_files
from node_cli.models.written import keyed, wanted_columns
from node_cli.ode.method import Method, build_method
from node_cli.ode.problem import Problem
from node_cli.ode.solver import Engine
from node_cli.runner.build.module import build_module, check_settings
from node_cli.runner.saved_model import DATASET, read_saved_model
from node_cli.target import TargetConfig
from node_cli.training.backend import Backend, Placement, Ranks
from node_cli.training.likelihood.entries import expressions_of
from node_cli.training.likelihood.noise import add_estimated_noise
from node_cli.training.plan import estimates_start
from node_cli.training.quantities import unlike_columns
from node_cli.training.scaling import calibrate
from node_cli.training.simulation import simulation_problem
from node_cli.training.tasks.factory import Tasks
from node_cli.training.timeline import Timeline
from node_cli.training.variables import Variables


@dataclass(frozen=True)
class Setup:
    config: Config
    dataset: Dataset
    model: Model
    backend: Backend
    tasks: Tasks
    findings: list[Diagnostic]  # From choosing the engine.

    @property
    def variables(self) -> Variables:
        return self.tasks.variables

    def calibrate(self, dataset: Dataset | None = None) -> None:
        """Measure the model's scales. `retuned` then gives the setup that solves by them."""
        own_atol = not isinstance(self.config.solver.atol, float)
        calibrate(self.model, dataset or self.dataset, self.backend, self.config.loss, own_atol)

    def retuned(self) -> "Setup":
        """With new tasks, which are solved as the model's present accuracy says."""
        backend = replace(self.backend, method=method_of(self.config, self.model, self.backend.placement))
        return replace(
            self, backend=backend, tasks=Tasks(self.variables, self.dataset, backend, self.config.loss)
        )


def user_module(config: Config, module_path: Sequence[Path]) -> nn.Module | None:
    """Built before the data are read, since its events may name columns."""
    check_settings(config)
    if not isinstance(config.model, TargetConfig):
        return None
    module = instantiate_model(config.model, module_path)
    register_model(module)
    return module


def load_dataset(config: Config, module: nn.Module | None, module_path: Sequence[Path] = ()) -> Dataset:
    """With the arrays that the model takes from files."""
    if isinstance(config.dataset, CustomDatasetConfig):
        return load_items(config.dataset, config.seed, partial(instantiate, folders=module_path))
    spec, kept = config.model, partial(_kept_arrays, config)
    files = read_files(spec, "model", kept) if isinstance(spec, EquationsConfig) else {}
    return replace(_measurements(config, module, files), arrays=files)


def _kept_arrays(config: Config) -> Files:
    """A resumed run's copies."""
    has_copies = config.resume is not None and Path(config.resume, DATASET).is_file()
    return read_saved_model(Path(str(config.resume))).dataset.arrays if has_copies else {}


def _measurements(config: Config, module: nn.Module | None, files: Files) -> Dataset:
    """Each reader is imported only when it is needed."""
    source = config.dataset
    if isinstance(source, TableConfig):
        from node_cli.data.table.load import load_table

        return load_table(source, wanted(config, module, files))
    if isinstance(source, ScenariosConfig):
        from node_cli.data.scenarios import load_scenarios

        return load_scenarios(source, config.seed)
    if isinstance(source, ImageConfig):
        from node_cli.data.image import load_image

        return load_image(source, config.seed)
    from node_cli.runner.build.simulated import simulate_dataset

    assert isinstance(source, SimulatedConfig)
    return simulate_dataset(source, config.seed, _undeclared_names(config))


def _undeclared_names(config: Config) -> set[str]:
    """Every word in an equations model and its loss that the model does not give a meaning."""
    if not isinstance(spec := config.model, EquationsConfig):
        return set()
    texts = (text for _, text in leaves(plain([spec, config.loss])) if isinstance(text, str))
    return {name for text in texts for name in NAME.findall(text)} - {*dict(declared(spec)), *spec.observe}


def wanted(config: Config, module: nn.Module | None, files: Files) -> Wanted:
    if isinstance(config.model, EquationsConfig):
        columns = wanted_columns(config.model, files)
    elif isinstance(config.model, CoordinateMlpConfig):
        columns = wanted_coordinates(config.model)
    else:
        chosen = config.dataset.states if isinstance(config.dataset, TableConfig) else []
        doses = dict.fromkeys(dose_columns(module) if module else (), "model")
        columns = Wanted(dict.fromkeys(chosen, "dataset.states") | doses, everything=not chosen)
        if module and not chosen and not declared_observe(module) and (states := declared_states(module)):
            arrays = {each.name: each.shape for each in find_arrays(states) if each.elements[0][-1] == "]"}
            columns = Wanted(doses, tuple(states), arrays=arrays)
    for name, text in config.loss.sigma.items():
        columns = _with_sigma(columns, name, _named_in({name: text}, "loss.sigma"))
    return _with_noise(columns, config) if config.loss.name == "likelihood" else columns


def _noise_names(config: Config) -> dict[str, list[str]]:
    """For each entry, the names in its expressions that the model's config does not give a meaning."""
    spec = config.model
    known = {*dict(declared(spec)), *spec.observe} if isinstance(spec, EquationsConfig) else set()
    texts = {name: dict(expressions_of(each)) for name, each in config.loss.noise.items()}
    return {
        name: [n for n in _named_in(each, f"loss.noise.{name}") if n not in known]
        for name, each in texts.items()
    }


def _with_noise(columns: Wanted, config: Config) -> Wanted:
    """Only the built model can tell that a name is missing: it may be a module's parameter."""
    optional, arrays = list(columns.optional), dict(columns.arrays)
    for fitted, names in _noise_names(config).items():
        optional += [name for name in names if not (columns.everything and name in config.loss.noise)]
        if shape := columns.arrays.get(fitted):
            arrays |= dict.fromkeys(names, shape)
            optional += [each for name in names for each in element_names(name, shape)]
    return replace(
        columns, optional=tuple(dict.fromkeys(optional)), arrays=arrays | columns.arrays, censoring=True
    )


def _with_sigma(columns: Wanted, fitted: str, named: dict[str, str]) -> Wanted:
    """Beside an array, a name may be one column or an array of them, so only the loss can miss it."""
    if (shape := columns.arrays.get(fitted)) is None:
        own = {fitted} if columns.everything else set()  # A black box finds its arrays in the table.
        required = {name: key for name, key in named.items() if name not in own}
        return replace(columns, required=required | columns.required)
    arrays = {name: columns.arrays.get(name, shape) for name in named if name not in columns.required}
    elements = (each for name, size in arrays.items() for each in element_names(name, size))
    singles = (name for name in arrays if name not in columns.arrays)
    optional = tuple(dict.fromkeys([*columns.optional, *singles, *elements]))
    return replace(columns, optional=optional, arrays=columns.arrays | arrays)


def _named_in(texts: dict[str, object] | dict[str | int, object], key: str) -> dict[str, str]:
    return {
        n: f"{key}.{name}"
        for name, text in texts.items()
        for n in names_in(text, f"{key}.{name}")
        if n != "t"
    }


def state_columns(config: Config, dataset: Dataset) -> list[str]:
    """A black-box model's states: `dataset.states`, or else the measured columns.

    Columns that are only read by `loss.sigma`, `loss.noise` or `dataset.ignore` are left out.
    """
    table = config.dataset if isinstance(config.dataset, TableConfig) else TableConfig()
    conditions = [RowCondition(text, f"dataset.ignore.{name}") for name, text in table.ignore.items()]
    helpers = {name for each in conditions for name in (*each.numbers, *each.texts)}
    helpers |= set(_named_in(config.loss.sigma, "loss.sigma"))
    helpers |= {name for names in _noise_names(config).values() for name in names}
    helpers -= {*config.loss.sigma, *config.loss.noise, *table.ignore}
    return table.states or [name for name in dataset.measured if name not in helpers]


def build_model(config: Config, dataset: Dataset, module: nn.Module | None, placement: Placement) -> Model:
    spec = config.model
    if isinstance(spec, ModuleConfig):
        assert module is not None
        return build_module(config, dataset, module, placement)
    black_box = not isinstance(spec, EquationsConfig | CoordinateMlpConfig)
    if isinstance(config.dataset, TableConfig) and config.dataset.states and not black_box:
        raise bad_config("dataset.states", "This model names its own columns.", "Remove dataset.states.")
    if isinstance(spec, EquationsConfig):
        model = build_equations(spec, dataset)
    elif isinstance(spec, CoordinateMlpConfig):
        model = build_coordinates(spec, dataset)
    elif isinstance(spec, CustomConfig):
        assert module is not None
        placement.module(module)
        model = build_custom(module, dataset, state_columns(config, dataset), placement.tensor)
        _check_chosen(config, model)
    else:
        model = build_black_box(spec, dataset, state_columns(config, dataset))
    if config.loss.name == "likelihood":
        add_estimated_noise(model, config.loss.noise, dataset)
    if black_box:
        like, model.unlike = placement.tensor(0.0), unlike_columns(dataset)
        model.function_of = lambda texts: named_function(
            model, like, [keyed(*pair) for pair in texts], [()] * len(texts)
        )
    placement.module(model.module)
    return model


def member_findings(config: Config, module: nn.Module | None, dataset: Dataset) -> Iterator[Diagnostic]:
    if module is not None and isinstance(config.model, CustomConfig):
        yield from ignored_members(
            module, len(set(state_columns(config, dataset)) - set(dose_columns(module)))
        )


def _check_chosen(config: Config, model: Model) -> None:
    for name in config.dataset.states if isinstance(config.dataset, TableConfig) else ():
        if name not in (*model.observation.names, *model.layout.cells):
            message = f"'{name}' is neither a state of the module nor given by its `observe`."
            raise bad_config("dataset.states", message, "Remove it: the module names its own columns.")


def choose_engine(
    name: str, timeline: Timeline, placement: Placement, method: Method, batch_size: int | None = None
) -> tuple[Engine, list[Diagnostic]]:
    """`auto` takes native if it can, by rules that depend on the problem alone, never on timing."""
    if timeline.model.dynamics is None:
        if name not in ("auto", "torch") and not timeline.model.own_loss:  # Its own solves take the name.
            raise _refused(
                name, Diagnostic(Code.BAD_CONFIG, "this model has nothing to solve", "Use engine=auto.")
            )
        return TorchEngine(), []
    problem = simulation_problem(timeline, placement)
    engine, findings = ENGINES["torch" if name == "auto" else name](), []
    if name == "auto" and runs_on(problem.table) and not engine.refusals(problem, method):
        if advice := torch_is_faster(problem, method, batch_size):
            return engine, advice
        native = NativeEngine()
        if not (findings := _refusals(native, timeline.model, problem, method)):
            return native, []
    for refusal in _refusals(engine, timeline.model, problem, method):
        raise _refused(engine.name, refusal)
    return engine, [fallback(name, refusal) for refusal in findings]


def _refusals(engine: Engine, model: Model, problem: Problem, method: Method) -> list[Diagnostic]:
    """A user's module may compute other things in training mode than in eval mode."""
    with in_mode(model, training=True):
        found = engine.refusals(problem, method)
    return found or engine.refusals(problem, method)


def _refused(engine: str, refusal: Diagnostic) -> DiagnosticError:
    message = f"The {engine} engine cannot do this job: {refusal.message}."
    return DiagnosticError(
        replace(refusal, code=Code.BAD_CONFIG, message=message, key=refusal.key or "engine")
    )


def fallback(chosen: str, refusal: Diagnostic) -> Diagnostic:
    """The finding when the native engine refuses: an error, unless `auto` was chosen."""
    if chosen != "auto":
        return _refused(chosen, refusal).diagnostic
    message = (
        f"The torch engine runs this job, since the much faster native engine cannot: {refusal.message}."
    )
    severity = "warning" if refusal.code == Code.ENGINE_FALLBACK else "advice"
    key = refusal.key if refusal.code == Code.ENGINE_FALLBACK else None
    return replace(refusal, code=Code.ENGINE_FALLBACK, message=message, severity=severity, key=key)  # type: ignore[arg-type]


def method_of(config: Config, model: Model, placement: Placement) -> Method:
    return build_method(config.solver, config.sensitivity.name, placement.dtype, model.states, model.accuracy)


def assemble(config: Config, dataset: Dataset, model: Model, placement: Placement, ranks: Ranks) -> Setup:
    method = method_of(config, model, placement)
    timeline = Timeline(model, dataset)
    with in_mode(model, training=True):
        noise = random_field(timeline, placement, method)
    engine, findings = choose_engine(config.engine, timeline, placement, method, config.train.batch_size)
    backend = Backend(placement, engine, method, ranks)
    variables = Variables(model, dataset, placement, estimates_start(config.optimizer, config.train))
    tasks = Tasks(variables, dataset, backend, config.loss)
    return Setup(config, dataset, model, backend, tasks, [*noise, *findings])
