"""What node-distill found, and how it prints that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from node_cli.config.schema import Config
from node_cli.data.elements import LARGE
from node_cli.diagnostic import Diagnostic
from node_cli.distill.adequacy import Errors
from node_cli.distill.library import Library, Term
from node_cli.expressions import trees
from node_cli.models.config import EquationsConfig, ParameterConfig
from node_cli.models.values import initial_of

_DIGITS = 5


@dataclass(frozen=True)
class Distilled:
    config: Config
    library: Library
    coefficients: dict[Term, float]
    losses: dict[int, float]  # The least that each number of terms reached.
    errors: dict[str, Errors]  # Of the network, of the formula that imitates it, and after the refit.
    finding: Diagnostic | None = None  # On how well it fits.

    @property
    def fits(self) -> bool:
        return self.finding is None or self.finding.severity == "advice"

    def __str__(self) -> str:
        sections = (self._formulas(), self._equations(), self._parameters(), self._errors(), self._sizes())
        return "\n\n".join(filter(None, map("\n".join, sections)))

    def _formulas(self) -> Iterator[str]:
        library, numbers = self.library, {t: trees.number(v) for t, v in self.coefficients.items()}
        caveat = "" if self.fits else ", which do not fit"
        yield f"Formulas ({len(numbers)} of {len(library.terms)} terms){caveat}"
        for output in library.names:
            yield f"  {output[0]}[{output[1]}] = {trees.text(library.formula(output, numbers), _DIGITS)}"

    def _equations(self) -> Iterator[str]:
        spec = self.library.readable(self.coefficients, _DIGITS)
        yield "Equations"
        yield from (f"  {name} = {text}" for name, text in spec.define.items())
        yield from (f"  {name}' = {text}" for name, text in spec.equations.items())
        before = dict(_other_expressions(self.library.spec))
        yield from (f"  {key}: {text}" for key, text in _other_expressions(spec) if text != before[key])

    def _parameters(self) -> Iterator[str]:
        assert isinstance(self.config.model, EquationsConfig)
        refitted = {name: self.config.model.parameters[name] for name in self.library.spec.parameters}
        trained = {name: p for name, p in refitted.items() if isinstance(p, ParameterConfig)}
        yield from ["Parameters"] * bool(trained)
        for name, parameter in trained.items():
            mean = " (the mean over trajectories, which all start from)" * parameter.per_trajectory
            yield f"  {name} = {_rounded(parameter.init)}{mean}"

    def _errors(self) -> Iterator[str]:
        rows = {"loss": [each.loss for each in self.errors.values()]}
        for key in next(iter(self.errors.values())).rmse:
            rows[f"RMSE of {', '.join(key)}"] = [each.rmse[key] for each in self.errors.values()]
        width = max(map(len, rows)) + 2
        yield "Error".ljust(width) + "".join(f"{title:>12}" for title in self.errors)
        yield from (
            f"  {name}".ljust(width) + "".join(f"{v:12.4g}" for v in row) for name, row in rows.items()
        )

    def _sizes(self) -> Iterator[str]:
        yield "Loss by number of terms (--size picks another)"
        mark = "  <- chosen" if self.fits else "  <- written, but it does not fit"
        for size, loss in self.losses.items():
            yield f"  {size:3d}  {loss:.4g}{mark * (size == len(self.coefficients))}"


def _rounded(value: Any) -> str:
    if np.size(value) >= LARGE:
        return f"{np.size(value):,} values from {_rounded(np.min(value))} to {_rounded(np.max(value))}"
    return f"[{', '.join(map(_rounded, value))}]" if isinstance(value, list) else f"{value:.{_DIGITS}g}"


def _other_expressions(spec: EquationsConfig) -> Iterator[tuple[str, Any]]:
    yield from ((f"{name} starts at", initial_of(each)) for name, each in spec.states.items())
    yield from ((f"observed {name}", text) for name, text in spec.observe.items())
    for name, event in spec.events.items():
        yield from ((f"{name} when", event.when), (f"{name} at", event.at))
        yield from ((f"{name} sets {state}", text) for state, text in event.set.items())
