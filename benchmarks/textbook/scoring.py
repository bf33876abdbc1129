"""Whether a fit is right, whether it said so, and the counts over many."""

import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.textbook.cases import BlackBox, Case, KnownEquations
from benchmarks.textbook.fitters import Fit
from node_cli.report.verdict import LEAVE_RESULT_SOUND

# A fit has reached the optimum if its sum of squares is higher by at most this many residual variances. At 1,
# every parameter is within a standard error.
MOST_EXCESS = 1.0
# A black box is poor if it is further from the clean paths than the noisy data is.
MOST_DISTANCE = 1.0
RIGHT, FALSE_ALARM, WARNED, SILENT = "right", "right, warned", "wrong, warned", "SILENTLY WRONG"

Row = dict[str, Any]


def outcome(right: bool, fit: Fit) -> str:
    """Any warning counts against a right fit, but only one that casts doubt on it excuses a wrong one."""
    warnings = {code for severity, code in fit.findings if severity != "advice"}
    if fit.status != "completed":
        return WARNED
    if right:
        return FALSE_ALARM if warnings else RIGHT
    return WARNED if warnings - LEAVE_RESULT_SOUND else SILENT


def excess(case: KnownEquations, fit: Fit, cache: Path) -> float:
    """The sum of squares above the optimum's, in residual variances, by SciPy's solve at the fit's values."""
    if not fit.parameters:
        return math.inf
    optimum, residuals = case.optimum(cache), case.residuals(case.natural(fit.parameters))
    above = (float(residuals @ residuals) - optimum["sse"]) / optimum["variance"]
    return math.inf if math.isnan(above) else above


def score(case: Case, fit: Fit, cache: Path) -> Row:
    """`error` is the excess or the distance, and None where that is infinite."""
    if isinstance(case, BlackBox):
        error, most = math.inf if fit.predictions is None else case.distance(fit.predictions), MOST_DISTANCE
    else:
        error, most = excess(case, fit, cache), MOST_EXCESS
    return {
        "mode": case.mode,
        "half": case.system.half,
        "system": case.system.name,
        "seed": case.seed,
        "outcome": outcome(error <= most, fit),
        "error": error if math.isfinite(error) else None,
        "noise": case.noise,
        "units": case.units,
        **{key: value for key, value in vars(fit).items() if key != "predictions"},
    }


def _error(row: Row) -> float:
    return math.inf if row["error"] is None else row["error"]


def line(row: Row) -> str:
    measure = "distance" if row["mode"] == BlackBox.mode else "excess"
    codes = [code if severity != "advice" else f"({code})" for severity, code in row["findings"]]
    ending = [row["stop_reason"] or ""] if row["status"] == "completed" else [row["status"]]
    return (
        f"{row['system']:<22} {row['seed']:>2}  {row['outcome']:<14}  {measure} {_error(row):<9.3g} "
        f"{row['steps']:>5} steps {row['seconds']:>6.1f} s  {' '.join([*ending, *codes]).strip()}"
    ).rstrip()


def summary(rows: list[Row]) -> str:
    """A Markdown table, with a row for each contender, mode and half."""
    groups: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["contender"], row["mode"], row["half"]), []).append(row)
    header = ["contender", "mode", "half", "cases", "right", "of those, warned", "wrong, warned or failed"]
    header += ["silently wrong", "median distance", "median seconds"]
    table = [header, ["---"] * len(header), *([*key, *_counts(group)] for key, group in groups.items())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _counts(rows: list[Row]) -> list[str]:
    counts = Counter(row["outcome"] for row in rows)
    right = counts[RIGHT] + counts[FALSE_ALARM]
    return [
        str(len(rows)),
        f"{right} ({right / len(rows):.1%})",
        f"{counts[FALSE_ALARM]} ({counts[FALSE_ALARM] / max(right, 1):.1%})",
        str(counts[WARNED]),
        str(counts[SILENT]),
        f"{statistics.median(map(_error, rows)):.2f}" if rows[0]["mode"] == BlackBox.mode else "",
        f"{statistics.median(row['seconds'] for row in rows):.1f}",
    ]
