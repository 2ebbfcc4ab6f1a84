"""Removing sources, and measuring their stability."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import ica, metrics, shard
from tests.helpers import KEY, f32, f64


def test_remove_keeps_residual_outside_span_of_sources(rng):
    mixing = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    sources, ones = rng.normal(size=(50, 4)), np.ones(4)
    params, x = ica.Params(ones, mixing.T[:3], ones, ones[:3]), sources @ mixing.T + 1
    expected = sources * [1, 0, 1, 1] @ mixing.T + 1
    for selection in (1, [1], [-2], np.where([0, 1, 0]), [False, True, False]):
        assert_allclose(ica.remove(params, x, selection), expected, atol=1e-5)
    assert_allclose(jax.jit(ica.remove)(params, x, [1]), expected, atol=1e-5)
    assert np.isnan(jax.jit(ica.remove)(params, x, 3)).all()
    assert_allclose(ica.remove(params, x, []), x, rtol=1e-6)
    for selection in (3, [0.5], [True], [0, 1, 0]):
        with pytest.raises(ValueError, match="distinct numbers from 0 to 2, or 3 booleans"):
            ica.remove(params, x, selection)


@pytest.mark.slow
def test_stability_is_low_for_gaussian_sources(rng):
    for is_sharded in (False, False, True):
        sources = np.c_[
            rng.laplace(size=5000), rng.random(5000), rng.normal(size=(5000, 2))
        ]
        x = f32((sources - sources.mean(0)) @ rng.normal(size=(4, 4)))
        params = ica.fit(KEY, x).params
        order = metrics.match_components(sources.T, ica.transform(params, x).T).order
        rows, weight = shard(x, np.full(5000, 1000)) if is_sharded else (x, None)
        scores = f64(ica.stability(KEY, params, rows, sample_weight=weight))[order]
        assert scores[:2].min() > 0.98
        assert scores[2:].max() < 0.95


@pytest.mark.slow
def test_stability_is_low_for_single_source_fitted_to_noise(rng):
    x = rng.normal(size=(2000, 8))
    assert ica.stability(KEY, ica.fit(KEY, x, 1).params, x)[0] < 0.9
