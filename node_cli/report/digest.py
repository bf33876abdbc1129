"""A result as small tables of text, which the terminal and the page both show."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from node_cli.data.elements import families
from node_cli.phases import duration as duration
from node_cli.runs.result import Result

_MOST_LISTED_IN_FULL = 12
_ERRORS = ("rmse", "array_rmse")
ABSENT = "-"


@dataclass(frozen=True)
class Table:
    """The first column holds names, and the others numbers."""

    head: list[str]
    rows: list[list[str]]


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return ABSENT
    if not math.isfinite(value):
        return "not finite"
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e6 else f"{value:.{digits}g}"


def with_error(value: float | None, error: float | None) -> tuple[str, str]:
    """The error to two digits, and the value to the same decimal place, with 3 to 10 significant digits."""
    if value is None or not math.isfinite(value) or not error or not math.isfinite(error):
        return number(value, 6), number(error, 2)
    error = float(f"{error:.1e}")
    size, place = _exponent(value or error), _exponent(error) - 1
    place = min(max(place, size - 9), size - 2)
    shown = f"{value:.{max(0, -place)}f}" if -4 <= size < 6 else f"{value:.{size - place}e}"
    if -4 <= _exponent(error) < 6:
        return shown, f"{error:.{max(0, 1 - _exponent(error))}f}"
    return shown, f"{error:.1e}"


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def trajectory_name(name: str) -> str:
    """An id that is only a number would not be known for one."""
    return f"trajectory {name}" if name.isdigit() else name


def indexed_parameters(result: Result) -> dict[str, list[str]]:
    """The parameters written `name[ID]` or `name[3]`, by name."""
    indices = defaultdict(list)
    for name in result.parameters:
        if name.endswith("]"):
            indices[name.partition("[")[0]].append(name)
    return dict(indices)


def parameter_table(result: Result, names: list[str]) -> Table:
    entries = ((name, result.parameters[name]) for name in names)
    rows = [[name, *with_error(entry["value"], entry["stderr"])] for name, entry in entries]
    return Table(["parameter", "value", "std. error"], rows)


def parameter_tables(result: Result) -> list[Table]:
    """The parameters. If there are many, arrays and per-trajectory ones are summarised in a second table."""
    many = len(result.parameters) > _MOST_LISTED_IN_FULL
    summarised = {name: each for name, each in indexed_parameters(result).items() if many and len(each) > 3}
    hidden = {name for each in summarised.values() for name in each}
    listed = parameter_table(result, [name for name in result.parameters if name not in hidden])
    head = ["parameter", "values", "median", "least", "greatest", "median std. error"]
    spread = Table(head, [[f"{name}[...]", *_spread(result, each)] for name, each in summarised.items()])
    return [table for table in (listed, spread) if table.rows]


def _spread(result: Result, names: list[str]) -> list[str]:
    values, errors = (
        [x for name in names if (x := result.parameters[name][key]) is not None and math.isfinite(x)]
        for key in ("value", "stderr")
    )
    sizes = [number(pick(values) if values else None) for pick in (median, min, max)]
    return [str(len(names)), *sizes, number(median(errors) if errors else None, 2)]


def error_table(result: Result) -> Table | None:
    """A column for each split that has measurements."""
    if own := {name: each for name, each in result.metrics.items() if each and "loss" in each}:  # A module's.
        metrics = dict.fromkeys(name for each in own.values() for name in each)
        return Table(
            ["mean", *own], [[name, *(number(x.get(name)) for x in own.values())] for name in metrics]
        )
    splits = {name: each for name, each in result.metrics.items() if each and any(map(each.get, _ERRORS))}
    if not splits:
        return None
    errors = [each["rmse"] | each.get("array_rmse", {}) for each in splits.values()]
    pooled = dict.fromkeys(title for each in splits.values() for title in each.get("array_rmse", ()))
    columns = families(name for each in splits.values() for name in each["rmse"]).items()
    names = dict.fromkeys(name for title, each in columns for name in ([title] if title in pooled else each))
    rows = [[f"RMSE {name}", *(number(each.get(name)) for each in errors)] for name in names | pooled]
    for key, title in (("sse", "sum of squares"), ("psnr", "PSNR (dB)")):
        if any(key in each for each in splits.values()):
            rows.append([title, *(number(each.get(key), 5) for each in splits.values())])
    return Table(["error in segments" if result.horizon else "error", *splits], rows)


def outcomes(result: Result) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in result.outcomes.items())


def criteria(result: Result) -> dict[str, str]:
    """Only their differences matter, so they have fixed decimals."""
    figures = {"nll": result.nll, "AIC": result.aic, "BIC": result.bic}
    return {name: f"{x:.3f}" if abs(x) < 1e9 else number(x) for name, x in figures.items() if x is not None}


def losses(result: Result) -> str:
    validation = (
        "" if result.validation_loss is None else f", validation loss {number(result.validation_loss, 6)}"
    )
    terms = f" ({number(sum(result.terms.values()), 3)} of it from further terms)" if result.terms else ""
    return f"loss {number(result.loss, 6)}{terms}{validation}"
