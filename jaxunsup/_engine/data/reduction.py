"""The blocked pass over the rows, on one device or many.

A kernel maps `(params, block, *per_row)` to statistics that add up over rows, to
one result per row, or to both. Only one block's temporaries exist at a time.
A kernel must not close over traced arrays: pass those in `params`. A kernel that reads
a stream is a static argument of `jit`, so define it once, at module level.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import reduce_batch_max, run_if_needed
from jaxunsup._engine.data.rows import AffineTransform, Block, Rows, promote_rows
from jaxunsup._engine.data.sharding import map_shards
from jaxunsup._engine.data.stream import Dataset, Stream, sum_chunks
from jaxunsup._engine.linalg.layout import find_true_indices
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.precision import MATMUL_PRECISIONS
from jaxunsup._engine.tracing import zeros_like_result

# The elements of a block's largest temporary, and a block's maximum row count. A CPU's
# blocks fit its cache; an accelerator's are large enough to occupy all its cores.
_CPU_BLOCK_ELEMENTS, _ACCELERATOR_BLOCK_ELEMENTS = 2**19, 2**26
_MAX_CPU_BLOCK_ROWS, _MAX_ACCELERATOR_BLOCK_ROWS = 2**14, 2**22
# Minimum row counts, which amortize a block's fixed cost: the loop overhead, reading the
# other operand of a matmul, or adding up a d x d Gram matrix.
MIN_BLOCK_ROWS, MATMUL_BLOCK_ROWS, GRAM_BLOCK_ROWS = 64, 256, 2048
_BLOCK_ALIGNMENT = 16  # in rows; a multiple of every SIMD width for float32
# Padded rows are read in this many blocks, so less than one block of padding is read.
# Skipping the rest makes a mixture fit of 300 rows 1.6 times faster.
_PADDED_BLOCK_COUNT = 8


def get_block_budget() -> int:
    """Return the target number of elements in a block's largest temporary."""
    return _CPU_BLOCK_ELEMENTS if is_cpu() else _ACCELERATOR_BLOCK_ELEMENTS


