"""Detection of a few outliers that dominate the fit, such as a corrupt segment.

Heavy tails alone are not a fault, because independent sources are extreme in different
rows. Corrupt rows are extreme in several sources at once, which no rotation can undo. Image
patches have such rows too, but their magnitudes range continuously down to ordinary ones.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.reduction import MATMUL_BLOCK_ROWS, get_rows_per_block, scan_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, Fault, create_empty_fault, create_fault_if
from jaxunsup._engine.linalg.layout import get_diagonal
from jaxunsup._engine.tracing import fetch_to_host, get_namespace

# In the units of a fitted source, whose typical magnitude is 1.5. The tail of a source is
# the amount by which its magnitude exceeds `_TAIL_THRESHOLD`.
_BORDERLINE_THRESHOLD, _TAIL_THRESHOLD, _OUTLIER_THRESHOLD = 6, 8, 12
_MAX_ORDINARY_VARIANCE = 4  # A fitted Laplace source has 3.6, and outliers increase it.
_MIN_TAIL_COSINE = 0.25  # The tails of independent Cauchy sources reach 0.2 by chance.
# The overlap of two sources is the mean product of their tails, divided by the product of
# their standard deviations. Speech, ECG and EEG reach 0.01, and image patches 0.25.
_WEAK_OVERLAP, _STRONG_OVERLAP = 0.08, 0.4
_WEAK_OVERLAP_VOTES = 4  # against one for each other source, so a fifth of them suffices


class _TailStatistics(NamedTuple):
    products: Float[Array, "k k"]  # the weighted sums of the products of tails
    masses: Float[Array, " 2"]  # the weight of outliers, without and with borderline rows
    row_range: Int[Array, " 2"]  # the indices of the first and last outlier, if any


def find_outlying_rows(
    unmixing: Float[Array, "k k"], whitened: Dataset, has_fitted_scale: Bool[Array, ""]
) -> Fault:
    """Return a fault with the range of the rows that dominate several sources, if any do.

    A fault is a strong overlap in any source. It is also a weak overlap in a fifth of the
    sources, if the outliers have more weight than the borderline rows. The thresholds
    assume that the sources have their fitted scale, which `has_fitted_scale` indicates.
    """
    xp = get_namespace()
    variances = xp.square(fetch_to_host(unmixing)).sum(1)

    def inspect_tails() -> Fault:
        chunks = (
            fetch_to_host(_compute_tails(unmixing, rows, np.int32(start_index)))
            for start_index, rows in whitened.iterate_chunks()
        )
        products, masses, row_range = functools.reduce(_merge_tails, chunks)
        products = products / fetch_to_host(whitened.sum_weights())
        squares = get_diagonal(products)
        is_coincident = products > _MIN_TAIL_COSINE * xp.sqrt(xp.outer(squares, squares))
        overlaps = xp.where(
            is_coincident & ~np.eye(len(squares), dtype=bool),
            products / xp.sqrt(xp.outer(variances, variances)),
            0,
        ).max(1)
        is_weak = (overlaps > _WEAK_OVERLAP) & (2 * masses[0] > masses[1])
        votes = xp.where(is_weak, _WEAK_OVERLAP_VOTES, xp.where(variances > 0, -1, 0))
        is_dominated = xp.where(overlaps > _STRONG_OVERLAP, len(votes), votes).sum() >= 0
        return create_fault_if(
            is_dominated & (masses[0] > 0), Cause.OUTLYING_ROWS, *row_range
        )

    may_have_outliers = has_fitted_scale & (variances.max() > _MAX_ORDINARY_VARIANCE)
    return run_if_needed(may_have_outliers, inspect_tails, create_empty_fault())


@compiled
def _compute_tails(
    unmixing: Array, rows: Rows, start_index: Int[ArrayLike, ""]
) -> _TailStatistics:
    """A row exceeds a threshold if at least max(2, floor(√k)) of its sources do."""

    def compute_block(unmixing: Array, block: Block) -> tuple[tuple[Array, Array], Array]:
        magnitudes = jnp.abs(unmixing @ block.x.T)
        tails, dtype = jnp.maximum(magnitudes - _TAIL_THRESHOLD, 0), magnitudes.dtype
        # Inactive sources are 0, so the last count is the number of active sources, k.
        thresholds = np.array([_OUTLIER_THRESHOLD, _BORDERLINE_THRESHOLD, 0], dtype)
        counts = (magnitudes[None] > thresholds[:, None, None]).sum(1, dtype=np.int32)
        is_extreme = (counts[:2] > 1) & (jnp.square(counts[:2] + 1) > counts[2:])
        products = (tails * block.weight[None]) @ tails.T
        masses = is_extreme.astype(dtype) @ block.weight
        return (products, masses), is_extreme[0] & (block.weight > 0)

    block_size = get_rows_per_block(2 * rows.d, MATMUL_BLOCK_ROWS)
    sums, is_outlier = scan_rows(compute_block, unmixing, rows, size=block_size)
    indices = jnp.arange(rows.n, dtype=jnp.int32)
    # One `argmax` finds both ends of the range, in one kernel.
    scores = jnp.where(is_outlier[None], jnp.stack([rows.n - indices, indices + 1]), 0)
    return _TailStatistics(*sums, jnp.argmax(scores, 1).astype(jnp.int32) + start_index)


def _merge_tails(a: _TailStatistics, b: _TailStatistics) -> _TailStatistics:
    """Merge the statistics of consecutive chunks of a stream, on the host."""
    first_row = (a if a.masses[0] > 0 else b).row_range[0]
    last_row = (b if b.masses[0] > 0 else a).row_range[1]
    row_range: Any = np.array([first_row, last_row])
    return _TailStatistics(a.products + b.products, a.masses + b.masses, row_range)
