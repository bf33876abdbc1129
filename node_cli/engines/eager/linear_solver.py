"""The linear solver of implicit stages: a dense matrix for each row. It knows nothing of ODEs."""

import torch
from torch import Tensor


class LinearSolver:
    """It keeps the inverse, since every device can differentiate a product with that."""

    def __init__(self, matrices: Tensor, units: Tensor) -> None:
        """`matrices` is (rows, n, n). A singular one leaves infinities, which every solve then passes on.

        Pivots are chosen in `units`, the sizes of the leading unknowns, so that they do not depend on them.
        """
        spare = units[:, :1].expand(-1, matrices.shape[-1] - units.shape[1])
        units = torch.cat([units, spare], 1)
        ratios = units[:, :, None] / units[:, None, :]
        identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
        self.inverse: Tensor = (
            torch.linalg.solve_ex(matrices / ratios, identity.expand_as(matrices))[0] * ratios
        )

    def solve(self, right: Tensor) -> Tensor:
        return (self.inverse * right[:, None, :]).sum(2)
