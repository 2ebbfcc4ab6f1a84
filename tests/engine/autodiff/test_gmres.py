"""The matrix-free linear solver."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxunsup._engine.autodiff.gmres import solve_gmres
from tests.helpers import f32


@jax.jit
def solve(matrix, b):
    return solve_gmres(lambda vector: matrix @ vector, b, 1e-6, 100)


def test_gmres_matches_dense_solve(rng):
    basis = np.linalg.qr(rng.normal(size=(12, 12)))[0]
    matrix, b = basis * np.logspace(-2, 0, 12) @ basis.T, rng.normal(size=12)
    assert_allclose(solve(f32(matrix), f32(b)), np.linalg.solve(matrix, b), atol=2e-3)


def test_gmres_returns_finite_solution_for_singular_matrix():
    diagonal = f32(np.r_[0, np.full(11, 0.5)])
    solution = np.asarray(solve(np.diag(diagonal), f32(np.ones(12))))
    assert np.isfinite(solution[0])
    assert_allclose(solution[1:], 2, rtol=1e-4)
