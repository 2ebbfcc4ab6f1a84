"""The silhouette, Calinski-Harabasz and Davies-Bouldin scores against scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn import metrics as sklearn_metrics

from jaxunsup import metrics, shard
from tests.helpers import f32, f64, make_blobs


def compute_reference_silhouettes(x, labels, metric="euclidean"):
    """Use exact distances, since those of scikit-learn lose digits to cancellation."""
    distances = cdist(f64(x), f64(x), metric)
    np.fill_diagonal(distances, 0)
    return sklearn_metrics.silhouette_samples(distances, labels, metric="precomputed")


REFERENCE_SCORES = {
    metrics.silhouette: lambda x, labels: compute_reference_silhouettes(x, labels).mean(),
    metrics.calinski_harabasz: sklearn_metrics.calinski_harabasz_score,
    metrics.davies_bouldin: sklearn_metrics.davies_bouldin_score,
}
each_score = pytest.mark.parametrize("score", REFERENCE_SCORES)


@each_score
def test_scores_agree_with_scikit_learn_in_any_origin_and_unit(score, rng):
    x, labels = make_blobs(rng, 200, 12)
    labels[0] = 4  # Cluster 3 is empty, and 4 has one row.
    for transformed in (x, x + f32(1e5), x * f32(1e-25), x * f32(1e25)):
        centered = f64(transformed) - f64(transformed).mean(0)
        expected = REFERENCE_SCORES[score](centered / centered.std(), labels)
        assert_allclose(score(transformed, labels, 5), expected, rtol=2e-5)
    assert score(transformed, labels) == score(transformed, labels, 5)
    assert np.isnan(score(x, 0 * labels, 5))
    x[7, 3] = np.nan
    assert np.isnan(score(x, labels, 5))
    labels[7], kept = -1, np.arange(200) != 7
    assert_allclose(
        score(x, labels, 5), REFERENCE_SCORES[score](f64(x[kept]), labels[kept]), rtol=2e-5
    )


@pytest.mark.slow
@each_score
def test_scores_support_weights_vmap_and_sharding(score, rng):
    x, labels = make_blobs(rng, 201, 12)
    weight, batch = rng.integers(3, size=201), np.stack([labels, labels % 2, labels + 1])
    expected = [
        REFERENCE_SCORES[score](np.repeat(f64(x), weight, 0), np.repeat(each, weight))
        for each in batch[:2]
    ]
    x[weight == 0] = np.nan
    actual = jax.jit(jax.vmap(lambda each: score(x, each, 3, sample_weight=weight)))(batch)
    assert_allclose(actual, [*expected, np.nan], rtol=2e-5)
    rows, weights = shard(x, weight)
    padded = np.pad(labels, (0, len(rows) - len(x)))
    score_sharded = jax.jit(lambda x, w: score(x, padded, 3, sample_weight=w))
    assert_allclose(score_sharded(rows, weights), expected[0], rtol=2e-5)


@pytest.mark.slow
@each_score
def test_score_gradients_match_finite_differences(score, rng):
    x, labels = make_blobs(rng, 60, 12)
    perturbation = 1e-6 * rng.normal(size=x.shape)
    change = (
        REFERENCE_SCORES[score](x + perturbation, labels)
        - REFERENCE_SCORES[score](x - perturbation, labels)
    ) / 2
    gradient = jax.grad(lambda x: score(x, labels, 4))(x)
    assert_allclose((f64(gradient) * perturbation).sum(), change, rtol=1e-3)


@each_score
def test_scores_accept_strings_and_arbitrary_integers_as_labels(score, rng):
    x, labels = make_blobs(rng, 200, 12)
    labels[:2], labels[7] = (3, 4), -1
    names, is_missing = np.array(list("abcde"))[labels], labels < 0
    for encoded in (
        np.where(is_missing, None, names),
        np.ma.masked_array(names, is_missing),
        pd.Series(names, dtype="category").mask(is_missing),
        pd.Series(names, dtype="string").mask(is_missing),
        np.where(is_missing, np.nan, labels),
        np.where(is_missing, -1, 2**40 * (labels - 2)),
    ):
        assert score(x, encoded) == score(x, labels)
        assert metrics.adjusted_rand(encoded, names.tolist()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("d", "k"), [(2, 3), (40, 50)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_silhouettes_are_accurate_for_duplicate_and_distant_rows(d, k, metric, rng):
    x, labels = make_blobs(rng, 2500, d, k, gap=3)
    x[:600] = x[600:1200]
    x[labels > k // 2] += 1e4 if metric == "euclidean" else 100
    actual = metrics.silhouette_samples(x, labels, metric=metric)
    atol = 2e-5 if metric == "euclidean" else 2e-3  # Scaling the rows rounds them.
    assert_allclose(actual, compute_reference_silhouettes(x, labels, metric), atol=atol)


@pytest.mark.slow
def test_silhouette_memory_is_linear_in_row_count():
    x, labels = jnp.zeros((200000, 16)), jnp.zeros(200000, jnp.int32)
    program = jax.jit(lambda *args: metrics.silhouette(*args, 100)).lower(x, labels)
    assert program.compile().memory_analysis().temp_size_in_bytes < 3 * x.nbytes
