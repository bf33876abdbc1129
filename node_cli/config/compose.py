"""From a file and overrides to a checked config, and on to a job in a folder of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from node_cli.config import interpolation, paths, stored
from node_cli.config.build import build_config
from node_cli.config.job import Job
from node_cli.config.layers import GROUPS, merge_layers
from node_cli.config.loader import Layer, Loader, hydra_state
from node_cli.config.overrides import Override, command_line_error
from node_cli.config.resume import check_same_problem
from node_cli.config.schema import Config
from node_cli.config.sources import BUILT_IN, EXPERIMENTS, USER_FILE, MappingSource, config_sources
from node_cli.config.tree import Tree
from node_cli.diagnostic import Code, DiagnosticError, bad_config
from node_cli.runs import folder as folders

Experiment = str | Path | Mapping[str, Any] | None  # A file, or what one would hold.


@dataclass(frozen=True)
class Plan:
    """A composed job that has no folder yet."""

    config: Config
    tree: Tree
    module_path: tuple[Path, ...]
    overrides: list[str]
    # The `hydra` node and the config's keys together, so that `${...}` in one can refer to the other.
    root: DictConfig
    file: str | None = None  # As it was given.
    name: str = ""


def compose_config(file: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """The checked config. Nothing is written, and the files that it names need not exist."""
    return make_plan(file, overrides).config


def compose_job(file: str | Path | None = None, overrides: Sequence[str] = ()) -> Job:
    """The job, with its folder locked until `runs.folder.release` or the end of the process."""
    return open_job(make_plan(file, overrides))


def make_plan(file: Experiment, overrides: Sequence[str], conf: Sequence[Path] = ()) -> Plan:
    """`conf` has further folders of experiments and options."""
    mapping, file = (file, None) if isinstance(file, Mapping) else (None, file)
    path = find_file(file)
    with hydra_state():
        given = [] if mapping is None else [MappingSource(mapping)]
        loader = Loader([*given, *config_sources(path, conf)])
        for_hydra, values = sort_overrides(loader, overrides)
        root, layers = loader.load(for_hydra)
        typed = [each.key for each in for_hydra]
        options = dict(root.hydra.runtime.choices)
        run = _run_to_resume(layers, values, path, root)
        if run:
            layers.insert(0, _stored_layer(run))
        tree = merge_layers(layers, options, typed)
        try:
            config = _finish(tree, values, path, root)
            if run:
                check_same_problem(stored.read_config(run), config)
        except DiagnosticError as error:
            raise tree.locate(error) from None
    earlier = stored.read_job(run) if run else None
    name = earlier.name if earlier and earlier.name else _name(path, options, config)
    modules = tuple(
        dict.fromkeys([*(earlier.module_path if earlier else ()), *paths.module_path(tree, path)])
    )
    _record(root, config, overrides)
    return Plan(config, tree, modules, list(overrides), root, None if file is None else str(file), name)


def _name(path: Path | None, options: Mapping[Any, Any], config: Config) -> str:
    """The file's, or its folder's if the file's says nothing; else the experiment's, or the data's."""
    if path is not None:
        return path.parent.name if path.stem in ("experiment", "config") else path.stem
    if (chosen := options.get(EXPERIMENTS)) not in (None, USER_FILE):
        return str(chosen)
    data = getattr(config.dataset, "path", None)
    source = Path(data).stem if isinstance(data, str) else options.get("dataset") or config.dataset.kind
    return f"{config.model.kind} on {source}"


def open_job(plan: Plan, folder: Path | None = None) -> Job:
    """Lock the job's folder and write .hydra/. A sweep passes `folder`, which gets a number if it exists."""
    resume = plan.config.resume
    check_files(plan)
    arguments = (*filter(None, [plan.file]), *plan.overrides)
    job = Job(plan.config, _claim(plan, folder), plan.module_path, plan.tree.places, bool(resume), arguments)
    job = replace(job, name=plan.name)
    plan.root.hydra.runtime.output_dir = str(job.folder)
    if folders.is_first_rank() or not resume:
        earlier = stored.read_overrides(job.folder) if resume else []
        hydra: Any = OmegaConf.to_container(plan.root.hydra, enum_to_str=True)
        try:
            stored.write_job(job, hydra, [*earlier, *plan.overrides])
        except DiagnosticError:
            folders.release(job.folder)
            raise
    return job


def check_files(plan: Plan) -> None:
    """Check that the config's paths exist. Skipped on a resume: the runner reports any file it needs."""
    try:
        if not plan.config.resume:
            paths.check_present(plan.tree)
    except DiagnosticError as error:
        raise plan.tree.locate(error) from None


