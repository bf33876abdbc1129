"""device=auto: the device on which a job is expected to be fastest, by its sizes and never by timing."""

from dataclasses import replace

from node_cli.checks.rules.gpu_speed import WORTH_A_KERNEL, WORTH_LAUNCHES, JobSize
from node_cli.config.schema import Config
from node_cli.data.dataset import Dataset
from node_cli.engines.native.cuda.source import MOST_PRIVATE_BYTES, private_bytes
from node_cli.engines.registry import capabilities_of
from node_cli.models.model import Model
from node_cli.runner.build.assembly import build_model, load_dataset, method_of, user_module
from node_cli.runner.build.devices import choose_placement, device_name, torch_settings
from node_cli.runner.session import Session
from node_cli.runner.train.side_effects import seeded_globals
from node_cli.runs.folder import has_other_ranks
from node_cli.training.backend import Placement
from node_cli.training.simulation import simulation_problem
from node_cli.training.timeline import Timeline


def settle_device(session: Session) -> Dataset | None:
    """Replaces `auto` in the session's config, and says why. Returns the dataset if it had to be read."""
    config, dataset = session.config, None
    if config.device.name != "auto":
        return None
    name = device_name(config.device)
    if name == "cpu":
        reason = "PyTorch finds no GPU"
    elif name == "mps" and config.dtype == "float64":
        name, reason = "cpu", "mps has no float64"
    elif name == "mps" and has_other_ranks():
        name, reason = "cpu", "ranks cannot share mps"
    else:
        dataset, size = _measured(session, _on(config, "cpu"), name)
        kernel = f", or {WORTH_A_KERNEL:,} rows" * size.has_kernel
        reason = f"one call of the model is {size}, and {name} is faster from {WORTH_LAUNCHES:,}{kernel}"
        name = name if size.suits_gpu else "cpu"
    session.config = _on(config, name)
    session.say(f"device=auto chose {name}: {reason}.")
    return None if dataset and dataset.items else dataset  # The user's files will be imported afresh.


def _on(config: Config, name: str) -> Config:
    return replace(config, device=replace(config.device, name=name))


def _measured(session: Session, config: Config, gpu: str) -> tuple[Dataset, JobSize]:
    """From a model that is built on the CPU and thrown away. The random generators stay as they were."""
    placement = choose_placement(config, rehearsing=False)
    with torch_settings(config, placement), seeded_globals(config.seed):
        module = user_module(config, session.job.module_path)
        dataset = load_dataset(config, module, session.job.module_path)
        model = build_model(config, dataset, module, placement)
        has_kernel = gpu == "cuda" and _has_kernel(config, model, dataset, placement)
    return dataset, JobSize(_rows(config, model, dataset), model.weights.size + len(model.states), has_kernel)


def _rows(config: Config, model: Model, dataset: Dataset) -> int:
    lengths, segment = list(map(len, dataset.training().trajectories)), config.train.segment
    if model.dynamics is None:
        units = sum(lengths)
    else:
        units = (
            sum(max(1, -(-(length - 1) // (segment - 1))) for length in lengths) if segment else len(lengths)
        )
    return min(units, config.train.batch_size or units)


def _has_kernel(config: Config, model: Model, dataset: Dataset, placement: Placement) -> bool:
    offered = capabilities_of(config.engine)
    if model.dynamics is None or not offered.compiled:
        return False
    method = method_of(config, model, placement)
    if not method.has_tableau or method.sensitivity not in offered.sensitivities:
        return False
    return (
        private_bytes(simulation_problem(Timeline(model, dataset), placement), method) <= MOST_PRIVATE_BYTES
    )
