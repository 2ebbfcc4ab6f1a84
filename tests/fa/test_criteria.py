"""The chi-square test, Bartlett scores and communalities of a factor model."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxunsup import fa, shard
from tests.helpers import KEY, f32, f64, make_factor_data


def test_bartlett_scores_and_communalities_match_their_formulas(rng):
    x, scales = make_factor_data(rng), np.logspace(-3, 3, 8)
    loadings, noise = rng.normal(size=(8, 2)), np.r_[1e-6, rng.uniform(0.2, 1, 7)]
    params = fa.Params(f32(scales), f32(loadings * scales[:, None]), f32(noise * scales**2))
    noise_scales = np.sqrt(noise)[:, None]
    expected = np.linalg.lstsq(loadings / noise_scales, (x - 1).T / noise_scales)[0].T
    assert_allclose(fa.bartlett_scores(params, x * scales), expected, atol=1e-4)
    common_variances = np.square(loadings).sum(1)
    expected = common_variances / (common_variances + noise)
    assert_allclose(params.communalities, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxunsup.FitWarning")
@pytest.mark.parametrize("coefficients", [np.zeros(7), np.eye(7)[0], np.ones(7)])
def test_chi_square_rejects_linearly_dependent_column(coefficients, rng):
    for _ in range(8):
        x = make_factor_data(rng, d=7)
        x = f32(np.c_[x, 1.7 * x @ coefficients + 100])
        params = fa.fit(KEY, x, 2).params
        with pytest.raises(ValueError, match="x has a column that is constant, repeats"):
            fa.chi_square(params, x)
        with pytest.raises(ValueError, match="cov has a column"):
            fa.chi_square_covariance(params, np.cov(x.T), len(x))
    assert np.isnan(jax.jit(fa.chi_square)(params, x).p_value)


@pytest.mark.slow
def test_chi_square_is_accurate_on_many_rows(rng):
    x = make_factor_data(rng, 500000) + 100
    params = fa.fit(KEY, x, 2).params
    loadings, cov = f64(params.loadings), np.cov(f64(x).T, bias=True)
    ratio = np.linalg.solve(loadings @ loadings.T + np.diag(f64(params.noise)), cov)
    discrepancy = np.trace(ratio) - np.linalg.slogdet(ratio)[1] - 8
    statistic = (len(x) - 1 - 21 / 6 - 4 / 3) * discrepancy
    expected = statistic, 13, stats.chi2(13).sf(statistic)
    rows, weight = shard(x)
    assert_allclose(fa.chi_square(params, rows, sample_weight=weight), expected, rtol=5e-3)
    for matrix in (cov, np.corrcoef(f64(x).T)):
        assert_allclose(
            fa.chi_square_covariance(params, matrix, len(x)), expected, rtol=5e-3
        )


def create_params(k):
    return fa.Params(np.zeros(6), np.eye(6, k), np.ones(6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fa.chi_square(create_params(3), np.ones((9, 6))), "no degrees of freedom"),
        (
            lambda: fa.chi_square(create_params(1), np.eye(6)),
            "more rows than the 6 columns",
        ),
        (
            lambda: fa.chi_square_covariance(create_params(1), np.eye(6, 3), 9),
            "must be square",
        ),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
