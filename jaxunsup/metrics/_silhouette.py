"""The silhouette, computed from one tile of distances at a time."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.labels import as_labels, mask_unlabeled
from jaxunsup._engine.data.reduction import get_block_budget, map_rows, scan_rows, sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sharding import replicate
from jaxunsup._engine.linalg.dense import safe_divide, safe_sqrt
from jaxunsup._engine.linalg.layout import MAX_UNROLLED_COLUMNS, compute_squared_norms
from jaxunsup._engine.linalg.segments import sum_by_label
from jaxunsup._engine.result import mask_invalid_result
from jaxunsup._engine.tracing import attach_derivative_of
from jaxunsup.kmeans._assignment import choose_origin
from jaxunsup.kmeans._distances import (
    bound_distance_error,
    compute_squared_distances,
    estimate_squared_distances,
)
from jaxunsup.kmeans._params import Metric, convert_to_metric
from jaxunsup.kmeans._units import get_max_square
from jaxunsup.metrics._separation import prepare_labeled_rows

# A matmul is 3 times faster than subtraction, but loses digits for a row that is farther
# from the origin than this many times its mean distance to a cluster.
_MAX_ORIGIN_DISTANCE = 16
_MIN_BLOCK_SIZE = 16  # It is also the size for recomputed rows, which are rare.
_MASS_BLOCK_SIZE = 4096  # Short blocks limit the rounding error of sequential sums.


class _AllRows(NamedTuple):
    """All the rows, replicated on every device."""

    rows: Rows
    labels: Int[Array, " n"]
    mass: Float[Array, " k"]
    origin: Float[Array, " d"]


def silhouette(
    x: Data,
    labels: Data,
    k: int | None = None,
    *,
    metric: Metric = "euclidean",
    sample_weight: Data | None = None,
) -> Float[Array, ""]:
    """Compute the weighted mean of `silhouette_samples`.

    Args:
        x: The data, of shape `(n, d)`.
        labels: The cluster of each row, of shape `(n,)`. A label of -1 excludes its row.
        k: An upper bound on the number of clusters. It is required under `jit` and `vmap`.
        metric: `"euclidean"`, or `"cosine"` for the distance 1 - cosine.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A scalar from -1 to 1; higher is better. It is NaN for a single cluster.

    Raises:
        ValueError: If the shapes do not match, a label is out of range, or `k` is missing
            under a transformation.

    Examples:
        >>> x, labels = np.array([[0.0], [1], [10], [11]]), np.array([0, 0, 1, 1])
        >>> round(float(metrics.silhouette(x, labels)), 2)
        0.9

    References:
        Rousseeuw (1987), "Silhouettes: a graphical aid to the interpretation and validation
        of cluster analysis".
    """
    rows = convert_to_metric(as_rows(x, sample_weight), metric)
    labels, k = as_labels(labels, rows.n, k)
    return compute_mean_silhouette(rows, labels, k=k)


def silhouette_samples(
    x: Data,
    labels: Data,
    k: int | None = None,
    *,
    metric: Metric = "euclidean",
    sample_weight: Data | None = None,
) -> Float[Array, " n"]:
    """Compute the silhouette `(b - a) / max(a, b)` of each row.

    Here `a` is the mean distance from the row to the other rows of its cluster, and `b` is
    its smallest mean distance to another cluster. Time is O(n²), and memory is O(n).

    Args:
        x: The data, of shape `(n, d)`.
        labels: The cluster of each row, of shape `(n,)`. A label of -1 excludes its row.
        k: An upper bound on the number of clusters. It is required under `jit` and `vmap`.
        metric: `"euclidean"`, or `"cosine"` for the distance 1 - cosine.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        Values from -1 to 1, of shape `(n,)`. A row that is excluded or alone in its cluster
        gets 0. With a single cluster, every value is NaN.

    Raises:
        ValueError: If the shapes do not match, a label is out of range, or `k` is missing
            under a transformation.

    Examples:
        >>> x, labels = np.array([[0.0], [1], [10], [11]]), np.array([0, 0, 1, 1])
        >>> [round(s, 3) for s in metrics.silhouette_samples(x, labels).tolist()]
        [0.905, 0.895, 0.895, 0.905]

    References:
        Rousseeuw (1987), "Silhouettes: a graphical aid to the interpretation and validation
        of cluster analysis".
    """
    rows = convert_to_metric(as_rows(x, sample_weight), metric)
    labels, k = as_labels(labels, rows.n, k)
    return _compute_silhouettes(rows, labels, k=k)


@compiled
def compute_mean_silhouette(rows: Rows, labels: Array, *, k: int) -> Float[Array, ""]:
    scores = _compute_silhouettes(rows, labels, k=k)
    return mask_unlabeled(rows, labels, k).compute_mean(scores)


@compiled
def _compute_silhouettes(rows: Rows, labels: Array, *, k: int) -> Array:
    def sum_weights(_: None, block: Block, labels: Array) -> Array:
        return sum_by_label(jnp.ones_like(block.x[:, :1]), block.weight, labels, k)[:, 0]

    rows, fault = prepare_labeled_rows(rows, labels, k)
    mass = sum_rows(sum_weights, None, rows, labels, size=_MASS_BLOCK_SIZE)
    x, weight, all_labels = (
        replicate(a, rows.layout) for a in (rows.x, rows.get_weights(), labels)
    )
    replicated = dataclasses.replace(rows, x=x, weight=weight, layout=None)
    origin = choose_origin(lax.stop_gradient(rows))
    all_rows = _AllRows(replicated, all_labels, mass, origin)
    scores = attach_derivative_of(
        _estimate_scores, _compute_accurate_scores, all_rows, rows, labels
    )
    scores = jnp.where(rows.get_weights() == 0, 0, scores)
    return mask_invalid_result(jnp.where((mass > 0).sum() > 1, scores, jnp.nan), fault)


def _estimate_scores(all_rows: _AllRows, rows: Rows, labels: Array) -> Array:
    """Provide the derivative for `_compute_accurate_scores`, which has no reverse mode."""
    return _score_rows(all_rows, rows, labels)[0]


def _compute_accurate_scores(all_rows: _AllRows, rows: Rows, labels: Array) -> Array:
    """Return the scores, recomputing by subtraction those that may be inaccurate."""

    def recompute_block(
        all_rows: _AllRows, block: Block, labels: Array
    ) -> tuple[None, Array]:
        return None, _score_block(all_rows, block, labels, subtracts=True)[0]

    scores, is_inaccurate = _score_rows(all_rows, rows, labels)
    if rows.d <= MAX_UNROLLED_COLUMNS:
        return scores
    return scan_rows(
        recompute_block,
        all_rows,
        rows,
        labels,
        size=_MIN_BLOCK_SIZE,
        where=is_inaccurate,
        otherwise=scores,
    )[1]


def _score_rows(all_rows: _AllRows, rows: Rows, labels: Array) -> tuple[Array, Array]:
    kernel = functools.partial(_score_block, subtracts=rows.d <= MAX_UNROLLED_COLUMNS)
    budget = get_block_budget()
    size = max(_MIN_BLOCK_SIZE, min(int(budget**0.5), 8 * budget // len(all_rows.mass)))
    return map_rows(kernel, all_rows, rows, labels, size=size)


def _score_block(
    all_rows: _AllRows, block: Block, labels: Int[Array, " b"], subtracts: bool
) -> tuple[Float[Array, " b"], Bool[Array, " b"]]:
    """Return the block's silhouettes, and which of them a matmul would make inaccurate."""
    rows, all_labels, mass, origin = all_rows

    def sum_distances(x: Array, others: Block, labels: Array) -> Float[Array, "k b"]:
        if subtracts:
            squares = compute_squared_distances(others.x, x)
        else:
            squares = estimate_squared_distances(others.x, x, origin)
            # The distance to a duplicate must be 0, not the square root of rounding error.
            error = bound_distance_error(x, origin).absolute[None]
            squares = jnp.where(squares < error, 0, squares)
        squares = jnp.fmin(squares, get_max_square(squares))
        distances = squares if rows.spherical else safe_sqrt(squares)
        return sum_by_label(distances, others.weight, labels, len(mass))

    width = len(block.x) * (rows.d if subtracts and rows.d > MAX_UNROLLED_COLUMNS else 1)
    size = max(_MIN_BLOCK_SIZE, get_block_budget() // width)
    sums = sum_rows(sum_distances, block.x, rows, all_labels, size=size)
    is_own = jnp.arange(len(mass))[:, None] == labels[None]
    # A row of weight above 1 is its own neighbor, as if it were repeated.
    self_weight = jnp.minimum(block.rows.get_weights(), rows.get_unit_weight())
    peer_mass = jnp.maximum(mass[labels] - self_weight, 0)
    a = safe_divide(jnp.where(is_own, sums, 0).sum(0), peer_mass)
    means = safe_divide(sums, mass[:, None])
    b = jnp.where(is_own | (mass == 0)[:, None], get_max_square(means), means).min(0)
    scale = jnp.maximum(a, b)
    origin_squares = compute_squared_norms(block.x - origin[None])
    max_squares = _MAX_ORIGIN_DISTANCE**2 * (scale if rows.spherical else jnp.square(scale))
    is_inaccurate = ~(origin_squares <= max_squares) & (block.rows.get_weights() > 0)
    return jnp.where(peer_mass > 0, safe_divide(b - a, scale), 0), is_inaccurate
