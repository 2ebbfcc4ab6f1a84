"""The sums over each cluster, from which the update step computes its mean."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxunsup._engine.backend import is_cpu, is_gpu
from jaxunsup._engine.data.reduction import (
    get_rows_per_block,
    sum_rows,
)
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import safe_divide, safe_sqrt
from jaxunsup._engine.linalg.layout import compute_squared_norms
from jaxunsup._engine.linalg.segments import gather_or_zero, sum_sorted_segments
from jaxunsup.kmeans._units import get_max_square

# A matmul takes k times the additions of a scatter or a sort. On a CPU it is used only for
# few clusters and wide rows; elsewhere a scatter makes a fit up to 1.6 times faster.
_MAX_CPU_MATMUL_CLUSTERS, _MIN_CPU_MATMUL_COLUMNS = 16, 32
_MAX_GPU_MATMUL_CLUSTERS = 128  # A GPU sorts beyond this. A TPU sorts slowly, so never.
_MIN_SCATTER_WIDTH = 512  # keeps a CPU's blocks short, since its scatter adds sequentially
# Each block returns k x d sums. With fewer rows per cluster, adding them would dominate.
_MIN_BLOCK_ROWS_PER_CLUSTER = 4


class ClusterSums(NamedTuple):
    """Weighted sums over each cluster, taken about its centroid to avoid cancellation."""

    mass: Float[Array, " k"]  # sum of w
    offset: Float[Array, "k d"]  # sum of w (x - centroid)
    distortion: Float[Array, " k"]  # sum of w |x - centroid|²

    @classmethod
    def zeros_like(cls, centroids: Float[Array, "k d"]) -> "ClusterSums":
        per_cluster = jnp.zeros_like(centroids[:, 0])
        return cls(per_cluster, jnp.zeros_like(centroids), per_cluster)

    @property
    def radius(self) -> Float[Array, " k"]:
        """Each cluster's root mean squared distance from its centroid."""
        return safe_sqrt(safe_divide(self.distortion, self.mass))

    def recenter(self, shift: Float[Array, "k d"]) -> "ClusterSums":
        """Return the sums of the same rows about `centroids + shift`."""
        offset = self.offset - self.mass[:, None] * shift
        distortion = self.distortion - (shift * (self.offset + offset)).sum(1)
        return ClusterSums(self.mass, offset, distortion)


def compute_cluster_means(
    centroids: Float[Array, "k d"], sums: ClusterSums
) -> Float[Array, "k d"]:
    """Return each cluster's mean. An empty cluster keeps its centroid."""
    return centroids + safe_divide(sums.offset, sums.mass[:, None])


def compute_cluster_sums(
    centroids: Float[Array, "k d"], rows: Rows, labels: Int[Array, " n"]
) -> ClusterSums:
    k, d = centroids.shape
    width = max(_MIN_SCATTER_WIDTH if is_cpu() else k, d)
    if _sums_by_sorting(k):  # It stores only partial sums, so its blocks can be longer.
        width = 1 + d // 8
    size = get_rows_per_block(width)
    if is_cpu():
        size = max(size, _MIN_BLOCK_ROWS_PER_CLUSTER * k)
    return sum_rows(sum_block, centroids, rows, labels, size=size)


def sum_block(
    centroids: Float[Array, "k d"], block: Block, labels: Int[Array, " b"]
) -> ClusterSums:
    k, d = centroids.shape
    labels = jnp.maximum(labels, 0)  # A row with NaN must propagate to some sum.
    if _sums_by_sorting(k):
        sums = sum_sorted_segments(
            functools.partial(_sum_runs, centroids, block), labels, k
        )
        return ClusterSums(sums[:, -1], sums[:, :d], sums[:, d:-1].sum(1))
    residuals, weight = block.x - centroids[labels], block.weight
    squares = jnp.minimum(compute_squared_norms(residuals), get_max_square(residuals))
    if is_cpu() and (k > _MAX_CPU_MATMUL_CLUSTERS or d < _MIN_CPU_MATMUL_COLUMNS):
        terms = ClusterSums(weight, weight[:, None] * residuals, weight * squares)
        return jax.tree.map(lambda term: jax.ops.segment_sum(term, labels, k), terms)
    # On a GPU a matmul is deterministic, and a scatter is not.
    members = jnp.where(jnp.arange(k)[:, None] == labels[None], weight[None], 0)
    return ClusterSums(members.sum(1), members @ residuals, members @ squares)


def _sums_by_sorting(k: int) -> bool:
    return is_gpu() and k > _MAX_GPU_MATMUL_CLUSTERS


def _sum_runs(
    centroids: Array, block: Block, index: Int[Array, "r run"], labels: Int[Array, " r"]
) -> Float[Array, "r 2*d+1"]:
    """Return the offset, the squares by column and the mass of runs with one label each."""
    weight = gather_or_zero(block.weight, index)[:, :, None]
    residuals = block.x.at[index].get(mode="clip") - centroids[labels][:, None]
    residuals = jnp.where((index < len(block.x))[:, :, None], residuals, 0)
    squares = jnp.minimum(jnp.square(residuals), get_max_square(residuals))
    # One reduction reads the rows once. For two, XLA would materialize the residuals.
    terms, zero = (weight * residuals, weight * squares), jnp.zeros((), residuals.dtype)
    sums = lax.reduce(terms, (zero, zero), functools.partial(jax.tree.map, lax.add), (1,))
    return jnp.hstack([*sums, weight.sum(1)])
