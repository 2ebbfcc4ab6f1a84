"""Distance bounds, with which a Lloyd iteration skips rows whose label cannot change.

Each row has an upper bound on the distance to its centroid, and a lower bound on the
distance to every other (Hamerly, 2010). When the centroids move, the bounds widen by their
shifts. In many dimensions that prunes little, because the largest shift exceeds most gaps
between the bounds. Distances to the centroids with the largest shifts are then measured,
so that only the smaller shifts widen the bounds (compare Kaukoranta, Fränti and Nevalainen,
2000, "A fast exact GLA based on code vector activity detection").
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows, scan_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import safe_divide, safe_sqrt
from jaxunsup.kmeans._assignment import Assignment, Codebook
from jaxunsup.kmeans._distances import (
    bound_distance_error,
    bound_squares_below,
    estimate_squared_distances,
)
from jaxunsup.kmeans._units import get_max_square

# Distance bounds gain up to 1.9 times, given more rows or a larger n max(k, d) than these.
_MIN_PRUNED_ROWS, _MIN_PRUNED_COST, _MIN_PRUNED_CLUSTER_SIZE = 2048, 2**18, 8
_MAX_TABLE_SIZE = 2**24  # of the k x k centroid distances, unless the data is larger
# The size of a cluster's neighborhood, in cluster radii. With the float minima in
# `find_two_nearest`, it makes Lloyd on 100000 x 64, k = 256 about 1.5 times faster.
_NEIGHBORHOOD_RADII = 3
_SHIFT_MARGIN = 1.0001  # covers the rounding error in the length of a centroid's shift
# Distances are measured from this many columns and clusters. At 384 columns and k = 1000,
# that makes Lloyd's algorithm over 3 times as fast as full passes.
_MIN_MEASURED_COLUMNS, _MIN_MEASURED_CLUSTERS = 64, 128
_MAX_GROUP_COUNT, _MIN_GROUP_SIZE = 32, 32  # A smaller group makes an inefficient matmul.
_ROW_COST = 64  # Gathering a row takes as long as its distances to this many centroids.
_CHANGED_FRACTION = 0.1  # of the rows with overlapping bounds, which no measurement prunes
_SHIFT_PENALTY = 2  # A bound that is widened now also prunes less in later iterations.


def can_prune(rows: Rows, k: int) -> bool:
    """Return whether maintaining the bounds is faster than assigning every row."""
    is_large = rows.n > _MIN_PRUNED_ROWS or rows.n * max(k, rows.d) > _MIN_PRUNED_COST
    table_fits = k * k <= max(_MAX_TABLE_SIZE, rows.x.size)
    has_large_clusters = rows.n > _MIN_PRUNED_CLUSTER_SIZE * k
    return is_large and (
        _measures_distances(rows, k) or (table_fits and has_large_clusters)
    )


def has_overlapping_bounds(assignment: Assignment, rows: Rows) -> Bool[Array, " n"]:
    """Return whether each row is present, and its label may have changed."""
    return ~(assignment.lower > assignment.upper) & (rows.get_weights() > 0)


def update_bounds(
    old: Assignment,
    shifts: Float[Array, "k d"],
    radii: Float[Array, " k"],
    codebook: Codebook,
    rows: Rows,
) -> Assignment:
    """Return bounds for the centroids of `codebook`, which have just moved by `shifts`."""
    lengths = jnp.linalg.norm(shifts, axis=1) * _SHIFT_MARGIN
    if not _measures_distances(rows, len(lengths)):
        return _widen_by_neighborhood(old, lengths, radii, codebook, rows)

    def widen_block(lengths: Array, _: Block, old: Assignment) -> Assignment:
        upper = old.upper + lengths.at[old.labels].get(mode="clip")
        return _round_outward(old.labels, upper, old.lower - lengths.max())

    widened = map_rows(widen_block, lengths, rows, old, size=rows.n)
    return _measure_largest_shifts(old, widened, lengths, codebook, rows)


def _measures_distances(rows: Rows, k: int) -> bool:
    return rows.d >= _MIN_MEASURED_COLUMNS and k >= _MIN_MEASURED_CLUSTERS


def _round_outward(labels: Array, upper: Array, lower: Array) -> Assignment:
    margin = 2 * float(jnp.finfo(upper.dtype).eps)
    return Assignment(labels, upper * (1 + margin), lower * (1 - margin))


def _widen_by_neighborhood(
    old: Assignment, shifts: Array, radii: Array, codebook: Codebook, rows: Rows
) -> Assignment:
    """Widen the bounds, since no distance to a centroid changes by more than its shift.

    By the triangle inequality, a centroid outside a cluster's neighborhood is also far from
    the cluster's rows, so a large shift there need not lower their bounds.
    """
    distances = safe_sqrt(bound_squares_below(codebook.centroids, *codebook))
    is_other = ~jnp.eye(len(shifts), dtype=bool)
    is_neighbor = distances < _NEIGHBORHOOD_RADII * radii[:, None]
    table = (
        shifts,
        jnp.where(is_other, shifts[None], 0).max(1),
        jnp.where(is_other & is_neighbor, shifts[None], 0).max(1),
        jnp.where(is_other & ~is_neighbor, distances, jnp.inf).min(1),
    )

    def widen_block(table: tuple[Array, ...], _: Block, old: Assignment) -> Assignment:
        own_shift, max_shift, max_neighbor_shift, min_outside_distance = (
            column.at[old.labels].get(mode="clip") for column in table
        )
        upper = (old.upper + own_shift) * (1 + 2 * rows.eps)
        local = jnp.minimum(old.lower - max_neighbor_shift, min_outside_distance - upper)
        lower = jnp.maximum(old.lower - max_shift, local)
        return Assignment(old.labels, upper, lower * (1 - 2 * rows.eps))

    size = min(get_rows_per_block(1), rows.n // 2)
    return map_rows(widen_block, table, rows, old, size=size)


def _measure_largest_shifts(
    old: Assignment, widened: Assignment, shifts: Array, codebook: Codebook, rows: Rows
) -> Assignment:
    """Tighten the `widened` bounds that overlap, by measuring some of their distances."""
    k = len(shifts)
    group_size = max(_MIN_GROUP_SIZE, k // _MAX_GROUP_COUNT)
    order = jnp.argsort(-shifts)[: k - k % group_size].reshape(-1, group_size)
    # Entry j is the largest shift outside the first j groups.
    remaining_shifts = shifts[order[:, 0]]
    is_overlapping = has_overlapping_bounds(widened, rows)
    gaps = jnp.where(is_overlapping, old.lower - old.upper, jnp.inf)
    costs = _estimate_costs(gaps, remaining_shifts, group_size, k)
    group_count = lax.argmin(costs, 0, jnp.int32)

    def measure_block(
        shared: Any, block: Block, old_lower: Array, bounds: Assignment
    ) -> Any:
        groups, order, origin, group_count, remaining_shift = shared

        def measure_group(index: Array, minima: tuple[Array, Array]) -> tuple[Array, Array]:
            squares = estimate_squared_distances(block.x, groups[index], origin)
            squares = jnp.fmin(squares, get_max_square(squares))
            is_own = order[index][None] == bounds.labels[:, None]
            own, other = (
                jnp.where(mask, squares, jnp.inf).min(1) for mask in (is_own, ~is_own)
            )
            return jnp.minimum(minima[0], own), jnp.minimum(minima[1], other)

        infinity = jnp.full_like(old_lower, jnp.inf)
        own, other = lax.fori_loop(0, group_count, measure_group, (infinity, infinity))
        absolute, relative = bound_distance_error(block.x, origin)
        own = jnp.where(own < get_max_square(own), own * (1 + relative) + absolute, jnp.inf)
        upper = jnp.fmin(bounds.upper, jnp.sqrt(own))
        lower = jnp.minimum(
            old_lower - remaining_shift, safe_sqrt(other * (1 - relative) - absolute)
        )
        return None, _round_outward(bounds.labels, upper, lower)

    centroids, origin = codebook
    shared = centroids[order], order, origin, group_count, remaining_shifts[group_count]
    return scan_rows(
        measure_block,
        shared,
        rows,
        old.lower,
        widened,
        size=get_rows_per_block(rows.d // 2),
        where=is_overlapping & (costs.min() < 1),
        otherwise=widened,
    )[1]


def _estimate_costs(
    gaps: Float[Array, " n"], remaining_shifts: Float[Array, " g"], group_size: int, k: int
) -> Float[Array, " g"]:
    """Return the cost of measuring each number of groups, relative to measuring nothing.

    A row whose gap does not exceed the remaining shift is compared with all k centroids.
    """
    is_unpruned = ~(gaps[None] > _SHIFT_PENALTY * remaining_shifts[:, None])
    fractions = safe_divide(
        is_unpruned.sum(1, dtype=gaps.dtype), (gaps < jnp.inf).sum(dtype=gaps.dtype)
    )
    measured_counts = group_size * np.arange(len(remaining_shifts), dtype=gaps.dtype)
    return (_ROW_COST + measured_counts) / (_ROW_COST + k) + fractions + _CHANGED_FRACTION
