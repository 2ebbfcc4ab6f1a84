"""`kmeans.fit`: its restarts, its local search and the order of its clusters."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxunsup
from jaxunsup import Status, kmeans
from tests.helpers import (
    KEY,
    f64,
    make_blobs,
)


def compute_distortion(x, labels):
    return sum(len(c) * c.var(0).sum() for c in (f64(x)[labels == j] for j in set(labels)))


def test_fit_reports_all_restarts_and_returns_the_best(rng):
    x, _ = make_blobs(rng, k=8, gap=30)
    fit = kmeans.fit(KEY, x, 8, n_init=37, init="random", refine=False)
    assert fit.restarts.loss.shape == (37,)
    assert len(np.unique(fit.restarts.loss)) > 5
    assert fit.loss == fit.restarts.loss.min()
    assert_allclose(fit.loss, kmeans.loss(fit.params, x), rtol=1e-6)


def test_local_search_improves_single_start(rng):
    x, labels = make_blobs(rng, k=8, gap=30)
    improved_count = 0
    for seed in range(8):
        fit = kmeans.fit(jax.random.key(seed), x, 8, n_init=1, init="random")
        improved_count += fit.restarts.loss[0] > 2 * fit.loss
        assert_allclose(fit.loss, compute_distortion(x, labels), rtol=1e-5)
        assert_allclose(fit.loss, kmeans.loss(fit.params, x), rtol=1e-6)
        assert (fit.status, fit.history[-1]) == (Status.CONVERGED, fit.loss)
    assert improved_count >= 4


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "padded", "sharded", "vmapped"])
def test_sampled_search_finds_rare_rows_and_fill_values(layout, rng):
    x, labels = make_blobs(rng, n=30001, d=12, k=8, gap=300)
    x[:4, 0], labels[:4] = x[0, 0] + 600, 8
    x[:4, 1:], x[4:6], labels[4:6] = x[0, 1:], 1e30, 9
    data, weight = jaxunsup.shard(x) if layout == "sharded" else (x, None)
    if layout == "padded":
        data, weight = np.r_[np.full((9000, 12), np.nan), x], np.arange(39001) >= 9000

    def compute_loss(key):
        return kmeans.fit(key, data, 10, init="random", sample_weight=weight).loss

    keys = jax.random.split(KEY, 3)
    losses = (
        jax.vmap(compute_loss)(keys)
        if layout == "vmapped"
        else list(map(compute_loss, keys))
    )
    assert_allclose(losses, compute_distortion(x, labels), rtol=1e-4)


def test_fit_rejects_non_boolean_refine():
    with pytest.raises(ValueError, match="refine must be"):
        kmeans.fit(KEY, np.eye(3), 2, refine="no")


@pytest.mark.parametrize("refine", [True, False])
def test_cluster_order_is_independent_of_rounding(refine):
    def fit_labels(x, weight):
        fit = kmeans.fit(KEY, x, 9, refine=refine, sample_weight=weight)
        return kmeans.predict(fit.params, x)

    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-10, 10, (10, 2)).repeat(13, 0) + rng.normal(size=(130, 2))
        weight = abs(rng.normal(size=130))
        if not refine:  # Isolated pairs of points tie as candidates for a start.
            x, weight = x[:12].repeat(5, 0), np.ones(60)
        expected = fit_labels(x, weight)
        assert_array_equal(fit_labels(x, weight / weight.sum()), expected)
        assert_array_equal(fit_labels(3.7 * x + 7.3, weight), expected)
