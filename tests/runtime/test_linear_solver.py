"""The core's linear solvers against NumPy, and the plans that they follow against SciPy."""

import ctypes
from functools import cache

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import splu

from node_cli.compiler.toolchain import build
from node_cli.engines.native import abi
from node_cli.runtime import rules_header
from node_cli.runtime.colouring import probes_of
from node_cli.runtime.elimination import eliminate
from tests.sampling import sampled

SOURCE = """
#include "linear_solver.h"

/* x holds three vectors: a right-hand side, one for the transpose, and one whose terms' sizes are wanted. */
void solve(const Elimination *shape, count_t n, real *matrix, real *factors, real *work, void *whole,
           real *x, real *term) {
    const count_t size = shape->rank * n;
    const LowRank low_rank = {term, term + size, term + 2 * size, term + 3 * size};
    const LinearSolver solver = {matrix, factors, whole, low_rank};
    const LinearScratch scratch = {work, work, whole};
    EACH(i, n) work[i] = 1;
    factorise(shape, n, &solver, 0.5, 1e-8, &scratch);
    linear_solve(shape, n, &solver, false, x, &scratch);
    linear_solve(shape, n, &solver, true, x + n, &scratch);
    term_sizes(shape, n, &solver, 0.5, true, x + 2 * n, work), copy(x + 2 * n, work, n);
}
"""
PLATFORMS = {
    "scalar": '#include "scalar.h"',
    "vector": """#include "vector.h"
static real sum_of_lanes(vec x) { real sum = 0; for (int i = 0; i < LANES; i++) sum += x[i]; return sum; }
#define copy(to, from, n) memcpy(to, from, n * sizeof(real))""",
}


@cache
def library(platform):
    return build(
        "\n".join(["#include <stdbool.h>", PLATFORMS[platform], rules_header(), SOURCE]), 64, abi.INCLUDES
    )


def solved(matrix, right, is_sparse, u=(), v=(), platform="vector"):
    """With I - (matrix + u' v) / 2 and its transpose, and the sizes of the latter's terms."""
    n, shape, values, tables = len(matrix), abi.Elimination(), matrix.ravel().copy(), {}
    if is_sparse:
        plan, (rows, columns) = eliminate(sparse.csr_array(matrix != 0), n * n), np.nonzero(matrix)
        tables = {name: table.astype(np.intc) for name, table in vars(plan).items()}
        pointers = {name: table.ctypes.data for name, table in tables.items()}
        shape = abi.Elimination(1, len(u), len(plan.firsts) - 1, **pointers)
        values = np.zeros(plan.size + 16)  # A vector is read past the end.
        values[plan.positions(rows, columns)] = matrix[rows, columns]
    term, x = np.concatenate([*u, *v, np.empty(len(u) * (n + len(u)))]), np.tile(right, (3, 1))
    arrays = (values, np.zeros_like(values), np.empty(8 * n + 128), np.empty(2 * n + len(u)), x, term)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    library(platform).solve(ctypes.byref(shape), ctypes.c_int64(n), *pointers)
    return x


def random_matrix(seed):
    """Of any density, with neither values nor pattern symmetric. Some have a full row and column."""
    random = np.random.default_rng(seed)
    n = int(random.integers(1, 150))
    present = random.random((n, n)) < 10 ** random.uniform(-3, -0.5)
    if seed % 3 == 0:
        present[random.integers(n)] = present[:, random.integers(n)] = True
    return present * random.normal(size=(n, n)), random.normal(size=n)


@pytest.mark.parametrize("platform", sampled(["vector", "scalar"], 2))
@pytest.mark.parametrize(("is_sparse", "rank"), [(False, 0), (True, 0), (True, 3)])
def test_solves_and_transposed_solves_are_numpys(is_sparse, rank, platform):
    for seed in range(20):
        matrix, right = random_matrix(seed)
        u, v = np.random.default_rng(seed).normal(size=(2, rank, len(right)))
        if is_sparse:  # Its pivots are on the diagonal. The dense solver must find its own.
            matrix -= np.diag(np.abs(matrix).sum(1))
        else:
            np.fill_diagonal(matrix[1:, 1:], 2)
            matrix += np.roll(np.eye(len(matrix)), 1, 0)
        system = np.eye(len(matrix)) - (matrix + u.T @ v) / 2
        sizes = np.abs(right) + (np.abs(matrix.T) + np.abs(v.T) @ np.abs(u)) @ np.abs(right) / 2
        wanted = [np.linalg.solve(system, right), np.linalg.solve(system.T, right), sizes]
        tolerance = 1e-14 * np.linalg.cond(system) * np.abs(wanted).max()
        np.testing.assert_allclose(
            solved(matrix, right, is_sparse, u, v, platform), wanted, rtol=0, atol=tolerance
        )


def test_a_zero_pivot_is_raised_so_little_that_one_refinement_makes_up_for_it():
    matrix, right = np.array([[2.0, 1], [3, 2]]), np.array([1.0, 2])
    system = np.eye(2) - matrix / 2
    x = solved(matrix, right, True)[0]
    x += solved(matrix, right - system @ x, True)[0]
    np.testing.assert_allclose(x, np.linalg.solve(system, right), rtol=1e-14)


def ring(n):
    return sparse.csr_array(sparse.diags([1.0] * 5, [1 - n, -1, 0, 1, n - 1], (n, n)))


def fields_in_turn(one):
    """Two fields that react at each point, stored one after the other."""
    identity = sparse.identity(one.shape[0])
    return sparse.csr_array(sparse.bmat([[one, identity], [identity, one]]) != 0)


def with_hub(pattern):
    n = pattern.shape[0]
    return sparse.csr_array(
        sparse.bmat([[np.ones((1, 1)), np.ones((1, n))], [np.ones((n, 1)), pattern]]) != 0
    )


def test_a_ring_fills_in_as_its_length_does_even_with_a_state_that_touches_all():
    for pattern in (fields_in_turn(ring(1000)), with_hub(fields_in_turn(ring(1000)))):
        probes = probes_of(pattern)
        assert eliminate(pattern, 10**7).size < 13 * 2000 and probes.colours + probes.differences <= 10


def test_a_grid_fills_in_less_than_with_scipys_own_order_and_too_much_is_declined():
    pattern = fields_in_turn(sparse.kronsum(ring(32), ring(32)))
    theirs = splu(sparse.csc_matrix(pattern + 10 * sparse.identity(2048)))
    size = eliminate(pattern, 10**7).size
    assert size < theirs.L.nnz + theirs.U.nnz and eliminate(pattern, size - 1) is None


def test_the_probes_give_every_entry():
    for seed in range(30):
        matrix = random_matrix(seed)[0]
        probes, found = probes_of(sparse.csr_array(matrix != 0)), np.zeros_like(matrix)
        for probe in range(probes.colours + probes.differences):
            seeds = probes.seeds[slice(*probes.seed_starts[probe : probe + 2])]
            result = matrix[seeds].sum(0) if probe < probes.colours else matrix[:, seeds[0]]
            mine = slice(*probes.entry_starts[probe : probe + 2])
            found[probes.rows[mine], probes.columns[mine]] = result[probes.elements[mine]]
        np.testing.assert_array_equal(found, matrix)
