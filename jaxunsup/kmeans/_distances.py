"""Squared distances between rows and centroids, in three parts.

1. A fast estimate, with a bound on its rounding error.
2. The two nearest centroids by that estimate, and whether their order is certain.
3. Slower formulas that do not cancel, for the rows where it is not.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import round_to_power_of_two, safe_divide
from jaxunsup._engine.linalg.layout import (
    MAX_UNROLLED_COLUMNS,
    compute_squared_norms,
    materialize_transpose,
)
from jaxunsup.kmeans._units import get_max_square

# The distances to this many centroids stay in a CPU's registers, which makes a fit of
# narrow rows 1.8 times faster.
_MAX_UNROLLED_CENTROIDS = 16
# Centroids this far below overflow allow a smaller unit for the excess squares, which
# preserves the small columns of a distant row.
_MIN_HEADROOM, _SMALL_UNIT_FACTOR, _SAFE_UNIT_FACTOR = 2**40, 2.0**-16, 16

type _KeyPair = tuple[Array, Array]  # the smallest key of each row, and the second smallest


# The estimate


class DistanceError(NamedTuple):
    """A squared distance s is within `absolute + relative * s` of its true value."""

    absolute: Float[Array, " b"]
    relative: float


def estimate_squared_distances(
    a: Float[Array, "m d"], b: Float[Array, "p d"], origin: Float[Array, " d"]
) -> Float[Array, "m p"]:
    """Return squared distances by the fastest formula, within `bound_distance_error`."""
    if a.shape[1] <= MAX_UNROLLED_COLUMNS:  # Subtraction is as fast, and does not cancel.
        return compute_squared_distances(a, b)
    # The error of |a|² - 2 a·b + |b|² grows with its terms, so `origin` should be near.
    a, b = a - origin[None], b - origin[None]
    return (
        compute_squared_norms(a)[:, None] - 2 * (a @ b.T) + compute_squared_norms(b)[None]
    )


def bound_distance_error(
    x: Float[Array, "b d"], origin: Float[Array, " d"]
) -> DistanceError:
    """Bound the rounding error of `estimate_squared_distances` for each row of `x`."""
    d, info = x.shape[1], jnp.finfo(x.dtype)
    relative, underflow = 2 * (d**0.5 + 2) * float(info.eps), 4 * d * float(info.tiny)
    if d <= MAX_UNROLLED_COLUMNS:
        return DistanceError(jnp.full(len(x), underflow, x.dtype), relative)
    absolute = relative * compute_squared_norms(x - origin[None]) + underflow
    return DistanceError(absolute, relative)


def bound_squares_below(
    a: Float[Array, "m d"], b: Float[Array, "p d"], origin: Float[Array, " d"]
) -> Float[Array, "m p"]:
    """Return lower bounds on the squared distances. They may be negative."""
    squares = estimate_squared_distances(a, b, origin)
    absolute, relative = bound_distance_error(a, origin)
    return jnp.fmin(squares, get_max_square(squares)) * (1 - relative) - absolute[:, None]


def find_central_point(points: Float[Array, "m d"]) -> Float[Array, " d"]:
    """Return the point nearest to the mean. Unlike the mean, it is robust to an outlier."""
    mean = (points / len(points)).sum(0, keepdims=True)
    return lax.stop_gradient(points[jnp.argmin(jnp.abs(points - mean).sum(1))])


# The two nearest centroids


def find_two_nearest(
    x: Float[Array, "b d"], centroids: Float[Array, "k d"], origin: Float[Array, " d"]
) -> tuple[Int[Array, " b"], Float[Array, " b"], Float[Array, " b"]]:
    """Return each row's label and its two smallest estimated squared distances.

    `argmin` is slow, so this takes minima of keys from `pack_keys`. That adds a relative
    error of up to 2 k eps to the distances.
    """
    k, d = centroids.shape
    infinity = get_infinite_key(x.dtype)
    index = jnp.arange(k, dtype=infinity.dtype)

    def insert_group(smallest: _KeyPair, group: Any) -> tuple[_KeyPair, None]:
        group_centroids, group_index = group
        squares = estimate_squared_distances(group_centroids, x, origin)
        keys = pack_keys(squares, group_index[:, None], k)
        return functools.reduce(_insert_key, jnp.unstack(keys), smallest), None

    if is_cpu() and (d <= MAX_UNROLLED_COLUMNS or k <= _MAX_UNROLLED_CENTROIDS):
        group_count = -(-k // _MAX_UNROLLED_CENTROIDS)
        padding = (0, -k % group_count), (0, 0)
        groups = (
            jnp.pad(centroids, padding, constant_values=jnp.inf).reshape(
                group_count, -1, d
            ),
            jnp.resize(index, (group_count, -(-k // group_count))),
        )
        infinite_keys = jnp.full(len(x), infinity)
        (first, second), _ = lax.scan(
            insert_group, (infinite_keys, infinite_keys), groups, unroll=group_count == 1
        )
    elif is_cpu():
        # Two minima of floats use every core, unlike one reduction of pairs. Adding `tiny`
        # keeps the keys from being denormal, which a CPU would flush to 0.
        squares = jnp.abs(estimate_squared_distances(x, centroids, origin))
        keys = pack_keys(squares + jnp.finfo(x.dtype).tiny, index[None], k)
        keys = jnp.minimum(keys, infinity).view(x.dtype)
        smallest = keys.min(1, keepdims=True)
        first = smallest[:, 0].view(infinity.dtype)
        second = jnp.where(keys == smallest, jnp.inf, keys).min(1)
    else:
        keys = pack_keys(estimate_squared_distances(x, centroids, origin), index[None], k)
        pairs = keys, jnp.full_like(keys, infinity)
        first, second = lax.reduce(pairs, (infinity, infinity), merge_key_pairs, (1,))
    return unpack_label(first, k), first.view(x.dtype), second.view(x.dtype)


def pack_keys(squares: Array, index: Array, k: int) -> Array:
    """Return the bits of `squares` as integers, with `index` in the lowest ones.

    Non-negative floats sort as their bits do, so the smallest key holds the argmin.
    """
    bits = lax.bitcast_convert_type(jnp.abs(squares), index.dtype)
    return (bits & ~_get_index_mask(k)) | index


def unpack_label(key: Array, k: int) -> Array:
    return (key & _get_index_mask(k)).astype(jnp.int32)


def get_infinite_key(dtype: DTypeLike) -> np.ndarray:
    return np.array(np.inf, dtype).view(f"i{np.dtype(dtype).itemsize}")


def merge_key_pairs(a: _KeyPair, b: _KeyPair) -> _KeyPair:
    """Return the two smallest of the four keys."""
    first, second = _insert_key(a, b[0])
    return first, lax.min(second, b[1])


def _insert_key(pair: _KeyPair, key: Array) -> _KeyPair:
    return lax.min(pair[0], key), lax.min(pair[1], lax.max(pair[0], key))


def _get_index_mask(k: int) -> int:
    return (1 << (k - 1).bit_length()) - 1


class ErrorBounds(NamedTuple):
    """Bounds on a row's true squared distances. Its label is ambiguous if they overlap."""

    upper: Float[Array, " b"]  # on the squared distance to the centroid that ranks first
    lower: Float[Array, " b"]  # on the squared distance to every other centroid
    # A centroid whose estimate exceeds this cannot be the nearest; -1 if unambiguous.
    threshold: Float[Array, " b"]


