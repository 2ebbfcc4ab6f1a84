"""The default fit of many clusters in many dimensions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans

from jaxunsup import Status, kmeans
from tests.helpers import KEY, f32, f64

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimized_code")]

N, D, K = 8192, 128, 256  # the smallest size with these defaults


def make_separated_clusters(rng):
    """Return rows, and the distortion of their true clusters."""
    labels = rng.integers(K, size=N)
    x = f32(rng.normal(size=(K, D))[labels] + rng.normal(size=(N, D)))
    return x, sum(f64(x[labels == j]).var(0).sum() * (labels == j).sum() for j in range(K))


def make_diffuse_rows(rng):
    return f32(rng.normal(size=(N, D)) * np.arange(1, D + 1) ** -0.3)


def test_few_iterations_beat_25_from_random_rows(rng):
    x = make_diffuse_rows(rng)
    fit = kmeans.fit(KEY, x, K)
    reference = KMeans(K, init="random", n_init=1, max_iter=25, random_state=0).fit(x)
    assert (fit.status, fit.restarts.n_iter.max() < 6) == (Status.CONVERGED, True)
    assert fit.loss < reference.inertia_
    assert_allclose(fit.loss, kmeans.loss(fit.params, x), rtol=1e-5)


def test_search_continues_on_separated_clusters(rng):
    x, true_distortion = make_separated_clusters(rng)
    fit = kmeans.fit(KEY, x, K)
    assert fit.loss < 1.01 * true_distortion < 0.95 * fit.restarts.loss.min()


@pytest.mark.parametrize("outlier", [1e4, 1e15])
def test_outlier_gets_its_own_cluster(outlier, rng):
    x, true_distortion = make_separated_clusters(rng)
    x[7] = outlier
    assert kmeans.fit(KEY, x, K).loss < 1.015 * true_distortion


def test_duplicated_rows_reach_zero_distortion(rng):
    x = make_diffuse_rows(rng)[np.arange(N) % K]
    assert kmeans.fit(KEY, x, K).loss < 1e-6 * N


def test_explicit_tol_runs_until_labels_are_fixed(rng):
    x = make_diffuse_rows(rng)
    params = kmeans.fit(KEY, x, K, tol=0).params
    assert_allclose(kmeans.step(params, x).centroids, params.centroids, atol=1e-5)


def test_cosine_fit_under_jit_matches_concrete_fit(rng):
    x = make_diffuse_rows(rng)

    def fit_cosine(x):
        return kmeans.fit(KEY, x, K, metric="cosine")

    fit = jax.jit(fit_cosine)(x)
    assert_allclose(np.linalg.norm(fit.params.centroids, axis=1), 1, rtol=1e-5)
    assert_allclose(fit.loss, fit_cosine(x).loss, rtol=1e-3)
