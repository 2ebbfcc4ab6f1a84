"""`sum_blocks`, `iterate`, `run_restarts` and `attach_implicit_root`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import Status, extend
from tests.helpers import KEY, f32


def test_functions_compose_into_differentiable_fit():
    def fit_median(x):
        """Compute the geometric median by Weiszfeld's iteration."""

        def sum_terms(point, x, weight):
            distance = jnp.linalg.norm(x - point[None], axis=1)
            return weight @ distance, (weight / distance) @ x, (weight / distance).sum()

        def update_point(point):
            loss, weighted_sum, mass = extend.sum_blocks(sum_terms, point, x)
            return weighted_sum / mass, loss

        fit = extend.run_restarts(
            lambda key: extend.iterate(update_point, jax.random.normal(key, (2,))), KEY, 3
        )
        return extend.attach_implicit_root(
            lambda point: point - update_point(point)[0], fit.params
        ), fit

    x = f32([[0, 0], [4, 0], [5, 3], [0, 2]])  # The diagonals cross at the median.
    gradient, fit = jax.jit(jax.jacrev(fit_median, has_aux=True))(x)
    assert_array_equal(fit.restarts.status, [Status.CONVERGED] * 3)
    assert_allclose(fit.params, np.array([20, 12]) / 11, rtol=1e-4)
    assert_allclose(gradient.sum(1), np.eye(2), atol=1e-3)  # translation equivariance


def test_iterate_has_fixed_point_derivative():
    def compute_root(b):
        return extend.iterate(lambda a: ((a + b / a) / 2, abs(a * a - b)), 1.0).params

    assert_allclose(jax.jit(jax.grad(compute_root))(4.0), 0.25, rtol=1e-5)


def test_iterate_keeps_integers_exact_and_runs_until_they_are_constant():
    def count_to_five(params):
        return params | {"count": jnp.minimum(params["count"] + 1, 5)}, 0.0

    fit = extend.iterate(count_to_five, {"value": 1.0, "count": 0, "seed": 123456789})
    assert (fit.params["count"], fit.params["seed"], fit.status) == (5, 123456789, 0)


def test_sum_blocks_accepts_few_similar_float64_rows():
    x = 1e6 + np.array([[0.01], [0.02]])
    total = extend.sum_blocks(lambda _, x, weight: weight @ x, None, x)
    assert_allclose(total, [2e6], rtol=1e-6)


def test_iterate_rejects_step_that_moves_an_axis_between_leaves():
    with pytest.raises(ValueError, match="step must return params of the structure"):
        extend.iterate(lambda pair: (pair[::-1], 0.0), (np.float32(1), f32([1, 2])))
