"""What differs between devices: copies in float64, and running out of memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_host(tensor: Tensor) -> NDArray[np.float64]:
    return tensor.detach().cpu().numpy().astype(np.float64)


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's CUDA allocator has a type for it. MPS, the driver and cuBLAS raise a RuntimeError."""
    signs = (
        "MPS backend out of memory",
        "CUDA error: out of memory",
        "_ALLOC_FAILED",
        "CUDA_ERROR_OUT_OF_MEMORY",
    )
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def widened(tensor: Tensor) -> Tensor:
    """In float64, on the CPU if the device has none."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
