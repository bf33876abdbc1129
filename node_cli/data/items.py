"""`dataset=custom`: a torch.utils.data.Dataset, read in batches.

The rest of the program sees each such set as a trajectory with no columns, whose times are the indices.
"""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from node_cli.data.config import CustomDatasetConfig
from node_cli.data.dataset import SPLITS, TEST, TRAIN, VALIDATION, Dataset, Trajectory
from node_cli.data.splits import held_count
from node_cli.diagnostic import bad_config
from node_cli.target import TARGET

Build = Callable[[Mapping[str, Any], str], Any]  # Of a mapping with a `_target_`, and its key.
_MOST_HASHED = 512


class Items:
    def __init__(self, source: Any, key: str) -> None:
        self.source, self.key, kind = source, key, type(source).__name__
        if isinstance(source, IterableDataset):
            message = f"{kind} is an IterableDataset, so its items cannot be split, shuffled or resumed."
            raise bad_config(f"{key}.{TARGET}", message, "Give it __len__ and __getitem__ instead.")
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or isinstance(source, Mapping):
            fix = "Name a torch.utils.data.Dataset with __len__ and __getitem__, and not a DataLoader."
            raise bad_config(f"{key}.{TARGET}", f"This gave a {kind}, which has no items by position.", fix)
        if not len(source):
            raise bad_config(key, f"This {kind} has no items.", "Check its arguments and its __len__.")

    def __len__(self) -> int:
        return len(self.source)

    def batch(self, indices: Sequence[int]) -> Any:
        """As a DataLoader would give it."""
        source, collate = self.source, getattr(self.source, "collate_fn", None)
        several = getattr(source, "__getitems__", None)
        if type(source).__getitem__ is TensorDataset.__getitem__ and not (collate or several):
            return [tensor[torch.tensor(indices)] for tensor in source.tensors]
        items = several(list(indices)) if several else [source[index] for index in indices]
        if collate:
            return collate(items)
        try:
            return default_collate(items)
        except (RuntimeError, TypeError, KeyError) as error:
            message = f"Its items cannot be stacked into a batch: {str(error).splitlines()[0]}"
            fix = "Give all items the same shapes, or give the dataset a method collate_fn(self, items)."
            raise bad_config(self.key, message, fix) from None

    @cached_property
    def digest(self) -> bytes:
        """Of its length and a sample of its items; of the length alone if reading twice gives other items."""
        indices = range(0, len(self), -(-len(self) // _MOST_HASHED))
        repeats = self._hashed(indices[:4]) == self._hashed(indices[:4])
        return self._hashed(indices if repeats else range(0))

    def copies(self, other: Items) -> bool:
        return self is not other and self.digest == other.digest != self._hashed(range(0))

    def _hashed(self, indices: range) -> bytes:
        digest = hashlib.sha256(str(len(self)).encode())
        with seeded(0):
            for tensor in (each for index in indices for each in tensors_of(self.batch([index]))):
                dense = tensor.detach().cpu().to_dense()
                # In float32, so that neither the run's dtype nor another machine's rounding is a change.
                digest.update((dense.float() if dense.is_floating_point() else dense).numpy().tobytes())
        return digest.digest()


def mapped(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """The same structure, with the function's result for each tensor."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        result.update({name: mapped(part, function) for name, part in batch.items()})
        return result
    if isinstance(batch, list | tuple):
        parts = [mapped(part, function) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = (each.name for each in dataclasses.fields(batch) if each.init)
        return dataclasses.replace(batch, **{name: mapped(getattr(batch, name), function) for name in names})
    return batch


def tensors_of(batch: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(batch, note)
    return found


@contextmanager
def seeded(*entropy: int) -> Iterator[None]:
    """Seeds the global generators of torch's CPU, NumPy and Python for the block alone."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed), np.random.seed(seed), random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def load_items(config: CustomDatasetConfig, seed: int, build: Build) -> Dataset:
    """Each set draws its own random numbers, which do not depend on the model."""
    held = {VALIDATION: config.validation, TEST: config.test}
    calls = {TRAIN: (config.call, "dataset")} | {
        split: (_call_for(config, spec), f"dataset.{SPLITS[split]}")
        for split, spec in held.items()
        if isinstance(spec, dict | str)
    }
    items, trajectories = {}, []
    shares = {split: spec for split, spec in held.items() if spec and split not in calls}
    for split, (call, key) in calls.items():
        with seeded(seed, split, 1):
            items[SPLITS[split]] = found = Items(build(call, key), key)
        splits = _splits(len(found), shares, seed) if split == TRAIN else np.full(len(found), split, np.int8)
        trajectories.append(
            Trajectory(SPLITS[split], 0.0, np.arange(len(found), dtype=np.float64), splits, {})
        )
    counts = np.bincount(np.concatenate([each.split for each in trajectories]), minlength=len(SPLITS))
    note = ", ".join(f"{count:,} {name}" for name, count in zip(SPLITS, counts, strict=True) if count)
    copies = [name for name, each in items.items() if each.copies(items[SPLITS[TRAIN]])]
    cautions = (f"Caution: the {name} set has the same items as the training set." for name in copies)
    return Dataset(trajectories, notes=(f"Items: {note}.", *cautions), items=items)


def _call_for(config: CustomDatasetConfig, spec: dict[str, Any] | str) -> dict[str, Any]:
    """The training set's call with these keys replaced. One that names another class stands alone."""
    changes = {"path": spec} if isinstance(spec, str) else spec
    return changes if changes.get(TARGET, config.target) != config.target else config.call | changes


def _splits(count: int, shares: Mapping[int, Any], seed: int) -> np.ndarray[Any, np.dtype[np.int8]]:
    """Drawn at random: evenly spread ones could all be of one class, where the classes take turns."""
    splits, order = np.full(count, TRAIN, np.int8), np.random.default_rng([seed, 2]).permutation(count)
    for split, share in sorted(shares.items(), reverse=True):  # The test items come first, and so stay put.
        key = f"dataset.{SPLITS[split]}"
        if not 0 < share < 1:
            message = f"The share to hold out is {share:g}, but it must be at least 0 and less than 1."
            raise bad_config(key, message, "For a fifth of the data, write 0.2.")
        held, order = np.split(order, [max(1, held_count(count, share))])
        if not len(order):
            raise bad_config(key, f"None of the {count} items is left to train on.", "Hold out fewer.")
        splits[held] = split
    return splits
