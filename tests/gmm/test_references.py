"""Gaussian mixtures in float32 on real data, compared with R's mclust."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from jaxunsup import gmm
from tests.helpers import KEY, compute_log_joints
from tests.references import KEYS, load_dataset, load_references, needs_reference_data

MCLUST_NAMES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}

pytestmark = [
    pytest.mark.slow,
    needs_reference_data,
    pytest.mark.parametrize("covariance", MCLUST_NAMES),
]


def load_mclust_cases(name, covariance):
    cases = load_references(name)["mclust"]
    return {case["G"]: case for case in cases if case["model"] == MCLUST_NAMES[covariance]}


@pytest.mark.parametrize("name", ["faithful", "iris", "diabetes"])
def test_fit_reaches_mclust_likelihood(name, covariance):
    x, cases = load_dataset(name), load_mclust_cases(name, covariance)
    # With weights, fits to three columns share their programs with the property tests.
    weight = np.ones(len(x), np.float32) if name == "diabetes" else None
    assert cases
    for k, case in cases.items():
        for key in KEYS:
            params = gmm.fit(key, x, k, covariance=covariance, sample_weight=weight).params
            log_likelihood = logsumexp(compute_log_joints(params, x), axis=1).mean()
            assert log_likelihood >= case["loglik"] / len(x) - 0.001


def test_bic_matches_mclust(covariance):
    x, case = load_dataset("faithful"), load_mclust_cases("faithful", covariance)[2]
    params = gmm.fit(KEY, x, 2, covariance=covariance).params
    assert gmm.n_parameters(params) == case["n_parameters"]
    assert_allclose(gmm.bic(params, x), case["bic_lower_is_better"], rtol=1e-5)
