"""Derivatives of eigenvectors and matrix square roots that stay finite at ties.

The derivative of `eigh` divides by the gap between every two eigenvalues, even two
that the result does not distinguish. The functions here omit those gaps.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.autodiff.implicit import (
    attach_identity_root_derivative,
    attach_root_derivative,
)
from jaxunsup._engine.compilation import compiled_without_retracing
from jaxunsup._engine.linalg.dense import safe_divide
from jaxunsup._engine.stats.axes import Spectrum
from jaxunsup._engine.tracing import attach_derivative_of

# Eigenvalues tie if their relative gap is below this power of eps. Across a smaller gap,
# rounding error divided by the gap would dominate the derivative.
_TIE_EXPONENT = 0.6


def differentiate_axes(
    matvec: Callable[[Array], Array],
    spectrum: Spectrum,
    budget: Int[Array, ""] | None = None,
    subspace_only: bool = False,
) -> Float[Array, "d k"]:
    """Return `spectrum.axes`, differentiable as eigenvectors of the operator `matvec`.

    Tied axes do not rotate within their span, and zero axes stay zero. Unless
    `spectrum.extra_axes` holds all the others, pass a `budget` for the linear solve.
    """
    primal_axes, values = spectrum.axes, jnp.square(spectrum.deviations)

    def compute_residual(axes: Array) -> Array:
        image = matvec(axes)
        inner = axes.T @ image
        error = primal_axes @ compute_rotation_residual(
            values, inner, axes.T @ axes, primal_axes.T @ axes, subspace_only
        )
        if primal_axes.shape[1] < len(primal_axes):
            error += _solve_complement(spectrum, axes @ inner - image)
        return jnp.where(values[None] > 0, error, axes)

    return (
        attach_identity_root_derivative(compute_residual, primal_axes)
        if budget is None
        else attach_root_derivative(compute_residual, primal_axes, budget)
    )


def compute_rotation_residual(
    values: Float[Array, " k"],
    inner: Float[Array, "k k"],
    gram: Float[Array, "k k"],
    overlap: Float[Array, "k k"],
    all_tied: bool = False,
) -> Float[Array, "k k"]:
    """Return the first-order error of axes V as eigenvectors within their own span.

    `inner` is Vᵀ C V, `gram` is Vᵀ V, and `overlap` is V in the basis that had `values`.
    """
    is_tied = _are_tied(values[:, None], values[None]) | all_tied
    rotation = safe_divide(inner - gram * values[None], values[:, None] - values[None])
    tied_residual = gram - jnp.eye(len(values), dtype=values.dtype) + overlap - overlap.T
    return jnp.where(is_tied, tied_residual / 2, rotation)


def _solve_complement(
    spectrum: Spectrum, error: Float[Array, "d k"]
) -> Float[Array, "d k"]:
    """Return t with (λ - C) t = `error` outside the span, for each axis's eigenvalue λ."""
    values, extra_axes = jnp.square(spectrum.deviations)[None], spectrum.extra_axes
    extra_values = jnp.square(extra_axes).sum(1, keepdims=True)

    def project_out(vectors: Array) -> Array:
        return vectors - spectrum.axes @ (spectrum.axes.T @ vectors)

    # An extra axis that ties with a kept one has no derivative, and contributes 0.
    inverse_gaps = safe_divide(
        1.0,
        jnp.where(_are_tied(values, extra_values), -extra_values, values - extra_values),
    )
    error = project_out(error)
    return project_out(
        safe_divide(error + extra_axes.T @ (inverse_gaps * (extra_axes @ error)), values)
    )


def _are_tied(a: Array, b: Array) -> Bool[Array, "..."]:
    tolerance = float(jnp.finfo(a.dtype).eps) ** _TIE_EXPONENT
    return jnp.abs(a - b) <= tolerance * jnp.maximum(a, b)


def differentiate_matrix_root(
    matrix: Float[Array, "m m"], roots: Float[Array, " m"]
) -> Float[Array, "m m"]:
    """Return the symmetric square root of `matrix`, whose value is `diag(roots**2)`."""
    sums = roots[:, None] + roots[None]

    def compute_residual(root: Array) -> Array:
        # Where the matrix is 0, the root's derivative preserves its rank.
        null_part = root - safe_divide(root, roots[None]) @ root
        return jnp.where(sums > 0, safe_divide(root @ root - matrix, sums), null_part)

    return attach_identity_root_derivative(compute_residual, jnp.diag(roots))


@jax.custom_jvp
def differentiate_inverse(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """Return the pseudo-inverse of a symmetric `matrix` of constant rank.

    Its primal value must be diagonal.
    """
    diagonal = jnp.diag(matrix)
    return jnp.diag(safe_divide(jnp.ones_like(diagonal), diagonal))


@differentiate_inverse.defjvp
@compiled_without_retracing
def _compute_inverse_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Golub and Pereyra (1973).
    (matrix,), (tangent,) = primals, tangents
    inverse = differentiate_inverse(matrix)
    null_projector = jnp.eye(len(matrix), dtype=matrix.dtype) - matrix @ inverse
    null_term = (inverse @ inverse) @ tangent @ null_projector
    return inverse, null_term + null_term.T - inverse @ tangent @ inverse


def matrix_abs(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """Return the symmetric `matrix` with its eigenvalues replaced by their magnitudes."""

    def compute_value(_: Array, magnitudes: Array, vectors: Array) -> Array:
        return (vectors * magnitudes[None]) @ vectors.T

    def compute_surrogate(matrix: Array, magnitudes: Array, vectors: Array) -> Array:
        rotated = matrix @ vectors
        return (
            vectors @ differentiate_matrix_root(rotated.T @ rotated, magnitudes) @ vectors.T
        )

    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    return attach_derivative_of(
        compute_surrogate, compute_value, matrix, jnp.abs(values), vectors
    )
