"""`loss.noise`, checked, with an entry for every fitted column or array."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

from node_cli.diagnostic import bad_config, suggest
from node_cli.expressions.parser import parse
from node_cli.expressions.scope import Keyed
from node_cli.models.model import Model
from node_cli.training.config import NoiseConfig
from node_cli.training.likelihood.distributions import DISTRIBUTIONS, Distribution
from node_cli.training.quantities import Quantity, observed_quantities

LIMITS = {"censored_below": -1, "censored_above": 1}


@dataclass(frozen=True)
class Entry:
    quantity: Quantity
    config: NoiseConfig

    @property
    def key(self) -> str:
        return f"loss.noise.{self.quantity.name}"

    @property
    def distribution(self) -> Distribution:
        return DISTRIBUTIONS[self.config.distribution]

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.quantity.grid is None else self.quantity.grid.shape

    def written(self, name: str) -> Keyed | None:
        text, key = getattr(self.config, name), f"{self.key}.{name}"
        return None if text is None else (parse(text, key), key)

    @property
    def parameter_keys(self) -> list[str]:
        """For each parameter of its distribution, the key that is given, or else the one to estimate."""
        usual = "sd" if self.config.distribution.endswith("normal") else "scale"
        given = (next(filter(self.written, keys), None) for keys in self.distribution.keys)
        return [
            key or (usual if usual in keys else keys[0])
            for key, keys in zip(given, self.distribution.keys, strict=True)
        ]

    @property
    def estimated(self) -> list[str]:
        return [key for key in self.parameter_keys if not self.written(key)]

    def name_of(self, key: str) -> str:
        """Of an estimated parameter, in the results."""
        return f"{self.quantity.name}.{key}"


def entries_of(noise: Mapping[str, NoiseConfig], model: Model) -> list[Entry]:
    quantities = {each.name: each for each in observed_quantities(model)}
    for name, config in noise.items():
        if name not in quantities:
            whole = name.partition("[")[0]
            fix = f"Give the noise of all of {whole}." if whole in quantities else suggest(name, quantities)
            raise bad_config(f"loss.noise.{name}", f"'{name}' is not a fitted column or array.", fix)
        _check(config, f"loss.noise.{name}")
    return [Entry(each, noise.get(name, NoiseConfig())) for name, each in quantities.items()]


def expressions_of(config: NoiseConfig) -> Iterator[tuple[str, object]]:
    pairs = ((each.name, getattr(config, each.name)) for each in fields(config))
    return ((name, text) for name, text in pairs if name != "distribution" and text is not None)


def _check(config: NoiseConfig, key: str) -> None:
    if (name := config.distribution) not in DISTRIBUTIONS:
        raise bad_config(
            f"{key}.distribution", f"Unknown distribution '{name}'.", suggest(name, DISTRIBUTIONS)
        )
    given, groups = dict(expressions_of(config)), DISTRIBUTIONS[name].keys
    for other in (each for each in given if each not in LIMITS and not any(each in keys for keys in groups)):
        has = f"It takes {' and '.join(' or '.join(keys) for keys in groups)}."
        fix = has if groups else "Remove it, or use negative_binomial for counts that vary more."
        raise bad_config(f"{key}.{other}", f"The {name} distribution has no `{other}`.", fix)
    for keys in (keys for keys in groups if len(given.keys() & keys) > 1):
        raise bad_config(key, f"`{keys[0]}` and `{keys[1]}` are two ways to give one value.", "Remove one.")
