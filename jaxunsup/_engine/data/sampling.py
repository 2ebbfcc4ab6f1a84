"""Sampling and indexing rows, on one device or sharded."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxunsup._engine.data.rows import Rows, promote_rows
from jaxunsup._engine.data.sharding import map_shards
from jaxunsup._engine.linalg.layout import cumulative_sum

# Steps of this size cover the rows evenly, and match no period in their order.
_INVERSE_GOLDEN_RATIO = 0.618034
# A linear search needs fewer kernels, but copies one chunk of masses for each position. For
# more positions than this, bisection bounds the memory.
_MAX_LINEAR_SEARCHES = 256
_SAMPLE_SIZE_MULTIPLE = 256  # a multiple of the usual device counts


def take_sharded(rows: Rows, values: Any, index: Int[Array, " m"]) -> Any:
    """Return `values[index]` for a pytree of per-row arrays, without an all-gather."""

    def take_on_shard(index: Array, values: Any) -> tuple[Any, None]:
        if not rows.axes:
            return jax.tree.map(
                lambda a: (
                    jnp.asarray(a).at[index].get(mode="clip", wrap_negative_indices=False)
                ),
                values,
            ), None

        def take_local(array: Array) -> Array:
            local_index = index - lax.axis_index(rows.axes) * len(array)
            return array.at[local_index].get(
                mode="fill", fill_value=0, wrap_negative_indices=False
            )

        return lax.psum(jax.tree.map(take_local, values), rows.axes), None

    return map_shards(take_on_shard, rows.layout, index, values)[0]


def take_rows(rows: Rows, index: Int[Array, " m"]) -> Float[Array, "m d"]:
    """Return the rows at `index`, in the working dtype."""
    return promote_rows(take_sharded(rows, rows.x, index), rows.transform)


def sample_evenly(rows: Rows, size: int) -> Float[Array, "size d"]:
    """Return `size` evenly spread rows, deterministically and in proportion to weight."""
    positions = (np.arange(size) * _INVERSE_GOLDEN_RATIO + 0.5) % 1
    return take_rows_at(jnp.asarray(positions, np.float32), rows)


def take_rows_at(positions: Float[Array, " m"], rows: Rows) -> Float[Array, "m d"]:
    """Return the rows at `positions`, from 0 to 1, along the cumulative weight."""
    if rows.weight is not None:
        return take_rows(rows, find_rows_at(positions, rows, rows.get_weights()))
    n = rows.n if rows.row_count is None else rows.row_count
    index = (positions * jnp.float32(n)).astype(jnp.int32)
    return take_rows(rows, jnp.minimum(index, jnp.int32(n) - 1))


def sample_by_importance(
    offset: Float[Array, ""], rows: Rows, priority: Float[Array, " n"], size: int
) -> Rows:
    """Return `size` rows drawn by weight times `priority`, with importance weights."""
    index = draw_stratified(offset, rows, rows.get_weights() * priority, size)
    return take_sample(rows, priority, index)


def draw_stratified(
    offset: Float[Array, ""], rows: Rows, mass: Float[Array, " n"], size: int
) -> Int[Array, " size"]:
    """Return a row index from each equal stratum of `mass`, for a uniform `offset`.

    The position within the stratum varies, or evenly spaced draws could match a period in
    the order of the rows.
    """
    strata, step = jnp.arange(size, dtype=jnp.uint32), int(_INVERSE_GOLDEN_RATIO * 2**32)
    offsets = (offset + (strata * np.uint32(step)).astype(offset.dtype) / 2.0**32) % 1
    return find_rows_at((strata.astype(offset.dtype) + offsets) / size, rows, mass)


def take_sample(rows: Rows, priority: Float[Array, " n"], index: Int[Array, " m"]) -> Rows:
    """Return the rows at `index`, drawn by `priority`, with their importance weights."""
    return as_sample(rows, take_rows(rows, index), 1 / take_sharded(rows, priority, index))


def limit_sample_size(size: int, rows: Rows) -> int:
    """Limit `size` to about the row count. The padding of `shard` does not change it."""
    return min(size, rows.n + -rows.n % _SAMPLE_SIZE_MULTIPLE)


def as_sample(rows: Rows, x: Float[Array, "m d"], weight: Float[Array, " m"]) -> Rows:
    """Return `x` as replicated rows that are read with the options of `rows`."""
    return dataclasses.replace(
        rows.with_values(x), weight=weight, weight_unit=None, layout=None, row_count=None
    )


def find_rows_at(
    positions: Float[Array, " m"], rows: Rows, mass: Float[Array, " n"]
) -> Int[Array, " m"]:
    """Return the row indices at `positions`, from 0 to 1, along the cumulative `mass`.

    One position picks a device, then a chunk, then a row. So neither sharding nor
    padding changes what a key draws, and no sum runs over all rows.
    """

    def find_on_shard(position: Array, mass: Array) -> tuple[Array, None]:
        width = math.isqrt(len(mass))
        chunks = jnp.pad(mass, (0, -len(mass) % width)).reshape(-1, width)
        totals = chunks.sum(1)
        device = first = jnp.zeros(len(position), jnp.int32)
        if rows.axes:
            device_totals = lax.all_gather(totals.sum(), rows.axes)
            device, position = _invert_cdf(device_totals[None], first, position)
        chunk, position = _invert_cdf(totals[None], first, position)
        index = chunk * width + _invert_cdf(chunks, chunk, position)[0]
        if rows.axes:
            is_local = device == lax.axis_index(rows.axes)
            index = lax.psum(jnp.where(is_local, device * len(mass) + index, 0), rows.axes)
        return index, None

    return map_shards(find_on_shard, rows.layout, positions.astype(mass.dtype), mass)[0]


def _invert_cdf(
    masses: Float[Array, "c w"], row_index: Int[Array, " m"], position: Float[Array, " m"]
) -> tuple[Int[Array, " m"], Float[Array, " m"]]:
    """Return the index at `position` (0 to 1) in `masses[row_index]`, and the remainder."""
    width = masses.shape[1]
    if len(row_index) < len(masses):
        masses, row_index = masses[row_index], jnp.arange(len(row_index))
    sums = (
        cumulative_sum(masses)
        if len(row_index) <= _MAX_LINEAR_SEARCHES
        else jnp.cumsum(masses, 1)
    )
    ends = jnp.where(masses > 0, sums, -1)
    target = position * ends.max(1)[row_index]
    index = jnp.minimum(_search_cumulative(ends, row_index, target), width - 1)
    return index, jnp.clip(
        1 - (ends[row_index, index] - target) / masses[row_index, index], 0, 1
    )


def _search_cumulative(
    ends: Float[Array, "c w"], row_index: Int[Array, " m"], target: Float[Array, " m"]
) -> Int[Array, " m"]:
    """Return the first index at which `ends[row_index] >= target`; at least w if none."""
    width = ends.shape[1]
    if len(row_index) <= _MAX_LINEAR_SEARCHES:
        indices = jnp.arange(width, dtype=jnp.int32)[None]
        return jnp.where(ends[row_index] >= target[:, None], indices, width).min(1)
    ends = lax.cummax(ends, 1)

    def bisect(index: Array, step: Array) -> tuple[Array, None]:
        is_below = ends.at[row_index, index + step - 1].get(mode="clip") < target
        return jnp.where(is_below, index + step, index), None

    steps = 2 ** jnp.arange(width.bit_length(), dtype=jnp.int32)[::-1]
    return lax.scan(bisect, jnp.zeros(len(row_index), jnp.int32), steps)[0]
