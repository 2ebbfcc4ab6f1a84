"""Online EM: `online_init` and `online_step`."""

import chex
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import gmm
from tests.helpers import COVARIANCE_TYPES, f32, f64, make_blobs
from tests.online import BATCH_SIZE, D, create_state, scan_steps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_step_averages_statistics_of_batch_em(covariance, rng):
    x = make_blobs(rng, 2 * BATCH_SIZE, gap=4)[0]
    first, second = np.split(x, 2)
    # With weights, this fit shares its programs with the property tests.
    weight = np.ones(BATCH_SIZE, np.float32)
    state = create_state(gmm, first, covariance=covariance, sample_weight=weight)
    # The first batch's statistics are those at its own EM fixed point.
    for decay, rows in [(0, second), (1, x)]:
        params = gmm.online_step(state, second, decay=decay).params
        chex.assert_trees_all_close(params, gmm.step(state.params, rows), atol=2e-4)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_variances_do_not_drift_over_many_small_steps(covariance, rng):
    batches = f32(rng.normal(size=(50000, 4, D)) * [3, 1, 0.2])
    state = create_state(gmm, batches[:15].reshape(-1, D), 1, covariance=covariance)
    params = scan_steps(gmm, state, batches[15:]).params
    variances = f64(batches).reshape(-1, D).var(0)
    expected = variances.mean() if covariance == "spherical" else variances
    assert_allclose(np.diag(params.covariances[0]), expected, rtol=2e-5)


@pytest.mark.parametrize("outlier", [1e4, 1e6])
def test_outlier_does_not_affect_variances_of_other_columns(outlier, rng):
    x = f32(rng.normal(size=(2 * BATCH_SIZE, D)) @ rng.normal(size=(D, D)))
    x[-1, 0] = outlier
    state = gmm.online_step(create_state(gmm, x[:BATCH_SIZE], 1), x[BATCH_SIZE:])
    assert_allclose(np.diag(state.params.covariances[0]), f64(x).var(0), rtol=1e-3)
