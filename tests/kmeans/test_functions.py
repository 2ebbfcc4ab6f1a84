"""The public functions of K-means parameters."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import kmeans
from tests.helpers import (
    compute_squared_distances,
    f32,
    f64,
    make_blobs,
)


def test_functions_match_their_definitions(rng):
    x, _ = make_blobs(rng)
    params = kmeans.Params(x[:4] + 0.5)
    squares = compute_squared_distances(params.centroids, x)
    labels = squares.argmin(1)
    means = [f64(x)[labels == j].mean(0) for j in range(4)]
    assert_array_equal(kmeans.predict(params, x), labels)
    assert_allclose(kmeans.transform(params, x), np.sqrt(squares), rtol=1e-5)
    assert_allclose(kmeans.loss(params, x), squares.min(1).sum(), rtol=1e-6)
    assert_allclose(kmeans.update(params, x, labels).centroids, means, atol=1e-6)
    assert_allclose(kmeans.step(params, x).centroids, means, atol=1e-6)


def test_update_is_exact_from_distant_centroids_and_skips_unlabeled_rows(rng):
    x, labels = make_blobs(rng)
    labels[:30] = -1
    updated = kmeans.update(kmeans.Params(np.full((3, 3), 1e5)), x, labels)
    assert_allclose(
        updated.centroids, [f64(x)[labels == j].mean(0) for j in range(3)], atol=1e-6
    )


def test_update_validates_labels_captured_by_jit():
    params, labels = kmeans.Params(np.zeros((2, 1))), jax.numpy.array([0, 2])
    with pytest.raises(ValueError, match="labels must be from 0 to 1"):
        jax.jit(lambda x: kmeans.update(params, x, labels))(np.ones((2, 1)))


@pytest.mark.parametrize(
    ("k", "d"), [(1, 3), (2, 1), (300, 2), (12, 20), (24, 20), (40, 70)]
)
@pytest.mark.parametrize("spread", [1, 1e3])
def test_labels_and_distances_are_accurate_near_ties(k, d, spread, rng):
    centroids = f32(spread * rng.integers(2, size=(k, 1)) + rng.normal(size=(k, d)))
    pairs = centroids[rng.integers(k, size=(2, 3000))]
    x = f32(pairs.mean(0) + 1e-3 * rng.normal(size=(3000, d)))
    x[:k] = centroids
    squares = compute_squared_distances(centroids, x)
    labels = np.asarray(kmeans.predict(kmeans.Params(centroids), x))
    assert_allclose(squares[np.arange(3000), labels], squares.min(1), rtol=1e-6)
    assert_allclose(
        kmeans.transform(kmeans.Params(centroids), x), np.sqrt(squares), rtol=1e-5
    )
