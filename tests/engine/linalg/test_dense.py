"""Dense linear algebra."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup._engine.linalg.dense import compute_graded_svd

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a CPU host")


@pytest.mark.parametrize(("d", "rank"), [(1, 1), (2, 2), (41, 41), (41, 38)])
def test_exported_svd_keeps_small_singular_values(d, rank, rng):
    scales = rng.permutation(np.logspace(-5, 5, d) * (np.arange(d) < rank))
    a = np.float32((np.eye(d) + 0.1 * rng.normal(size=(d, d))) * scales)
    values, vectors = jax.export.export(jax.jit(compute_graded_svd))(a).call(a)
    _, expected_values, expected_vectors = np.linalg.svd(np.float64(a))
    assert_allclose(values[:rank], expected_values[:rank], rtol=1e-4)
    assert_allclose(vectors.T @ vectors, np.eye(d), atol=1e-5)
    assert_allclose(abs(expected_vectors @ vectors).diagonal()[:rank], 1, atol=1e-4)
