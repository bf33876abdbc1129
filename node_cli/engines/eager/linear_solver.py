"""The linear solver of implicit stages: a dense matrix for each row. It knows nothing of ODEs."""

import torch
from torch import Tensor


class LinearSolver:
    """It keeps the inverse, since every device can differentiate a product with that."""

    def __init__(self, matrices: Tensor) -> None:
        """`matrices` is (rows, n, n). A singular one leaves infinities, which every solve then passes on."""
        identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
        self.inverse: Tensor = torch.linalg.solve_ex(matrices, identity.expand_as(matrices))[0]

    def solve(self, right: Tensor) -> Tensor:
        return (self.inverse * right[:, None, :]).sum(2)
