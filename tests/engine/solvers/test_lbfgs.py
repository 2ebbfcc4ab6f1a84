"""The two-loop recursion."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from jaxunsup._engine.solvers.lbfgs import SecantMemory
from tests.helpers import f32, f64


def test_lbfgs_step_matches_dense_bfgs_updates(rng):
    hessian = np.diag(rng.uniform(1, 9, 6))
    memory, inverse = SecantMemory.create(4, jnp.zeros(6)), 0.2 * np.eye(6)
    for step in rng.normal(size=(3, 6)):
        change = hessian @ step
        memory = memory.add_pair(f32(step), f32(change), f32(step @ change))
        memory = memory.add_pair(f32(step), f32(-change), f32(-1))  # is ignored
        left = np.eye(6) - np.outer(step, change) / (step @ change)
        inverse = left @ inverse @ left.T + np.outer(step, step) / (step @ change)
    gradient = f32(rng.normal(size=6))
    actual = memory.compute_step(gradient, lambda vector: 0.2 * vector)
    assert_allclose(actual, -inverse @ f64(gradient), rtol=1e-4)
    assert_allclose(memory.clear_if(True).compute_step(gradient, lambda a: a), -gradient)
