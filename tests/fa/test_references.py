"""Factor analysis in float32 on real data, compared with R's factanal and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import fa
from tests.helpers import KEY, expect_warning_if, f64
from tests.references import KEYS, load_dataset, load_references, needs_reference_data

pytestmark = [pytest.mark.slow, needs_reference_data]

COVARIANCE_DATASET = "harman74"  # It is published only as a correlation matrix.


def load_data(name):
    return load_dataset(name, "cov" if name == COVARIANCE_DATASET else "x")


def fit_as_factanal(key, name, case):
    fit = fa.fit_covariance if name == COVARIANCE_DATASET else fa.fit
    with expect_warning_if(case["heywood_columns"], "on its floor"):
        return fit(key, load_data(name), case["factors"], noise_floor=0.005).params


@pytest.mark.parametrize("name", ["bfi", "harman74", "mtcars"])
def test_uniquenesses_match_factanal(name):
    variances = 1 if name == COVARIANCE_DATASET else f64(load_data(name)).var(0)
    for case in load_references(name)["factanal"]:
        for key in KEYS:
            params = fit_as_factanal(key, name, case)
            assert_allclose(params.noise / variances, case["uniquenesses"], atol=0.005)


@pytest.mark.parametrize("name", ["bfi", "harman74", "iris", "mtcars", "wine"])
def test_rotations_communalities_and_chi_square_match_factanal(name):
    for case in load_references(name)["factanal"]:
        params = fit_as_factanal(KEY, name, case)
        if name == COVARIANCE_DATASET:
            result = fa.chi_square_covariance(params, load_data(name), case["n_obs"])
        else:
            result = fa.chi_square(params, load_data(name))
        assert_allclose(result[:2], [case["chi_square"], case["dof"]], rtol=1e-4)
        assert_allclose(result.p_value, case["p_value"], rtol=1e-3, atol=1e-37)
        assert_allclose(1 - params.communalities, case["uniquenesses"], atol=1e-3)
        if case["factors"] > 1:
            varimax = fa.rotate(params.standardized_loadings).loadings
            assert_allclose(varimax, case["loadings_varimax_tight"], atol=1e-3)
            # R's promax starts from a varimax solution with an error of up to 3e-3.
            loadings, correlations = fa.rotate(params.standardized_loadings, "promax")
            assert_allclose(loadings, case["loadings_promax"], atol=5e-3)
            assert_allclose(correlations, case["promax_factor_correlation"], atol=5e-3)


def test_fit_reaches_sklearn_likelihood_on_wide_data():
    x, case = load_dataset("nci60"), load_references("nci60")["sklearn_factor_analysis"]
    for key in KEYS:
        mean, loadings, noise = map(f64, fa.fit(key, x, case["factors"]).params)
        # The Woodbury identity avoids the d x d covariance.
        rows, loadings = (x - mean) / noise**0.5, loadings / noise[:, None] ** 0.5
        capacitance, projections = np.eye(3) + loadings.T @ loadings, rows @ loadings
        explained = np.trace(np.linalg.solve(capacitance, projections.T @ projections))
        mean_distance = (np.square(rows).sum() - explained) / len(x)
        log_det = np.log(2 * np.pi * noise).sum() + np.linalg.slogdet(capacitance)[1]
        assert -(mean_distance + log_det) / 2 >= case["loglik"] / len(x) - 1e-4