def get_rows_per_block(width: int, min_rows: int = MIN_BLOCK_ROWS) -> int:
    """Return the rows per block, if the largest temporary has `width` elements per row."""
    max_rows = _MAX_CPU_BLOCK_ROWS if is_cpu() else _MAX_ACCELERATOR_BLOCK_ROWS
    return max(min_rows, min(get_block_budget() // width, max_rows))


def sum_rows[T](
    kernel: Callable[..., T], params: Any, rows: Dataset, *per_row: Any, size: int
) -> T:
    """Add up the kernel's statistics over blocks of `size` rows."""
    if isinstance(rows, Stream):
        assert not per_row, "A stream holds no per-row arrays."
        return sum_chunks(
            functools.partial(_sum_chunk, kernel=kernel, size=size), params, rows
        )
    return scan_rows(lambda *a: (kernel(*a), None), params, rows, *per_row, size=size)[0]


def average_rows[T](
    kernel: Callable[..., T], params: Any, rows: Dataset, *per_row: Any, size: int
) -> T:
    """As `sum_rows`, divided by the total weight."""
    sums, total = sum_rows(kernel, params, rows, *per_row, size=size), rows.sum_weights()
    return jax.tree.map(lambda leaf: leaf / total, sums)


def map_rows[T](
    kernel: Callable[..., T], params: Any, rows: Rows, *per_row: Any, size: int
) -> T:
    """Concatenate the kernel's per-row results over blocks of `size` rows."""
    return scan_rows(lambda *a: (None, kernel(*a)), params, rows, *per_row, size=size)[1]


def materialize_rows(rows: Dataset) -> Dataset:
    """Apply the rows' transform once, unless the copy would be larger than the data."""
    if rows.is_streamed or rows.sample.x.dtype.itemsize < rows.dtype.itemsize:
        return rows
    return rows.sample.with_values(_apply_transform(rows.sample))


@compiled
def _apply_transform(rows: Rows) -> Array:
    size = get_rows_per_block(rows.x.shape[1], MATMUL_BLOCK_ROWS)
    return map_rows(lambda _, block: block.x, None, rows, size=size)


def scan_rows[T, U](
    kernel: Callable[..., tuple[T, U]],
    params: Any,
    rows: Rows,
    *per_row: Any,
    size: int,
    where: Bool[Array, " n"] | None = None,
    otherwise: U | None = None,
) -> tuple[T, U]:
    """Run a kernel that returns `(statistics, per-row results)`.

    With `where`, only those rows are read, at a cost in proportion to their number;
    the others keep their results from `otherwise`. That form has no reverse derivative.
    """

    if where is not None and rows.row_count is not None:
        where &= jnp.arange(rows.n) < rows.row_count

    def scan_shard(replicated: Any, shard: Any) -> tuple[T, U]:
        *data, where, otherwise = shard
        call_kernel = functools.partial(_call_kernel, kernel, rows.precision, *replicated)
        if where is None and rows.row_count is not None:
            sums, results = _scan_padded(call_kernel, data, size, rows.row_count)
        elif where is None:
            sums, results = _scan_all(call_kernel, data, size)
        else:
            sums, results = _scan_selected(call_kernel, data, size, where, otherwise)
        return (lax.psum(sums, rows.axes) if rows.axes else sums), results

    return map_shards(
        scan_shard,
        rows.layout,
        (params, rows.transform),
        (rows.x, rows.weight, per_row, where, otherwise),
    )


def merge_rows(
    kernel: Callable[[Any, Block], Array],
    merge: Callable[[Array], Array],
    params: Any,
    rows: Dataset,
    *,
    size: int,
) -> Array:
    """Reduce with `merge` instead of a sum. It maps stacked rows to a fixed row count."""
    if isinstance(rows, Stream):
        return rows.fold(
            functools.partial(_merge_chunk, params, kernel=kernel, merge=merge, size=size),
            lambda *pair: merge(jnp.concatenate(pair)),
        )

    rows = rows.as_one_block()

    def merge_shard(replicated: Any, data: Any) -> tuple[Array, None]:
        params, transform = replicated
        blocks = _Blocks.from_row_count(len(data[0]), size)

        def summarize_block(start: Any) -> Array:
            return _call_kernel(
                kernel, "highest", params, transform, *blocks.read(data, start)
            )

        def merge_block(merged: Array, start: Array) -> tuple[Array, None]:
            return merge(jnp.concatenate([merged, summarize_block(start)])), None

        initial_carry = zeros_like_result(lambda: merge(summarize_block(0)))
        merged, _ = lax.scan(merge_block, initial_carry, blocks.get_starts())
        if rows.axes:
            merged = merge(lax.all_gather(merged, rows.axes, tiled=True))
        return merged, None

    return map_shards(
        merge_shard, rows.layout, (params, rows.transform), (rows.x, rows.weight, ())
    )[0]


@compiled
def _sum_chunk[T](params: Any, rows: Rows, *, kernel: Callable[..., T], size: int) -> T:
    return sum_rows(kernel, params, rows, size=size)


@compiled
def _merge_chunk(params: Any, rows: Rows, *, kernel: Any, merge: Any, size: int) -> Array:
    return merge_rows(kernel, merge, params, rows, size=size)


def _call_kernel[T](
    kernel: Callable[..., T],
    precision: str,
    params: Any,
    transform: AffineTransform | None,
    data: Any,
    is_active: Array,
) -> T:
    """Call `kernel` on a promoted block, with weight 0 where `is_active` is false."""
    stored, weight, per_row = data
    x, present = promote_rows(stored, transform), None
    if weight is None:
        weight, rows = is_active.astype(x.dtype), Rows(stored, transform=transform)
    else:
        present, weight = weight != 0, jnp.where(is_active & (weight != 0), weight, 0)
        rows = Rows(stored, weight, transform=transform)
        x, per_row = jax.tree.map(Block(x, weight, rows, present).mask_absent, (x, per_row))
    with jax.default_matmul_precision(MATMUL_PRECISIONS[precision].setting):
        return kernel(params, Block(x, weight, rows, present), *per_row)


class _Blocks(NamedTuple):
    """Equal blocks over `n` rows. The last overlaps the one before, to avoid padding."""

    n: int
    size: int

    @classmethod
    def from_row_count(cls, n: int, size: int) -> "_Blocks":
        balanced_size = -(-n // -(-n // size))
        return cls(n, min(n, balanced_size + -balanced_size % _BLOCK_ALIGNMENT))

    def get_starts(self) -> Int[Array, " blocks"]:
        # In reverse, so that the block in which a shared row is active writes it last.
        return jnp.arange(0, self.n, self.size, dtype=jnp.int32)[::-1]

    def read(self, data: Any, start: Any) -> tuple[Any, Bool[Array, " b"]]:
        first = jnp.minimum(start, self.n - self.size)
        block = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, self.size), data)
        return block, first + jnp.arange(self.size) >= start


def _scan_all[T, U](
    call_kernel: Callable[..., tuple[T, U]], data: Any, size: int
) -> tuple[T, U]:
    n = len(data[0])
    if n <= size:
        return call_kernel(data, jnp.ones(n, bool))
    blocks = _Blocks.from_row_count(n, size)

    # Recomputed in reverse mode, or every block's temporaries would be kept.
    @jax.jit
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_block(start: Array) -> tuple[T, U]:
        return call_kernel(*blocks.read(data, start))

    def accumulate_block(carry: Any, start: Array) -> tuple[Any, None]:
        sums, results = run_block(start)
        write_block = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=start, axis=0
        )
        totals = _add_compensated(carry[0], sums)
        return (totals, jax.tree.map(write_block, carry[1], results)), None

    sums, results = zeros_like_result(run_block, jnp.int32(0))
    for leaf in jax.tree.leaves(results):
        check_memory(
            n * math.prod(leaf.shape[1:]),
            leaf.dtype,
            f"A result of shape {(n, *leaf.shape[1:])}",
            "Pass the rows in batches. If you need only the labels, use predict.",
        )
    results = jax.tree.map(lambda a: jnp.zeros((n, *a.shape[1:]), a.dtype), results)
    ((sums, _), results), _ = lax.scan(
        accumulate_block, ((sums, sums), results), blocks.get_starts()
    )
    return sums, results