def compute_error_bounds(
    first: Float[Array, " b"], second: Float[Array, " b"], error: DistanceError, k: int
) -> ErrorBounds:
    """Return the bounds for the two smallest of `k` packed squared distances."""
    info, absolute = jnp.finfo(first.dtype), error.absolute
    relative = error.relative + 2 * k * float(info.eps)
    max_square = float(info.max) / 16  # Above this, an estimate may have overflowed.
    upper = first * (1 + relative) + absolute
    lower = jnp.minimum(second, max_square) * (1 - relative) - absolute
    threshold = jnp.where(
        upper < max_square / 2, (upper + absolute) * (1 + 2 * relative), jnp.inf
    )
    return ErrorBounds(upper, lower, jnp.where(lower > upper, -1.0, threshold))


# Formulas that do not cancel


def compute_squared_distances(
    a: Float[Array, "m d"], b: Float[Array, "p d"]
) -> Float[Array, "m p"]:
    """Return squared distances by subtraction. It is fastest if `b` has many rows."""
    if a.shape[1] > MAX_UNROLLED_COLUMNS:
        return compute_squared_norms(a[:, None] - b[None])
    terms = (
        jnp.square(a[:, j, None] - column[None])
        for j, column in enumerate(materialize_transpose(b))
    )
    return sum(terms, start=jnp.zeros((), a.dtype))


