"""Initial centroids from splitting clusters, coarse to fine (Linde, Buzo and Gray, 1980).

In many dimensions a row is farther from other rows than from their mean, so centroids that
are rows start with a high distortion. Here each new centroid starts near a cluster's mean,
and is offset toward one of the cluster's rows.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sampling import (
    draw_stratified,
    limit_sample_size,
    sample_by_importance,
    take_rows,
)
from jaxunsup.kmeans._assignment import Codebook
from jaxunsup.kmeans._distances import compute_residual_squares
from jaxunsup.kmeans._lloyd import assign_and_sum
from jaxunsup.kmeans._params import project_means
from jaxunsup.kmeans._sums import compute_cluster_means

# Each stage multiplies the number of centroids by 4, after 2 iterations on a sample. The
# stages together cost less than one iteration on all the rows.
_STAGE_COUNT, _GROWTH_FACTOR, _ITERATIONS_PER_STAGE = 2, 4, 2
_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CLUSTER = 4096, 32
# Of the way from a centroid to the row. A normalized centroid is longer than its mean, so
# it needs a larger fraction.
_OFFSET_FRACTION, _COSINE_OFFSET_FRACTION = 0.2, 0.5
_MAX_PRIORITY = 4  # times the median, so that an outlier is not drawn many times


@compiled
def draw_split_centroids(
    key: PRNGKeyArray, rows: Rows, origin: Float[Array, " d"], *, k: int
) -> Float[Array, "k d"]:
    """Return `k` centroids, grown from `k / 16` random rows."""
    sizes = [-(-k // _GROWTH_FACTOR**stage) for stage in range(_STAGE_COUNT, -1, -1)]
    offsets = jax.random.uniform(key, (2 + _STAGE_COUNT,), jnp.float32)
    sample_size = limit_sample_size(
        max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CLUSTER * k), rows
    )
    sample = sample_by_importance(
        offsets[-1], rows, jnp.ones_like(rows.get_weights()), sample_size
    )
    index = draw_stratified(offsets[0], sample, sample.get_weights(), sizes[0])
    centroids = take_rows(sample, index)
    for offset, size in zip(offsets[1:-1], sizes[1:], strict=True):
        if size > len(centroids):
            centroids = _split_clusters(offset, Codebook(centroids, origin), sample, size)
    return centroids


def offset_toward_rows(
    centroids: Float[Array, "m d"], x: Float[Array, "m d"], rows: Rows
) -> Float[Array, "m d"]:
    """Return points that take part of each centroid's cluster, on the side of its row."""
    fraction = _COSINE_OFFSET_FRACTION if rows.spherical else _OFFSET_FRACTION
    return (1 - fraction) * centroids + fraction * x


def _split_clusters(
    offset: Float[Array, ""], codebook: Codebook, sample: Rows, size: int
) -> Float[Array, "size d"]:
    """Improve the centroids, and add to each cluster in proportion to its distortion."""

    def iterate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Int[Array, " m"]]:
        centroids = state[0]
        labels, sums = assign_and_sum(Codebook(centroids, codebook.origin), sample)
        means = compute_cluster_means(centroids, sums)
        return project_means(means, centroids, sample), labels

    state = codebook.centroids, jnp.zeros(sample.n, jnp.int32)
    centroids, labels = lax.fori_loop(0, _ITERATIONS_PER_STAGE, iterate, state)
    squares = lax.stop_gradient(compute_residual_squares(centroids, sample, labels))
    limit = _MAX_PRIORITY * jnp.median(squares)
    priority = jnp.where(limit > 0, jnp.fmin(squares, limit), 1 + (squares > 0))
    # Stratified draws from rows in cluster order give each cluster close to its share.
    order = jnp.argsort(labels)
    index = order[draw_stratified(offset, sample, priority[order], size - len(centroids))]
    parents = centroids[labels[index]]
    added = offset_toward_rows(parents, take_rows(sample, index), sample)
    return jnp.concatenate([centroids, project_means(added, parents, sample)])