def _scan_padded[T, U](
    call_kernel: Callable[..., tuple[T, U]],
    data: Any,
    size: int,
    row_count: Int[ArrayLike, ""],
) -> tuple[T, U]:
    """Visit only the blocks that hold some of the first `row_count` rows."""
    n = len(data[0])
    size = min(1 << size.bit_length() - 1, n // _PADDED_BLOCK_COUNT if is_cpu() else n)
    if size == n:
        return call_kernel(data, jnp.arange(n) < row_count)

    @jax.jit
    def run_block(start: Array) -> tuple[T, U]:
        def read_block(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(
                array, start, size, allow_negative_indices=False
            )

        block = jax.tree.map(read_block, data)
        return call_kernel(block, start + jnp.arange(size) < row_count)

    def accumulate_block(carry: Any) -> Any:
        def write_block(array: Array, block: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                array, block, start, 0, allow_negative_indices=False
            )

        start, totals, results = carry
        sums, block_results = run_block(start)
        totals = jax.tree.map(jnp.add, totals, sums)
        return start + size, totals, jax.tree.map(write_block, results, block_results)

    sums, results = zeros_like_result(run_block, jnp.int32(0))
    results = jax.tree.map(lambda a: jnp.zeros((n, *a.shape[1:]), a.dtype), results)
    carry = jnp.int32(0), sums, results
    return lax.while_loop(lambda carry: carry[0] < row_count, accumulate_block, carry)[1:]


def _scan_selected[T, U](
    call_kernel: Callable[..., tuple[T, U]],
    data: Any,
    size: int,
    where: Bool[Array, " n"],
    otherwise: U,
) -> tuple[T, U]:
    n = len(where)
    if n <= size:  # One block needs no gather, which saves compiling it.

        def scan_single_block() -> tuple[T, U]:
            sums, results = call_kernel(data, where)
            select_rows = functools.partial(_where_rows, where)
            return sums, jax.tree.map(select_rows, results, otherwise)

        zero_sums = zeros_like_result(call_kernel, data, where)[0]
        return run_if_needed(where.any(), scan_single_block, (zero_sums, otherwise))

    @jax.jit
    def run_block(index: Int[Array, " b"]) -> tuple[T, U]:
        block = jax.tree.map(lambda a: a.at[index].get(mode="clip"), data)
        return call_kernel(block, index < n)

    def scan_blocks() -> tuple[T, U]:
        indices = find_true_indices(where, n + -n % size)

        def accumulate_block(block_index: Array, carry: Any) -> Any:
            index = lax.dynamic_slice_in_dim(indices, block_index * size, size)
            sums, results = run_block(index)
            results = jax.tree.map(
                lambda a, b: a.at[index].set(b, mode="drop"), carry[1], results
            )
            return _add_compensated(carry[0], sums), results

        (total, _), results = lax.fori_loop(
            0, trip_count, accumulate_block, ((sums, sums), otherwise)
        )
        return total, results

    # One trip count for a whole vmap, which would otherwise copy the carry each trip.
    trip_count = reduce_batch_max(-(-where.sum(dtype=jnp.int32) // size))
    sums, _ = zeros_like_result(run_block, jnp.zeros(size, jnp.int32))
    return lax.cond(trip_count > 0, scan_blocks, lambda: (sums, otherwise))


def _where_rows(mask: Bool[Array, " n"], a: Array, b: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(1, a.ndim)), a, b)


def _add_compensated[T](running: tuple[T, T], term: T) -> tuple[T, T]:
    """Add `term` by Kahan summation, whose error does not grow with the block count."""
    total, compensation = running
    term = jax.tree.map(jnp.add, term, compensation)
    new_total = jax.tree.map(jnp.add, total, term)
    compensation = jax.tree.map(
        lambda t, a, b: jnp.where(jnp.isfinite(b), t - (b - a), 0), term, total, new_total
    )
    # The compensation has no derivative; computing one would store every block's sums.
    return new_total, lax.stop_gradient(compensation)
