"""`GaussianMixture` agrees with scikit-learn's class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.base import clone

from jaxunsup import FitWarning
from jaxunsup.estimators import GaussianMixture
from tests.estimators.helpers import IRIS, assert_results_close


def compute_precisions(fitted):
    is_dense = fitted.covariance_type in ("full", "tied")
    return np.linalg.inv(fitted.covariances_) if is_dense else 1 / fitted.covariances_


@pytest.mark.slow
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_mixture_matches_sklearn(covariance_type):
    estimator = GaussianMixture(3, covariance_type=covariance_type, random_state=0)
    estimator.fit(IRIS)
    reference = mixture.GaussianMixture(
        3,
        covariance_type=covariance_type,
        means_init=estimator.means_,  # for the same optimum, in the same order
        weights_init=estimator.weights_,
        init_params="random",
        precisions_init=compute_precisions(estimator),
        reg_covar=0,
        tol=1e-12,
        max_iter=5000,
    ).fit(IRIS)
    assert estimator.converged_ is True
    assert_results_close(
        estimator, reference, "weights_ means_ covariances_ lower_bound_", 1e-3
    )
    assert_results_close(estimator, reference, "precisions_ precisions_cholesky_", 1e-3)
    assert_results_close(
        estimator, reference, "predict predict_proba score_samples", 1e-3, IRIS
    )
    assert_results_close(estimator, reference, "score bic aic", 1e-5, IRIS)
    assert_allclose(estimator.predict_proba(IRIS).sum(1), 1, rtol=1e-14)
    assert_array_equal(clone(estimator).fit_predict(IRIS), estimator.predict(IRIS))

    rows, labels = estimator.sample(30_000)
    assert_allclose(np.bincount(labels) / len(rows), estimator.weights_, atol=0.01)
    for j, covariance in enumerate(np.asarray(estimator.fit_.params.covariances)):
        assert_allclose(rows[labels == j].mean(0), estimator.means_[j], atol=0.03)
        assert_allclose(np.cov(rows[labels == j].T), covariance, atol=0.03)
    assert estimator.sample()[0].shape == (1, 4)


@pytest.mark.slow
def test_mixture_reports_reaching_max_iter():
    with pytest.warns(FitWarning, match="max_iter"):
        estimator = GaussianMixture(3, max_iter=2, random_state=0).fit(IRIS)
    assert (estimator.converged_, estimator.n_iter_) == (False, 2)
