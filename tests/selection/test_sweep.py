"""Sweeps over k, and their criteria."""

import types

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import silhouette_score
from sklearn.mixture import GaussianMixture

from jaxunsup import FitWarning, Status, fa, gmm, ica, kmeans, pca, selection, shard
from jaxunsup._engine.faults import Cause, create_fault_if
from jaxunsup._engine.solvers import driver
from jaxunsup.selection._sweep import _choose_k
from tests.gmm.reference import compute_m_step
from tests.helpers import (
    COVARIANCE_TYPES,
    KEY,
    compute_log_joints,
    f32,
    f64,
    is_same_partition,
    make_blobs,
    make_factor_data,
)

slow = pytest.mark.slow
KS = (5, 2, 3, 4)


def test_fa_criteria_exclude_rotation_parameters(rng):
    x = make_factor_data(rng)
    params = fa.Params(np.zeros(8), rng.normal(size=(8, 3)), np.ones(8))
    covariance = f64(fa.Params(*map(f32, params)).covariance)
    deviance = -2 * multivariate_normal(cov=covariance).logpdf(x).sum()
    assert fa.n_parameters(params) == 8 + 8 * 3 - 3 + 8
    assert_allclose(fa.bic(params, x), deviance + 37 * np.log(240), rtol=1e-5)
    assert_allclose(fa.aic(params, x), deviance + 74, rtol=1e-5)
    assert_allclose(
        fa.bic(params, x, sample_weight=np.full(240, 1 / 240)), fa.bic(params, x), rtol=1e-5
    )


def make_three_clusters(rng):
    """The shape shares compiled programs with the fits in tests/gmm/test_penalty.py."""
    return f32(8 * np.eye(6)[np.arange(600) % 3] + rng.normal(size=(600, 6)))


def assert_best_k_is_three(result, ks):
    assert (result.best_k, result.ks, result.best_fit) == (3, ks, result.fits[ks.index(3)])


def compute_mixture_loss(weights, means, covariances, x):
    params = types.SimpleNamespace(weights=weights, means=means, covariances=covariances)
    return -logsumexp(compute_log_joints(params, x), axis=1).mean()


@slow
@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_gmm_sweep_finds_k_and_returns_unpadded_optima(covariance, rng):
    x = make_three_clusters(rng)
    result = selection.sweep(gmm, KEY, x, KS, covariance=covariance)
    assert_best_k_is_three(result, KS)
    for k, fit, score in zip(KS, result.fits, result.scores, strict=True):
        assert fit.params.means.shape == (k, 6)
        if k in (2, 4):
            log_joints = compute_log_joints(fit.params, x)
            loss = -logsumexp(log_joints, axis=1).mean()
            next_params = compute_m_step(covariance, x, softmax(log_joints, axis=1))
            assert_allclose(fit.loss, loss, rtol=1e-5)
            assert_allclose(compute_mixture_loss(*next_params, x), fit.loss, rtol=1e-5)
            bic = 2 * 600 * loss + np.log(600) * gmm.n_parameters(fit.params)
            assert_allclose(score, bic, rtol=1e-5)


@slow
@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}], ids=["default", "cosine"])
def test_kmeans_sweep_finds_k_and_returns_unpadded_optima(options, rng):
    x = make_three_clusters(rng)
    result = selection.sweep(kmeans, KEY, x, KS, **options)
    assert_best_k_is_three(result, KS)
    for k, fit, score in zip(KS, result.fits, result.scores, strict=True):
        assert fit.params.centroids.shape == (k, 6)
        if k in (2, 4):
            next_params = kmeans.step(fit.params, x, **options)
            assert_allclose(fit.loss, kmeans.loss(fit.params, x, **options), rtol=1e-5)
            assert_allclose(kmeans.loss(next_params, x, **options), fit.loss, rtol=1e-5)
            labels = kmeans.predict(fit.params, x)
            assert_allclose(score, silhouette_score(f64(x), labels, **options), rtol=1e-5)


@slow
def test_fa_sweep_finds_k_and_returns_unpadded_optima(rng):
    x, ks = make_factor_data(rng, 600, 10, k=3), (6, 2, 3, 4)
    result = selection.sweep(fa, KEY, x, ks)
    assert_best_k_is_three(result, ks)
    for k, fit, score in zip(ks, result.fits, result.scores, strict=True):
        assert fit.params.loadings.shape == (10, k)
        if k in (2, 4):
            assert_allclose(fit.loss, fa.loss(fit.params, x), rtol=1e-5)
            assert_allclose(fa.loss(fa.step(fit.params, x), x), fit.loss, rtol=1e-5)
            assert_allclose(score, fa.bic(fit.params, x), rtol=1e-5)


def test_ks_are_grouped_within_max_padding():
    assert driver._group_counts((2, 9, 5, 10, 7), 3) == [(10, 9, 7), (5, 2)]
    assert driver._group_counts((2, 3), 0) == [(3,), (2,)]


def test_fit_is_ineligible_if_best_only_without_penalty():
    scores, penalties = f32([90, 50, 60, 10]), f32([0, 30, 0, 200])
    faults = [create_fault_if(k > 2, Cause.COLLAPSED) for k in range(1, 5)]
    is_eligible, best_k = _choose_k(
        scores, penalties, faults, True, ks=(1, 2, 3, 4), maximize=False
    )
    assert (best_k, is_eligible.tolist()) == (3, [True, False, True, False])


