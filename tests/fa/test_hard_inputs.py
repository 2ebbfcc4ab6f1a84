"""Inputs on which naive float32 factor analysis fails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, fa
from tests.hard_inputs import make_one_factor_data
from tests.helpers import KEY, make_factor_data


def test_fit_handles_more_columns_than_rows(rng):
    x = make_factor_data(rng, 30, 100, noise=1)
    assert_allclose(fa.fit(KEY, x, 2).loss, 139.2, atol=0.05)


def test_fit_is_equivariant_to_extreme_column_scales(rng):
    x, scales = make_one_factor_data(rng), np.array([1e3, 1, 1, 1, 1e-3])
    noise = fa.fit(KEY, x * scales, 1).params.noise
    assert_allclose(noise / scales**2, fa.fit(KEY, x, 1).params.noise, rtol=1e-3)


def test_heywood_case_reaches_variance_floor():
    cov = np.array([[1, 0.8, 0.7], [0.8, 1, 0.4], [0.7, 0.4, 1]])
    with pytest.warns(FitWarning, match="column 0 is on its floor"):
        params = fa.fit_covariance(KEY, cov, 1).params
    assert_allclose(params.noise, [1e-6, 0.36, 0.51], rtol=1e-4, atol=1e-7)
    assert_allclose(params.loadings[:, 0], [1, 0.8, 0.7], rtol=1e-4)


def test_duplicate_column_is_heywood_case(rng):
    x = make_one_factor_data(rng)[:, [0, 1, 2, 3, 0]]
    with pytest.warns(FitWarning, match="column 0 is on its floor"):
        fit = fa.fit(KEY, x, 1)
    assert (np.asarray(fit.params.noise)[[0, 4]] < 2e-6).all()
    assert_allclose(fit.loss, fa.loss(fit.params, x), atol=1e-4)


@pytest.mark.parametrize("noise", [0.03, 0.005])
def test_fit_recovers_small_noise_variances(noise, rng):
    x = make_factor_data(rng, 2000, 30, noise=noise)
    assert_allclose(fa.fit(KEY, x, 2).params.noise, noise**2, rtol=0.15)


def test_unidentifiable_factor_count_warns(rng):
    with pytest.warns(FitWarning, match="at most 1 factors"):
        assert fa.fit(KEY, make_one_factor_data(rng)[:, :4], 3).status == Status.DEGENERATE
