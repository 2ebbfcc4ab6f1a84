"""The implicit derivative of a fit, from the condition that it is a fixed point of EM.

The standardization is held constant, since the fit depends on it only through the noise
floor, which is differentiated separately.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxunsup._engine.autodiff.implicit import (
    attach_identity_root_derivative,
    attach_root_derivative,
)
from jaxunsup._engine.autodiff.perturbation import (
    compute_rotation_residual,
    differentiate_matrix_root,
)
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.faults import Cause
from jaxunsup._engine.linalg.dense import compute_eigenpairs, safe_divide, safe_sqrt
from jaxunsup._engine.stats.moments import compute_column_statistics, standardize_block
from jaxunsup.fa._em import (
    AverageFn,
    Kernel,
    Projection,
    average_kernel,
    is_on_floor,
    update_loadings,
    update_params,
)
from jaxunsup.fa._params import Params
from jaxunsup.fa._standardize import StandardizedData, to_standard_units

# In units of sqrt(eps), where the errors described in `_compute_noise_inflation` balance.
_MIN_RESIDUAL_VARIANCE = 1 / 8


def differentiate_rows(
    solution: Params,
    standardized: StandardizedData,
    rows: Rows,
    floor: Float[Array, ""],
    budget: Int[Array, ""],
) -> tuple[Params, Float[Array, ""]]:
    """Return `solution` and its loss as differentiable functions of `rows` and `floor`."""
    columns = compute_column_statistics(rows)

    def compute_average(kernel: Kernel, projection: Projection) -> Any:
        def sum_block(shared: tuple[Projection, tuple[Array, Array]], block: Block) -> Any:
            projection, standardization = shared
            x = standardize_block(standardization, block)
            return kernel(projection, block._replace(x=x))

        shared = projection, (columns.mean, standardized.scale)
        return average_kernel(rows, sum_block, shared)

    floors = floor * jnp.square(columns.scale / standardized.scale)
    params, loss = _differentiate_fixed_point(
        solution, standardized, compute_average, floors, budget
    )
    return params._replace(mean=columns.mean), loss


def differentiate_covariance(
    solution: Params,
    standardized: StandardizedData,
    cov: Float[Array, "d d"],
    floor: Float[Array, ""],
    budget: Int[Array, ""],
) -> tuple[Params, Float[Array, ""]]:
    """Return `solution` and its loss as differentiable functions of `cov` and `floor`.

    The rows that represent a singular `cov` are not differentiable in it. Every kernel's
    mean is linear in `cov`, so the effect of the perturbation is added separately.
    """
    is_indefinite = standardized.fault.cause == int(Cause.INDEFINITE)
    cov, scale = jnp.where(is_indefinite, _clip_eigenvalues(cov), cov), standardized.scale
    perturbation = (cov - lax.stop_gradient(cov)) / scale[:, None] / scale[None]
    identity = jnp.eye(len(cov), dtype=cov.dtype)

    def compute_average(kernel: Kernel, projection: Projection) -> Any:
        # The rows I + t A have the covariance (I + t (A + Aᵀ)) / d, to first order.
        _, tangent = jax.jvp(
            lambda x: average_kernel(Rows(x), kernel, projection),
            (identity,),
            (perturbation * len(cov) / 2,),
        )
        primal = average_kernel(standardized.rows, kernel, projection)
        return jax.tree.map(jnp.add, primal, tangent)

    floors = floor * (1 + jnp.where(jnp.diag(cov) == 0, 0, jnp.diag(perturbation)))
    return _differentiate_fixed_point(
        solution, standardized, compute_average, floors, budget
    )


def _clip_eigenvalues(cov: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Return the matrix that `standardize_covariance` represents, differentiably."""
    scale = safe_sqrt(jnp.diag(cov))
    correlation = safe_divide((cov + cov.T) / 2, jnp.outer(scale, scale))
    eigenvalues, axes = compute_eigenpairs(lax.stop_gradient(correlation))
    # The positive part of C is (C + |C|) / 2, where |C| is the square root of C².
    diagonal = axes.T @ correlation @ axes
    absolute = differentiate_matrix_root(diagonal @ diagonal, jnp.abs(eigenvalues))
    positive_part = axes @ (diagonal + absolute) @ axes.T / 2
    rescaling = safe_divide(scale, safe_sqrt(jnp.diag(positive_part)))
    return positive_part * jnp.outer(rescaling, rescaling)


