"""Each tableau against Butcher's conditions: one equation for every rooted tree."""

import math
from functools import cache

import numpy as np
import pytest

from node_cli.ode.tableau import Tableau, square
from node_cli.ode.tableaus import TABLEAUS

every_tableau = pytest.mark.parametrize("name", TABLEAUS)


def grown(tree):
    """Each way to add a leaf. A tree is the sorted tuple of its subtrees."""
    yield tuple(sorted((*tree, ())))
    for i, branch in enumerate(tree):
        yield from (tuple(sorted((*tree[:i], longer, *tree[i + 1 :]))) for longer in grown(branch))


@cache
def trees(order):
    return {()} if order == 1 else {larger for tree in trees(order - 1) for larger in grown(tree)}


def size(tree):
    return 1 + sum(map(size, tree))


def density(tree):
    return size(tree) * math.prod(map(density, tree))


def stage_weights(a, tree):
    return math.prod((a @ stage_weights(a, branch) for branch in tree), start=np.ones(len(a)))


def order_of(a, weights, fraction=1.0):
    for order in range(1, 11):
        defects = [
            weights @ stage_weights(a, tree) - fraction**order / density(tree) for tree in trees(order)
        ]
        if np.abs(defects).max() > 1e-11:
            return order - 1
    return math.inf


def amplification(tableau, z, weights):
    return 1 + z * weights @ np.linalg.solve(np.eye(tableau.stages) - z * tableau.a, np.ones(tableau.stages))


def test_the_trees_are_as_many_as_cayley_counted():
    assert [len(trees(order)) for order in range(1, 10)] == [1, 1, 2, 4, 9, 20, 48, 115, 286]


@every_tableau
def test_a_method_has_exactly_its_stated_order(name):
    tableau = TABLEAUS[name]()
    assert order_of(tableau.a, tableau.b) == tableau.order


@every_tableau
def test_an_interpolant_has_exactly_its_stated_order(name):
    tableau, fractions = TABLEAUS[name](), np.linspace(0.1, 0.9, 9)
    pairs = zip(tableau.weights_at(fractions), fractions, strict=True)
    assert min(order_of(tableau.a, weights, x) for weights, x in pairs) == tableau.dense_order


@every_tableau
def test_the_interpolants_slope_is_its_derivative(name):
    tableau, x = TABLEAUS[name](), np.linspace(0, 1, 5)
    np.testing.assert_allclose(
        tableau.rate_weights_at(x), tableau.weights_at(x + 1e-30j).imag / 1e-30, atol=1e-10
    )


@pytest.mark.parametrize("name", ["dopri5", "tsit5", "bosh3", "stiff"])
def test_the_error_estimate_shrinks_at_its_stated_power(name):
    tableau = TABLEAUS[name]()
    assert order_of(tableau.a, tableau.b - tableau.error) + 1 == tableau.error_order


def test_the_two_estimates_of_dopri8_combine_to_its_stated_power():
    tableau = TABLEAUS["dopri8"]()
    fine, coarse = (order_of(tableau.a, tableau.b - e) + 1 for e in (tableau.error, tableau.coarse_error))
    assert (fine, coarse, 2 * fine - coarse) == (6, 4, tableau.error_order)


def test_stiff_is_l_stable_and_stiffly_accurate():
    tableau = TABLEAUS["stiff"]()
    assert (tableau.a.diagonal()[1:] == tableau.a[1, 1]).all() and tableau.a[1, 1] > 0  # No pole on the left.
    assert max(abs(amplification(tableau, 1j * y, tableau.b)) for y in np.logspace(-3, 6, 400)) <= 1 + 1e-12
    assert abs(amplification(tableau, -1e7, tableau.b)) < 1e-5
    assert np.array_equal(tableau.a[-1], tableau.b)


@pytest.mark.parametrize("z", [-10, -1e3, -1e6, -1e9, 1e6j])
def test_the_interpolant_of_stiff_stays_bounded_on_very_stiff_steps(z):
    tableau = TABLEAUS["stiff"]()
    assert max(abs(amplification(tableau, z, w)) for w in tableau.weights_at(np.linspace(0, 1, 101))) <= 1.01


def test_inconsistent_coefficients_are_refused():
    with pytest.raises(ValueError, match="inconsistent"):
        Tableau("wrong", 2, square([[1]]), np.array([0.5, 0.6]), np.array([[0.5], [0.6]]), 1)
