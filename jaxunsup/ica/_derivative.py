"""The implicit derivative of an ICA fit: the relative gradient stays 0 as x changes."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxunsup._engine.autodiff.implicit import attach_root_derivative
from jaxunsup._engine.autodiff.perturbation import differentiate_axes
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.affine import encode
from jaxunsup._engine.stats.axes import Spectrum, Standardization
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.spectrum import lacks_extra_axes, multiply_covariance
from jaxunsup.ica._lbfgs import regularize_curvature
from jaxunsup.ica._likelihood import compute_loss, evaluate_likelihood
from jaxunsup.ica._params import Params, get_active_mask


def differentiate_unmixing(
    solution: Params, spectrum: Spectrum, rows: Rows, budget: Int[Array, ""]
) -> tuple[Params, Float[Array, ""]]:
    """Return `solution` and its loss as differentiable functions of `rows`.

    The unknown is a k x k matrix, I at the solution, that remixes the fitted sources. Each
    source keeps its density. `budget` limits the linear solves.
    """
    columns, unmixing = compute_column_statistics(rows), solution.unmixing
    if len(unmixing) < rows.d:  # The principal subspace also depends on the rows.
        multiply = functools.partial(
            multiply_covariance, rows, Standardization(columns.mean, columns.scale)
        )
        axes_budget = budget if lacks_extra_axes(rows) else None
        axes = differentiate_axes(multiply, spectrum, axes_budget, subspace_only=True)
        unmixing = (unmixing * solution.scale[None]) @ spectrum.axes @ axes.T
        unmixing = unmixing / columns.scale[None]
    sources = rows.with_values(encode(rows, unmixing, columns.mean))

    is_active, codes = get_active_mask(solution.unmixing), solution.light_tailed
    is_free, ones = is_active[:, None] & is_active[None], jnp.ones_like(codes)
    identity = Params(0 * ones, jnp.diag(ones * is_active), ones, codes)
    curvature = evaluate_likelihood(identity, lax.stop_gradient(sources)).curvature

    def compute_remixing(offset: Array) -> Array:
        step = _apply_inverse_sqrt_hessian(offset, curvature)
        return identity.unmixing + jnp.where(is_free, step, 0)

    def compute_residual(offset: Array) -> Array:
        params = identity._replace(unmixing=compute_remixing(offset))
        gradient = evaluate_likelihood(params, sources).gradient @ params.unmixing.T
        return jnp.where(is_free, _apply_inverse_sqrt_hessian(gradient, curvature), offset)

    offset = attach_root_derivative(compute_residual, jnp.zeros_like(curvature), budget)
    params = Params(columns.mean, compute_remixing(offset) @ unmixing, columns.scale, codes)
    return params, compute_loss(params, rows)


def _apply_inverse_sqrt_hessian(
    matrix: Float[Array, "k k"], curvature: Float[Array, "k k"]
) -> Float[Array, "k k"]:
    """Precondition with the inverse square root of the Hessian of independent sources."""
    c = regularize_curvature(curvature)
    sqrt_det = jnp.sqrt(c * c.T - 1)
    denominator = sqrt_det * jnp.sqrt(c + c.T + 2 * sqrt_det)
    off_diagonal = ((c.T + sqrt_det) * matrix - matrix.T) / denominator
    diagonal = matrix / jnp.sqrt(jnp.abs(curvature) + 1)
    return jnp.where(np.eye(len(matrix), dtype=bool), diagonal, off_diagonal)
