"""Comparing the components of two fits, independently of their order."""

from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_choice
from jaxunsup._engine.data.conversion import as_numbers
from jaxunsup._engine.data.inputs import Data, as_floats, as_rows
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.assignment import solve_assignment
from jaxunsup._engine.linalg.dense import safe_divide, safe_norm
from jaxunsup._engine.tracing import is_traced

Similarity = Literal["cosine", "distance"]


class Matching(NamedTuple):
    """A pairing of components: `signs[:, None] * b[order]` is aligned with `a`.

    Attributes:
        order: The index in `b` of the match of each row of `a`, of shape `(k,)`.
        signs: -1 where the match points in the opposite direction and 1 elsewhere, of
            shape `(k,)`. With `by="distance"` every sign is 1.
        scores: The absolute cosine or the distance of each pair, of shape `(k,)`.
    """

    order: Int[Array, " k"]
    signs: Float[Array, " k"]
    scores: Float[Array, " k"]


def amari_distance(unmixing: Data, mixing: Data) -> Float[Array, ""]:
    """Measure how far `unmixing` is from inverting `mixing`, up to order, sign and scale.

    This is the Amari index of `unmixing @ mixing`, divided by `2 k (k - 1)`. Each row of
    the product is first scaled to a largest magnitude of 1.

    Args:
        unmixing: The estimated unmixing matrix, of shape `(k, d)`.
        mixing: The true mixing matrix for sources of equal variance, of shape `(d, k)`.

    Returns:
        A scalar from 0, for a perfect separation, to 1.

    Raises:
        ValueError: If the shapes are not `(k, d)` and `(d, k)`.

    Examples:
        >>> float(metrics.amari_distance([[0, -2], [4, 0]], np.eye(2)))
        0.0
        >>> float(metrics.amari_distance([[1, 0.5], [0, 1]], np.eye(2)))
        0.25

    References:
        Amari, Cichocki and Yang (1996), "A new learning algorithm for blind signal
        separation".
    """
    unmixing = as_floats("unmixing", unmixing, "(k, d)")
    mixing = as_floats("mixing", mixing, "(d, k)")
    if unmixing.shape != mixing.shape[::-1]:
        raise ValueError(
            f"unmixing and mixing must have shapes (k, d) and (d, k), not {unmixing.shape} "
            f"and {mixing.shape}."
        )
    return _compute_amari_distance(unmixing, mixing)


def match_components(
    a: Data, b: Data, *, by: Similarity = "cosine", scale: Data | None = None
) -> Matching:
    """Match each row of `a` to a distinct row of `b`, maximizing the total similarity.

    Args:
        a: One component in each row, of shape `(k, d)`: for example `components`,
            `centroids`, `loadings.T` or `mixing.T`.
        b: The components of another fit, of shape `(m, d)` with `m >= k`.
        by: `"cosine"` for directions, which ignores their sign and scale, or
            `"distance"` for points such as centroids and means.
        scale: The unit of each column, such as its standard deviation in the data, of
            shape `(d,)`. Both matrices are divided by it, so that the matching does not
            depend on the units of the columns.

    Returns:
        A `Matching` of `order`, `signs` and `scores`, each of shape `(k,)`.

    Raises:
        ValueError: If the shapes do not match, `by` is unknown, or `scale` is not positive
            and finite.

    Examples:
        >>> order, signs, _ = metrics.match_components(np.eye(2), [[0, 3], [-2, 0.1]])
        >>> order.tolist(), signs.tolist()
        ([1, 0], [-1.0, 1.0])
    """
    if as_choice("by", by, get_args(Similarity)) == "distance" and np.ndim(b) == 2:
        b = as_rows(b, name="b").x  # Points far from the origin may not fit float32.
    a, b = as_floats("a", a, "(k, d)"), as_floats("b", b, "(m, d)")
    if a.shape[1] != b.shape[1] or len(a) > len(b):
        raise ValueError(
            f"b must have the columns of a and at least as many rows, but a is {a.shape} "
            f"and b is {b.shape}. Each component must be a row."
        )
    return _compute_matching(a, b, None if scale is None else _as_scale(scale, a), by=by)


def _as_scale(scale: Data, a: Float[Array, "k d"]) -> Float[Array, " d"]:
    scale = as_numbers("scale", scale)
    if scale.shape != a.shape[1:]:
        raise ValueError(
            f"scale must have shape {a.shape[1:]}, one value for each column, not "
            f"{scale.shape}."
        )
    if not is_traced(scale):
        values = np.asarray(scale)
        if len(invalid := np.flatnonzero(~np.isfinite(values) | (values <= 0))):
            raise ValueError(
                f"scale must be positive and finite, but scale[{invalid[0]}] is "
                f"{values[invalid[0]]}. jaxunsup.standardize(x)[2] gives each column's "
                "standard deviation, and 1 for a constant column."
            )
    return jnp.asarray(scale, a.dtype)


@compiled
def _compute_amari_distance(unmixing: Array, mixing: Array) -> Array:
    def sum_crosstalk(gains: Array) -> Array:
        """Sum all but each row's largest gain. A row of zeros scores the maximum."""
        is_largest = jnp.arange(k)[None] == gains.argmax(1)[:, None]
        crosstalk = jnp.where(is_largest, 0 * gains, gains).sum(1)
        return jnp.where(
            gains.max(1) == 0, k - 1, safe_divide(crosstalk, gains.max(1))
        ).sum()

    k, gains = len(unmixing), jnp.abs(unmixing @ mixing)
    gains = safe_divide(gains, gains.max(1, keepdims=True))
    return (sum_crosstalk(gains) + sum_crosstalk(gains.T)) / max(1, 2 * k * (k - 1))


@compiled
def _compute_matching(a: Array, b: Array, scale: Array | None, *, by: str) -> Matching:
    def apply_scale(values: Array) -> Array:
        return values if scale is None else values / jnp.broadcast_to(scale, values.shape)

    def compute_distances(b: Array, block: Block) -> Array:
        # Subtract first: dividing points far from the origin would round them.
        return safe_norm(apply_scale(block.x[:, None] - b[None]), 2)

    if by == "cosine":
        a, b = apply_scale(a), apply_scale(b)
        a, b = (safe_divide(each, safe_norm(each, 1)[:, None]) for each in (a, b))
        scores = a @ b.T
    else:
        scores = map_rows(compute_distances, b, Rows(a), size=get_rows_per_block(b.size, 1))
    order = solve_assignment(-jnp.abs(scores) if by == "cosine" else scores)
    scores = scores[jnp.arange(len(a)), order]
    return Matching(order, jnp.where(scores < 0, -1, 1).astype(a.dtype), jnp.abs(scores))
