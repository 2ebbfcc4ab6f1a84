"""Scores that compare the distances between cluster means with the spread of clusters."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.labels import as_labels, mask_unlabeled
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows, sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.faults import Fault
from jaxunsup._engine.linalg.dense import safe_divide, safe_norm
from jaxunsup._engine.linalg.layout import compute_squared_norms
from jaxunsup._engine.linalg.segments import sum_by_label
from jaxunsup._engine.result import mask_invalid_result
from jaxunsup.kmeans._assignment import choose_origin
from jaxunsup.kmeans._sums import compute_cluster_means, compute_cluster_sums
from jaxunsup.kmeans._units import choose_unit, compute_statistics


def calinski_harabasz(
    x: Data, labels: Data, k: int | None = None, *, sample_weight: Data | None = None
) -> Float[Array, ""]:
    """Compute the ratio of the variance between clusters to the variance within them.

    Args:
        x: The data, of shape `(n, d)`.
        labels: The cluster of each row, of shape `(n,)`. A label of -1 excludes its row.
        k: An upper bound on the number of clusters. It is required under `jit` and `vmap`.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A scalar; higher is better. It is NaN for a single cluster, and inf if every row
        equals the mean of its cluster.

    Raises:
        ValueError: If the shapes do not match, a label is out of range, or `k` is missing
            under a transformation.

    Examples:
        >>> x, labels = np.array([[0.0], [1], [10], [11]]), np.array([0, 0, 1, 1])
        >>> round(float(metrics.calinski_harabasz(x, labels)), 2)
        200.0

    References:
        Caliński and Harabasz (1974), "A dendrite method for cluster analysis".
    """
    rows = as_rows(x, sample_weight)
    labels, k = as_labels(labels, rows.n, k)
    return _compute_calinski_harabasz(rows, labels, k=k)


def davies_bouldin(
    x: Data, labels: Data, k: int | None = None, *, sample_weight: Data | None = None
) -> Float[Array, ""]:
    """Compute the mean similarity of each cluster to the one most similar to it.

    The similarity of two clusters is the sum of their mean radii, divided by the distance
    between their means.

    Args:
        x: The data, of shape `(n, d)`.
        labels: The cluster of each row, of shape `(n,)`. A label of -1 excludes its row.
        k: An upper bound on the number of clusters. It is required under `jit` and `vmap`.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A non-negative scalar; lower is better. It is NaN for a single cluster.

    Raises:
        ValueError: If the shapes do not match, a label is out of range, or `k` is missing
            under a transformation.

    Examples:
        >>> x, labels = np.array([[0.0], [1], [10], [11]]), np.array([0, 0, 1, 1])
        >>> round(float(metrics.davies_bouldin(x, labels)), 2)
        0.1

    References:
        Davies and Bouldin (1979), "A cluster separation measure".
    """
    rows = as_rows(x, sample_weight)
    labels, k = as_labels(labels, rows.n, k)
    return _compute_davies_bouldin(rows, labels, k=k)


@compiled
def _compute_calinski_harabasz(rows: Rows, labels: Array, *, k: int) -> Array:
    clusters = _compute_moments(rows, labels, k)
    rows, mass, anchors, corrections, within, _ = clusters
    means = anchors - anchors[jnp.argmax(mass)][None] + corrections
    between = mass @ compute_squared_norms(means - (mass / mass.sum() @ means)[None])
    count = clusters.cluster_count
    dof_ratio = (rows.count_observations() - count) / (count - 1)
    return clusters.mask_invalid(between / jnp.maximum(within, 0) * dof_ratio)


@compiled
def _compute_davies_bouldin(rows: Rows, labels: Array, *, k: int) -> Array:
    def sum_radii(means: tuple[Array, Array], block: Block, labels: Array) -> Array:
        offsets = block.mask_absent(block.x - means[0][labels] - means[1][labels])
        return sum_by_label(safe_norm(offsets, 1)[:, None], block.weight, labels, k)[:, 0]

    def find_max_similarity(_: None, block: Block, index: Array) -> Array:
        differences = block.x[:, None] - anchors[None]
        differences += corrections[index, None] - corrections[None]
        radius_sums = radius[index, None] + radius[None]
        similarity = safe_divide(radius_sums, safe_norm(differences, 2))
        is_valid = (mass[index, None] > 0) & (mass[None] > 0)
        return jnp.where(is_valid, similarity, 0).max(1)

    clusters = _compute_moments(rows, labels, k)
    rows, mass, anchors, corrections, *_ = clusters
    size = get_rows_per_block(max(rows.d, k))
    totals = sum_rows(sum_radii, (anchors, corrections), rows, labels, size=size)
    radius, size = safe_divide(totals, mass), get_rows_per_block(anchors.size, 1)
    maxima = map_rows(find_max_similarity, None, Rows(anchors), jnp.arange(k), size=size)
    return clusters.mask_invalid(maxima.sum() / clusters.cluster_count)


class _ClusterMoments(NamedTuple):
    """Each mean is `anchors + corrections`, so data far from 0 loses no digits."""

    rows: Rows
    mass: Float[Array, " k"]
    anchors: Float[Array, "k d"]
    corrections: Float[Array, "k d"]
    distortion: Float[Array, ""]
    fault: Fault

    @property
    def cluster_count(self) -> Float[Array, ""]:
        """The number of non-empty clusters."""
        return (self.mass > 0).sum(dtype=self.mass.dtype)

    def mask_invalid(self, score: Array) -> Array:
        score = jnp.where(self.cluster_count > 1, score, jnp.nan)
        return mask_invalid_result(score, self.fault)


def _compute_moments(rows: Rows, labels: Array, k: int) -> _ClusterMoments:
    rows, fault = prepare_labeled_rows(rows, labels, k)
    constant_rows = lax.stop_gradient(rows)
    origins = jnp.broadcast_to(choose_origin(constant_rows)[None], (k, rows.d))
    sums = compute_cluster_sums(origins, constant_rows, labels)
    anchors = compute_cluster_means(origins, sums)
    sums = compute_cluster_sums(anchors, rows, labels)
    corrections = safe_divide(sums.offset, sums.mass[:, None])
    distortion = sums.recenter(corrections).distortion.sum()
    return _ClusterMoments(rows, sums.mass, anchors, corrections, distortion, fault)


def prepare_labeled_rows(rows: Rows, labels: Array, k: int) -> tuple[Rows, Fault]:
    """Exclude unlabeled rows, and rescale the others so that squares stay in range."""
    rows = mask_unlabeled(rows, labels, k)
    constant_rows = lax.stop_gradient(rows)
    scaled, _, fault = choose_unit(constant_rows, compute_statistics(constant_rows))
    return dataclasses.replace(rows, transform=scaled.transform), fault
