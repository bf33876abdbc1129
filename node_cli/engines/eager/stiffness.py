"""When solver=auto goes over to its stiff method, and when it comes back, for each trajectory.

It sees step sizes, but no model and no tableau. See "Changing methods" in docs/numerics.md.
"""

import numpy as np
from numpy.typing import NDArray

from node_cli.engines.eager.controller import Controller
from node_cli.ode.problem import Floats, Ints
from node_cli.ode.rules import MIN_FACTOR, STIFF_H_RHO, STIFF_LEAST_GAIN, STIFF_PATIENCE, STIFF_TEST_GAP


class Stiffness:
    def __init__(self, count: int, cost: float) -> None:
        self.cost = cost  # Of a stiff step, in explicit ones.
        self.stiff = np.zeros(count, np.int64)
        self.evidence = np.zeros(count, np.int64)  # Steps that speak for the other method.
        self.setbacks = np.zeros(count, np.int64)  # How often in a row the stiff method did not pay.
        self.explicit_h = np.zeros(count)  # The step that stability held the explicit method to.

    def test_is_due(
        self, indices: Ints, tried: Ints, h: Floats, room: Floats, to_end: Floats
    ) -> NDArray[np.bool_]:
        """`room` is the longest step that anything else allows."""
        in_turn = (self.evidence[indices] > 0) | (tried % STIFF_TEST_GAP == 0)
        return np.asarray(in_turn & (room > self.cost * h) & (to_end > STIFF_LEAST_GAIN * self.cost * h))

    def note_explicit_step(self, indices: Ints, h: Floats, h_rho: Floats) -> None:
        """rho estimates the size of the Jacobian's largest eigenvalue."""
        self.evidence[indices] = np.maximum(self.evidence[indices] + np.where(h_rho > STIFF_H_RHO, 1, -1), 0)
        convinced = self.evidence[indices] >> self.setbacks[indices] >= STIFF_PATIENCE
        over = indices[convinced]
        self.stiff[over], self.evidence[over], self.explicit_h[over] = 1, 0, h[convinced]
        self.setbacks[over] += 1

    def note_stiff_step(self, indices: Ints, controller: Controller, gained: Floats) -> None:
        """A step pays if it has gained more time than explicit steps of its cost would."""
        explicit_h = self.explicit_h[indices]
        paid = gained >= self.cost * explicit_h
        self.evidence[indices] = np.where(paid, 0, self.evidence[indices] + 1)
        self.setbacks[indices[paid]] = 0
        stays = (self.evidence[indices] < STIFF_PATIENCE) & (controller.h[indices] >= MIN_FACTOR * explicit_h)
        back = indices[~stays]
        self.stiff[back] = self.evidence[back] = 0
        controller.h[back] = np.minimum(controller.h[back], self.explicit_h[back])
