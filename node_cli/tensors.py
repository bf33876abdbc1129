"""Copies of tensors in float64, whatever their device."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def to_host(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().cpu().numpy().astype(np.float64)


def widened(tensor: Tensor) -> Tensor:
    """In float64, on the CPU if the device has none."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
