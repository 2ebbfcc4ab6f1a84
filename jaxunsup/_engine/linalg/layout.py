"""Common array operations, written so that XLA runs them fast on a CPU."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.tracing import get_namespace

MAX_UNROLLED_COLUMNS = 8  # Up to here, unrolling is faster than a reduction or a matmul.
# In multiply-adds. Up to here, a cumulative sum as a matmul takes negligible time.
_MAX_CUMSUM_MATMUL_COST = 2**21
_WORD_BITS = 32


def materialize_transpose(x: Float[Array, "b d"]) -> Float[Array, "d b"]:
    """Return a contiguous `x.T`, which XLA would otherwise read strided at every use."""
    return lax.optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])


def compute_squared_norms(x: Float[Array, "*batch d"]) -> Float[Array, "*batch"]:
    """Sum squares over the last axis. Unrolled, a 3-column K-means loss is 2x faster."""
    squares = jnp.square(x)
    if x.shape[-1] > MAX_UNROLLED_COLUMNS:
        return squares.sum(-1)
    return sum(jnp.unstack(squares, axis=-1), start=jnp.zeros((), x.dtype))


def get_diagonal(matrices: Float[Array, "*batch d d"]) -> Float[Array, "*batch d"]:
    """As `jnp.diagonal`, but a strided slice, which unlike a gather needs no kernel."""
    *batch, d, _ = matrices.shape
    flat = matrices.reshape(*batch, d * d)
    if get_namespace(flat) is np:
        return flat[..., :: d + 1]
    return lax.slice_in_dim(flat, 0, d * d, d + 1, axis=len(batch))


def get_entry(array: Array, index: Int[Array, ""]) -> Array:
    """As `array[index]` for a valid `index`, without kernels to wrap a negative one."""
    return lax.dynamic_index_in_dim(
        array, index, keepdims=False, allow_negative_indices=False
    )


def set_entry(array: Array, index: Int[Array, ""], value: Array) -> Array:
    """As `array.at[index].set(value)` for a valid `index`, in one kernel, not four."""
    return lax.dynamic_update_index_in_dim(
        array, value, index, 0, allow_negative_indices=False
    )


def cumulative_sum(x: Float[Array, "c w"]) -> Float[Array, "c w"]:
    """As `jnp.cumsum(x, 1)`. For small `x` it is a matmul, which needs fewer kernels."""
    if x.size * x.shape[1] > _MAX_CUMSUM_MATMUL_COST:
        return jnp.cumsum(x, 1)
    ones = jnp.tri(x.shape[1], dtype=x.dtype).T
    return jnp.matmul(x, ones, precision="highest")


def find_true_indices(mask: Bool[Array, " n"], length: int) -> Int[Array, " _"]:
    """Return `jnp.nonzero(mask)` padded with `n` to at least `length`.

    Each run of 32 rows becomes one word, whose set bits are listed and scattered together.
    That makes Lloyd's algorithm on 3 columns 1.7 times faster than `jnp.nonzero` does.
    """
    n, rank = len(mask), jnp.arange(_WORD_BITS, dtype=jnp.uint32)[None]
    flags = jnp.pad(mask, (0, -n % _WORD_BITS)).reshape(-1, _WORD_BITS)
    words = (flags << rank).sum(1, dtype=jnp.uint32)
    counts = lax.population_count(words)
    # Find the position of the set bit of each rank by bisection.
    bit = jnp.zeros((len(words), _WORD_BITS), jnp.uint32)
    for step in (16, 8, 4, 2, 1):
        below = lax.population_count(words[:, None] & ((jnp.uint32(1) << bit + step) - 1))
        bit = jnp.where(below <= rank, bit + step, bit)
    index = bit.astype(jnp.int32) + jnp.arange(0, n, _WORD_BITS, dtype=jnp.int32)[:, None]
    return lax.scatter_min(
        jnp.full(length + _WORD_BITS, n, jnp.int32),
        (jnp.cumsum(counts, dtype=jnp.uint32) - counts)[:, None],
        jnp.where(rank < counts[:, None], index, n),
        lax.ScatterDimensionNumbers((1,), (), (0,)),
        mode="promise_in_bounds",
    )
