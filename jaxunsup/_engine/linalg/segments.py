"""Sums by label in a deterministic order, unlike a scatter on a GPU."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxunsup._engine.backend import is_cpu

# With more labels a CPU's scatter is faster: 5 times, for a silhouette of 256 clusters.
_MAX_ONE_HOT_LABELS = 32
_RUN_LENGTH = 128  # rows that are gathered and summed together; each label pads one run
_FAN_IN = 8  # partial sums per node of the tree, which keeps it a few levels deep


def sum_by_label(
    values: Float[Array, "b m"],
    weight: Float[Array, " b"],
    labels: Int[Array, " b"],
    k: int,
) -> Float[Array, "k m"]:
    """Return the weighted sum of the rows of `values` for each of `k` labels."""
    if is_cpu() and k > _MAX_ONE_HOT_LABELS:
        return jax.ops.segment_sum(values * weight[:, None], labels, k)
    return jnp.where(jnp.arange(k)[:, None] == labels[None], weight[None], 0) @ values


def sum_sorted_segments(
    sum_runs: Callable[[Int[Array, "r run"], Int[Array, " r"]], Float[Array, "r m"]],
    labels: Int[Array, " b"],
    k: int,
) -> Float[Array, "k m"]:
    """Return the sum for each of `k` labels, in O(b + k) time.

    `sum_runs` adds up short runs of rows, given their indices, padded with b, and each
    run's label. A label's runs are then added in a tree.
    """
    b, method = len(labels), "scan_unrolled"
    sorted_labels, order = lax.sort_key_val(labels, jnp.arange(b, dtype=jnp.int32))
    edges = jnp.searchsorted(
        sorted_labels, jnp.arange(k + 1, dtype=labels.dtype), method=method
    )
    run_counts = -(-jnp.diff(edges) // _RUN_LENGTH)
    ends = jnp.cumsum(run_counts)
    run_index = jnp.arange(b // _RUN_LENGTH + k, dtype=jnp.int32)
    run_label = jnp.minimum(
        jnp.searchsorted(ends, run_index, "right", method=method), k - 1
    )
    run_offset = run_index - (ends - run_counts)[run_label]  # within the label
    run_starts = (edges[run_label] + run_offset * _RUN_LENGTH)[:, None]
    positions = run_starts + jnp.arange(_RUN_LENGTH)[None]
    index = jnp.where(
        positions < edges[run_label + 1, None], order.at[positions].get(mode="clip"), b
    )

    def add_level(sums: Array, stride: Array) -> tuple[Array, None]:
        offsets = stride * jnp.arange(_FAN_IN, dtype=jnp.int32)[None]
        source_indices = jnp.where(
            run_offset[:, None] >= offsets, run_index[:, None] - offsets, len(run_index)
        )
        return gather_or_zero(sums, source_indices).sum(1), None

    level_count = math.ceil(math.log(b // _RUN_LENGTH + 1, _FAN_IN))
    strides = _FAN_IN ** jnp.arange(level_count, dtype=jnp.int32)
    sums, _ = lax.scan(add_level, sum_runs(index, run_label), strides)
    return gather_or_zero(sums, jnp.where(run_counts > 0, ends - 1, len(run_index)))


def gather_or_zero(values: Array, index: Array) -> Array:
    """Return `values[index]`, or 0 where `index` is out of bounds."""
    return values.at[index].get(mode="fill", fill_value=0)
