"""Run by test_portability.py in a process of its own, under the compiler and flags that $CC names."""

import numpy as np
import torch

from tests.engines import test_grids, test_lanes
from tests.engines.rig import DISCRETE, assert_close, whole_gradient
from tests.engines.stiff_fields import FIELDS, rig_of, with_known_start
from tests.engines.test_agreement import data_of, everything


def check(dtype, tolerance):
    rig = everything(dtype)
    wanted = rig.gradient("torch", "backprop", name="rk4", step=0.25)
    for sensitivity in DISCRETE:
        found = rig.gradient("native", sensitivity, name="rk4", step=0.25)
        assert_close(found.outputs, wanted.outputs, tolerance)
        assert_close(whole_gradient(found), whole_gradient(wanted), 10 * tolerance)
    many = rig.on(data_of(9, True))
    for name in ("dopri8", "stiff", "euler"):
        method = {"name": name, "rtol": 1e-4, "atol": 1e-6, "max_step": 0.005}
        assert many.solve("native", **method).firings
        for sensitivity in DISCRETE:
            assert np.isfinite(whole_gradient(many.gradient("native", sensitivity, **method))).all()
            assert many.gradient("native", sensitivity, max_steps=20, **method).failed
            solver = many.solver("native", sensitivity=sensitivity, **method)
            assert solver.record(many.weights, many.parameters).tape.vjp().weights.isfinite().all()


def check_large_stiff():
    """Supernodes, a low-rank term and a differenced column; in reverse and by JVPs."""
    for name in ("grid", "herd", "hub"):
        rig = with_known_start(rig_of(*FIELDS[name]))
        method, cotangent = {"name": "stiff", "rtol": 1e-4, "atol": 1e-6}, rig.cotangent()
        wanted, *others = (
            rig.gradient("native", each, cotangent, **method).grad_weights for each in DISCRETE
        )
        assert_close(others, [wanted] * 2, 1e-9)


if __name__ == "__main__":
    import sys

    torch.set_num_threads(2)
    test_lanes.test_lane_groups_with_spare_lanes_agree_with_the_torch_engine("checkpoint")
    test_grids.test_threads_within_a_trajectory_give_torchs_gradient_and_change_no_bit()
    check_large_stiff()
    for bits in sys.argv[1:]:
        check(*{"64": (torch.float64, 1e-11), "32": (torch.float32, 1e-4)}[bits])
