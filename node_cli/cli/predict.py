"""node-predict"""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from node_cli import notices
from node_cli.cli.on_run import relay, run_command, run_parser, say
from node_cli.cli.process import write_data
from node_cli.data.config import ARRAY_FILE
from node_cli.diagnostic import bad_config
from node_cli.phases import phase

if TYPE_CHECKING:
    from node_cli.runner.inference.prediction import Prediction
    from node_cli.runner.trained import TrainedModel

_DESCRIPTION = "Simulate a trained model with its own solver settings, in the form of predictions.csv."


def _assignment(text: str) -> tuple[str, object]:
    """A value is a number, a list of numbers, or a file. A name and a path may each hold a `=`."""
    name, equals, value = text.rpartition("=")
    with suppress(ValueError, RecursionError):
        return name.strip(), json.loads(value) if equals and value[:1] == "[" else float(value * bool(equals))
    name, _, value = text.partition("=")
    if ARRAY_FILE.fullmatch(value):
        return name.strip(), value
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, NAME=[1, 2] or NAME=FILE.npy")


def make_parser() -> argparse.ArgumentParser:
    parser = run_parser("node-predict", _DESCRIPTION)
    add = parser.add_argument
    add(
        "--data",
        metavar="FILE",
        action="append",
        help="new times, inputs, doses and first values, read as the run's table was; repeatable",
    )
    add("--until", metavar="T", type=float, help="the last time, in the data's origin and unit")
    add("--step", metavar="DT", type=float, help="the time between samples (default: the data's own)")
    for flag, what in (
        ("--initial", "a state's initial value"),
        ("--set", "a parameter, covariate or input"),
    ):
        add(
            flag,
            metavar="NAME=VALUE",
            type=_assignment,
            action="append",
            default=[],
            help=f"{what}; for an array also a list or a file; repeatable",
        )
    add("--trajectory", metavar="ID", action="append", help="only this trajectory; repeatable")
    add(
        "--device",
        choices=("cpu", "cuda", "mps", "auto"),
        default="cpu",
        help="where to solve (default: cpu)",
    )
    add("--out", metavar="FILE", type=Path, help="the CSV file to write (default: standard output)")
    add("--events", metavar="FILE", type=Path, help="also write the events, in the form of events.csv")
    add(
        "--bands", metavar="LEVEL", type=float, help="add NAME_low and NAME_high; RUN may be a sweep's folder"
    )
    add("--plot", metavar="FILE.png", type=Path, help="where to draw them (default: RUN/plots/bands.png)")
    return parser


def _prediction(options: argparse.Namespace) -> tuple[TrainedModel, Prediction]:
    """Of a run, or of a sweep's jobs together, whose first stands for their data."""
    from node_cli.runner.inference import ensemble
    from node_cli.runner.trained import TrainedModel
    from node_cli.training.estimate import check_level

    if options.bands is None and options.plot:
        raise bad_config("--plot", "Only bands are plotted.", "Add --bands 0.95.")
    if options.bands is None or not ensemble.is_sweep(options.run):
        trained = TrainedModel(options.run, options.device)
        return trained, _predicted(trained, options, options.bands)
    check_level(options.bands, "--bands")
    folders, notes = ensemble.members(options.run)
    members = [TrainedModel(folder, options.device) for folder in folders]
    together = ensemble.combined([_predicted(each, options, None) for each in members], options.bands)
    return members[0], replace(together, notes=(*together.notes, *notes))


def _predicted(trained: TrainedModel, options: argparse.Namespace, bands: float | None) -> Prediction:
    from node_cli.runner.inference.destinations import check_file, data_files

    trained.require_equations("simulation")
    in_use = [*data_files(trained.config), *(options.data or ())]
    for key, path in (("--out", options.out), ("--events", options.events), ("--plot", options.plot)):
        if path is not None:
            check_file(path, key, in_use)
            in_use.append(path)
    return trained.predict(
        options.data,
        until=options.until,
        step=options.step,
        initial=dict(options.initial),
        set=dict(options.set),
        trajectories=options.trajectory,
        bands=bands,
    )


def _plot_bands(options: argparse.Namespace, trained: TrainedModel, prediction: Prediction) -> None:
    """The run's data are drawn only where the prediction is of the same experiment."""
    from node_cli.report.interval_plots import bands_plot
    from node_cli.runs.files import write_bytes

    data = None if options.data or options.initial or options.set else trained.dataset
    path = options.plot or options.run / "plots" / "bands.png"
    plot = bands_plot(
        prediction.table,
        prediction.covariates,
        trained.observables,
        data,
        options.bands,
        trained.dataset.units,
    )
    write_bytes(path, plot.png)
    say(f"Drew the bands in {path}.{plot.caption}")


def _predict(options: argparse.Namespace) -> int:
    with phase("Loading PyTorch"):
        from node_cli.runner.inference.destinations import write_file
        from node_cli.runs.tables import csv_text

    with redirect_stdout(sys.stderr), notices.listening(relay):  # A custom model may print.
        trained, prediction = _prediction(options)
    for message in (*trained.findings, *prediction.notes):
        say(message)
    if set(prediction.outcomes.values()) - {"reached_end"}:
        counts = Counter(prediction.outcomes.values())
        say(f"Outcomes: {', '.join(f'{name} ({count})' for name, count in counts.items())}.")
    if options.events:
        write_file(options.events, csv_text(prediction.events))
    if options.out:
        write_file(options.out, csv_text(prediction.table))
        say(f"Wrote {len(prediction.table):,} rows to {options.out}.")
    else:
        write_data(csv_text(prediction.table))
    if options.bands is not None:
        _plot_bands(options, trained, prediction)
    if prediction.failure:
        say(prediction.failure)
    return 1 if prediction.failure else 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(make_parser(), _predict, argv)


if __name__ == "__main__":
    sys.exit(main())
