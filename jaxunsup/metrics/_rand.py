"""The adjusted Rand index, from the weighted counts of pairs of rows."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.conversion import read_array
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.labels import as_labels, mask_unlabeled
from jaxunsup._engine.data.reduction import get_rows_per_block, sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sharding import replicate
from jaxunsup._engine.linalg.dense import safe_divide
from jaxunsup._engine.linalg.segments import sum_by_label

# A contingency table with more cells than this, and than there are rows, is stored sparsely
# to bound its memory. A small dense table is 10 times faster.
_MIN_SPARSE_TABLE_SIZE = 2**16
_MIN_CPU_BLOCK_ROWS = 2**14  # Each block creates a table, so it needs many rows.

type _PairCounts = tuple[Array, Array, Array, Array]
"""The contingency table's cells, and the fractions of all pairs of rows that share a label
only in a, only in b, and in neither."""


def adjusted_rand(
    a: Data, b: Data, k: int | None = None, *, sample_weight: Data | None = None
) -> Float[Array, ""]:
    """Compute the adjusted Rand index: the agreement of two labelings beyond chance.

    Memory is linear in the number of rows, for any number of labels.

    Args:
        a: The label of each row, of shape `(n,)`. A label of -1 excludes its row.
        b: A second labeling of the same rows, of shape `(n,)`.
        k: An upper bound on the number of clusters in `a` and in `b`. It is required under
            `jit` and `vmap`.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A scalar: 1 for identical partitions, and about 0 for independent ones.

    Raises:
        ValueError: If the shapes do not match, a label is out of range, or `k` is missing
            under a transformation.

    Examples:
        >>> float(metrics.adjusted_rand([0, 0, 1, 2], [2, 2, 0, 1]))
        1.0

    References:
        Hubert and Arabie (1985), "Comparing partitions".
    """
    a, b = (
        labels if isinstance(labels, Array) else read_array(name, labels)
        for name, labels in (("a", a), ("b", b))
    )
    if a.ndim != 1 or len(a) == 0 or a.shape != b.shape:
        raise ValueError(
            f"a and b must each hold one label for each row, not shapes {a.shape} and "
            f"{b.shape}."
        )
    (a, a_count), (b, b_count) = as_labels(a, len(a), k, "a"), as_labels(b, len(a), k, "b")
    return _compute_adjusted_rand(
        as_rows(a[:, None], sample_weight), b, shape=(a_count, b_count)
    )


@compiled
def _compute_adjusted_rand(rows: Rows, b: Array, *, shape: tuple[int, int]) -> Array:
    a = rows.x[:, 0]
    rows = mask_unlabeled(mask_unlabeled(rows, a, shape[0]), b, shape[1])
    if shape[0] * shape[1] > max(rows.n, _MIN_SPARSE_TABLE_SIZE):
        replicated = (replicate(each, rows.layout) for each in (a, b, rows.get_weights()))
        cells, only_a, only_b, neither = _count_sparse_pairs(*replicated)
    else:
        cells, only_a, only_b, neither = _count_dense_pairs(rows, a, b, shape)
    total, observation_weight = cells.sum(), rows.sum_weights() / rows.count_observations()
    both = (cells / total * (jnp.maximum(cells - observation_weight, 0) / total)).sum()
    denominator = (both + only_a) * (only_a + neither)
    denominator += (both + only_b) * (only_b + neither)
    index = safe_divide(2 * (both * neither - only_a * only_b), denominator)
    return jnp.where(only_a + only_b == 0, 1, index) * rows.get_validity_factor()


def _count_dense_pairs(
    rows: Rows, a: Array, b: Array, shape: tuple[int, int]
) -> _PairCounts:
    def compute_table(_: None, block: Block, a: Array, b: Array) -> Array:
        if is_cpu():  # A scatter is 1.7 times faster here, but not deterministic on a GPU.
            return jnp.zeros(shape, rows.dtype).at[a, b].add(block.weight)
        return sum_by_label(jax.nn.one_hot(b, shape[1]), block.weight, a, shape[0])

    cpu_size = max(_MIN_CPU_BLOCK_ROWS, shape[0] * shape[1])
    size = cpu_size if is_cpu() else get_rows_per_block(max(shape))
    cells = sum_rows(compute_table, None, rows, a, b, size=size)
    # Counting the partners of each cell avoids subtracting large totals of pairs.
    same_a, same_b = (cells.sum(axis, keepdims=True) - cells for axis in (1, 0))
    total, different = cells.sum(), same_a.sum(0, keepdims=True) - same_a
    only_a, only_b, neither = (
        (cells / total * (partners / total)).sum()
        for partners in (same_a, same_b, different)
    )
    return cells, only_a, only_b, neither


def _count_sparse_pairs(a: Array, b: Array, weight: Float[Array, " n"]) -> _PairCounts:
    """Sort the rows by cell, and store each cell's weight in its last row."""
    a, b, weight = lax.sort((a, b, weight), num_keys=2)
    is_last = jnp.append((a[1:] != a[:-1]) | (b[1:] != b[:-1]), True)
    cell_index = jnp.cumsum(is_last, dtype=jnp.int32) - is_last.astype(jnp.int32)
    cells = jnp.where(is_last, weight + _sum_preceding(cell_index, weight), 0)
    fractions = cells / cells.sum()
    only_a, only_b, any_labels = (
        2 * (values * _sum_preceding(segments, values)).sum()
        for segments, values in (
            (a, fractions),
            lax.sort_key_val(b, fractions),
            (jnp.zeros_like(a), fractions),
        )
    )
    # This may cancel, but the index divides it by about `any_labels`.
    return cells, only_a, only_b, any_labels - only_a - only_b


def _sum_preceding(
    segments: Int[Array, " n"], values: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Return the exclusive prefix sums within each of the sorted `segments`.

    Doubling the stride adds in a tree, so the sums are accurate and deterministic.
    """
    index = jnp.arange(len(values), dtype=jnp.int32)

    def shift_values(values: Array, stride: Array | int) -> Array:
        is_same_segment = (index >= stride) & (jnp.roll(segments, stride) == segments)
        return jnp.where(is_same_segment, jnp.roll(values, stride), 0)

    def add_level(sums: Array, stride: Array) -> tuple[Array, None]:
        return sums + shift_values(sums, stride), None

    strides = 2 ** jnp.arange((len(values) - 1).bit_length(), dtype=jnp.int32)
    return lax.scan(add_level, shift_values(values, 1), strides)[0]
