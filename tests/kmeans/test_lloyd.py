"""Lloyd's algorithm from given centroids."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

import jaxunsup
from jaxunsup import FitWarning, Status, kmeans
from tests.helpers import (
    assert_never_rises,
    compute_squared_distances,
    f32,
    f64,
    is_same_partition,
    make_blobs,
)


def fit_scikit_learn(start, x, weight=None, max_iter=1000):
    model = KMeans(len(start), init=f64(start), tol=0, max_iter=max_iter)
    return model.fit(f64(x), sample_weight=weight)


@pytest.mark.parametrize("layout", ["plain", "sharded", "weighted"])
def test_pruned_iterations_match_scikit_learn(layout, rng):
    x, _ = make_blobs(rng, n=20001, d=5, k=20, gap=2)
    weight = rng.choice([0, 0.3, 2], len(x)) if layout == "weighted" else None
    data, sample_weight = jaxunsup.shard(x) if layout == "sharded" else (x, weight)
    start = x[:20] + 0.1
    fit = kmeans.fit_from(kmeans.Params(start), data, sample_weight=sample_weight)
    reference = fit_scikit_learn(start, x, weight)
    assert fit.n_iter > 30
    assert_array_equal(kmeans.predict(fit.params, x), reference.labels_)
    assert_allclose(fit.params.centroids, reference.cluster_centers_, atol=1e-4)
    for i in (1, 7, 30):
        assert_allclose(
            fit.history[i - 1], fit_scikit_learn(start, x, weight, i).inertia_, rtol=1e-5
        )
    assert_never_rises(fit.history)


@pytest.mark.parametrize("layout", ["weighted", "sharded"])
def test_measured_bounds_keep_the_exact_iterations(layout, rng):
    x = f32(1000 + rng.normal(size=(4001, 6)) @ rng.normal(size=(6, 64)))
    weight = rng.choice([0, 0.3, 2], len(x)) if layout == "weighted" else None
    data, sample_weight = jaxunsup.shard(x) if layout == "sharded" else (x, weight)
    params = kmeans.Params(x[:200] + 0.1)
    fit = kmeans.fit_from(params, data, sample_weight=sample_weight)
    assert fit.n_iter > 10
    for _ in range(fit.n_iter):
        params = kmeans.step(params, x, sample_weight=weight)
    assert_allclose(fit.params.centroids, params.centroids, atol=1e-3)


def test_running_sums_stay_accurate_when_an_outlier_changes_cluster(rng):
    x, _ = make_blobs(rng, n=100000, gap=30)
    x[-1] = 1e8
    # The third cluster loses its rows to the fourth once the outlier shifts its centroid.
    fit = kmeans.fit_from(kmeans.Params(np.r_[x[:3], x[2:3] - 1]), x)
    labels = np.r_[np.arange(99999) % 3, 3]
    clusters = [f64(x)[labels == j] for j in range(4)]
    assert is_same_partition(kmeans.predict(fit.params, x), labels)
    assert_allclose(fit.loss, sum(len(c) * c.var(0).sum() for c in clusters), rtol=1e-5)


def test_empty_cluster_moves_to_farthest_row(rng):
    x, _ = make_blobs(rng)
    start = np.r_[x[:3], [[99, 99, 99]]]
    updated = kmeans.step(kmeans.Params(start), x).centroids
    assert_allclose(
        updated[3], x[compute_squared_distances(start, x).min(1).argmax()], rtol=1e-6
    )
    fit = kmeans.fit_from(kmeans.Params(start), x)
    assert_array_equal(kmeans.predict(fit.params, x), fit_scikit_learn(start, x).labels_)


def test_identical_centroids_become_distinct_clusters(rng):
    x, _ = make_blobs(rng)
    fit = kmeans.fit_from(kmeans.Params(np.zeros((4, 3))), x)
    assert len(np.unique(kmeans.predict(fit.params, x))) == 4
    assert_never_rises(fit.history)


def test_max_iter_limits_iteration_count(rng):
    x, _ = make_blobs(rng, gap=1)
    start = kmeans.Params(x[:4])
    with pytest.warns(FitWarning, match="all 2 iterations"):
        fit = kmeans.fit_from(start, x, max_iter=2)
    assert (fit.status, fit.n_iter, fit.history.shape) == (Status.MAX_ITER, 2, (2,))
    assert_allclose(
        fit.params.centroids, kmeans.step(kmeans.step(start, x), x).centroids, atol=1e-6
    )