def compute_residual_squares(
    centroids: Float[Array, "k d"], rows: Rows, labels: Int[Array, " n"]
) -> Float[Array, " n"]:
    """Return each row's squared distance to `centroids[labels]`; 0 if its weight is 0."""
    size = get_rows_per_block(rows.d)
    return map_rows(compute_block_residual_squares, centroids, rows, labels, size=size)


def compute_block_residual_squares(
    centroids: Float[Array, "k d"], block: Block, labels: Int[Array, " b"]
) -> Float[Array, " b"]:
    return compute_squared_norms(block.mask_absent(block.x - centroids[labels]))


def compute_excess_squares(
    x: Float[Array, "b d"], centroids: Float[Array, "k d"]
) -> tuple[Float[Array, "b k"], Float[Array, "b 1"]]:
    """Return each row's squared distances minus their minimum, as values and their unit.

    With a nearby centroid a, |x - c|² - |x - a|² = (a - c)·(2 x - a - c). The right side
    does not cancel for a row far from every centroid, and has no square to overflow.
    """
    x, centroids = x / 4, centroids / 4  # so that no difference overflows
    info, offsets = jnp.finfo(x.dtype), x[:, None] - centroids[None]
    max_norms = jnp.abs(offsets).max(2)
    scale = jnp.maximum(max_norms.min(1, keepdims=True), info.tiny)
    has_headroom = jnp.abs(centroids).max() < info.max / _MIN_HEADROOM
    factor = jnp.where(has_headroom, _SMALL_UNIT_FACTOR, _SAFE_UNIT_FACTOR).astype(x.dtype)
    unit = round_to_power_of_two(scale * factor)

    def compute_excess(_: Array, scores: Array) -> Array:
        nearest = centroids[lax.argmin(scores, 1, jnp.int32)]
        offset_sums = (offsets + (x - nearest)[:, None]) * (1 / unit)[:, :, None]
        return ((nearest[:, None] - centroids[None]) * offset_sums).sum(2)

    # For a very distant row `max_norms` tie, so only the second pass has a nearby centroid.
    excess = lax.fori_loop(0, 2, compute_excess, max_norms)
    return 16 * (excess - excess.min(1, keepdims=True)), unit


def is_nearer(
    x: Float[Array, "b d"], candidate: Float[Array, "b d"], current: Float[Array, "b d"]
) -> Bool[Array, " b"]:
    """Return whether each row is nearer to `candidate` than to `current`.

    This is the sign of the identity in `compute_excess_squares`.
    """
    divisor = 4 << x.shape[1].bit_length()  # so that the sum cannot overflow
    x, candidate, current = x / divisor, candidate / divisor, current / divisor
    difference = current - candidate
    direction = safe_divide(difference, jnp.abs(difference).max(1, keepdims=True))
    return (direction * ((x - current) + (x - candidate))).sum(1) < 0
