"""Maps each element of each traced storage to its graph slot, so views and in-place writes need no rules."""

import numpy as np
import torch
from torch import Tensor

from node_cli.compiler.graph import Graph, Slots
from node_cli.compiler.unsupported import LEAVES_TORCH, Unsupported


class Memory:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.captured: list[Tensor] = []  # Buffers, frozen parameters and globals.
        self._slots: dict[int, Slots] = {}
        self._outside: set[int] = set()
        self._alive: list[torch.UntypedStorage] = []  # The id of a freed storage could be used again.

    def provide(self, tensor: Tensor, slots: Slots) -> None:
        """Declare a tensor that exists outside the function, and so may not be written to."""
        self.write(tensor, slots.reshape(tensor.shape))
        self._outside.add(identity(tensor))

    def read(self, tensor: Tensor) -> Slots:
        if identity(tensor) not in self._slots:
            self._capture(tensor)
        slots = self._view(tensor).copy()
        if slots.size and (slots.item() if slots.size == 1 else slots.min()) < 0:
            raise Unsupported("it reads memory that shares a storage with a parameter")
        return slots

    def write(self, tensor: Tensor, slots: Slots) -> None:
        if identity(tensor) not in self._slots:
            self._slots[identity(tensor)] = np.full(_capacity(tensor), -1, np.int64)
            self._alive.append(tensor.untyped_storage())
        self._view(tensor)[...] = slots

    def overwrite(self, tensor: Tensor, slots: Slots) -> None:
        if identity(tensor) in self._outside:
            raise Unsupported("it changes a tensor that outlives the call")
        self.write(tensor, slots)

    def holds(self, tensor: Tensor) -> bool:
        return identity(tensor) in self._slots

    def _capture(self, tensor: Tensor) -> None:
        if any(_overlap(tensor.untyped_storage(), storage) for storage in self._computed()):
            raise Unsupported(LEAVES_TORCH)  # And back in, as through DLPack.
        self.captured.append(tensor)
        whole = torch.as_strided(tensor.detach(), (_capacity(tensor),), (1,), 0)
        real = tensor.is_floating_point()
        self.provide(whole, self.graph.constant(whole) if real else self.graph.literals(whole.cpu().numpy()))

    def _computed(self) -> list[torch.UntypedStorage]:
        captured = set(map(identity, self.captured))
        return [storage for storage in self._alive if id(storage) not in captured]

    def _view(self, tensor: Tensor) -> Slots:
        slots, strides = self._slots[identity(tensor)], [8 * stride for stride in tensor.stride()]
        if not tensor.numel():
            return np.zeros(tensor.shape, np.int64)
        return np.ndarray(tensor.shape, np.int64, slots, 8 * int(tensor.storage_offset()), strides)


def identity(tensor: Tensor) -> int:
    """The same for all views of a storage: torch keeps one Python object for each storage."""
    return id(tensor.untyped_storage())


def _overlap(a: torch.UntypedStorage, b: torch.UntypedStorage) -> bool:
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes(), b.data_ptr() + b.nbytes())


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
