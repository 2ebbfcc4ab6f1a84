"""Rounding to float32 raises an error only if it loses the data's variation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxunsup
from jaxunsup import fa, gmm, ica, kmeans, pca, zca
from tests.engine.helpers import AXES, FACTORS, MIXTURE, SOURCES, TIMESTAMPS, X
from tests.helpers import f32, f64


def test_nearly_equal_scores_are_accepted(rng):
    z, mean, ones = 1.1 + 1e-9 * rng.normal(size=(2, 2)), np.zeros(2), np.ones(2)
    axes = pca.Params(mean, ones, np.eye(2), ones, 2.0)
    for x in [
        pca.inverse_transform(axes, z),
        pca.inverse_transform(axes, z, whiten=True),
        ica.inverse_transform(ica.Params(mean, np.eye(2), ones, mean), z),
        fa.inverse_transform(fa.Params(mean, np.eye(2), ones), z),
        fa.rotate_scores(z, np.eye(2), np.eye(2)),
    ]:
        np.testing.assert_allclose(x, z, rtol=1e-6)


def test_few_similar_rows_are_accepted(rng):
    x = rng.normal(size=(600, 3)) * [1, 1, 10] + [0, 0, 1e6]
    x[:, 0] += 100 * rng.integers(3, size=600)
    labels = np.round(x[:, 0] / 100)
    params = kmeans.Params(np.outer([0, 100, 200], [1, 0, 1e-3]) + np.array([0, 0, 1e6]))
    pairs = np.argsort(x[:, 2]).reshape(-1, 2)[::10]  # rows that are adjacent in column 2
    for pair in pairs:
        assert_array_equal(kmeans.predict(params, x[pair]), labels[pair])
    # Neither one centroid nor traced ones have a spread to compare rounding errors with.
    close = x[pairs[15]]
    assert_array_equal(kmeans.predict(kmeans.Params(x[:1]), close), 0)
    traced = jax.jit(lambda params: kmeans.predict(params, close))
    assert_array_equal(traced(params), labels[pairs[15]])


def test_zero_weight_rows_do_not_hide_imprecise_column():
    x, weight = np.r_[TIMESTAMPS, np.zeros((5, 2))], np.arange(25) < 20
    with pytest.raises(ValueError, match="Column 1"):
        pca.fit(x, sample_weight=weight)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_are_accepted_with_x64(dtype):
    x = TIMESTAMPS.astype(dtype)
    with jax.enable_x64():
        assert_allclose(jaxunsup.standardize(x)[2], x.std(0), rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (kmeans, kmeans.Params(np.array([[0, 0, 0], [3, 3, 3]]))),
        (gmm, MIXTURE),
        (fa, FACTORS),
        (pca, AXES),
        (ica, SOURCES),
        (zca, zca.Params(np.zeros(3), np.eye(3), np.eye(3))),
    ],
)
def test_rounding_error_is_compared_with_model_scale(model, params):
    function = model.predict if model in (kmeans, gmm) else model.transform
    similar = 0.7 + 1e-7 * f64(X)
    assert_allclose(function(params, similar), function(params, f32(similar)))
    assert_allclose(
        jax.jit(lambda: function(params, similar))(), function(params, similar), rtol=1e-6
    )
    with pytest.raises(ValueError, match="Column 2"):
        function(params, np.c_[X[:, 0], TIMESTAMPS])
