"""LOBPCG (Knyazev, 2001), which finds a few principal axes without a d x d matrix.

Each iteration reads the data once. It selects the best axes (Rayleigh-Ritz) in the span of
the current axes, their previous search directions and their residuals. The basis of that
span is kept orthonormal, as in Duersch, Shao, Yang and Gu (2018), so that float32 reaches
its full accuracy.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Fault, create_empty_fault
from jaxunsup._engine.linalg.dense import decompose_graded_gram, orthonormalize, safe_norm
from jaxunsup._engine.solvers.loop import Report
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.stats.spectrum import multiply_covariance
from jaxunsup._engine.tracing import pytree_dataclass, static_field

# Convergence depends on the eigenvalue gap after the block, which extra vectors widen.
_MIN_EXTRA_VECTORS = 6
# Bounds the rounding error of a standard deviation, in eps times the largest one.
_ROUNDING_BOUND = 8
# That bound is seldom reached, so the target tolerance admits at most this relative error.
_MAX_RELATIVE_ROUNDING = 1e-3


def get_block_size(k: int) -> int:
    """Return the number b of vectors that are iterated to find `k` axes."""
    return k + max(_MIN_EXTRA_VECTORS, k // 4)


def can_use_lobpcg(k: int, d: int) -> bool:
    """Return whether the basis of 3 b vectors spans less than all `d` dimensions."""
    return 3 * get_block_size(k) < d


class _State(NamedTuple):
    basis: Float[Array, "d 2*b"]  # the axes, then their search directions
    product: Float[Array, "d 2*b"]  # the covariance times `basis`
    new_vectors: Float[Array, "d b"]  # the residuals, orthonormalized against `basis`
    deviations: Float[Array, " b"]  # the standard deviation along each axis


@pytree_dataclass
class LOBPCG:
    """Iterates until the residual of each axis is at most `tol` times its variance."""

    data: Dataset
    standardization: Standardization
    column_deviations: Float[Array, " d"]  # in the units of `standardization`
    correlation: Float[Array, "d d"] | None  # If given, it is used instead of `data`.
    tol: Float[ArrayLike, ""]
    k: int = static_field()

    def initialize(self, start: Any) -> _State:
        rows, b = self.data, get_block_size(self.k)
        # One power step isolates any dominant axis before its rounding error can spread.
        samples = jax.random.normal(jax.random.key(0), (rows.d, b), jnp.float32)
        axes = orthonormalize(self._multiply_covariance(samples.astype(rows.dtype)))
        axes_product = self._multiply_covariance(axes)
        directions = _orthonormalize_against(axes, axes_product)
        basis = jnp.hstack([axes, directions])
        product = jnp.hstack([axes_product, self._multiply_covariance(directions)])
        new_vectors = _orthonormalize_against(basis, product[:, b:])
        return _State(basis, product, new_vectors, jnp.zeros(b, rows.dtype))

    def advance(self, state: _State) -> tuple[_State, Report]:
        k, b = self.k, get_block_size(self.k)
        basis = jnp.concatenate([state.basis, state.new_vectors], axis=1)
        new_product = self._multiply_covariance(state.new_vectors)
        product = jnp.concatenate([state.product, new_product], axis=1)
        deviations, eigenvectors = decompose_graded_gram(basis.T @ product)
        directions = eigenvectors[:, b:] @ orthonormalize(eigenvectors[:b, b:].T)
        coefficients = jnp.concatenate([eigenvectors[:, :b], directions], axis=1)
        basis, product = basis @ coefficients, product @ coefficients
        residuals = product[:, :b]
        for _ in range(2):  # Project twice, since `basis` slowly loses orthonormality.
            residuals = residuals - basis @ (basis.T @ residuals)
        new_vectors = _orthonormalize_against(basis, residuals)
        state = _State(basis, product, new_vectors, deviations[:b])
        return state, self._create_report(deviations[:k], safe_norm(residuals[:, :k], 0))

    def extract(self, state: _State) -> tuple[tuple[Array, Array], Fault]:
        axes = state.basis[:, : len(state.deviations)]
        return (state.deviations, axes), create_empty_fault()

    def _create_report(self, deviations: Array, residual_norms: Array) -> Report:
        def meets_tolerance(allowed_error: Array, negligible_deviation: Array) -> Array:
            is_small = (
                residual_norms <= (self.tol * deviations + allowed_error) * deviations
            )
            return (is_small | (deviations <= negligible_deviation)).all()

        rounding = _ROUNDING_BOUND * self.data.eps * deviations[0]
        target_error = jnp.minimum(rounding, _MAX_RELATIVE_ROUNDING * deviations)
        converged = meets_tolerance(target_error, rounding / _ROUNDING_BOUND)
        total_variance = jnp.square(self.column_deviations).sum()
        loss = jnp.maximum(total_variance - jnp.square(deviations).sum(), 0)
        fallback_error = jnp.maximum(rounding, self.data.sample.product_eps * deviations[0])
        meets_fallback = meets_tolerance(fallback_error, rounding)
        return Report(loss, converged, meets_fallback_tolerance=meets_fallback)

    def _multiply_covariance(self, vectors: Array) -> Array:
        if self.correlation is None:
            return multiply_covariance(self.data, self.standardization, vectors)
        deviations = self.column_deviations[:, None]
        return deviations * (self.correlation @ (deviations * vectors))


def _orthonormalize_against(basis: Array, vectors: Array) -> Array:
    """Return orthonormal vectors that add the span of `vectors` to that of `basis`."""
    return orthonormalize(jnp.hstack([basis, vectors]))[:, -vectors.shape[1] :]
