"""Lloyd's algorithm (1982), which repeats two steps until the centroids stop moving.

    labels[i]    = argmin_j |x[i] - centroids[j]|²                  (`_assignment.py`)
    centroids[j] = weighted mean of the x[i] with labels[i] = j   (`_sums.py`)

The sections are the iteration, the update step, the pass over the rows, an incremental
pass that skips most rows, and the iteration on a stream.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.reduction import (
    scan_rows,
)
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import take_rows, take_sharded
from jaxunsup._engine.data.stream import Stream, sum_chunks
from jaxunsup._engine.faults import Cause, Fault, create_fault_at
from jaxunsup._engine.linalg.layout import compute_squared_norms, set_entry
from jaxunsup._engine.solvers.loop import Report
from jaxunsup._engine.tracing import get_namespace, pytree_dataclass, static_field
from jaxunsup.kmeans._assignment import (
    Assignment,
    Codebook,
    assign_labels,
    estimate_fused,
    reassign_rows,
    resolve_ambiguous_block,
    resolve_ambiguous_labels,
)
from jaxunsup.kmeans._bounds import can_prune, has_overlapping_bounds, update_bounds
from jaxunsup.kmeans._distances import (
    compute_residual_squares,
)
from jaxunsup.kmeans._params import project_means
from jaxunsup.kmeans._sums import (
    ClusterSums,
    compute_cluster_means,
    compute_cluster_sums,
    sum_block,
)
from jaxunsup.kmeans._units import get_inactive_sentinel

# Incremental passes are used once n max(k, d) exceeds this. Their running sums make fits
# up to 2.5 times faster.
_MIN_INCREMENTAL_COST = 2**15
# Running sums are recomputed once they shrink by this factor, before cancellation shows.
# Integer weights, such as those from `shard`, add up exactly; fractional ones do not.
_INTEGER_WEIGHT_SHRINKAGE, _FRACTIONAL_WEIGHT_SHRINKAGE = np.float32(8), np.float32(1.5)
# The rounding error of a mean, in eps: per unit of radius, and of normalizing it.
_MEAN_ROUNDING, _NORMALIZATION_ROUNDING = 16, 8
_MIN_CHANGED_BLOCK_SIZE = 64  # Few rows change cluster, so their blocks are short.


class Clusters(NamedTuple):
    """The result of a run."""

    centroids: Float[Array, "k d"]
    labels: Any  # of shape (n,); None for a stream
    previous: Float[Array, "k d"]  # the centroids one iteration earlier
    sums: ClusterSums


class _Partition(NamedTuple):
    """The result of one pass over the rows."""

    centroids: Float[Array, "k d"]
    assignment: Assignment
    sums: ClusterSums
    peak: Float[Array, "2 k"]  # the largest mass and distortion since `sums` was recomputed


# The last partition, the centroids before it, and the centroids after it.
type _State = tuple[_Partition, Array, Array]


# The iteration


@pytree_dataclass
class LloydTolerance:
    """A run has converged when an iteration is within either limit."""

    shift: Float[ArrayLike, ""]  # of every centroid, in cluster radii
    gain: Float[ArrayLike, ""] | None = None  # of the update step, as a fraction of J


@pytree_dataclass
class Lloyd:
    """The solver for rows in memory."""

    data: Rows
    origin: Float[Array, " d"]  # of the `Codebook`
    max_shrinkage: Float[Array, ""] | None  # for incremental passes; None for full ones
    tol: LloydTolerance
    # If false, an empty cluster keeps its centroid, and there is less to compile.
    refill: bool = static_field(default=True)

    def initialize(self, centroids: Float[Array, "k d"]) -> _State:
        centroids = project_means(centroids, centroids, self.data)
        zeros = jnp.zeros_like(self.data.get_weights())
        sums = ClusterSums.zeros_like(centroids)
        unassigned = Assignment(zeros.astype(jnp.int32) - 1, zeros + jnp.inf, zeros)
        peak = jnp.stack([sums.mass, sums.mass]) + jnp.inf  # forces the first computation
        return _Partition(centroids, unassigned, sums, peak), centroids, centroids

    def advance(self, state: _State) -> tuple[_State, Report]:
        (last, _, centroids), rows = state, self.data

        partition = self._partition_rows(last, Codebook(centroids, self.origin))
        labels, sums = partition.assignment.labels, partition.sums

        if self.refill:
            means = update_centroids(centroids, sums, rows, labels, centroids)
        else:
            means = compute_cluster_means(centroids, sums)
        updated = project_means(means, centroids, rows)

        is_stable = ((labels == last.assignment.labels) | (rows.get_weights() == 0)).all()
        report = _create_report(centroids, updated, sums, rows, self.tol, is_stable)
        return (partition, last.centroids, updated), report

    def extract(self, state: _State) -> tuple[Clusters, Fault]:
        (centroids, assignment, sums, _), previous, updated = state
        clusters = Clusters(centroids, assignment.labels, previous, sums)
        return clusters, _find_empty_cluster_fault(centroids, updated, sums)

    def _partition_rows(self, last: _Partition, codebook: Codebook) -> _Partition:
        if self.max_shrinkage is not None:
            return _update_partition(last, codebook, self.data, self.max_shrinkage)
        labels, sums = assign_and_sum(codebook, self.data)
        assignment = last.assignment._replace(labels=labels)
        return _Partition(codebook.centroids, assignment, sums, last.peak)


def _create_report(
    centroids: Float[Array, "k d"],
    updated: Float[Array, "k d"],
    sums: ClusterSums,
    rows: Rows,
    tol: LloydTolerance,
    has_stable_labels: Bool[ArrayLike, ""],
) -> Report:
    """Report J, and whether the centroids moved within `tol`, or by rounding error."""
    shift, radius = jnp.abs(updated - centroids), sums.radius[:, None]
    # With fixed labels, the last digits of a mean may still fluctuate.
    magnitude = _NORMALIZATION_ROUNDING if rows.spherical else jnp.abs(centroids)
    relative_error = max(_MEAN_ROUNDING * rows.eps, rows.product_eps)
    rounding_error = relative_error * radius + rows.eps * magnitude
    is_within_tol = ~(jnp.linalg.norm(shift, axis=1, keepdims=True) > tol.shift * radius)
    converged = is_within_tol.all() | (has_stable_labels & (shift <= rounding_error).all())
    distortion = sums.distortion.sum()
    if tol.gain is not None:  # A refilled cluster's gain is unknown.
        gain = sums.mass @ compute_squared_norms(shift)
        is_refilled = _is_empty(centroids, sums) & (shift > 0).any(1)
        converged |= (gain <= tol.gain * distortion) & ~is_refilled.any()
    return Report(distortion, converged)


@compiled
def _find_empty_cluster_fault(centroids: Array, updated: Array, sums: ClusterSums) -> Fault:
    """Report too few distinct rows if the update step could not refill an empty cluster."""
    stays_empty = _is_empty(centroids, sums) & (updated == centroids).all(1)
    return create_fault_at(stays_empty, Cause.TOO_FEW_POINTS)


# The update step


def update_centroids(
    centroids: Float[Array, "k d"],
    sums: ClusterSums,
    rows: Rows,
    labels: Int[Array, " n"],
    anchors: Float[Array, "k d"],
) -> Float[Array, "k d"]:
    """Return each cluster's mean, from `sums` that were taken about `anchors`.

    First, the row that is farthest from its centroid moves to each empty cluster.
    """

    def refill_clusters() -> Array:
        squares = lax.stop_gradient(compute_residual_squares(centroids, rows, labels))
        state = lax.fori_loop(0, len(centroids), refill_if_empty, (anchors, sums, squares))
        return compute_cluster_means(*state[:2])

    def refill_if_empty(cluster: Array, state: Any) -> Any:
        can_refill = is_empty[cluster] & (state[2].max() > 0)
        return run_if_needed(can_refill, lambda: move_farthest_row(cluster, *state), state)

    def move_farthest_row(
        cluster: Array, anchors: Array, sums: ClusterSums, squares: Array
    ) -> tuple[Array, ClusterSums, Array]:
        index, (mass, offset, distortion) = jnp.argmax(squares)[None], sums
        row = take_rows(rows, index)[0]
        source, weight = (
            each[0] for each in take_sharded(rows, (labels, rows.get_weights()), index)
        )
        # Only a weight of 1 moves, as it would if a heavier row were repeated.
        weight = jnp.minimum(weight, rows.get_unit_weight())
        mass = set_entry(mass, source, mass[source] - weight)
        offset = set_entry(
            offset, source, offset[source] - weight * (row - anchors[source])
        )
        squares = jnp.where(squares == squares.max(), 0, squares)  # also its duplicates
        anchors = set_entry(anchors, cluster, row)
        return anchors, ClusterSums(mass, offset, distortion), squares

    is_empty = _is_empty(centroids, sums)
    means = compute_cluster_means(anchors, sums)
    return run_if_needed(is_empty.any(), refill_clusters, means)


def _is_empty(centroids: Float[Array, "k d"], sums: ClusterSums) -> Bool[Array, " k"]:
    """Return whether each cluster is active but has no rows."""
    return (sums.mass == 0) & (centroids[:, 0] != get_inactive_sentinel(centroids))


# The pass over the rows


def assign_and_sum(codebook: Codebook, rows: Rows) -> tuple[Int[Array, " n"], ClusterSums]:
    """Assign every row, and sum each cluster."""
    if rows.fused:
        return _assign_and_sum_fused(codebook, rows)
    labels = assign_labels(codebook.centroids, rows, codebook.origin)
    return labels, compute_cluster_sums(codebook.centroids, rows, labels)


def _assign_and_sum_fused(codebook: Codebook, rows: Rows) -> tuple[Array, ClusterSums]:
    def process_block(codebook: Codebook, block: Block, *estimate: Array) -> Any:
        labels = resolve_ambiguous_block(codebook, block, *estimate)
        return sum_block(codebook.centroids, block, labels), labels

    unambiguous_sums, (labels, threshold) = estimate_fused(codebook, rows, with_sums=True)
    if unambiguous_sums is None:
        labels = resolve_ambiguous_labels(codebook, rows, labels, threshold)
        return labels, compute_cluster_sums(codebook.centroids, rows, labels)
    ambiguous_sums, labels = scan_rows(
        process_block,
        codebook,
        rows,
        labels,
        threshold,
        size=codebook.get_ambiguous_block_size(rows),
        where=threshold >= 0,
        otherwise=labels,
    )
    return labels, jax.tree.map(jnp.add, ClusterSums(*unambiguous_sums), ambiguous_sums)


# The incremental pass


def uses_running_sums(rows: Rows, k: int) -> bool:
    """Return whether to use incremental passes. On a GPU they are seldom faster."""
    # Padded rows are about half full.
    min_cost = _MIN_INCREMENTAL_COST * (1 if rows.row_count is None else 2)
    return is_cpu() and not rows.fused and rows.n * max(k, rows.d) > min_cost


@compiled_if_large
def get_max_shrinkage(weight: Float[Array, " n"] | None) -> Float[Array, ""]:
    xp = get_namespace(weight)
    is_integer = weight is None or (weight == xp.round(weight)).all()
    return xp.where(is_integer, _INTEGER_WEIGHT_SHRINKAGE, _FRACTIONAL_WEIGHT_SHRINKAGE)


def _update_partition(
    last: _Partition, codebook: Codebook, rows: Rows, max_shrinkage: Float[Array, ""]
) -> _Partition:
    """Return the same labels and sums as `assign_and_sum`, by updating the `last` ones.

    Only rows whose distance bounds overlap are reassigned (`_bounds.py`), and only rows
    that change cluster are added to or subtracted from the running sums.
    """
    centroids, assignment, may_change = codebook.centroids, last.assignment, None
    if can_prune(rows, len(centroids)):
        shifts = centroids - last.centroids
        assignment = update_bounds(assignment, shifts, last.sums.radius, codebook, rows)
        may_change = has_overlapping_bounds(assignment, rows)
    assignment = reassign_rows(codebook, rows, assignment, may_change)
    change = _sum_changes(centroids, rows, last.assignment.labels, assignment.labels)

    def get_magnitudes(sums: ClusterSums) -> Array:
        return jnp.stack([sums.mass, sums.distortion])

    def recompute_sums() -> tuple[ClusterSums, Array]:
        sums = compute_cluster_sums(centroids, rows, assignment.labels)
        return sums, get_magnitudes(sums)

    recentered = last.sums.recenter(centroids - last.centroids)
    sums = jax.tree.map(jnp.add, recentered, change)
    peak = jnp.maximum(get_magnitudes(recentered), get_magnitudes(sums))
    peak = jnp.maximum(last.peak, peak)
    is_stale = (get_magnitudes(sums) * max_shrinkage < peak).any()
    sums, peak = run_if_needed(is_stale, recompute_sums, (sums, peak))
    return _Partition(centroids, assignment, sums, peak)


def _sum_changes(
    centroids: Float[Array, "k d"], rows: Rows, old: Int[Array, " n"], new: Int[Array, " n"]
) -> ClusterSums:
    """Return the change in the sums when the labels change from `old` to `new`."""

    def compute_change(centroids: Array, block: Block, old: Array, new: Array) -> Any:
        added, removed = (sum_block(centroids, block, labels) for labels in (new, old))
        return jax.tree.map(jnp.subtract, added, removed), None

    has_changed = (new != old) & (old >= 0) & (rows.get_weights() > 0)
    size = max(_MIN_CHANGED_BLOCK_SIZE, len(centroids))
    return scan_rows(
        compute_change, centroids, rows, old, new, size=size, where=has_changed
    )[0]


# The iteration on a stream

# The centroids, their sums, and the updated centroids.
type _StreamState = tuple[Array, ClusterSums, Array]


@pytree_dataclass
class StreamLloyd:
    """The solver for a stream. It runs from Python, and stores no labels."""

    data: Stream
    origin: Float[Array, " d"]
    tol: LloydTolerance

    def initialize(self, centroids: Float[Array, "k d"]) -> _StreamState:
        return centroids, ClusterSums.zeros_like(centroids), centroids

    def advance(self, state: _StreamState) -> tuple[_StreamState, Report]:
        (_, last_sums, centroids), stream = state, self.data
        codebook = Codebook(centroids, self.origin)
        sums = sum_chunks(_sum_chunk, codebook, stream)
        updated, has_empty = _update_without_refill(centroids, sums)
        if has_empty:
            find_farthest = functools.partial(_find_farthest_rows, codebook)
            farthest = stream.fold(find_farthest, _merge_farthest_rows)
            updated = _update_with_refill(
                centroids, sums, farthest, stream.get_unit_weight()
            )
        state = centroids, sums, updated
        return state, _create_stream_report(state, last_sums, stream.sample, self.tol)

    def extract(self, state: _StreamState) -> tuple[Clusters, Fault]:
        centroids, sums, updated = state
        fault = _find_empty_cluster_fault(centroids, updated, sums)
        return Clusters(centroids, None, centroids, sums), fault


@compiled
def _sum_chunk(codebook: Codebook, rows: Rows) -> ClusterSums:
    return assign_and_sum(codebook, rows)[1]


@compiled
def _update_without_refill(centroids: Array, sums: ClusterSums) -> tuple[Array, Array]:
    return compute_cluster_means(centroids, sums), _is_empty(centroids, sums).any()


@compiled
def _create_stream_report(
    state: _StreamState, last_sums: ClusterSums, sample: Rows, tol: LloydTolerance
) -> Report:
    centroids, sums, updated = state
    # With no labels to compare, a change of mass shows that rows changed cluster.
    is_stable = (jnp.abs(sums.mass - last_sums.mass) <= 4 * sample.eps * sums.mass).all()
    return _create_report(centroids, updated, sums, sample, tol, is_stable)


class _FarthestRows(NamedTuple):
    """The k rows that are farthest from their centroids, to refill empty clusters."""

    squares: Float[Array, " m"]
    x: Float[Array, "m d"]
    weight: Float[Array, " m"]
    labels: Int[Array, " m"]


@compiled
def _find_farthest_rows(codebook: Codebook, rows: Rows) -> _FarthestRows:
    labels = assign_labels(codebook.centroids, rows, codebook.origin)
    squares = compute_residual_squares(codebook.centroids, rows, labels)
    squares, index = lax.top_k(squares, min(rows.n, len(codebook.centroids)))
    x, weight = take_rows(rows, index), rows.get_weights()[index]
    return _FarthestRows(squares, x, weight, labels[index])


@compiled
def _merge_farthest_rows(a: _FarthestRows, b: _FarthestRows) -> _FarthestRows:
    merged = jax.tree.map(lambda *pair: jnp.concatenate(pair), a, b)
    _, index = lax.top_k(merged.squares, len(a.squares))
    return jax.tree.map(lambda leaf: leaf[index], merged)


@compiled
def _update_with_refill(
    centroids: Array, sums: ClusterSums, farthest: _FarthestRows, unit_weight: Array
) -> Array:
    rows = Rows(farthest.x, farthest.weight, weight_unit=1 / unit_weight)
    return update_centroids(centroids, sums, rows, farthest.labels, centroids)
