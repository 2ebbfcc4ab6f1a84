"""Comparisons of components against SciPy and float64 references."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from jaxunsup import metrics
from tests.helpers import compute_amari_distance


def test_amari_distance_ignores_order_sign_and_scale(rng):
    mixing, other = rng.normal(size=(2, 4, 4))
    unmixing = np.linalg.inv(mixing)[::-1] * [[1], [-1e4], [1e-4], [3]]
    batch = np.stack([unmixing, other, np.zeros((4, 4)), np.full((4, 4), np.nan)])
    actual = jax.vmap(metrics.amari_distance, (0, None))(batch, mixing)
    assert_allclose(
        actual, [0, compute_amari_distance(other, mixing), 1, np.nan], atol=2e-6
    )


@pytest.mark.parametrize("by", ["cosine", "distance"])
def test_matching_agrees_with_linear_sum_assignment(by, rng):
    a, b = rng.normal(size=(20, 6, 3)), rng.normal(size=(20, 8, 3))
    a[0, 0, 0] = np.nan
    actual = jax.vmap(lambda a, b: metrics.match_components(a, b, by=by))(a, b)
    assert np.isnan(actual.scores[0, 0])
    for i in range(1, 20):
        signed = 1 - cdist(a[i], b[i], "cosine") if by == "cosine" else cdist(a[i], b[i])
        pairs = linear_sum_assignment(abs(signed), maximize=by == "cosine")
        assert_array_equal(actual.order[i], pairs[1])
        assert_allclose(actual.scores[i] * actual.signs[i], signed[pairs], atol=1e-6)


@pytest.mark.parametrize("by", ["cosine", "distance"])
def test_scale_makes_matching_independent_of_units(by, rng):
    a, b, scale = rng.normal(size=(6, 3)), rng.normal(size=(8, 3)), np.array([1e4, 1, 1e-3])
    actual = metrics.match_components(a * scale, b * scale, by=by, scale=scale)
    costs = cdist(a, b) if by == "distance" else abs(1 - cdist(a, b, "cosine"))
    pairs = linear_sum_assignment(costs, maximize=by == "cosine")
    assert_array_equal(actual.order, pairs[1])
    assert_allclose(actual.scores, costs[pairs], rtol=1e-5)
