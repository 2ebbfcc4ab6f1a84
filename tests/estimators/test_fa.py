"""`FactorAnalysis` agrees with scikit-learn's class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition

from jaxunsup.estimators import FactorAnalysis
from tests.estimators.helpers import WINE, assert_results_close, find_signed_permutation


@pytest.mark.slow
@pytest.mark.parametrize("rotation", [None, "varimax", "quartimax"])
def test_factor_analysis_matches_sklearn(rotation):
    x = WINE * np.linspace(1, 2, 13) + 5
    estimator = FactorAnalysis(3, rotation=rotation).fit(x)
    reference = decomposition.FactorAnalysis(
        3, rotation=rotation, svd_method="lapack", tol=1e-10, max_iter=20_000
    ).fit(x)
    assert_results_close(estimator, reference, "mean_ noise_variance_", 1e-3)
    assert_results_close(estimator, reference, "score score_samples", 1e-3, x)
    assert_allclose(estimator.get_covariance(), reference.get_covariance(), atol=1e-3)
    assert_allclose(estimator.get_precision(), reference.get_precision(), atol=1e-3)
    assert estimator.loglike_[-1] == pytest.approx(reference.loglike_[-1], rel=1e-5)
    permutation = find_signed_permutation(estimator.components_, reference.components_)
    # scikit-learn stops rotating before the third digit has converged.
    assert_allclose(permutation @ estimator.components_, reference.components_, atol=1e-2)
    assert_allclose(
        estimator.transform(x) @ permutation.T, reference.transform(x), atol=2e-2
    )


@pytest.mark.slow
@pytest.mark.parametrize("rotation", ["promax", "oblimin"])
def test_oblique_rotation_preserves_model(rotation):
    unrotated = FactorAnalysis(3).fit(WINE)
    estimator = FactorAnalysis(3, rotation=rotation).fit(WINE)
    assert np.abs(estimator.factor_correlations_ - np.eye(3)).max() > 0.1
    common_covariance = (
        estimator.components_.T @ estimator.factor_correlations_ @ estimator.components_
    )
    assert_allclose(
        common_covariance, unrotated.components_.T @ unrotated.components_, atol=1e-5
    )
    reconstructions = (
        m.inverse_transform(m.transform(WINE)) for m in (estimator, unrotated)
    )
    assert_allclose(*reconstructions, atol=1e-5)
    assert_allclose(
        np.cov(estimator.sample(40_000).T), estimator.get_covariance(), atol=0.04
    )
    parameter_count = 13 + 13 + 3 * 13 - 3
    assert estimator.aic(WINE) == pytest.approx(
        2 * parameter_count - 2 * estimator.loglike_[-1], rel=1e-5
    )
    assert estimator.bic(WINE) - estimator.aic(WINE) == pytest.approx(
        parameter_count * (np.log(len(WINE)) - 2), rel=1e-4
    )