def find_file(file: str | Path | None) -> Path | None:
    if file is None:
        return None
    path = Path(file).expanduser()
    path = path.parent.resolve() / path.name
    if path.is_dir():
        raise bad_config(
            None, f"{path} is a folder, not an experiment file.", f"For a run, use resume={file}"
        )
    if not path.exists() and (BUILT_IN / EXPERIMENTS / f"{file}.yaml").is_file():
        raise bad_config(None, f"There is no file '{file}'.", f"For the experiment, write +experiment={file}")
    if not path.is_file():
        raise paths.missing_file(path, Code.BAD_CONFIG)
    return path


def sort_overrides(loader: Loader, arguments: Sequence[str]) -> tuple[list[Override], list[Override]]:
    """Split into overrides for Hydra (group options and `hydra.*` keys) and those that set our values."""
    if isinstance(arguments, str):
        raise TypeError("overrides is a list of strings, as in ['train.steps=10', 'seed=1']")
    for_hydra, values, overrides = [], [], [*map(Override.parse, arguments)]
    loader.search(overrides)  # It may add groups.
    for override in overrides:
        if override.is_for_hydra:
            for_hydra.append(override)
        elif not loader.is_group_choice(override):
            values.append(override)
        elif override.prefix == "~":
            raise bad_config(override.key, f"The {override.key} cannot be deleted.", "Choose another option.")
        elif override.key in GROUPS and (override.text or "").startswith("["):
            fix = f"To try several, write {override.key}=A,B --multirun"
            raise command_line_error(override.key, f"A run has one {override.key}.", fix)
        # Hydra requires + for a group that is not in the root's defaults list, and forbids it otherwise.
        else:
            for_hydra = [each for each in for_hydra if each.key != override.key]
            for_hydra.append(replace(override, prefix="" if override.key in GROUPS else "+"))
    return for_hydra, values


def folder_setting(root: DictConfig, key: str) -> tuple[Path, bool]:
    """The folder that one of Hydra's keys names, and whether the name has a `${now:...}` timestamp."""
    _, section, name = key.split(".")
    written: Any = OmegaConf.to_container(root.hydra[section])
    with hydra_state():
        return Path(str(interpolation.select(root, key))).expanduser(), "${now:" in str(written[name])


def _finish(tree: Tree, values: Sequence[Override], file: Path | None, root: DictConfig) -> Config:
    tree.fill_defaults()
    tree.apply(values)
    tree.fill_defaults()
    interpolation.check_filled(tree)
    paths.make_absolute(tree, file, interpolated=False)
    interpolation.interpolate(tree, root)
    paths.make_absolute(tree, file, interpolated=True)
    return build_config(tree.data)


def _run_to_resume(
    layers: Sequence[Layer], values: Sequence[Override], file: Path | None, root: DictConfig
) -> Path | None:
    tree = Tree()
    for layer in layers:
        if not layer.package and "resume" in layer.document.data:
            tree.merge({"resume": layer.document.data["resume"]}, layer.document.places)
    tree.apply([each for each in values if each.key == "resume"])
    interpolation.interpolate(tree, root)
    paths.make_absolute(tree, file, interpolated=True)
    run = tree.data.get("resume")
    return Path(run) if isinstance(run, str) else None


def _stored_layer(run: Path) -> Layer:
    document = stored.read_document(run)
    data = interpolation.escaped({key: value for key, value in document.data.items() if key != "resume"})
    return Layer(replace(document, data=data))


def _record(root: DictConfig, config: Config, overrides: Sequence[str]) -> None:
    """Record every override and the final config in `root`: Hydra was not given the value overrides."""
    task = [each for each in map(Override.parse, overrides) if not each.is_for_hydra]
    style = root.hydra.job.config.override_dirname
    named = sorted(str(each) for each in task if each.key not in style.exclude_keys)
    dirname = style.item_sep.join(named).replace("=", style.kv_sep)
    root.hydra.overrides.task = interpolation.escaped([str(each) for each in task])
    root.hydra.job.override_dirname = interpolation.escaped(dirname)
    interpolation.attach(interpolation.escaped(stored.to_plain(config)), root)


def _claim(plan: Plan, folder: Path | None) -> Path:
    resume = plan.config.resume
    if not folders.is_first_rank():
        return Path(resume) if resume else folders.private_folder()
    if folder:
        return folders.claim_again(Path(resume)) if resume else folders.claim_fresh(folder)
    folder, from_clock = folder_setting(plan.root, "hydra.run.dir")
    if not resume:
        return folders.claim_fresh(folder) if from_clock else folders.claim(folder)
    is_typed = any(Override.parse(each).key == "hydra.run.dir" for each in plan.overrides)
    if is_typed and folder.resolve() != Path(resume).resolve():
        fix = f"Leave it out, or start a new run from these weights with train.init_from={resume}"
        raise bad_config("hydra.run.dir", "A resumed run carries on in its own folder.", fix)
    return folders.claim_again(Path(resume))