def _differentiate_fixed_point(
    solution: Params,
    standardized: StandardizedData,
    average_fn: AverageFn,
    floors: Float[Array, " d"],
    budget: Int[Array, ""],
) -> tuple[Params, Float[Array, ""]]:
    """Attach the derivative of the root of `params - update_params(params)`.

    The unknown is an offset of the loadings and the log noise from `solution`. It is
    scaled by the square root of the information, which conditions the linear system.
    """
    scale = standardized.scale
    base = to_standard_units(solution, scale)
    # Refine the canonical rotation: a column with tiny noise needs its tiny loadings to
    # full relative precision.
    identity = jnp.eye(base.loadings.shape[1], dtype=floors.dtype)
    correction = base.loadings @ _compute_canonical_residual(base, identity)
    base = base._replace(loadings=base.loadings - correction)
    inflation = _compute_noise_inflation(base)
    is_constrained = (inflation > 1) | is_on_floor(base.noise, floors)
    base = base._replace(noise=base.noise * inflation)
    # The linear solve iterates on these rows, of which there are at most d. That made a
    # gradient on 30,000 x 48 values 4 times faster.
    compressed_average_fn = functools.partial(average_kernel, standardized.rows)
    root_information = jnp.sqrt(update_params(base, compressed_average_fn)[2])
    squared_norms = jnp.square(base.loadings).sum(0)

    def apply_offset(offset: Array) -> Params:
        loadings, log_noise = jnp.split(offset / root_information, [base.loadings.size])
        loadings = base.loadings + loadings.reshape(base.loadings.shape)
        return Params(base.mean, loadings, base.noise * jnp.exp(log_noise))

    def compute_residual(average_fn: AverageFn, floors: Array, offset: Array) -> Array:
        params = apply_offset(offset)
        next_params = update_params(params, average_fn)[1]
        # Every rotation of the loadings is also a fixed point. The skew-symmetric term
        # excludes those, so that the root is unique.
        overlap = base.loadings.T @ params.loadings
        skew = safe_divide(
            overlap - overlap.T, squared_norms[:, None] + squared_norms[None]
        )
        loadings_residual = params.loadings - next_params.loadings + base.loadings @ skew
        noise_residual = jnp.log(params.noise) - jnp.log(
            jnp.where(is_constrained, floors, next_params.noise)
        )
        return (
            jnp.concatenate([loadings_residual.ravel(), noise_residual]) * root_information
        )

    offset = attach_root_derivative(
        functools.partial(compute_residual, average_fn, floors),
        jnp.zeros_like(root_information),
        budget,
        surrogate=functools.partial(
            compute_residual, compressed_average_fn, lax.stop_gradient(floors)
        ),
    )
    params = apply_offset(offset)
    loss, _ = update_loadings(params, average_fn)
    params = params._replace(noise=params.noise / inflation)
    loadings = params.loadings @ attach_identity_root_derivative(
        functools.partial(_compute_canonical_residual, params), identity
    )
    loadings, noise = loadings * scale[:, None], params.noise * scale * scale
    return Params(solution.mean, loadings, noise), loss


def _compute_noise_inflation(params: Params) -> Float[Array, " d"]:
    """Return a multiplier for the noise of each column that alone determines a factor.

    The derivative tends smoothly to a limit as that noise tends to 0, so raising the noise
    adds an error of order noise, while the rounding error is of order eps / noise.
    """
    minimum = float(jnp.finfo(params.noise.dtype).eps) ** 0.5 * _MIN_RESIDUAL_VARIANCE
    variances = Projection.from_params(params).compute_residual_variances()
    return jnp.maximum(1, minimum / variances)


def _compute_canonical_residual(params: Params, rotation: Array) -> Float[Array, "k k"]:
    """Return a residual that is 0 if `params.loadings @ rotation` is in canonical form."""
    whitened = params.loadings / jnp.sqrt(params.noise)[:, None]
    eigenvalues = jnp.square(lax.stop_gradient(whitened)).sum(0)
    rotated = whitened @ rotation
    return compute_rotation_residual(
        eigenvalues, rotated.T @ rotated, rotation.T @ rotation, rotation
    )
