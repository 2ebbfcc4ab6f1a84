"""Mini-batch K-means (Sculley, 2010). With `decay`, a moving-average codebook."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.arguments import as_fraction, as_key
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.reduction import get_rows_per_block, scan_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import find_rows_at, take_rows
from jaxunsup._engine.linalg.dense import add_exactly, safe_divide
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.stats.online import (
    accept_step,
    as_batch,
    as_state,
    compute_value_limit,
    rescale_with_past,
    skip_invalid_rows,
)
from jaxunsup.kmeans._distances import (
    compute_residual_squares,
    estimate_squared_distances,
    find_central_point,
)
from jaxunsup.kmeans._fit import fit_each
from jaxunsup.kmeans._functions import predict_labels
from jaxunsup.kmeans._params import (
    Metric,
    Params,
    convert_to_metric,
    create_params,
    prepare_inputs,
    project_means,
    with_options,
)
from jaxunsup.kmeans._sums import compute_cluster_sums
from jaxunsup.kmeans._units import get_max_square, rescale_to_centroids


class OnlineState(NamedTuple):
    """The state of mini-batch K-means.

    Attributes:
        params: The current centroids, of shape `(k, d)`.
        mass: The decayed total weight of each centroid's rows, of shape `(k,)`.
        error: Each cluster's exact mean minus its centroid, of shape `(k, d)`. It lets
            updates smaller than the rounding error accumulate.
        skipped_row_count: The number of invalid rows that the steps have skipped. It is a
            float scalar, so that a state can be differentiated.
    """

    params: Params
    mass: Float[Array, " k"]
    error: Float[Array, "k d"]
    skipped_row_count: Float[ArrayLike, ""] = 0.0


def online_init(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    refine: bool = True,
    metric: Metric = "euclidean",
    sample_weight: Data | None = None,
) -> OnlineState:
    """Initialize mini-batch K-means with a `fit` of the first batch, from one start.

    Args:
        key: The random key for the initial centroids and the local search.
        x: The first batch, of shape `(n, d)`. A larger batch gives better centroids.
        k: The number of clusters.
        refine: Whether to run the local search, which costs as much as a few hundred
            steps.
        metric: `"euclidean"` or `"cosine"`. Later steps use the same metric.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        An `OnlineState` whose `params.centroids` has shape `(k, d)`.

    Raises:
        ValueError: If a shape or an option is invalid.

    Examples:
        >>> x = np.array([[0.0, 0], [0, 2], [0, 1], [10, 1]])
        >>> state = kmeans.online_init(jax.random.key(0), x, 2)
        >>> state.params.centroids.tolist(), state.mass.tolist()
        ([[0.0, 1.0], [10.0, 1.0]], [3.0, 1.0])
    """
    key, rows = as_key(key), as_rows(x, sample_weight)
    [fit] = fit_each(key, rows, [k], n_init=1, refine=refine, metric=metric)
    return _create_state(fit.params, convert_to_metric(rows, metric))


def online_step(
    state: OnlineState,
    x: Data,
    *,
    decay: ArrayLike = 1.0,
    revive_below: ArrayLike = 0.01,
    precision: Precision = "highest",
    fused: bool = False,
    sample_weight: Data | None = None,
) -> OnlineState:
    """Update each centroid to the mean of all the rows assigned to it so far.

    Rows that hold NaN, inf or a huge fill value are skipped, and are counted in
    `skipped_row_count`.

    Args:
        state: The result of `online_init` or of the previous step.
        x: One batch, of shape `(n, d)`.
        decay: The factor, from 0 to 1, by which each step multiplies the weight of
            earlier rows.
        revive_below: The threshold for replacing an unused centroid by a row that is far
            from its own centroid. A centroid is unused if it has no row in this batch,
            its mass is below this fraction of the mean mass, and removing it would add
            less than this fraction of a typical cluster's distortion. 0 disables this.
        precision: The precision of an accelerator's matmuls, as for `fit`.
        fused: Whether to assign rows with the kernel for Hopper GPUs.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        The next `OnlineState`, with the same shapes as `state`.

    Raises:
        ValueError: If the shapes do not match, or `decay` or `revive_below` is not from 0
            to 1.

    Examples:
        >>> x = np.array([[0.0, 0], [0, 2], [0, 1], [10, 1]])
        >>> state = kmeans.online_init(jax.random.key(0), x, 2)
        >>> state = kmeans.online_step(state, [[4.0, 1], [12, 1]])
        >>> state.params.centroids.tolist()
        [[1.0, 1.0], [11.0, 1.0]]

    References:
        Sculley (2010), "Web-scale k-means clustering".
    """
    dtype = as_state(state, OnlineState).mass.dtype
    _, rows = prepare_inputs(state.params, x, sample_weight)
    rows = with_options(as_batch(rows, dtype), precision, fused)
    fractions = (
        as_fraction("decay", decay, dtype),
        as_fraction("revive_below", revive_below, dtype),
    )
    return _update_state(state, rows, *fractions)


@compiled
def _create_state(params: Params, rows: Rows) -> OnlineState:
    labels = predict_labels(params, rows)
    mass, offset, _ = compute_cluster_sums(params.centroids, rows, labels)
    # A Euclidean centroid equals its mean. The mean of unit rows is inside the sphere.
    error = safe_divide(offset, mass[:, None]) if rows.spherical else jnp.zeros_like(offset)
    return OnlineState(
        params, mass / rows.get_unit_weight(), error, jnp.zeros((), rows.dtype)
    )


@compiled
def _update_state(
    state: OnlineState, rows: Rows, decay: ArrayLike, revive_below: ArrayLike
) -> OnlineState:
    value_limit = compute_value_limit(jnp.abs(state.params.centroids).max(0))
    rows, skipped_row_count = skip_invalid_rows(rows, value_limit)
    rows, past_mass = rescale_with_past(rows, state.mass, decay)
    labels = predict_labels(state.params, rows)
    centroids, rows, unit = rescale_to_centroids(state.params.centroids, rows)
    batch_sums = compute_cluster_sums(centroids, rows, labels)
    mass = past_mass + batch_sums.mass
    offset = batch_sums.offset + past_mass[:, None] * (state.error / unit)
    updated, error = add_exactly(centroids, safe_divide(offset, mass[:, None]))
    if rows.spherical:
        mean, updated = updated, project_means(updated, centroids, rows)
        error += mean - updated

    min_mass = revive_below * mass.mean()
    is_idle = (mass < min_mass) & (batch_sums.mass == 0)

    def draw_replacements() -> tuple[Array, Array]:
        fixed_centroids, fixed_rows = lax.stop_gradient((centroids, rows))
        squares = compute_residual_squares(fixed_centroids, fixed_rows, labels)
        squares = jnp.minimum(squares, get_max_square(squares))
        costs = mass * _compute_squares_to_active(fixed_centroids, is_idle)
        is_unused = is_idle & (costs <= min_mass * _compute_geometric_mean(squares, rows))
        return _draw_distant_rows(is_unused, rows, squares)

    is_replaced, replacements = run_if_needed(
        is_idle.any(), draw_replacements, (jnp.zeros_like(is_idle), updated)
    )
    updated = jnp.where(is_replaced[:, None], replacements, updated)
    next_state = state._replace(
        params=create_params(updated * unit, rows),
        # Twice the threshold gives a replaced centroid some steps in which to gain rows.
        mass=jnp.where(is_replaced, 2 * min_mass, mass) / rows.get_unit_weight(),
        error=jnp.where(is_replaced[:, None], 0, error * unit),
    )
    return accept_step(state, next_state, rows, skipped_row_count)


def _compute_squares_to_active(
    centroids: Float[Array, "k d"], is_idle: Bool[Array, " k"]
) -> Float[Array, " k"]:
    """Return each idle centroid's squared distance to the nearest non-idle one."""

    def compute_block(shared: tuple[Array, ...], block: Block) -> tuple[None, Array]:
        centroids, origin, is_idle = shared
        squares = estimate_squared_distances(block.x, centroids, origin)
        squares = jnp.fmin(squares, get_max_square(squares))
        return None, jnp.where(is_idle[None], jnp.inf, squares).min(1)

    return scan_rows(
        compute_block,
        (centroids, find_central_point(centroids), is_idle),
        Rows(centroids),
        size=get_rows_per_block(8 * len(centroids)),
        where=is_idle,
        otherwise=jnp.zeros_like(centroids[:, 0]),
    )[1]


def _compute_geometric_mean(squares: Float[Array, " n"], rows: Rows) -> Float[Array, ""]:
    """Average the positive `squares`. One outlier would dominate an arithmetic mean."""
    weight = jnp.where(squares > 0, rows.get_weights(), 0)
    logarithms = jnp.log(jnp.where(squares > 0, squares, 1))
    return jnp.exp(safe_divide((weight * logarithms).sum(), weight.sum()))


def _draw_distant_rows(
    is_unused: Bool[Array, " k"], rows: Rows, squares: Float[Array, " n"]
) -> tuple[Bool[Array, " k"], Float[Array, "k d"]]:
    """Return which centroids are replaced, and rows drawn in proportion to distortion."""
    mass = lax.stop_gradient(rows.get_weights() * squares)
    ranks = jnp.cumsum(is_unused, dtype=mass.dtype) - 0.5
    positions = jnp.clip(ranks / is_unused.sum(dtype=mass.dtype), 0, 1)
    index = find_rows_at(positions, rows, mass)
    # A centroid that would duplicate the previous one is left for a later batch.
    is_distinct = (jnp.cumsum(is_unused) == 1) | (index != jnp.roll(index, 1))
    return is_unused & is_distinct & (mass.sum() > 0), take_rows(rows, index)
