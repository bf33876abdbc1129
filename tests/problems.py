"""Small problems built in memory, for tests of the engines and of training."""

import numpy as np
import torch

from node_cli.config.build import build
from node_cli.data.dataset import Dataset, Trajectory
from node_cli.engines.diffeq import TorchdiffeqEngine
from node_cli.engines.eager.engine import TorchEngine
from node_cli.engines.native.engine import NativeEngine
from node_cli.models.config import EquationsConfig
from node_cli.models.equations import build_equations
from node_cli.ode.method import Method
from node_cli.training.backend import Backend, Placement
from node_cli.training.config import LossConfig
from node_cli.training.tasks.factory import Tasks
from node_cli.training.variables import Variables

ENGINES = {"native": NativeEngine, "torch": TorchEngine, "torchdiffeq": TorchdiffeqEngine}


def trajectory(t, id="0", start=None, covariates=None, **columns):
    t, covariates = np.asarray(t, float), covariates or {}
    columns = {
        name: np.broadcast_to(np.asarray(c, float), t.shape) for name, c in (columns | covariates).items()
    }
    return Trajectory(id, t[0] if start is None else start, t, np.zeros(len(t), np.int8), columns, covariates)


def dataset(*trajectories, **keys):
    return Dataset(list(trajectories), covariates=tuple(trajectories[0].covariates), **keys)


def equations(data, dtype=torch.float64, **config):
    torch.manual_seed(0)
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return build_equations(build(EquationsConfig, config, "model"), data)
    finally:
        torch.set_default_dtype(previous)


def backend(engine="native", dtype=torch.float64, **method):
    engine = ENGINES[engine]() if isinstance(engine, str) else engine
    return Backend(Placement(torch.device("cpu"), dtype), engine, Method(**method))


def tasks(model, data, backend, **loss):
    return Tasks(Variables(model, data, backend.placement), data, backend, LossConfig(**loss))
