"""Initial params for EM.

Restarts cycle through three methods of choosing the means, because the methods tend to
reach different optima: K-means, k-means++ seeding alone, and random rows.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.reduction import average_rows, get_rows_per_block
from jaxunsup._engine.data.rows import AffineTransform, Block, Rows
from jaxunsup._engine.linalg.dense import (
    create_diagonal_matrices,
    get_rounding_bound,
    round_to_power_of_two,
    safe_norm,
    safe_sqrt,
)
from jaxunsup._engine.solvers.loop import run_solver
from jaxunsup._engine.tracing import fetch_to_host, get_namespace
from jaxunsup.gmm._floor import Context, apply_floor
from jaxunsup.gmm._params import Params, get_scales_shapes
from jaxunsup.kmeans._assignment import choose_origin
from jaxunsup.kmeans._init import draw_initial_centroids
from jaxunsup.kmeans._lloyd import Clusters, Lloyd, LloydTolerance
from jaxunsup.kmeans._units import FILL_UNIT

_METHODS = _K_MEANS, _K_MEANS_PLUS_PLUS, _RANDOM_ROWS = range(3)
# EM refines the clusters afterwards, so K-means need not converge fully.
_LLOYD_MAX_ITER, _LLOYD_TOL = 30, 0.01


def create_initial_params(
    key: PRNGKeyArray,
    restart_index: Int[Array, ""],
    rows: Rows,
    context: Context,
    components: Components,
    covariance: str,
) -> Params:
    """Choose the means in standardized columns, by the method for `restart_index`.

    All components get equal weights and the pooled variances, so none starts collapsed.
    """
    unit, is_greedy, tol = _configure_restart(restart_index, context)
    standardized = rows.with_transform(AffineTransform(1 / fetch_to_host(unit)))
    origin = choose_origin(standardized)
    seeds = draw_initial_centroids(key, standardized, origin, components, is_greedy)
    lloyd = Lloyd(standardized, origin, None, LloydTolerance(tol), refill=False)
    iteration_cost = 2 * rows.x.size * components.size
    clusters = run_solver(lloyd, seeds, _LLOYD_MAX_ITER, iteration_cost).params
    return _convert_clusters(clusters, standardized, unit, context, covariance=covariance)


@compiled_if_large
def _configure_restart(
    restart_index: Int[Array, ""], context: Context
) -> tuple[Array, Array, Array]:
    """Return each column's unit, whether to seed by k-means++, and Lloyd's tolerance."""
    xp, method = get_namespace(context.column_std), restart_index % len(_METHODS)
    # With random rows, outliers inflate the pooled variance until all components are alike.
    is_greedy = (method != _RANDOM_ROWS) | context.has_outliers.any()
    # An infinite tolerance stops Lloyd's algorithm at once, without a branch under vmap.
    tol = xp.where(method == _K_MEANS, _LLOYD_TOL, np.inf).astype(context.column_std.dtype)
    return _choose_column_units(restart_index, context), is_greedy, tol


def _choose_column_units(
    restart_index: Int[Array, ""], context: Context
) -> Float[Array, " d"]:
    """Return the value by which to divide each column before clustering.

    Odd restarts use the standard deviation. Outliers and wide gaps inflate that, so the
    column would barely affect the distances. Even restarts use the robust standard
    deviation, and at least twice a discrete column's step, or K-means would split the rows
    by that column's values.
    """
    xp = get_namespace(context.column_std)
    robust_unit = xp.maximum(
        context.robust_std, 2 * round_to_power_of_two(context.resolution)
    )
    unit = xp.where(restart_index % 2 == 0, robust_unit, context.column_std)
    # Scaling by a power of two is exact. That matters for a fill value, whose rounding
    # error would be many standard deviations.
    unit = xp.where(context.has_outliers, round_to_power_of_two(context.robust_std), unit)
    unit = unit * xp.where((context.column_std > FILL_UNIT * unit).any(), FILL_UNIT, 1)
    max_invertible_unit = round_to_power_of_two(xp.full_like(unit, xp.inf))
    return xp.minimum(unit, max_invertible_unit)


@compiled
def _convert_clusters(
    clusters: Clusters, rows: Rows, unit: Array, context: Context, *, covariance: str
) -> Params:
    """Return the mixture for `clusters`. They and `rows` are in multiples of `unit`."""
    centroids, labels, *_ = clusters
    k, active_mask = len(centroids), context.active_mask
    log_weights = jnp.full(k, -math.log(k), rows.dtype)
    if active_mask is not None:
        centroids = jnp.where(active_mask[:, None], centroids, centroids[:1])
        min_log_weight = math.log(jnp.finfo(rows.dtype).tiny)
        log_weights = jnp.where(
            active_mask, -jnp.log(active_mask.sum(dtype=rows.dtype)), min_log_weight
        )

    def sum_squared_residuals(centroids: Array, block: Block, labels: Array) -> Array:
        return block.weight @ jnp.square(block.mask_absent(block.x - centroids[labels]))

    variances = average_rows(
        sum_squared_residuals, centroids, rows, labels, size=get_rows_per_block(rows.d)
    )
    stds = jnp.where(jnp.isinf(variances), context.column_std, safe_sqrt(variances) * unit)
    stds, means = stds[None], centroids * unit[None]
    # Even if every row equals its centroid, multiplying by `unit` may round the means.
    mean_rounding = jnp.where(
        unit == round_to_power_of_two(unit), 0, get_rounding_bound(means).max(0)
    )
    stds = jnp.maximum(stds, mean_rounding[None])
    if covariance == "spherical":
        stds = safe_norm(stds, 1)[None] / rows.d**0.5
    shape = get_scales_shapes(k, rows.d)[covariance]
    params = Params(log_weights, means, jnp.broadcast_to(stds, shape[:2]))
    params, _ = apply_floor(params, context)
    if covariance in ("full", "tied"):
        return params._replace(scales=create_diagonal_matrices(params.scales))
    return params
