"""The public functions of K-means parameters, each followed by its compiled part."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.arguments import as_number
from jaxunsup._engine.data.inputs import Data
from jaxunsup._engine.data.labels import as_labels, mask_unlabeled
from jaxunsup._engine.data.padding import compiled_per_row, compiled_with_padding
from jaxunsup._engine.data.reduction import (
    get_rows_per_block,
    map_rows,
    scan_rows,
    sum_rows,
)
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sharding import map_shards
from jaxunsup._engine.linalg.dense import safe_divide, safe_sqrt
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.tracing import all_finite, attach_derivative_of
from jaxunsup.kmeans._assignment import assign_labels
from jaxunsup.kmeans._distances import (
    bound_distance_error,
    compute_block_residual_squares,
    compute_excess_squares,
    compute_squared_distances,
    estimate_squared_distances,
    find_central_point,
)
from jaxunsup.kmeans._lloyd import update_centroids
from jaxunsup.kmeans._params import (
    Metric,
    Params,
    apply_metric,
    prepare_inputs,
    project_means,
    validate_inputs,
    with_options,
)
from jaxunsup.kmeans._sums import compute_cluster_means, compute_cluster_sums
from jaxunsup.kmeans._units import compute_distortion_unit, rescale_to_centroids

# `soft_assign` recomputes a row, by a formula that is 10 times slower, if the error bound
# of its logits exceeds this. The actual error is tens of times smaller than the bound.
_MAX_LOGIT_ERROR = 1e-3
# Such rows are rare and each needs k d elements, so they are read in small blocks.
_CPU_FALLBACK_BLOCK_SIZE, _ACCELERATOR_FALLBACK_BLOCK_SIZE = 16, 1024


def predict(
    params: Params,
    x: Data,
    *,
    metric: Metric | None = None,
    precision: Precision = "highest",
    fused: bool = False,
) -> Int[Array, " n"]:
    """Assign each row to its nearest centroid: the assignment step of Lloyd's algorithm.

    Args:
        params: The centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        metric: `"euclidean"` or `"cosine"`; `params.metric` by default.
        precision: The precision of an accelerator's matmuls, as for `fit`.
        fused: Whether to assign rows with the kernel for Hopper GPUs.

    Returns:
        Labels of shape `(n,)`, from 0 to k - 1. A row that holds NaN or inf gets -1.

    Raises:
        ValueError: If the shapes do not match or an option is invalid.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [10, 0]]))
        >>> kmeans.predict(params, [[9, 1], [2, 1], [np.nan, 1]]).tolist()
        [1, 0, -1]
    """
    params, rows = prepare_inputs(params, x, None, metric)
    return predict_labels(params, with_options(rows, precision, fused))


@compiled_per_row
def predict_labels(params: Params, rows: Rows) -> Array:
    return jnp.where(all_finite(params), assign_labels(params.centroids, rows), -1)


def update(
    params: Params,
    x: Data,
    labels: Data,
    *,
    metric: Metric | None = None,
    sample_weight: Data | None = None,
) -> Params:
    """Move each centroid to the mean of its rows: the update step of Lloyd's algorithm.

    The centroid of an empty cluster moves to the row farthest from its own centroid.

    Args:
        params: The current centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        labels: The cluster of each row, of shape `(n,)`. A label of -1 excludes its row.
        metric: `"euclidean"` or `"cosine"`; `params.metric` by default.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        The new centroids, of shape `(k, d)`, in the same type as `params`.

    Raises:
        ValueError: If the shapes do not match, or a label is not from -1 to k - 1.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [10, 0]]))
        >>> x = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
        >>> kmeans.update(params, x, [0, 0, -1, 1]).centroids.tolist()
        [[0.0, 1.0], [10.0, 2.0]]
    """
    prepared, rows = prepare_inputs(params, x, sample_weight, metric)
    labels = as_labels(labels, rows.n, len(prepared.centroids))[0]
    return params._replace(centroids=_update_from_labels(prepared, rows, labels).centroids)


@compiled
def _update_from_labels(params: Params, rows: Rows, labels: Array) -> Params:
    rows = mask_unlabeled(rows, labels, len(params.centroids))
    return _update_params(params, rows, labels)


def _update_params(params: Params, rows: Rows, labels: Array) -> Params:
    centroids, rows, unit = rescale_to_centroids(params.centroids, rows)
    # Sums about a distant centroid lose digits, so a first pass finds approximate means.
    anchors = compute_cluster_means(
        centroids, compute_cluster_sums(*lax.stop_gradient((centroids, rows)), labels)
    )
    sums = compute_cluster_sums(anchors, rows, labels)
    means = update_centroids(centroids, sums, rows, labels, anchors)
    updated = project_means(means, centroids, rows) * unit * rows.get_validity_factor()
    return params._replace(centroids=updated)


def step(
    params: Params,
    x: Data,
    *,
    metric: Metric | None = None,
    sample_weight: Data | None = None,
) -> Params:
    """Run one iteration of Lloyd's algorithm: `predict`, then `update`.

    Args:
        params: The current centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        metric: `"euclidean"` or `"cosine"`; `params.metric` by default.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        The new centroids, of shape `(k, d)`. They have the type of `params` for any
        `metric`, so they can be the carry of `jax.lax.scan`.

    Raises:
        ValueError: If the shapes do not match or `metric` is unknown.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [10, 0]]))
        >>> x = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
        >>> kmeans.step(params, x).centroids.tolist()
        [[0.0, 1.0], [10.0, 1.0]]

    References:
        Lloyd (1982), "Least squares quantization in PCM".
    """
    updated = run_lloyd_step(*prepare_inputs(params, x, sample_weight, metric))
    return params._replace(centroids=updated.centroids)


@compiled_with_padding
def run_lloyd_step(params: Params, rows: Rows) -> Params:
    return _update_params(params, rows, assign_labels(params.centroids, rows))


def loss(
    params: Params,
    x: Data,
    *,
    metric: Metric | None = None,
    sample_weight: Data | None = None,
) -> Float[Array, ""]:
    """Compute the distortion J, the sum of squared distances to the nearest centroid.

    Args:
        params: The centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        metric: `"euclidean"` or `"cosine"`; `params.metric` by default.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A scalar: the weighted sum over the rows, not their mean.

    Raises:
        ValueError: If the shapes do not match or `metric` is unknown.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [10, 0]]))
        >>> float(kmeans.loss(params, [[0, 3], [10, 4]]))
        25.0
    """
    return compute_distortion(*prepare_inputs(params, x, sample_weight, metric))


@compiled_with_padding
def compute_distortion(params: Params, rows: Rows) -> Array:
    def sum_block(centroids: Array, block: Block, labels: Array) -> Array:
        return block.weight @ compute_block_residual_squares(centroids, block, labels)

    labels = assign_labels(params.centroids, rows)
    centroids, rows, unit = rescale_to_centroids(params.centroids, rows)
    unit = compute_distortion_unit(rows, unit)
    total = sum_rows(sum_block, centroids, rows, labels, size=get_rows_per_block(rows.d))
    total = total * unit * unit
    return total * jnp.where(all_finite(params), rows.get_validity_factor(), jnp.nan)


def transform(
    params: Params, x: Data, *, metric: Metric | None = None
) -> Float[Array, "n k"]:
    """Compute the distance from each row to each centroid.

    Args:
        params: The centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        metric: `"euclidean"` or `"cosine"`; `params.metric` by default.

    Returns:
        Distances of shape `(n, k)`. For `"cosine"` they are `sqrt(2 - 2 * cosine)`.

    Raises:
        ValueError: If the shapes do not match or `metric` is unknown.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [3, 0]]))
        >>> np.round(kmeans.transform(params, [[3, 4]]), 3).tolist()
        [[5.0, 4.0]]
    """
    return _compute_distances(*prepare_inputs(params, x, None, metric))


@compiled_per_row
def _compute_distances(params: Params, rows: Rows) -> Array:
    def compute_block(shared: tuple[Array, Array], block: Block) -> Array:
        centroids, unit = shared

        def compute_at_scale(scale: float) -> Array:
            squares = compute_squared_distances(block.x / scale, centroids / scale)
            return safe_sqrt(squares) * scale

        def replace_overflow() -> Array:
            scale = 8 * float(jnp.finfo(unit.dtype).max) ** 0.5
            return jnp.where(overflowed, compute_at_scale(scale), distances)

        distances = compute_at_scale(1)
        overflowed = jnp.isinf(distances)
        return unit * run_if_needed(overflowed.any(), replace_overflow, distances)

    centroids, rows, unit = rescale_to_centroids(params.centroids, rows)
    size = get_rows_per_block(centroids.size, 8)
    return map_rows(compute_block, (centroids, unit), rows, size=size)


def quantize(
    params: Params, x: Data, *, precision: Precision = "highest", fused: bool = False
) -> Float[Array, "n d"]:
    """Replace each row by its nearest centroid, with a straight-through gradient.

    The derivative with respect to `x` is the identity. The centroids get their true
    gradient, unless you pass `jax.lax.stop_gradient(params)`.

    Args:
        params: The centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        precision: The precision of an accelerator's matmuls, as for `fit`.
        fused: Whether to assign rows with the kernel for Hopper GPUs.

    Returns:
        The nearest centroids, of shape `(n, d)`. A row that holds NaN or inf gives NaN.

    Raises:
        ValueError: If the shapes do not match or an option is invalid.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [10, 0]]))
        >>> x = np.array([[9.0, 1], [2, 1]])
        >>> codes, vjp = jax.vjp(lambda x: kmeans.quantize(params, x), x)
        >>> codes.tolist()
        [[10.0, 0.0], [0.0, 0.0]]
        >>> vjp(codes + 1)[0].tolist()
        [[11.0, 1.0], [1.0, 1.0]]

    References:
        Bengio, Léonard and Courville (2013), "Estimating or propagating gradients through
        stochastic neurons for conditional computation".
    """
    params, rows = validate_inputs(params, x)
    return _quantize_rows(params, with_options(rows, precision, fused))


@compiled
def _quantize_rows(params: Params, rows: Rows) -> Array:
    def gather_centroids(centroids: Array, _: Array, labels: Array) -> Array:
        return centroids.at[labels].get(mode="fill", wrap_negative_indices=False)

    def add_identity(centroids: Array, x: Array, labels: Array) -> Array:
        return gather_centroids(centroids, x, labels) + x

    def quantize_shard(centroids: Array, shard: tuple[Array, Array]) -> tuple[None, Array]:
        return None, attach_derivative_of(add_identity, gather_centroids, centroids, *shard)

    params, rows_in_metric = apply_metric(params, rows)
    per_row = rows.x.astype(rows.dtype), predict_labels(params, rows_in_metric)
    return map_shards(quantize_shard, rows.layout, params.centroids, per_row)[1]


def soft_assign(params: Params, x: Data, temperature: ArrayLike) -> Float[Array, "n k"]:
    """Compute differentiable assignments: `softmax(-squared_distances / temperature)`.

    Args:
        params: The centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        temperature: A non-negative scalar, in the squared units of the data. For
            `CosineParams` the squared distance is `2 - 2 * cosine`. At 0 the result is
            one-hot, except for ties.

    Returns:
        Probabilities of shape `(n, k)`, which sum to 1 in each row.

    Raises:
        ValueError: If the shapes do not match or `temperature` is negative.

    Examples:
        >>> params = kmeans.Params(np.array([[0.0, 0], [10, 0]]))
        >>> kmeans.soft_assign(params, [[5, 0], [-50, 0]], 2.0).tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    params, rows = prepare_inputs(params, x)
    temperature = as_number("temperature", temperature, None, rows.dtype)
    return _compute_soft_assignments(params, rows, temperature)


