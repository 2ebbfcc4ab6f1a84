"""K-means with `metric="cosine"`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from jaxunsup import Status, kmeans, load, save, shard
from tests.helpers import KEY, assert_never_rises, f32, f64, is_same_partition

COSINE = {"metric": "cosine"}


def normalize_rows(x):
    return f64(x) / np.linalg.norm(f64(x), axis=1, keepdims=True)


def run_reference_step(centroids, x):
    labels = (normalize_rows(x) @ normalize_rows(centroids).T).argmax(1)
    return normalize_rows(np.eye(len(centroids))[labels].T @ normalize_rows(x))


def make_embeddings(rng, n, d=12, k=4, spread=0.2):
    labels = np.arange(n) % k
    lengths = 10 ** rng.uniform(-25, 25, (n, 1))
    return f32((np.eye(d)[labels] + spread * rng.normal(size=(n, d))) * lengths), labels


@pytest.mark.slow
@pytest.mark.parametrize("n", [20000, 300])
def test_fit_from_matches_reference_iterations(n, rng):
    x = make_embeddings(rng, n, spread=0.3)[0]
    start = kmeans.Params(5 * rng.normal(size=(4, 12)))
    expected = run_reference_step(start.centroids, x)
    assert_allclose(kmeans.step(start, x, **COSINE).centroids, expected, atol=1e-5)
    fit = kmeans.fit_from(start, x, **COSINE)
    for _ in range(100):
        expected = run_reference_step(expected, x)
    assert_allclose(fit.params.centroids, expected, atol=1e-5)
    assert_allclose(
        fit.loss, 2 * (1 - (normalize_rows(x) @ expected.T).max(1)).sum(), rtol=1e-5
    )
    assert_never_rises(fit.history)
    assert_allclose(kmeans.fit_from(fit.params, x).loss, fit.loss, rtol=1e-5)


def test_fit_ignores_row_lengths_and_rejects_zero_rows(rng):
    x, labels = make_embeddings(rng, 200, spread=0.1)
    fit = kmeans.fit(KEY, x, 4, **COSINE)
    assert is_same_partition(kmeans.predict(fit.params, x), labels)
    assert_allclose(
        fit.params.centroids, run_reference_step(fit.params.centroids, x), atol=1e-6
    )
    assert_allclose(fit.loss, kmeans.loss(fit.params, x), rtol=1e-5)
    x[9] = 0
    assert kmeans.predict(fit.params, x)[9] == -1
    with pytest.raises(ValueError, match="Row 9 of x is all zeros"):
        kmeans.fit(KEY, x, 4, **COSINE)


def test_params_keep_their_metric(rng, tmp_path):
    x = make_embeddings(rng, 200, spread=0.1)[0]
    save(tmp_path / "fit.npz", kmeans.fit(KEY, x, 4, **COSINE))
    fit = load(tmp_path / "fit.npz", like=kmeans.Params(0))
    params = jax.jit(lambda params: params)(fit.params)
    (centroids,) = params
    assert params.metric == kmeans.step(params, x).metric == "cosine"
    assert_allclose(kmeans.loss(params, x), fit.loss, rtol=1e-5)
    squares = 2 - 2 * normalize_rows(x) @ f64(centroids).T
    assert_allclose(kmeans.transform(params, x) ** 2, squares, atol=1e-5)
    assert_allclose(kmeans.soft_assign(params, x, 1.0), softmax(-squares, 1), atol=1e-5)
    stretched = params._replace(centroids=centroids * f32([[1], [10], [100], [1000]]))
    assert_allclose(kmeans.quantize(stretched, x), centroids[squares.argmin(1)], atol=1e-6)
    # An explicit metric applies to one call, and does not change the type of the result.
    stepped = kmeans.step(kmeans.Params(centroids), x, **COSINE)
    assert type(stepped) is kmeans.Params
    assert_allclose(kmeans.loss(stepped, x, **COSINE), fit.loss, rtol=1e-5)


@pytest.mark.slow
def test_online_centroids_equal_normalized_cluster_means(rng):
    x, labels = make_embeddings(rng, 400, spread=0.1)
    state = kmeans.online_init(KEY, x[:200], 4, **COSINE)
    for batch in np.split(x[200:], 5):
        state = kmeans.online_step(state, batch)
    assert state.params.metric == "cosine"
    assert is_same_partition(kmeans.predict(state.params, x), labels)
    centroids = state.params.centroids
    assert_allclose(centroids, run_reference_step(centroids, x), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.1, 1e-6])
def test_sharded_fit_converges_on_tight_clusters(spread, rng):
    x, labels = make_embeddings(rng, 20001, spread=spread)
    rows, weight = shard(x)
    fit = kmeans.fit(KEY, rows, 4, tol=0, sample_weight=weight, **COSINE)
    assert fit.status == Status.CONVERGED
    assert is_same_partition(kmeans.predict(fit.params, x), labels)
    assert_allclose(np.linalg.norm(fit.params.centroids, axis=1), 1, rtol=1e-6)


@pytest.mark.slow
def test_cluster_with_zero_mean_keeps_its_centroid():
    start = kmeans.Params(np.array([[0.0, 2]]))
    fit = kmeans.fit_from(start, [[1.0, 0], [-1, 0]], **COSINE)
    assert_array_equal(fit.params.centroids, [[0, 1]])


@pytest.mark.slow
def test_fit_gradient_matches_finite_difference_of_last_step(rng):
    x = f32(normalize_rows(make_embeddings(rng, 100)[0]) * rng.uniform(1, 3, (100, 1)))
    centroids = kmeans.fit(KEY, x, 4, **COSINE).params.centroids
    perturbation = 1e-6 * rng.normal(size=x.shape)
    gradient = jax.grad(lambda x: kmeans.fit(KEY, x, 4, **COSINE).params.centroids.sum())(x)
    change = (
        run_reference_step(centroids, x + perturbation)
        - run_reference_step(centroids, x - perturbation)
    ).sum()
    assert_allclose((f64(gradient) * perturbation).sum(), change / 2, rtol=1e-3)
