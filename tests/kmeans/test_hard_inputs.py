"""Inputs on which naive float32 K-means fails. The fits use the default options."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, kmeans
from tests.hard_inputs import (
    FILL_LOCATIONS,
    FILL_VALUES,
    WIDE_RANGE_GENERATORS,
    make_clusters_with_fill,
    split_by_label,
)
from tests.helpers import KEY, compute_squared_distances, f32, is_same_partition

pytestmark = pytest.mark.slow

LARGE_SHAPE = 30000, 10  # The starts and the local search use a sample of the rows.


def compute_distortion(x, labels):
    """Return the distortion about the cluster means, rounded to float32."""
    clusters = split_by_label(x, labels)
    return sum(np.square(rows - f32(rows.mean(0))).sum() for rows in clusters)


@pytest.mark.parametrize("make_data", [*WIDE_RANGE_GENERATORS, make_clusters_with_fill])
def test_fit_resolves_clusters_in_wide_dynamic_range(make_data, rng):
    x, labels = make_data(rng)
    fit = kmeans.fit(KEY, x, 4)
    assert is_same_partition(kmeans.predict(fit.params, x), labels)
    assert_allclose(fit.loss, compute_distortion(x, labels), rtol=1e-4)


@pytest.mark.parametrize("location", FILL_LOCATIONS)
@pytest.mark.parametrize("fill_value", FILL_VALUES)
@pytest.mark.parametrize(("n", "d"), [(400, 2), LARGE_SHAPE])
def test_fill_values_form_separate_cluster(n, d, fill_value, location, rng):
    x, labels = make_clusters_with_fill(rng, fill_value, location, n, d)
    fit = kmeans.fit(KEY, x, 4)
    assert is_same_partition(kmeans.predict(fit.params, x), labels)
    losses = [fit.loss, kmeans.loss(fit.params, x)]
    assert_allclose(losses, compute_distortion(x, labels), rtol=1e-4)
    assert_allclose(kmeans.step(fit.params, x).centroids, fit.params.centroids, atol=1e-3)


def test_rare_outliers_form_separate_cluster(rng):
    labels, x = np.arange(LARGE_SHAPE[0]) % 3, f32(rng.normal(size=LARGE_SHAPE))
    x[:, 0] += 14 * labels
    x[:5], labels[:5] = x[:5] + 1e3, 3
    assert_allclose(kmeans.fit(KEY, x, 4).loss, compute_distortion(x, labels), rtol=1e-4)


@pytest.mark.parametrize("fill_value", [1e10, *FILL_VALUES])
@pytest.mark.parametrize("d", [2, 10])
def test_outlier_is_assigned_to_nearest_centroid(d, fill_value):
    """In float32, the outlier's squared distances are all equal or all inf."""
    centroids = np.zeros((4, d), np.float32)
    centroids[:, :2] = [[1, 0], [3, 0], [3, 1], [-2, 0]]
    x = np.zeros((2, d), np.float32)
    x[:, :2] = [[abs(fill_value), 0.4], [-abs(fill_value), 5]]
    params = kmeans.Params(centroids)
    assert kmeans.predict(params, x).tolist() == [1, 3]
    assert_allclose(kmeans.soft_assign(params, x, 0), np.eye(4)[[1, 3]])
    assert_allclose(kmeans.quantize(params, x), centroids[[1, 3]])
    distances = compute_squared_distances(centroids, x) ** 0.5
    assert_allclose(kmeans.transform(params, x), distances, rtol=1e-6)


@pytest.mark.parametrize("scale", [1, 1e15])
def test_too_few_distinct_points_give_degenerate_status(scale):
    with pytest.warns(FitWarning, match="fewer distinct points"):
        fit = kmeans.fit(KEY, scale * np.repeat(np.eye(3, 2), 20, 0), 5)
    assert fit.status == Status.DEGENERATE
    assert fit.loss == 0
    assert fit.n_iter <= 1
    assert np.isfinite(fit.params.centroids).all()


def test_fit_recovers_grid_of_clusters_for_every_key(rng):
    x = 8 * np.indices((7, 7)).reshape(2, -1).T.repeat(20, 0) + rng.normal(size=(980, 2))
    losses = [kmeans.fit(jax.random.key(seed), x, 49).loss for seed in range(10)]
    assert_allclose(losses, compute_distortion(x, np.arange(980) // 20), rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "expected"), [(kmeans.loss, [6, 8]), (kmeans.transform, [0.6, 0.8])]
)
def test_gradient_is_zero_for_row_on_its_centroid(function, expected):
    params, x = kmeans.Params(f32([[0, 0]])), f32([[0, 0], [3, 4]])
    gradient = jax.grad(lambda x: function(params, x).sum())(x)
    assert_allclose(gradient, [[0, 0], expected], rtol=1e-6)
