"""The scale and the sharding of `sample_weight`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import pca
from tests.engine.helpers import X


@pytest.mark.parametrize("unit", [1e-200, 1e-37, 1e38, 1e200])
def test_fit_is_invariant_to_weight_scale(unit):
    weight = np.linspace(0.01, 1, 20)
    expected = pca.fit(X, 2, sample_weight=weight).loss
    fit = pca.fit(X, 2, sample_weight=unit * weight)
    losses = [fit.loss, pca.loss(fit.params, X, sample_weight=unit * weight)]
    assert_allclose(losses, expected, rtol=1e-5)


def test_unsharded_rows_accept_sharded_params_or_weights():
    rows, weight = jaxunsup.shard(X)
    sharded = pca.fit(rows, 2, sample_weight=weight)
    assert_allclose(pca.fit(X, 2, sample_weight=weight).loss, sharded.loss, rtol=1e-5)
    assert_allclose(
        pca.loss(sharded.params, np.tile(X, (1000, 1))), sharded.loss, rtol=1e-5
    )
