"""K-means in float32 on real data, compared with scikit-learn and published optima."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

from jaxunsup import kmeans
from tests.helpers import compute_squared_distances, f32, f64
from tests.references import KEYS, load_dataset, load_references, needs_reference_data

pytestmark = [pytest.mark.slow, needs_reference_data]


def compute_distortion(fit, x):
    return compute_squared_distances(fit.params.centroids, x).min(1).sum()


@pytest.mark.parametrize(
    ("name", "k"), [("digits", 10), ("iris", 3), ("a3", 50), ("s2", 15)]
)
def test_fit_from_matches_sklearn_labels(name, k, rng):
    x = load_dataset(name)
    for _ in range(3):
        # The noise prevents exact ties between the distances to two centroids.
        centroids = f32(
            rng.permutation(x)[:k] + 0.01 * x.std() * rng.normal(size=(k, x.shape[1]))
        )
        reference = KMeans(k, init=f64(centroids), tol=0, max_iter=1000).fit(f64(x))
        fit = kmeans.fit_from(kmeans.Params(centroids), x)
        assert_array_equal(kmeans.predict(fit.params, x), reference.labels_)
        assert_allclose(fit.loss, reference.inertia_, rtol=1e-5)


@pytest.mark.parametrize("k", [2, 3, 4, 5])
@pytest.mark.parametrize("name", ["iris", "ruspini"])
def test_restarts_reach_published_optimum(name, k):
    x = load_dataset(name)
    optimum = load_references(name)["kmeans_published_optimum"][str(k)]["sse"]
    for key in KEYS:
        fit = kmeans.fit(key, x, k, n_init=100)
        assert_allclose(compute_distortion(fit, x), optimum, rtol=1e-6)


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.parametrize(("name", "k"), [("a3", 50), ("pcb3038", 50), ("pcb3038", 100)])
def test_default_fit_is_close_to_best_known_loss(name, k):
    x, best_loss = load_dataset(name), load_references(name)["hg_means"]["sse"][str(k)]
    fits = [kmeans.fit(jax.random.key(seed), x, k) for seed in range(10)]
    assert np.mean([compute_distortion(fit, x) for fit in fits]) < 1.015 * best_loss
