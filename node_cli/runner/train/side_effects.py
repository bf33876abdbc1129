"""The side effects of a user's module: drawing random numbers, and writing to its buffers."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

Seeder = Callable[[int], object]


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators, and restore their states afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class ModuleEffects:
    """Reseeds the generators and restores the buffers before each step, so that a step can be repeated.

    The seeds depend only on the run's seed and position. Saved generator states would differ between devices
    and between ranks.
    """

    def __init__(self, module: nn.Module, seed: int, device: torch.device) -> None:
        self.module, self.seed = module, seed
        self.seeders: list[tuple[int, Seeder]] = [
            (0, torch.default_generator.manual_seed),
            (1, np.random.seed),
            (2, random.seed),
            *_attribute_seeders(module),
        ]
        if device.type != "cpu":
            self.seeders.append((3, getattr(torch, device.type).manual_seed))
        self.buffers: dict[str, Tensor] = {}
        self.keep()

    def keep(self) -> None:
        self.buffers = {name: buffer.detach().clone() for name, buffer in self.module.named_buffers()}

    def restore(self) -> None:
        with torch.no_grad():
            for name, buffer in self.module.named_buffers():
                if name in self.buffers and buffer.shape == self.buffers[name].shape:
                    buffer.copy_(self.buffers[name])

    def begin(self, *position: int) -> None:
        self.restore()
        for stream, seeder in self.seeders:
            seeder(int(np.random.SeedSequence([self.seed, stream, *position]).generate_state(1)[0]))


def _attribute_seeders(module: nn.Module) -> Iterator[tuple[int, Seeder]]:
    """A stream number and a seeder for each generator that is an attribute of the module.

    The number is the generator's first draw, so the user's own seed still has an effect.
    """
    attributes = {id(value): value for part in module.modules() for value in vars(part).values()}
    for value in attributes.values():
        if isinstance(value, torch.Generator):
            yield int(torch.randint(2**31, (), generator=value, device=value.device)), value.manual_seed
        elif isinstance(value, np.random.Generator):
            yield int(value.integers(2**31)), _seeder_of(value.bit_generator)
        elif isinstance(value, np.random.RandomState | random.Random):
            yield int(value.random() * 2**31), value.seed


def _seeder_of(bits: np.random.BitGenerator) -> Seeder:
    return lambda seed: setattr(bits, "state", type(bits)(seed).state)
