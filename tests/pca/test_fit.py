"""Fitting PCA with each solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import FitWarning, Status, pca
from tests.helpers import assert_never_rises, f32, f64, make_factor_data

parametrize_solver = pytest.mark.parametrize("solver", ["eigh", "svd", "iterative"])


def make_decaying_spectrum_data(rng, n, d):
    return f32(5 + rng.normal(size=(n, d)) * 0.8 ** np.arange(d) @ rng.normal(size=(d, d)))


@parametrize_solver
@pytest.mark.parametrize(
    ("n", "d", "sharded"),
    [(9001, 80, True), (31, 200, True), (9001, 80, False)],
)
def test_solver_matches_weighted_float64_svd(solver, n, d, sharded, rng):
    x, weight = make_decaying_spectrum_data(rng, n, d), rng.choice([0, 0.5, 2], n)
    data, sample_weight = jaxunsup.shard(x, weight) if sharded else (x, weight)
    fit = pca.fit(data, 4, solver=solver, sample_weight=sample_weight)
    mean = np.average(f64(x), axis=0, weights=weight)
    _, deviations, axes = np.linalg.svd(
        (x - mean) * np.sqrt(weight / weight.sum())[:, None], full_matrices=False
    )
    signs = np.sign((f64(fit.params.components) * axes[:4]).sum(1, keepdims=True))
    assert_allclose(fit.params.mean, mean, rtol=1e-6)
    assert_allclose(fit.params.components, signs * axes[:4], atol=5e-5)
    assert_allclose(fit.params.variances, deviations[:4] ** 2, rtol=1e-5)
    assert_allclose(
        fit.params.explained_variance_ratio,
        deviations[:4] ** 2 / (deviations**2).sum(),
        rtol=1e-5,
    )
    assert_allclose(fit.loss, (deviations[4:] ** 2).sum(), rtol=2e-5)
    assert_never_rises(fit.history, rounding=2e-5)


@pytest.mark.parametrize("whiten", [False, True])
def test_standardized_transform_round_trips_with_constant_column(whiten, rng):
    x = make_factor_data(rng) * np.logspace(-3, 3, 8, dtype=np.float32)
    x[:, 2] = 3.1
    fit = pca.fit(x, standardize=True)
    z = f64(pca.transform(fit.params, x, whiten=whiten))
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params.total_variance, 7, rtol=1e-6)
    expected = np.r_[np.ones(7), 0] if whiten else fit.params.variances
    assert_allclose(np.cov(z.T, bias=True), np.diag(expected), atol=1e-4)
    assert_allclose(
        (pca.inverse_transform(fit.params, z, whiten=whiten) - x)
        / np.abs(x).max(0, keepdims=True),
        0,
        atol=1e-5,
    )


@parametrize_solver
def test_components_beyond_rank_are_zero(solver, rng):
    x = make_factor_data(rng, d=60, noise=0)
    with pytest.warns(FitWarning, match="rank 2"):
        fit = pca.fit(x, 4, solver=solver)
    assert_allclose(np.linalg.norm(fit.params.components, axis=1), [1, 1, 0, 0], rtol=1e-5)
    assert not fit.params.variances[2:].any()
    assert fit.loss < 1e-9


def test_loss_is_accurate_for_small_residual_variance(rng):
    x = make_factor_data(rng, noise=1e-3)
    fit = pca.fit(x, 2)
    assert_allclose(
        fit.loss, np.linalg.eigvalsh(np.cov(f64(x).T, bias=True))[:-2].sum(), rtol=1e-3
    )


def test_iterative_solver_reports_max_iter(rng):
    with pytest.warns(FitWarning, match="all 2 iterations"):
        fit = pca.fit(rng.normal(size=(600, 200)), 1, solver="iterative", max_iter=2)
    assert fit.status == Status.MAX_ITER


def test_component_signs_are_stable_for_tied_entries(rng):
    x = rng.normal(size=(240, 2)) @ [[1, -0.5], [0, 1]]
    for _ in range(10):
        params = pca.fit(rng.permutation(x), standardize=True).params
        assert (params.components[:, 0] > 0).all()


@pytest.mark.parametrize("n", [50, 60, 90])
def test_default_fit_resolves_all_components_of_nearly_square_data(n, rng):
    x = f32(rng.normal(size=(n, 60)))
    params, rank = pca.fit(x).params, min(n - 1, 60)
    expected = np.linalg.svd(x - f64(x).mean(0), compute_uv=False) ** 2 / n
    assert_allclose(params.variances[:rank], expected[:rank], rtol=1e-4)
    assert not params.variances[rank:].any()
