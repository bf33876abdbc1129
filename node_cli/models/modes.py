"""Training mode and eval mode of a user's module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class Modes:
    """Leaves the module in eval mode. Training mode is the one that it was built in, part by part."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.training = module, False
        self.as_built = [(part, part.training) for part in module.modules()]
        module.eval()

    @contextmanager
    def using(self, training: bool) -> Iterator[None]:
        before = self.training
        self._set(training)
        try:
            yield
        finally:
            self._set(before)

    def _set(self, training: bool) -> None:
        if training == self.training:
            return
        self.training = training
        if not training:
            self.module.eval()
            return
        for part, mode in self.as_built:  # Parents come first. A module may override `train`.
            if part.training != mode:
                part.train(mode)
