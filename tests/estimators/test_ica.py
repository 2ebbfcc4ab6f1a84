"""`ICA` agrees with scikit-learn's `FastICA`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition

from jaxunsup.estimators import ICA
from tests.estimators.helpers import assert_results_close, find_signed_permutation


@pytest.mark.slow
def test_ica_matches_fastica(rng):
    sources = np.c_[rng.laplace(size=(20_000, 2)), rng.uniform(size=20_000)]
    x = sources @ [[1, 0.5, 0.2], [0.3, 1, -0.6], [2, -1, 3]] + 2
    estimator = ICA(random_state=0).fit(x)
    reference = decomposition.FastICA(random_state=0, tol=1e-8).fit(x)
    permutation = find_signed_permutation(
        estimator.transform(x).T, reference.transform(x).T
    )
    # Two estimators of the same matrix differ by about 1 / sqrt(n).
    assert_allclose(
        permutation @ estimator.components_ @ reference.mixing_, np.eye(3), atol=0.03
    )
    assert_allclose(estimator.components_ @ estimator.mixing_, np.eye(3), atol=1e-5)
    assert_results_close(estimator, reference, "mean_ whitening_", 1e-5)
    assert_allclose(estimator.transform(x).std(0), 1, rtol=1e-5)
    assert_allclose(estimator.inverse_transform(estimator.transform(x)), x, atol=1e-4)
    unscaled = ICA(whiten="arbitrary-variance", random_state=0).fit(x)
    assert_array_equal(unscaled.components_, unscaled.fit_.params.unmixing)
    assert (
        estimator.score(x)
        == unscaled.score(x)
        == pytest.approx(-float(estimator.fit_.loss))
    )
