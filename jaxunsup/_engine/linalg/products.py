"""Sums of products over a block's rows, in forms that XLA runs fast on a CPU."""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.linalg.dense import safe_sqrt
from jaxunsup._engine.linalg.layout import MAX_UNROLLED_COLUMNS, materialize_transpose

# Up to here a weighted sum is a matmul, which needs fewer kernels than a reduction and
# makes `standardize` on 3 columns up to 1.5 times faster.
_MAX_MATMUL_COLUMNS = 16

# XLA parallelizes a matmul only over its result, so a tall product is split by rows.
_MAX_PARTS, _MIN_PART_ROWS = 8, 256
# Computing only one triangle of a Gram matrix makes a PCA of 768 columns 1.6 times faster.
_MIN_STRIP_COUNT, _MAX_STRIP_COUNT, _MIN_STRIP_COLUMNS, _STRIP_ALIGNMENT = 4, 8, 96, 16


def sum_weighted_rows(
    weight: Float[Array, " b"], z: Float[Array, "b d"]
) -> Float[Array, " d"]:
    """Return `weight @ z`. For wide `z`, a reduction is faster than XLA's matmul."""
    if z.shape[1] <= _MAX_MATMUL_COLUMNS:
        return weight @ z
    return (weight[:, None] * z).sum(0)


def sum_outer_products(
    a: Float[Array, "b m"], b: Float[Array, "b p"]
) -> Float[Array, "m p"]:
    """Return `a.T @ b`, as a sum over parts of the rows if there are enough of them."""
    part_count = math.gcd(len(a), _MAX_PARTS)
    if len(a) < part_count * _MIN_PART_ROWS:
        return a.T @ b
    a, b = (matrix.reshape(part_count, -1, matrix.shape[1]) for matrix in (a, b))
    return functools.reduce(jnp.add, jnp.unstack(a.mT @ b))


def sum_weighted_moments(
    z: Float[Array, "b d"], weight: Float[Array, " b"]
) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """Return the weighted sums of the rows of `z` and of their outer products."""
    d, sqrt_weight = z.shape[1], safe_sqrt(weight)
    z = z * sqrt_weight[:, None]
    if d <= MAX_UNROLLED_COLUMNS:  # A PCA of 4 columns is 1.7 times faster in this layout.
        z = materialize_transpose(z)
        return (z * sqrt_weight[None]).sum(1), z @ z.T
    strip_count = min(_MAX_STRIP_COUNT, d // _MIN_STRIP_COLUMNS)
    is_split = is_cpu() and strip_count >= _MIN_STRIP_COUNT
    gram = _compute_gram_in_strips(z, strip_count) if is_split else sum_outer_products(z, z)
    return (z * sqrt_weight[:, None]).sum(0), gram


def _compute_gram_in_strips(z: Float[Array, "b d"], count: int) -> Float[Array, "d d"]:
    """Return `z.T @ z`, from `count` strips of columns that start at the diagonal."""
    d, columns = z.shape[1], materialize_transpose(z)
    starts = range(0, d, _STRIP_ALIGNMENT * -(-d // (count * _STRIP_ALIGNMENT)))
    lower = jnp.hstack(
        [
            jnp.pad(
                columns[start:] @ z[:, start : start + starts.step], ((start, 0), (0, 0))
            )
            for start in starts
        ]
    )
    return jnp.where(jnp.tri(d, dtype=bool), lower, lower.T)
