"""The initial centroids."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import kmeans
from tests.helpers import (
    KEY,
    compute_squared_distances,
    f32,
    make_blobs,
)


@pytest.mark.parametrize("init", ["random", "k-means++"])
def test_init_draws_distinct_rows_by_weight(init):
    x, weight = f32([[0], [np.nan], [1], [2], [3]]), f32([1, 0, 1, 2, 4])
    keys = jax.random.split(KEY, 4000)
    starts = jax.vmap(lambda key: kmeans.init(key, x, 4, init=init, sample_weight=weight))(
        keys
    )
    drawn = np.asarray(starts.centroids)[:, :, 0].astype(int)
    assert (np.sort(drawn) == np.arange(4)).all()
    assert_allclose(
        np.bincount(drawn[:, 0]) / 4000, [1 / 8, 1 / 8, 1 / 4, 1 / 2], atol=0.025
    )


def test_greedy_init_covers_more_clusters_than_random_init(rng):
    x, _ = make_blobs(rng, k=8, gap=30)
    keys = jax.random.split(KEY, 50)

    def compute_coverage(init):
        starts = jax.vmap(lambda key: kmeans.init(key, x, 8, init=init))(keys)
        return np.mean(
            [compute_squared_distances(c, x).min(1).max() < 60 for c in starts.centroids]
        )

    assert compute_coverage("random") < 0.2 < 0.95 < compute_coverage("k-means++")


def test_redrawn_pool_includes_rare_rows(rng):
    labels = np.arange(40000) % 3
    x = f32(1e6 * labels[:, None] + rng.normal(size=(40000, 2)))
    x[:3] += 3e3 * (labels[:3, None] == 0)
    for seed in range(10):
        start = kmeans.init(jax.random.key(seed), x, 4).centroids
        assert compute_squared_distances(start, x).min(1).max() < 100


def test_batched_init_is_greedy_and_has_the_gradient_of_its_rows(rng):
    centers = 100 * np.indices((8, 8)).reshape(2, -1).T
    x = f32(centers[np.arange(40000) % 64] + rng.normal(size=(40000, 2)))
    start, pull_back = jax.vjp(lambda x: kmeans.init(KEY, x, 64).centroids, x)
    assert compute_squared_distances(start, centers).min(1).max() < 50
    [gradient] = pull_back(np.ones_like(start))
    assert_array_equal(np.sort(x[gradient[:, 0] == 1], 0), np.sort(start, 0))


def test_batched_random_init_draws_distinct_rows_by_weight():
    x, weight = f32(np.arange(40000)[:, None] % 400), f32(np.arange(40000) % 2 * 2 + 1)
    starts = np.stack(
        [
            kmeans.init(key, x, 40, init="random", sample_weight=weight).centroids[:, 0]
            for key in jax.random.split(KEY, 50)
        ]
    )
    assert (np.diff(np.sort(starts)) > 0).all()
    assert_allclose((starts % 2).mean(), 0.74, atol=0.03)


def test_split_init_ignores_absent_rows_and_starts_below_the_variance(rng):
    x, weight = f32(rng.normal(size=(300, 32))), f32(np.arange(300) % 3)
    x[weight == 0] = np.nan
    start = kmeans.init(KEY, x, 4, init="split", sample_weight=weight).centroids
    present = x[weight > 0]
    assert len(np.unique(start, axis=0)) == 4
    assert compute_squared_distances(start, present).min(1).mean() < present.var(0).sum()
