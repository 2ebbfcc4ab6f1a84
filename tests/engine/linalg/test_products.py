"""Sums of products over the rows of a block."""

import jax
import pytest
from numpy.testing import assert_allclose

from jaxunsup._engine.linalg.products import sum_weighted_moments
from tests.helpers import f32, f64


@pytest.mark.parametrize("shape", [(100, 5), (100, 20), (4096, 20), (100, 401)])
def test_weighted_moments_match_float64_reference(shape, rng):
    z, weight = f32(rng.normal(size=shape)), f32(rng.random(shape[0]))
    first, second = jax.jit(sum_weighted_moments)(z, weight)
    assert_allclose(first, f64(weight) @ z, atol=1e-4)
    assert_allclose(second, (f64(z).T * weight) @ z, rtol=1e-5, atol=1e-4)
