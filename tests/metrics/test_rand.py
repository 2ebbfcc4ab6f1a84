"""The adjusted Rand index against scikit-learn."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics as sklearn_metrics

from jaxunsup import metrics, shard


def test_adjusted_rand_agrees_with_scikit_learn(rng):
    n = 100000
    a, rare = rng.integers(5, size=n), np.zeros(n, int)
    rare[:5] = [1, 1, 2, 2, 2]
    pairs = [
        (a, rng.integers(5, size=n)),
        (a, np.where(rng.random(n) < 0.3, 0, a)),
        (rare, np.roll(rare, 1)),
        (0 * a, 0 * a),
        (0 * a, a),
    ]
    actual = jax.vmap(lambda a, b: metrics.adjusted_rand(a, b, 5))(*np.stack(pairs, 1))
    assert_allclose(
        actual, [sklearn_metrics.adjusted_rand_score(*pair) for pair in pairs], atol=1e-6
    )


def test_adjusted_rand_repeats_weighted_rows_and_skips_unlabeled_rows(rng):
    a, b = rng.integers(-1, 3, 50), rng.integers(4, size=50)
    weight = rng.integers(3, size=50)
    repeated = (np.repeat(each, weight * (a >= 0)) for each in (a, b))
    expected = sklearn_metrics.adjusted_rand_score(*repeated)
    assert_allclose(metrics.adjusted_rand(a, b, sample_weight=weight), expected, atol=1e-6)


def test_adjusted_rand_memory_is_linear_with_many_labels(rng):
    n, k = 200_000, 50_000
    a, weight = rng.integers(k, size=n), rng.integers(3, size=n)
    b, rare = np.where(rng.random(n) < 0.3, rng.integers(-1, k, n), a), np.zeros(n, int)
    rare[:5] = [1, 1, 2, 2, 2]
    score = jax.jit(lambda a, b, w: metrics.adjusted_rand(a, b, k, sample_weight=w))
    program = score.lower(a, b, weight).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * n
    for pair in ((a, b), (a, a), (a, 0 * a), (rare, np.roll(rare, 1))):
        repeated = (np.repeat(each, weight * (pair[1] >= 0)) for each in pair)
        expected = sklearn_metrics.adjusted_rand_score(*repeated)
        assert_allclose(program(*pair, weight), expected, atol=1e-6)


@pytest.mark.slow
def test_sparse_and_dense_tables_agree_under_grad_and_sharding(rng):
    a, b = rng.integers(4, size=(2, 50))
    weight = shard(a[:, None], rng.uniform(1, 2, 50))[1]

    def compute_index(weight, k):
        return metrics.adjusted_rand(a, b, k, sample_weight=weight)

    differentiate = jax.jit(jax.value_and_grad(compute_index), static_argnums=1)
    dense, sparse = differentiate(weight, 4), differentiate(weight, 1000)
    assert_allclose(sparse[0], dense[0], atol=1e-6)
    assert_allclose(sparse[1], dense[1], atol=1e-6)