@compiled_per_row
def _compute_soft_assignments(params: Params, rows: Rows, temperature: ArrayLike) -> Array:
    def compute_block(shared: tuple[Array, Array], block: Block) -> Array:
        centroids, temperature = shared
        squares = attach_derivative_of(
            _estimate_squares, _compute_accurate_squares, centroids, block.x, temperature
        )
        excess = squares - lax.stop_gradient(squares.min(1, keepdims=True))
        hard_logits = jnp.where(excess > 0, -jnp.inf, 0 * excess)
        soft_logits = -excess * safe_divide(jnp.ones_like(temperature), temperature)
        unnormalized = jnp.exp(jnp.where(temperature == 0, hard_logits, soft_logits))
        return unnormalized / unnormalized.sum(1, keepdims=True)

    centroids, rows, unit = rescale_to_centroids(params.centroids, rows)
    temperature = jnp.where(jnp.less(temperature, 0), jnp.nan, temperature) / unit / unit
    size = get_rows_per_block(2 * max(centroids.shape))
    return map_rows(compute_block, (centroids, temperature), rows, size=size)


def _estimate_squares(centroids: Array, x: Array, _: Array) -> Float[Array, "b k"]:
    """Provide the derivative for `_compute_accurate_squares`, which has no reverse mode."""
    return estimate_squared_distances(x, centroids, find_central_point(centroids))


def _compute_accurate_squares(
    centroids: Array, x: Array, temperature: Array
) -> Float[Array, "b k"]:
    """Return squared distances, up to a constant in each row.

    Rows whose estimate has enough rounding error to change the softmax are recomputed.
    """

    def recompute_block(centroids: Array, block: Block) -> tuple[None, Array]:
        excess, unit = compute_excess_squares(block.x, centroids)
        return None, excess * unit

    origin = find_central_point(centroids)
    squares = estimate_squared_distances(x, centroids, origin)
    absolute, relative = bound_distance_error(x, origin)
    minimum = squares.min(1)
    error = absolute + relative * minimum
    is_tied = (squares <= (minimum + 2 * error)[:, None]).sum(1) != 1
    is_accurate = (error <= _MAX_LOGIT_ERROR * temperature) | (
        (absolute <= 4 * relative * minimum) & ~is_tied
    )
    size = _CPU_FALLBACK_BLOCK_SIZE if is_cpu() else _ACCELERATOR_FALLBACK_BLOCK_SIZE
    size = min(size, get_rows_per_block(2 * centroids.size, 4))
    return scan_rows(
        recompute_block,
        centroids,
        Rows(x),
        size=size,
        where=~is_accurate,
        otherwise=squares,
    )[1]
