"""PEtab's parameter table as constants and trained parameters."""

import math
from collections.abc import Callable
from typing import Any

import petab

from node_cli.diagnostic import summarised
from node_cli.importer.experiment import Experiment
from node_cli.importer.tables import Row, as_number

_UNSCALED: dict[str, Callable[[float], float]] = {
    petab.LIN: float,
    petab.LOG: lambda value: math.exp(min(value, 700)),
    petab.LOG10: lambda value: 10 ** min(value, 300),
}
_ON_SCALE = "parameterScale"
_ROUNDING = 1e-9  # Published tables have bounds such as 999.999999999998.


def write_parameters(rows: dict[str, Row], experiment: Experiment) -> None:
    remarks: dict[str, list[str]] = {}
    for identifier, row in rows.items():
        new, said = experiment.names.of(identifier), list[str]()
        experiment.parameters[new] = _parameter(row, said)
        if row.text(petab.PARAMETER_NAME) not in ("", identifier):
            experiment.comments[new] = row.text(petab.PARAMETER_NAME)
        for remark in said:
            remarks.setdefault(remark, []).append(new)
    experiment.notes += [f"{remark}: {summarised(names)}." for remark, names in remarks.items()]


def _parameter(row: Row, said: list[str]) -> float | dict[str, Any]:
    if (estimate := row.number(petab.ESTIMATE)) not in (0, 1):
        raise row.at(petab.ESTIMATE).invalid(f"has {estimate:g}", "Write 0 or 1.")
    if not estimate:
        return row.number(petab.NOMINAL_VALUE)
    return _trained(row, said)


def _trained(row: Row, said: list[str]) -> float | dict[str, Any]:
    scale = row.among(petab.PARAMETER_SCALE, _UNSCALED)
    low, high = (row.number(end, infinite=True) for end in (petab.LOWER_BOUND, petab.UPPER_BOUND))
    if low > high or (scale != petab.LIN and low < 0):
        raise row.at(petab.LOWER_BOUND).invalid(
            f"has {low:g}, above the upper bound or negative on a log scale"
        )
    init = _start(row, low, high, scale != petab.LIN, said)
    low, high = min(low, init), max(high, init)
    distribution, values, prior_scale = _prior(row, scale)
    if distribution == petab.UNIFORM:  # It is flat, so all that it does is bound the value.
        low, high = _narrowed(low, high, init, [*map(_UNSCALED[prior_scale], values)], said)
    if low == high:
        said.append("These have equal bounds, and are constants")
        return init
    if scale != petab.LIN and init <= 0:
        said.append("These do not start above zero, and so are trained on a linear scale")
    if row.text(petab.INITIALIZATION_PRIOR_TYPE) or row.text(petab.INITIALIZATION_PRIOR_PARAMETERS):
        said.append("Further starts are drawn as for any experiment, not from the initialization priors of")
    logarithmic = scale != petab.LIN and init > 0
    keys: dict[str, Any] = {"init": init}
    keys |= {"min": low} if low > (0 if logarithmic else -math.inf) else {}
    keys |= {"max": high} if high < math.inf else {}
    keys |= {"scale": "log"} if logarithmic else {}
    if distribution != petab.UNIFORM:
        keys["prior"] = f"{distribution}({', '.join(repr(value).removesuffix('.0') for value in values)})"
        keys |= {"prior_scale": prior_scale} if prior_scale != petab.LIN else {}
    return keys


def _start(row: Row, low: float, high: float, logarithmic: bool, said: list[str]) -> float:
    if not row.text(petab.NOMINAL_VALUE) and math.isfinite(high - low):
        said.append("These have no nominal value, and start midway between their bounds")
        return math.sqrt(low * high) if logarithmic and low > 0 else (low + high) / 2
    nominal = row.number(petab.NOMINAL_VALUE)
    if math.isclose(inside := min(max(nominal, low), high), nominal, rel_tol=_ROUNDING):
        return inside
    said.append("The bounds of these are widened to hold their nominal values")
    return nominal


def _narrowed(
    low: float, high: float, init: float, ends: list[float], said: list[str]
) -> tuple[float, float]:
    if math.isclose(min(max(init, ends[0]), ends[1]), init, rel_tol=_ROUNDING):
        return min(max(low, ends[0]), init), max(min(high, ends[1]), init)
    said.append("The uniform priors of these exclude their starting values, and are not applied")
    return low, high


def _prior(row: Row, scale: str) -> tuple[str, list[float], str]:
    """Its distribution, its two numbers, and the scale on which it is a density."""
    kind = row.among(petab.OBJECTIVE_PRIOR_TYPE, petab.PRIOR_TYPES, petab.PARAMETER_SCALE_UNIFORM)
    cell = row.text(petab.OBJECTIVE_PRIOR_PARAMETERS)
    if not cell and kind in (petab.UNIFORM, petab.PARAMETER_SCALE_UNIFORM):
        return petab.UNIFORM, [-math.inf, math.inf], petab.LIN
    values = [
        value for part in cell.split(";") if (value := as_number(part)) is not None and math.isfinite(value)
    ]
    distribution = kind.removeprefix(_ON_SCALE).lower()
    if (
        len(values) != 2
        or cell.count(";") != 1
        or values[1] <= (values[0] if distribution == "uniform" else 0)
    ):
        problem = f"has '{cell}', which are not the two numbers of a {kind} prior"
        raise row.at(petab.OBJECTIVE_PRIOR_PARAMETERS).invalid(problem)
    return distribution, values, scale if kind.startswith(_ON_SCALE) else petab.LIN
