"""The implicit derivative of a fitted mixture, which is a fixed point of EM.

The whitened coordinates of the fitted components are held constant, and the unknown is a
*local* mixture in those coordinates, with means near 0 and scales near 1. So no derivative
passes through the inverse of a scale that is on its floor, and rounding error does not
dominate the M-step's Jacobian.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxunsup._engine.autodiff.implicit import attach_root_derivative
from jaxunsup._engine.data.reduction import sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup.gmm._acceleration import compute_information
from jaxunsup.gmm._em import (
    Density,
    Statistics,
    apply_matrices,
    compute_log_determinants,
    compute_log_joints,
    run_m_step,
    sum_moments,
    sum_statistics,
    whiten_rows,
)
from jaxunsup.gmm._floor import Context, apply_floor
from jaxunsup.gmm._params import Params, as_factors, is_dense


def differentiate_mixture(
    solution: Params, robust_scale: RobustScale, rows: Rows, budget: Int[Array, ""]
) -> tuple[Params, Float[Array, ""]]:
    """Return `solution` and its loss, as differentiable functions of `rows`.

    The unknown, `offset`, is the local mixture's distance from `solution`, laid out as the
    shift in `_acceleration.py`. `budget` limits the iterations of the linear solve.
    """
    (k, d), scales_shape = solution.means.shape, solution.scales.shape
    density = Density.from_params(solution)
    context = Context.from_statistics(rows, compute_column_statistics(rows), robust_scale)
    identity = jnp.eye(d, dtype=rows.dtype)[None] if is_dense(solution.scales) else 1
    # Scaled by the square root of the information, EM's Jacobian is symmetric.
    metric = jnp.sqrt(jnp.maximum(compute_information(solution), rows.eps))
    metric = metric.at[:k].set(jnp.sqrt(jnp.maximum(solution.weights, rows.eps)))

    def create_local_params(offset: Array) -> Params:
        log_weights, means, scales = jnp.split(offset / metric, [k, k + k * d])
        scales = identity + scales.reshape(scales_shape)
        return Params(solution.log_weights + log_weights, means.reshape(k, d), scales)

    def run_local_e_step(offset: Array) -> Statistics:
        local = Density.from_params(create_local_params(offset))
        local = local._replace(
            # A matmul's gradient is slow if it has to broadcast a tied matrix.
            whiteners=jnp.broadcast_to(local.whiteners, (k, *scales_shape[1:])),
            log_peaks=local.log_peaks - compute_log_determinants(solution),
        )
        return sum_rows(_sum_local_block, (density, local), rows, size=density.block_size)

    def compute_residual(offset: Array) -> Array:
        next_params = run_m_step(solution, run_local_e_step(offset).moments)
        (log_weights, means, scales), _ = apply_floor(next_params, context)
        changes = (
            log_weights - solution.log_weights,
            apply_matrices(density.whiteners, (means - solution.means)[:, :, None]),
            apply_matrices(density.whiteners, as_factors(scales - solution.scales)),
        )
        return offset - metric * jnp.concatenate([change.ravel() for change in changes])

    offset = attach_root_derivative(compute_residual, jnp.zeros_like(metric), budget)
    log_weights, means, scales = create_local_params(offset)
    means = solution.means + apply_matrices(solution.scales, means[:, :, None])[:, :, 0]
    if is_dense(scales):
        scales = solution.scales @ jnp.tril(scales)
    else:
        scales = solution.scales * scales
    loss = -run_local_e_step(offset).log_likelihood / rows.sum_weights()
    return Params(log_weights, means, scales), loss


def _sum_local_block(densities: tuple[Density, Density], block: Block) -> Statistics:
    """Sum moments in the solution's coordinates, with the local responsibilities."""
    density, local = densities
    whitened = whiten_rows(density, block.x)
    # With two separate products, the means' gradient needs no matmul over the rows.
    local_whitened = apply_matrices(local.whiteners, whitened)
    local_whitened -= apply_matrices(local.whiteners, local.means[:, :, None])
    log_joints = compute_log_joints(local, local_whitened)
    moments_fn = functools.partial(sum_moments, local, whitened)
    return sum_statistics(log_joints, local.log_peaks, moments_fn, block)
