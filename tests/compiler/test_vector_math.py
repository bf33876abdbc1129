import numpy as np
import pytest
import torch
from scipy import special

from node_cli.compiler.kernel import build_kernels
from node_cli.compiler.trace import trace
from tests.compiler.harness import function_of

COUNT = 20_000
SPECIAL = [
    0.0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1.0,
    -1.0,
    1e-42,
    1e-310,
    88.7,
    709.7,
    -103.0,
    -745.0,
    1e30,
    -1e30,
]
REFERENCES = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")}
REFERENCES["erf"] = lambda x: special.erf(x.astype(np.float64))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_vector_functions_are_within_four_ulps(dtype):
    random = np.random.default_rng(0)
    wide = random.choice([-1, 1], COUNT // 2) * 10 ** random.uniform(-12, 7, COUNT // 2)
    x = torch.tensor(np.concatenate([SPECIAL, random.uniform(-7, 7, COUNT // 2), wide])).to(dtype)
    functions = [
        function_of(lambda t, y, name=name: getattr(y, name)(), len(x), dtype=dtype) for name in REFERENCES
    ]
    for (name, reference), kernel in zip(
        REFERENCES.items(), build_kernels([trace(f) for f in functions]), strict=True
    ):
        found = kernel.evaluate(x[:0], [x[0], x[None]], x)[0].numpy()
        with np.errstate(all="ignore"):
            exact = reference(x.numpy().astype(np.longdouble))
            rounded = exact.astype(found.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite], err_msg=name)
        ulps = np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
        assert ulps.max() <= 4, (name, x[finite][ulps.argmax()], ulps.max())
