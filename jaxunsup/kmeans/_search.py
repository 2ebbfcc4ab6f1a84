"""The moves of the local search (Fritzke, 2020, "Breathing k-means").

A move adds centroids, runs Lloyd's algorithm, removes as many, and runs it again. If the
distortion does not fall, the move is undone and later moves add fewer centroids. The
array of centroids has a fixed size, and inactive ones hold `get_inactive_sentinel`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.padding import Components, reshape_draws
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import (
    find_rows_at,
    sample_by_importance,
    take_rows,
    take_sharded,
)
from jaxunsup._engine.linalg.dense import safe_divide
from jaxunsup._engine.linalg.layout import set_entry
from jaxunsup._engine.solvers.model import Move
from jaxunsup.kmeans._distances import (
    compute_block_residual_squares,
    compute_squared_distances,
)
from jaxunsup.kmeans._lloyd import Clusters
from jaxunsup.kmeans._split import offset_toward_rows
from jaxunsup.kmeans._sums import ClusterSums
from jaxunsup.kmeans._units import get_inactive_sentinel, get_max_square

MAX_MOVES = 96  # Ends a search whose moves keep succeeding.
# A move adds 3 centroids, and one more for every 12 clusters.
_MIN_MOVE_SIZE, _CLUSTERS_PER_ADDED_CENTROID = 3, 12
# On large data the moves run on a sample this large, which makes a fit 1.8 times faster.
_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CLUSTER = 8192, 96


def get_move_size(k: Any) -> Any:
    """Return how many centroids a move adds, before any move has failed."""
    minimum: Any = min if isinstance(k, int) else jnp.minimum
    return minimum(k, _MIN_MOVE_SIZE + k // _CLUSTERS_PER_ADDED_CENTROID)


@compiled
def add_centroids(
    key: PRNGKeyArray,
    clusters: Clusters,
    rows: Rows,
    components: Components,
    move: Move,
    *,
    splits: bool,
) -> Float[Array, "size d"]:
    """Activate extra centroids at outlying rows of the clusters with high distortion.

    If `splits`, they are only offset toward those rows, as suits many dimensions.
    """

    def compute_priority(shared: tuple[Array, Array], block: Block, labels: Array) -> Array:
        centroids, relative_distortion = shared
        squares = compute_block_residual_squares(centroids, block, labels)
        return squares * jnp.square(relative_distortion)[labels]

    extra_size, move_size = get_move_size(components.size), get_move_size(components.count)
    draws = jax.random.uniform(key, (1 + MAX_MOVES, extra_size), jnp.float32)
    uniform_samples = reshape_draws(draws, move_size)[1 + (move.run_index >> 1)]
    count = move_size - move_size * move.failure_count // move.max_failures

    centroids, labels, _, sums = clusters
    shared = centroids, sums.distortion / sums.distortion.max()
    size = get_rows_per_block(rows.d)
    priority = map_rows(compute_priority, shared, rows, labels, size=size)
    index = find_rows_at(uniform_samples, rows, rows.get_weights() * priority)
    is_active = jnp.arange(extra_size)[:, None] < count
    added = take_rows(rows, index)
    if splits:
        added = offset_toward_rows(
            centroids[take_sharded(rows, labels, index)], added, rows
        )
    added = jnp.where(is_active, added, get_inactive_sentinel(centroids))
    return jnp.concatenate([centroids[:-extra_size], added])


@compiled
def merge_centroids(clusters: Clusters, count: Int[Array, ""]) -> Float[Array, "size d"]:
    """Merge pairs of clusters until only the first `count` centroids are active.

    Merging clusters with masses m and m' adds m m' / (m + m') times the squared distance
    between their centroids to the distortion (Ward, 1963). The lowest costs go first.
    """
    centroids, mass = clusters.centroids, clusters.sums.mass
    sentinel, max_cost = get_inactive_sentinel(mass), float(jnp.finfo(mass.dtype).max)
    index, is_active = jnp.arange(len(mass)), centroids[:, 0] != sentinel

    def find_partners(_: None, block: Block, source: Array) -> tuple[Array, Array]:
        fraction = safe_divide(mass[None], mass[source, None] + mass[None])
        squares = compute_squared_distances(block.x, centroids)
        squares = jnp.fmin(squares, get_max_square(mass))
        is_valid = (
            is_active[None] & is_active[source, None] & (source[:, None] != index[None])
        )
        costs = jnp.where(is_valid, mass[source, None] * fraction * squares, jnp.inf)
        return costs.min(1), costs.argmin(1)

    def merge_pair(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        centroids, costs = state
        source = jnp.argmin(costs)
        target = partners[source]
        fraction = safe_divide(mass[source], mass[source] + mass[target])
        merged = centroids[target] + fraction * (centroids[source] - centroids[target])
        # Costs that involve this pair are now stale, so those merges are ranked last.
        in_pair = (index == source) | (index == target)
        costs = jnp.where(in_pair | in_pair[partners], jnp.maximum(costs, max_cost), costs)
        centroids = set_entry(centroids, target, merged)
        return centroids, jnp.where(index == source, jnp.inf, costs)

    size = get_rows_per_block(centroids.size, 1)
    costs, partners = map_rows(find_partners, None, Rows(centroids), index, size=size)
    active_count = is_active.sum(dtype=jnp.int32)
    centroids, costs = lax.fori_loop(count, active_count, merge_pair, (centroids, costs))
    is_removed = costs == jnp.inf
    return jnp.where(is_removed[:, None], sentinel, centroids)[jnp.argsort(is_removed)]


def get_sample_size(k: int) -> int:
    return max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CLUSTER * k)


def is_sampled(n: int, k: int) -> bool:
    """Return whether the moves run on a sample, which must at least halve the rows."""
    return n > 2 * get_sample_size(k)


@compiled
def draw_sample(key: PRNGKeyArray, clusters: Clusters, rows: Rows) -> Rows:
    """Draw a weighted sample that favors outliers and the rows of small clusters."""

    def compute_importance(
        shared: tuple[Array, ClusterSums], block: Block, labels: Array
    ) -> Array:
        centroids, (mass, _, distortion) = shared
        squares = compute_block_residual_squares(centroids, block, labels)
        relative_squares = safe_divide(squares, distortion.sum() / mass.sum())
        return 1 + relative_squares + safe_divide(mass.mean()[None], mass)[labels]

    centroids, labels, _, sums = clusters
    offset, size = jax.random.uniform(key, (), jnp.float32), get_rows_per_block(rows.d)
    importance = map_rows(compute_importance, (centroids, sums), rows, labels, size=size)
    return sample_by_importance(offset, rows, importance, get_sample_size(len(centroids)))