@slow
def test_collapsed_fit_is_chosen_only_for_fill_value(rng):
    x = f32(rng.normal(size=(150, 4)) + 9 * np.eye(4)[np.arange(150) % 3])
    ks = [1, 2, 3, 4, 5, 15]
    assert selection.sweep(gmm, KEY, np.round(x), ks).best_k == 3
    zero_inflated = np.where(np.outer(np.arange(150) % 5 < 2, [0, 0, 0, 1]), 0, x)
    assert selection.sweep(gmm, KEY, zero_inflated, ks).best_k == 3
    x[0, 0] = -9999
    with pytest.warns(FitWarning, match="collapsed"):
        assert selection.sweep(gmm, KEY, x, ks).best_k == 4
    x[3, 1] = np.nan
    with pytest.raises(ValueError, match="Row 3"):
        selection.sweep(gmm, KEY, x, ks)


@slow
def test_unidentified_factor_counts_are_ineligible(rng):
    result = selection.sweep(fa, KEY, make_factor_data(rng, d=10), range(1, 9))
    assert (result.best_k, result.sound.tolist()) == (2, [True] * 6 + [False] * 2)


@jax.jit
def sweep_factor_counts(x):
    return selection.sweep(fa, KEY, x, range(18, 0, -1))


@slow
@pytest.mark.parametrize(("k", "noise"), [(3, 1.0), (9, 0.05)])
def test_factor_count_near_row_count_is_not_chosen(k, noise, rng):
    x = make_factor_data(rng, n=20, d=100, k=k, noise=noise)
    result = sweep_factor_counts(x)
    assert result.scores.argmin() == 0
    assert result.best_k == k


def fit_pca(_key, x, k, *, sample_weight=None):
    return pca.fit(x, k, sample_weight=sample_weight)


@slow
def test_held_out_loss_matches_leave_one_out(rng):
    def compute_loss(params, x, *, sample_weight):
        return -sample_weight @ pca.log_prob(params, x) / sample_weight.sum()

    x = make_factor_data(rng, 12, 4, k=1)
    model = types.SimpleNamespace(fit=fit_pca, loss=compute_loss)
    result = selection.sweep(model, KEY, x, [1, 2], folds=12)
    left_out = [
        [-pca.log_prob(pca.fit(np.delete(x, i, 0), k).params, x)[i] for i in range(12)]
        for k in (1, 2)
    ]
    assert result.criterion == "held-out"
    assert_allclose(result.scores, np.mean(left_out, 1), rtol=1e-4)


@slow
@pytest.mark.parametrize("model", [kmeans, gmm])
def test_held_out_loss_is_per_row_and_works_on_shards(model, rng):
    rows, weight = shard(make_blobs(rng, 601, gap=12)[0], np.full(601, 3))
    result = selection.sweep(
        model, KEY, rows, [1, 3], criterion="held-out", sample_weight=weight
    )
    training_loss = result.fits[1].loss / (3 * 601 if model is kmeans else 1)
    assert result.best_k == 3
    assert training_loss < result.scores[1] < 1.03 * training_loss


@slow
def test_silhouette_of_large_data_uses_sample(rng):
    x, labels = make_blobs(rng, 20000, gap=12)
    result = selection.sweep(kmeans, KEY, x, np.array([2, 3, 9]))
    assert is_same_partition(kmeans.predict(result.best_fit.params, x), labels)
    assert_allclose(result.best_fit.loss, kmeans.loss(result.best_fit.params, x), rtol=1e-5)
    assert_allclose(result.scores[1], silhouette_score(x[:6000], labels[:6000]), atol=0.005)


@slow
def test_sweep_runs_under_jit_vmap_and_grad(rng):
    def compute_min_bic(x):
        result = selection.sweep(gmm, KEY, x, [1, 2, 3], covariance="diag", n_init=2)
        return result.scores.min(), result

    batch = np.stack([make_blobs(rng, k=k, gap=12)[0] for k in (2, 3)])
    gradients, result = jax.jit(jax.vmap(jax.grad(compute_min_bic, has_aux=True)))(batch)
    assert result.best_k.tolist() == [2, 3]
    assert result.fits[1].status[0] == Status.CONVERGED
    params = jax.tree.map(lambda leaf: leaf[0], result.fits[1].params)
    assert_allclose(gradients[0], jax.grad(gmm.bic, 1)(params, batch[0]), atol=1e-3)


@pytest.mark.parametrize(
    ("model", "ks", "options", "message"),
    [
        ("gmm", [2], {}, "must be a module"),
        (GaussianMixture, [2], {}, "must be a module"),
        (gmm, [2], {"covariance_type": "diag"}, "to fit, which.*'covariance_type'"),
        (pca, [2], {}, "parallel_analysis"),
        (ica, [2], {}, "can't be compared"),
        (gmm, 5, {}, r"such as range\(2, 11\)"),
        (gmm, [], {}, "at least one k"),
        (gmm, [2, 2], {}, "no duplicates"),
        (gmm, [0, 2], {}, "Each of ks"),
        (gmm, [2, 10], {}, "k=10 is more than the 9 rows"),
        (kmeans, [1, 2], {}, "start ks at 2"),
        (kmeans, [2], {"criterion": "bic"}, "'silhouette', 'held-out'"),
        (gmm, [2], {"criterion": "held-out", "folds": 1}, "folds must be from 2"),
    ],
)
def test_sweep_rejects_invalid_arguments(model, ks, options, message):
    with pytest.raises(ValueError, match=message):
        selection.sweep(model, KEY, np.ones((9, 2)), ks, **options)
