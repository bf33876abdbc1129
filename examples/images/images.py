"""A classifier of small images with an ODE block in the middle, and two sets of handwritten digits."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from node_cli import odeint


class Classifier(nn.Module):
    def __init__(self, encoder: nn.Module, states: int, hidden: int = 64, classes: int = 10) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(states, classes)
        self.field = nn.Sequential(nn.Linear(states, hidden), nn.Tanh(), nn.Linear(hidden, states))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        start = self.encoder(images)
        return self.head(odeint(lambda t, y: self.field(y), start, start.new_tensor([0, 1]))[-1])

    def loss(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        images, labels = batch
        scores = self(images)
        return {
            "loss": cross_entropy(scores, labels),
            "accuracy": (scores.argmax(1) == labels).float().mean(),
        }

    def predictions(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        images, labels = batch
        return {"label": labels, "predicted": self(images).argmax(1)}

    def plot(self, figure, batch: list[torch.Tensor]) -> None:  # noqa: ANN001
        """The images whose label the model finds least likely: what it reads, and the label in brackets."""
        images, labels = batch
        scores = self(images)
        hardest = cross_entropy(scores, labels, reduction="none").argsort(descending=True).tolist()
        for axes, i in zip(figure.subplots(3, 8).flat, hardest, strict=False):
            read, label = scores[i].argmax().item(), labels[i].item()
            axes.imshow(images[i, 0].cpu().numpy(), cmap="gray_r")
            axes.set_title(f"{read} ({label})", color="black" if read == label else "firebrick")
            axes.set_axis_off()


def digits() -> TensorDataset:
    from sklearn.datasets import load_digits

    data = load_digits()
    return TensorDataset(torch.tensor(data.images[:, None] / 16), torch.tensor(data.target))


def mnist(path: str, part: str = "train") -> TensorDataset:
    """`path` is the folder of the four IDX files, with or without .gz. `part` is train or t10k."""
    images, labels = (read_idx(Path(path), f"{part}-{name}-ubyte") for name in ("images-idx3", "labels-idx1"))
    return TensorDataset(images[:, None] / 255, labels.long())


def read_idx(folder: Path, name: str) -> torch.Tensor:
    """Two zero bytes, 8 for unsigned bytes, the number of axes, each axis' length, and then the values."""
    plain, packed = folder / name, folder / f"{name}.gz"
    if not (plain.is_file() or packed.is_file()):
        raise FileNotFoundError(f"{folder} holds neither {name} nor {name}.gz.")
    content = plain.read_bytes() if plain.is_file() else gzip.decompress(packed.read_bytes())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{name} is not an IDX file of unsigned bytes.")
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))
