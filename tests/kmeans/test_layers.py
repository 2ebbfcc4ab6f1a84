"""The differentiable assignments: `quantize` and `soft_assign`."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from jaxunsup import kmeans
from tests.helpers import compute_squared_distances, f32, make_blobs


def test_quantize_has_straight_through_gradient(rng):
    x, _ = make_blobs(rng)
    params, cotangent = kmeans.Params(x[:3]), f32(rng.normal(size=x.shape))
    labels = compute_squared_distances(x[:3], x).argmin(1)
    quantized, vjp = jax.vjp(kmeans.quantize, params, x)
    params_gradient, x_gradient = vjp(cotangent)
    assert_array_equal(quantized, x[labels])
    assert_array_equal(x_gradient, cotangent)
    assert_allclose(params_gradient.centroids, np.eye(3)[labels].T @ cotangent, atol=1e-4)
    x[4, 1] = np.nan
    assert np.isnan(kmeans.quantize(params, x)).any(1).nonzero()[0].tolist() == [4]


@pytest.mark.parametrize("offset", [1, 1e4])
def test_soft_assign_matches_softmax_in_wide_dynamic_range(offset, rng):
    centroids = f32(rng.normal(size=(6, 12)) + offset * (np.arange(6) // 3)[:, None])
    x = f32(centroids[np.arange(90) % 6] + rng.normal(size=(90, 12)))
    distances, params = compute_squared_distances(centroids, x), kmeans.Params(centroids)
    assert_allclose(kmeans.soft_assign(params, x, 8), softmax(-distances / 8, 1), atol=1e-5)
    assert_array_equal(kmeans.soft_assign(params, x, 0), np.eye(6)[distances.argmin(1)])
    for temperature in (-1, None):
        with pytest.raises(ValueError, match="temperature"):
            kmeans.soft_assign(params, x, temperature)


def test_soft_assign_derivatives_are_correct_for_row_on_centroid(rng):
    with jax.enable_x64():
        x = rng.normal(size=(7, 12))
        point = kmeans.Params(x[:3]), x, np.float64(20)
        check_grads(jax.jit(kmeans.soft_assign), point, 2, ["rev"], eps=1e-6)
