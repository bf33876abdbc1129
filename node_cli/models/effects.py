"""The side effects of a user's module: drawing random numbers, and writing to its buffers and counters."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Seeder = Callable[[int], object]
Kept = dict[str, Any]  # Buffers, and the numbers that have changed since the module was built, by name.


class Numbers:
    """A module's plain numeric attributes, such as the count of steps by which it anneals a term."""

    def __init__(self, module: nn.Module | None = None) -> None:
        self.as_built = {
            f"{path}.{name}": (vars(part), name, value)
            for path, part in (module.named_modules() if module is not None else ())
            for name, value in vars(part).items()
            if isinstance(value, int | float) and name != "training"
        }

    def changed(self) -> dict[str, float]:
        now = ((path, owner.get(name), first) for path, (owner, name, first) in self.as_built.items())
        return {
            path: value for path, value, first in now if isinstance(value, int | float) and value != first
        }

    def load(self, changed: Kept) -> None:
        for path, (owner, name, first) in self.as_built.items():
            if isinstance(owner.get(name), int | float):
                owner[name] = changed.get(path, first)


class ModuleEffects:
    """Reseeds the generators and restores the buffers before each step, so that a step can be repeated.

    The seeds depend only on the run's seed and position. Saved generator states would differ between devices
    and between ranks.
    """

    def __init__(
        self, module: nn.Module, seed: int, device: torch.device, numbers: Numbers | None = None,
        others: Iterable[object] = (),
    ) -> None:  # fmt: skip
        """`others` may also have generators as attributes."""
        self.module, self.seed, self.numbers = module, seed, numbers or Numbers()
        self.seeders: list[tuple[int, Seeder]] = [
            (0, torch.default_generator.manual_seed),
            (1, np.random.seed),
            (2, random.seed),
            *_attribute_seeders([*module.modules(), *others]),
        ]
        if device.type != "cpu":
            self.seeders.append((3, getattr(torch, device.type).manual_seed))
        self.position: tuple[int, ...] = ()
        self.start()

    def start(self) -> None:
        """The module is as it will be at the beginning of each start."""
        self.keep()
        self.first = self.best = self.kept

    def keep(self) -> None:
        buffers = {name: buffer.detach().clone() for name, buffer in self.module.named_buffers()}
        self.kept: Kept = buffers | self.numbers.changed()

    def restore(self) -> None:
        """Undo all since the last `keep`."""
        self.numbers.load(self.kept)
        for name, buffer in self.module.named_buffers():
            if name in self.kept and buffer.shape == self.kept[name].shape:
                buffer.data.copy_(self.kept[name])

    def begin(self, *position: int) -> None:
        """Restore, and draw from here on as this position always does."""
        self.position = position
        self.restore()
        self.draw_as(*position)

    def draw_as(self, *position: int) -> None:
        for stream, seeder in self.seeders:
            seeder(_seed_of(self.seed, stream, *position))

    @contextmanager
    def as_at_best(self) -> Iterator[None]:
        """The best weights go with the buffers of their own time, such as batch norm's statistics."""
        latest, self.kept = self.kept, self.best
        try:
            self.restore()
            yield
        finally:
            self.kept = latest
            self.restore()

    def state(self) -> dict[str, Kept]:
        return {
            when: {name: x.cpu() if isinstance(x, Tensor) else x for name, x in getattr(self, when).items()}
            for when in ("first", "kept", "best")
        }

    def load_state(self, state: dict[str, Kept]) -> None:
        vars(self).update(state)
        self.restore()


@lru_cache(64)
def _seed_of(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def _attribute_seeders(owners: Iterable[object]) -> Iterator[tuple[int, Seeder]]:
    """A stream number and a seeder for each generator that is an attribute of one of these.

    The number is the generator's first draw, so the user's own seed still has an effect.
    """
    attributes = {id(value): value for each in owners for value in getattr(each, "__dict__", {}).values()}
    for value in attributes.values():
        if isinstance(value, torch.Generator):
            yield int(torch.randint(2**31, (), generator=value, device=value.device)), value.manual_seed
        elif isinstance(value, np.random.Generator):
            yield int(value.integers(2**31)), _seeder_of(value.bit_generator)
        elif isinstance(value, np.random.RandomState | random.Random):
            yield int(value.random() * 2**31), value.seed


def _seeder_of(bits: np.random.BitGenerator) -> Seeder:
    return lambda seed: setattr(bits, "state", type(bits)(seed).state)
