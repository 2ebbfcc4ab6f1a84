"""Fitting factor analysis to rows and to covariance matrices."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.decomposition import FactorAnalysis

from jaxunsup import FitWarning, Status, fa
from jaxunsup.fa._derivative import _clip_eigenvalues
from jaxunsup.fa._standardize import standardize_covariance
from tests.helpers import KEY, assert_never_rises, f32, f64, make_factor_data


def test_fit_returns_canonical_loadings_for_any_key(rng):
    x = make_factor_data(rng)
    first, second = (fa.fit(jax.random.key(seed), x, 2).params for seed in (0, 1))
    assert_allclose(first.loadings, second.loadings, atol=1e-3)
    gram = f64(first.loadings).T @ (f64(first.loadings) / f64(first.noise)[:, None])
    assert abs(gram[0, 1]) < 1e-5 * gram[0, 0]
    explained = np.square(f64(first.loadings) / x.std(0)[:, None]).sum(0)
    assert explained[0] > explained[1]


def test_fit_covariance_matches_fit_on_rows(rng):
    x = make_factor_data(rng)
    expected = fa.fit(KEY, x, 2)
    fit = fa.fit_covariance(KEY, np.cov(x.T, bias=True), 2)
    assert_allclose(fit.params.loadings, expected.params.loadings, atol=1e-3)
    assert_allclose(fit.loss, expected.loss, rtol=1e-6)
    assert not fit.params.mean.any()


@pytest.mark.parametrize(
    ("row", "column", "value"), [(1, 2, 0.3), (2, 2, -1), (2, 2, np.nan), (2, 2, 0.01)]
)
def test_fit_covariance_rejects_invalid_matrix(row, column, value):
    cov = 0.5 + 0.5 * np.eye(3)
    cov[row, column] = value
    with pytest.raises(ValueError, match="not a covariance matrix"):
        fa.fit_covariance(KEY, cov, 1)


def make_pairwise_correlations(rng):
    x = 0.8 * rng.normal(size=(120, 3)).repeat(6, 1) + 0.6 * rng.normal(size=(120, 18))
    return pd.DataFrame(np.where(rng.random(x.shape) < 0.3, np.nan, x)).corr()


def test_fit_covariance_repairs_and_reports_indefinite_matrix(rng):
    cov = make_pairwise_correlations(rng)
    with pytest.warns(FitWarning, match=f"eigenvalue {np.linalg.eigvalsh(cov)[0]:.4f},"):
        fit = fa.fit_covariance(KEY, cov, 3)
    assert fit.status == Status.DEGENERATE
    assert_allclose(fit.params.deviations, 1, atol=1e-4)
    assert_allclose(np.sqrt(fit.params.communalities), 0.8, atol=0.2)
    assert_allclose(np.sqrt(fit.params.communalities).mean(), 0.8, atol=0.02)


def test_clip_eigenvalues_matches_finite_differences(rng):
    def compute_fitted_matrix(cov):
        standardized = standardize_covariance(cov)
        rows = standardized.rows.x * standardized.scale
        return rows.T @ rows / len(rows)

    scale, tangent = rng.uniform(0.5, 2, 18), rng.normal(size=(18, 18))
    cov = f64(make_pairwise_correlations(rng)) * np.outer(scale, scale)
    tangent = tangent + tangent.T
    above, below = (compute_fitted_matrix(cov + step * tangent) for step in (1e-6, -1e-6))
    value, derivative = jax.jit(jax.jvp, static_argnums=0)(
        _clip_eigenvalues, (f32(cov),), (f32(tangent),)
    )
    assert_allclose(value, compute_fitted_matrix(cov), atol=1e-4)
    assert_allclose(derivative, (above - below) / 2e-6, atol=2e-3)


def test_fit_matches_sklearn_on_wide_data(rng):
    x = make_factor_data(rng, n=30, d=100, noise=1)
    reference = FactorAnalysis(2, svd_method="lapack", tol=1e-8).fit(f64(x))
    fit = fa.fit(KEY, x, 2)
    assert_allclose(fit.loss, -reference.score(f64(x)), rtol=1e-6)
    assert_allclose(fit.params.noise, reference.noise_variance_, rtol=1e-3)


def test_weak_heywood_case_reaches_requested_noise_floor():
    x = load_wine().data
    for floor, expected in [(None, 8 * np.finfo(np.float32).eps), (0.005, 0.005)]:
        with pytest.warns(FitWarning, match="column 2 is on its floor"):
            fit = fa.fit(KEY, x, 4, noise_floor=floor)
        assert_allclose(fit.params.noise[2] / x[:, 2].var(), expected, rtol=1e-4)
        assert fit.n_iter < 300
        assert_never_rises(fit.history)
