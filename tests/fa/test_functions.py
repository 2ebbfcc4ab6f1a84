"""The density, the textbook EM step and sampling of a factor model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from jaxunsup import fa
from tests.helpers import KEY, assert_never_rises, f32, f64, make_factor_data


def make_random_params(rng, d=8, k=2):
    return fa.Params(
        f32(rng.normal(size=d)), f32(rng.normal(size=(d, k))), f32(rng.uniform(0.3, 2, d))
    )


def compute_dense_model(params):
    mean, loadings, noise = map(f64, params)
    return mean, loadings, loadings @ loadings.T + np.diag(noise)


@pytest.mark.parametrize("min_noise", [1, 1e-6])
def test_e_step_and_log_prob_match_dense_gaussian(min_noise, rng):
    params = make_random_params(rng)
    params.noise[3] = min_noise
    x = make_factor_data(rng)
    mean, loadings, covariance = compute_dense_model(params)
    coefficients = np.linalg.solve(covariance, loadings)
    posterior = fa.e_step(params, x)
    assert_allclose(params.covariance, covariance, rtol=0, atol=1e-6)
    assert_allclose(
        fa.log_prob(params, x), multivariate_normal(mean, covariance).logpdf(x), rtol=1e-5
    )
    assert_allclose(posterior.means, (x - mean) @ coefficients, atol=1e-5)
    assert_allclose(posterior.covariance, np.eye(2) - loadings.T @ coefficients, atol=1e-6)
    assert_allclose(fa.transform(params, x), posterior.means)
    assert_allclose(
        fa.inverse_transform(params, posterior.means),
        mean + (x - mean) @ coefficients @ loadings.T,
        atol=2e-5,
    )


def test_step_matches_rubin_thayer_update(rng):
    x = make_factor_data(rng)
    params = make_random_params(rng)._replace(mean=x.mean(0))
    _, loadings, covariance = compute_dense_model(params)
    sample_cov = np.cov(f64(x).T, bias=True)
    coefficients = np.linalg.solve(covariance, loadings)
    cross_moment = sample_cov @ coefficients
    second_moment = np.eye(2) - loadings.T @ coefficients + coefficients.T @ cross_moment
    expected = cross_moment @ np.linalg.inv(second_moment)
    for updated in (fa.step(params, x), fa.m_step(params, x, fa.e_step(params, x))):
        assert_allclose(updated.loadings, expected, atol=1e-5)
        assert_allclose(
            updated.noise, np.diag(sample_cov - expected @ cross_moment.T), rtol=1e-5
        )


def test_textbook_em_converges_to_accelerated_fit(rng):
    x, params, losses = make_factor_data(rng), make_random_params(rng), []
    fit = fa.fit_from(params, x)
    for _ in range(300):
        params = fa.step(params, x)
        losses.append(fa.loss(params, x))
    assert_never_rises(losses)
    assert_allclose(params.covariance, fit.params.covariance, atol=2e-3)
    assert fit.n_iter < 50


def test_sample_rejects_size_beyond_memory(rng):
    with pytest.raises(ValueError, match=r"n=2,000,000,000 rows .* in batches"):
        fa.sample(KEY, make_random_params(rng, d=1000), 2 * 10**9)


def test_sample_matches_model_moments(rng):
    params = make_random_params(rng)
    x = f64(fa.sample(KEY, params, 200000))
    assert_allclose(x.mean(0), params.mean, atol=0.02)
    assert_allclose(np.cov(x.T), params.covariance, atol=0.06)
