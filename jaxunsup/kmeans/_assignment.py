"""The assignment step: the nearest centroid of each row.

Labels come from a fast estimate of the distances. A label is ambiguous if rounding error
in that estimate could have changed it, and is then recomputed by an accurate comparison.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import reduce_batch_max
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows, scan_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.linalg.layout import MAX_UNROLLED_COLUMNS
from jaxunsup.kmeans._distances import (
    bound_distance_error,
    compute_error_bounds,
    estimate_squared_distances,
    find_central_point,
    find_two_nearest,
    is_nearer,
)

# XLA would split a larger block of narrow rows between threads, which is slower.
_NARROW_BLOCK_SIZE = 512
_ORIGIN_SAMPLE_SIZE = 32  # The origin only has to lie among the rows.
# Up to this many rows or multiply-adds, ambiguous rows are not gathered from the others.
_MAX_UNGATHERED_ROWS, _MAX_UNGATHERED_COST = 256, 2**15
# Ambiguous rows are rare, so their blocks are smaller by this factor.
_CPU_AMBIGUOUS_DIVISOR, _ACCELERATOR_AMBIGUOUS_DIVISOR = 128, 16
# Smaller blocks would be mostly loop overhead. From `_MANY_CENTROIDS`, they are 4 times
# as long, since each block also reads all the centroids.
_MIN_AMBIGUOUS_BLOCK_SIZE, _MANY_CENTROIDS = 16, 512
_SELECTED_BLOCK_COUNT = 8  # Few rows are selected, so most of these blocks are skipped.
_MIN_BLOCK_WIDTH = 64  # A row's temporaries count as at least this many numbers.


class Codebook(NamedTuple):
    """The centroids, and the origin about which distances to them are estimated."""

    centroids: Float[Array, "k d"]
    origin: Float[Array, " d"]  # The nearer it is to the rows, the fewer are ambiguous.

    @property
    def block_size(self) -> int:
        k, d = self.centroids.shape
        if is_cpu() and d <= MAX_UNROLLED_COLUMNS:
            return _NARROW_BLOCK_SIZE
        return get_rows_per_block(max(k // 2, d // 2, _MIN_BLOCK_WIDTH))

    def get_ambiguous_block_size(self, rows: Rows) -> int:
        cost = rows.x.size * len(self.centroids)
        if rows.n <= _MAX_UNGATHERED_ROWS or cost <= _MAX_UNGATHERED_COST:
            return rows.n
        divisor = _CPU_AMBIGUOUS_DIVISOR if is_cpu() else _ACCELERATOR_AMBIGUOUS_DIVISOR
        factor = 4 if len(self.centroids) >= _MANY_CENTROIDS else 1
        size = min(rows.n, self.block_size) // divisor
        return max(factor * _MIN_AMBIGUOUS_BLOCK_SIZE, size)


class Assignment(NamedTuple):
    labels: Int[Array, " b"]  # -1 for a row that holds NaN or inf
    upper: Float[Array, " b"]  # a bound on the distance to the assigned centroid
    lower: Float[Array, " b"]  # a bound on the distance to every other centroid


def assign_labels(
    centroids: Float[Array, "k d"], rows: Rows, origin: Float[Array, " d"] | None = None
) -> Int[Array, " n"]:
    """Return the index of each row's nearest centroid, or -1 if it holds NaN or inf."""
    origin = find_central_point(centroids) if origin is None else origin
    codebook, rows = lax.stop_gradient((Codebook(centroids, origin), rows))
    if rows.fused:
        _, estimate = estimate_fused(codebook, rows, with_sums=False)
        return resolve_ambiguous_labels(codebook, rows, *estimate)
    estimate, threshold = map_rows(
        _estimate_block, codebook, rows, size=codebook.block_size
    )
    return resolve_ambiguous_labels(codebook, rows, estimate.labels, threshold)


def reassign_rows(
    codebook: Codebook, rows: Rows, old: Assignment, where: Bool[Array, " n"] | None
) -> Assignment:
    """Assign the rows that `where` selects, or else all, and bound their distances."""
    size = codebook.block_size
    _, (estimate, threshold) = scan_rows(
        lambda *args: (None, _estimate_block(*args)),
        codebook,
        rows,
        size=size if where is None else min(size, rows.n // _SELECTED_BLOCK_COUNT),
        where=where,
        otherwise=(old, jnp.full_like(old.upper, -1)),
    )
    labels = resolve_ambiguous_labels(codebook, rows, estimate.labels, threshold)
    return estimate._replace(labels=labels)


@compiled
def choose_origin(rows: Rows) -> Float[Array, " d"]:
    """Return an origin that restarts can share, so that one matmul serves them all."""
    return find_central_point(sample_evenly(rows, _ORIGIN_SAMPLE_SIZE))


def _estimate_block(
    codebook: Codebook, block: Block
) -> tuple[Assignment, Float[Array, " b"]]:
    """Return the estimated assignment, and each row's `ErrorBounds.threshold`."""
    centroids, origin = codebook
    labels, first, second = find_two_nearest(block.x, centroids, origin)
    error = bound_distance_error(block.x, origin)
    upper, lower, threshold = compute_error_bounds(first, second, error, len(centroids))
    threshold = jnp.where(block.weight != 0, threshold, -1)
    upper, lower = jnp.sqrt(upper), jnp.sqrt(jnp.where(threshold < 0, lower, 0))
    return Assignment(labels, upper, lower), threshold


def estimate_fused(codebook: Codebook, rows: Rows, with_sums: bool) -> Any:
    """Call `_hopper.estimate_labels`. Pallas is imported only when it is used."""
    from jaxunsup.kmeans import _hopper

    return _hopper.estimate_labels(*codebook, rows, with_sums)


def resolve_ambiguous_labels(
    codebook: Codebook, rows: Rows, labels: Int[Array, " n"], threshold: Float[Array, " n"]
) -> Int[Array, " n"]:
    """Recompute the labels of the rows whose `threshold` is not negative."""
    return scan_rows(
        lambda *args: (None, resolve_ambiguous_block(*args)),
        codebook,
        rows,
        labels,
        threshold,
        size=codebook.get_ambiguous_block_size(rows),
        where=threshold >= 0,
        otherwise=labels,
    )[1]


def resolve_ambiguous_block(
    codebook: Codebook,
    block: Block,
    labels: Int[Array, " b"],
    threshold: Float[Array, " b"],
) -> Int[Array, " b"]:
    """Compare each centroid within `threshold`, in turn, with the nearest one so far."""
    x, (centroids, origin) = block.x, codebook
    k, is_finite = len(centroids), jnp.isfinite(x).all(1)
    index = jnp.arange(k, dtype=jnp.int32)[None]
    is_candidate = ~(estimate_squared_distances(x, centroids, origin) > threshold[:, None])
    # At reduced matmul precision, the estimated label itself may exceed the threshold.
    is_candidate = (is_candidate | (index == labels[:, None])) & is_finite[:, None]

    def compare_candidates(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        best, previous = state
        candidate = jnp.where(is_candidate & (index > previous[:, None]), index, k).min(1)
        pair = (centroids.at[each].get(mode="clip") for each in (candidate, best))
        is_better = (candidate < k) & ((best < 0) | is_nearer(x, *pair))
        return jnp.where(is_better, candidate, best), candidate

    no_label = jnp.full(len(x), -1, jnp.int32)
    candidate_count = reduce_batch_max(is_candidate.sum(1, dtype=jnp.int32).max())
    return lax.fori_loop(0, candidate_count, compare_candidates, (no_label, no_label))[0]
