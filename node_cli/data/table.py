"""Plain CSV files as a dataset."""

import numpy as np
import pandas as pd

from node_cli.data.config import TableConfig
from node_cli.data.dataset import Dataset, Trajectory, Wanted
from node_cli.data.splits import hold_out
from node_cli.diagnostic import bad_config, suggest


def load_table(config: TableConfig, wanted: Wanted) -> Dataset:
    path = str(config.path)
    frame = pd.read_csv(path, comment="#", skipinitialspace=True, float_precision="round_trip")
    frame = frame.rename(columns={header: name for name, header in config.columns.items()})
    inputs, covariates = tuple(map(str, config.inputs)), tuple(map(str, config.covariates))
    time = str(config.time or next((name for name in frame if str(name).lower() in ("t", "time")), "t"))
    if config.dt:
        frame[time] = np.arange(len(frame)) * config.dt
    names = [*wanted.required, *inputs, *covariates]
    for name in (time, *names):
        if name not in frame:
            raise bad_config(wanted.required.get(name), f"No column '{name}'.", suggest(name, frame.columns))
    extra = frame.select_dtypes("number").columns if wanted.everything else wanted.optional
    names += [name for name in extra if name in frame and name not in (time, config.trajectory)]
    groups = frame.groupby(str(config.trajectory)) if config.trajectory else [("0", frame)]
    trajectories = []
    for key, group in groups:
        rows = group.sort_values(time, kind="stable")
        t = rows[time].to_numpy(np.float64, copy=True)
        columns = {name: rows[name].to_numpy(np.float64, copy=True) for name in names}
        constants = {name: float(columns[name][0]) for name in covariates}
        start = float(t[0]) if config.start is None else config.start
        split = np.zeros(len(t), np.int8)
        trajectories.append(Trajectory(str(key), start, t, split, columns, constants, config.skip, path))
    return Dataset(hold_out(trajectories, config.validation), inputs, config.hold, covariates)
