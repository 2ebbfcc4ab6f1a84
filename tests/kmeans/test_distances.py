"""Ranking centroids by distance."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup.kmeans import _distances


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize(("k", "d"), [(5, 12), (20, 3), (20, 12), (70, 12)])
def test_find_two_nearest_matches_sorting(k, d, is_cpu, rng, monkeypatch):
    monkeypatch.setattr(_distances, "is_cpu", lambda: is_cpu)
    x, centroids = (np.float32(rng.normal(size=(n, d))) for n in (50, k))
    rank = jax.jit(
        lambda *points: _distances.find_two_nearest(*points, np.zeros(d, np.float32))
    )
    labels, *smallest = rank(x, centroids)
    squares = np.square(x[:, None] - centroids[None]).sum(2)
    assert labels.tolist() == squares.argmin(1).tolist()
    assert_allclose(smallest, np.sort(squares).T[:2], rtol=1e-4)
