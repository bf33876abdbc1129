"""The end of a sweep: summary.csv and a ranked table."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from node_cli.runs.result import Result

SUMMARY = "summary.csv"


@dataclass
class Row:
    number: int
    overrides: list[str]
    point: dict[str, str]  # The swept keys, with this job's values.
    folder: Path | None = None  # None where the config was refused.
    result: Result | None = None

    @property
    def outcome(self) -> Result:
        return self.result or Result("interrupted", "", reason="The sweep was stopped before this job ended.")

    @property
    def objective(self) -> float | None:
        """What a search minimises."""
        outcome = self.outcome
        if outcome.status != "completed":
            return None
        scores = (outcome.validation_loss, outcome.aic, outcome.loss)
        return next((score for score in scores if score is not None), None)


@dataclass(frozen=True)
class EarlierBest:
    """The best trial that a stored study had before this sweep."""

    objective: float
    overrides: str
    maximised: bool

    def beats(self, rows: Sequence[Row]) -> bool:
        scores = (row.objective for row in rows if row.objective is not None)
        return all(self.objective > score if self.maximised else self.objective < score for score in scores)


def criterion(rows: Sequence[Row]) -> str:
    """The field to rank by: one that every completed job has, since two kinds of score do not compare."""
    done = [row.outcome for row in rows if row.objective is not None]
    if all(each.validation_loss is not None for each in done):
        return "validation_loss"
    same_data = len({each.measurements for each in done}) == 1
    return "aic" if same_data and all(each.aic is not None for each in done) else "loss"


def ranks(rows: Sequence[Row]) -> dict[int, int]:
    field = criterion(rows)
    scores = {row.number: getattr(row.outcome, field) for row in rows if row.objective is not None}
    order = sorted((score, number) for number, score in scores.items() if score is not None)
    return {number: rank for rank, (_, number) in enumerate(order, 1)}


def write_summary(rows: Sequence[Row], folder: Path) -> None:
    import pandas as pd

    from node_cli.runs.tables import write_csv

    rank = ranks(rows)
    frame = pd.DataFrame(
        {
            "job": row.number,
            "rank": rank.get(row.number),
            "overrides": shlex.join(row.overrides),
            "status": row.outcome.status,
            "loss": row.outcome.loss,
            "validation_loss": row.outcome.validation_loss,
            "reason": row.outcome.reason or "",
            "folder": str(row.folder or ""),
            **{f"{key}.name" if key == "loss" else key: value for key, value in row.point.items()},
            "converged": row.outcome.converged,
            "stop_reason": row.outcome.stop_reason or "",
            "doubts": " ".join(row.outcome.doubts),
            **{name: getattr(row.outcome, name) for name in _criteria(rows)},
        }
        for row in rows
    )
    write_csv(frame.astype({"rank": "Int64"}), folder / SUMMARY)


def print_summary(rows: Sequence[Row], folder: Path, earlier: EarlierBest | None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    rank = ranks(rows)
    names = ("rank", "job", "overrides", "status", "loss", "validation loss", *_criteria(rows))
    table = Table(*(Column(name, overflow="fold") for name in names), box=box.SIMPLE_HEAD)
    for row in sorted(rows, key=lambda row: rank.get(row.number, len(rows) + 1)):
        losses = (
            "" if loss is None else f"{loss:.6g}" for loss in (row.outcome.loss, row.outcome.validation_loss)
        )
        swept = " ".join(f"{key}={value}" for key, value in row.point.items())
        figures = (getattr(row.outcome, name) for name in _criteria(rows))
        scores = (*losses, *("" if figure is None else f"{figure:.3f}" for figure in figures))
        table.add_row(str(rank.get(row.number, "")), str(row.number), swept, row.outcome.standing, *scores)
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    if _criteria(rows):
        print(f"Ranked by {criterion(rows).replace('_', ' ')}.", *_incomparable(rows))
    for row in rows:
        for remark in _remarks(row.outcome):
            print(f"Job {row.number} {remark}")
    if earlier and earlier.beats(rows):
        print(f"An earlier trial of the study is better: {earlier.objective:.6g}, with {earlier.overrides}")
    print(f"Summary: {folder / SUMMARY}")


def _criteria(rows: Sequence[Row]) -> tuple[str, ...]:
    return ("nll", "aic", "bic") if any(row.outcome.nll is not None for row in rows) else ()


def _incomparable(rows: Sequence[Row]) -> Iterator[str]:
    done = [row.outcome for row in rows if row.objective is not None]
    if len({each.measurements for each in done}) > 1:
        yield "That means little: the jobs are not all likelihoods of the same measurements."
    elif len({each.counts for each in done}) > 1:
        yield "That means little: some jobs have probabilities of counts where others have densities."


def _remarks(result: Result) -> Iterator[str]:
    if result.status == "failed":
        yield f"failed: {result.reason}"
    if result.status == "completed" and result.doubts:
        yield f"is in doubt: {', '.join(result.doubts)}. Its report.html says why, and what to try."
    if result.status == "completed" and result.exit_status:
        yield f"has exit status {result.exit_status}: {result.reason}"
