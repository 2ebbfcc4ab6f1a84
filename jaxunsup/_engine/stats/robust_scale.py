"""A scale for each column that is robust to outliers and to gaps between clusters."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, Fault, create_empty_fault, create_fault_if
from jaxunsup._engine.tracing import (
    fetch_to_host,
    get_namespace,
    sort_last_axis,
    stop_gradient,
)

_MAX_SAMPLE_SIZE = 256  # rows; enough for a median, and cheap to sort
_MAX_SORTED_SIZE = 2**18  # elements in total, so that very wide data gets fewer rows
_WINDOW_SIZE = 8  # distinct values; fewer could be close together by chance
_MIN_SAMPLE_SIZE = 4 * _WINDOW_SIZE  # rows; enough for several disjoint windows
# For a Gaussian sample, the gap count times the median gap, in standard deviations.
_GAUSSIAN_GAP_FACTOR = 2.5
_FREQUENT_SHARE = 0.2  # A value in this fraction of the rows counts as frequent.
_MIN_RESOLUTION = 1 / 16  # in median gaps; it covers ties too rare to appear in the sample


class RobustScale(NamedTuple):
    """Scales from the distinct values in an even sample of the rows; inf if too few."""

    deviation: Float[Array, " d"]  # of a Gaussian with the same median gap
    min_width: Float[Array, " d"]  # of an interval with `_WINDOW_SIZE` distinct values
    # The width of the interval that one value represents: the step of a discrete column,
    # more if one value is far more frequent than the others, and tiny without ties.
    resolution: Float[Array, " d"]
    step: Float[Array, " d"]  # the smallest gap if one value is frequent, and otherwise 0

    @classmethod
    def from_data(cls, data: Dataset) -> "RobustScale":
        return _compute_scale(*_draw_values(stop_gradient(data.sample)))


@compiled
def _draw_values(rows: Rows) -> tuple[Float[Array, "d m"], Float[Array, ""]]:
    """Return a sample of each column, and the maximum number of distinct rows in it."""
    # The size must not depend on `rows.n`, or padding would change the sample.
    size = min(_MAX_SAMPLE_SIZE, max(_MIN_SAMPLE_SIZE, _MAX_SORTED_SIZE // rows.d))
    return sample_evenly(rows, size).T, jnp.minimum(rows.count_rows(), size)


@compiled_if_large
def _compute_scale(values: Float[Array, "d m"], row_count: Array) -> RobustScale:
    xp, size = get_namespace(values), values.shape[1]
    values = sort_last_axis(values)
    gaps = xp.diff(values)
    is_distinct = gaps >= np.finfo(gaps.dtype).tiny
    count = is_distinct.sum(1, keepdims=True)
    sorted_gaps = sort_last_axis(xp.where(is_distinct, gaps, np.inf))
    median = xp.take_along_axis(sorted_gaps, xp.maximum(count - 1, 0) // 2, axis=1)
    distinct = sort_last_axis(xp.where(is_distinct, values[:, 1:], np.inf))
    widths = distinct[:, _WINDOW_SIZE - 1 :] - distinct[:, : 1 - _WINDOW_SIZE]
    # The index at which each run of equal values starts, and then `size`.
    run_starts = sort_last_axis(
        xp.where(is_distinct, np.arange(1, size, dtype=np.int32)[None], size)
    )
    longest_run = xp.diff(run_starts, prepend=np.int32(0), append=np.int32(size)).max(1)
    distinct_count = (count[:, 0] + 1).astype(gaps.dtype)
    run_ratio = longest_run.astype(gaps.dtype) * distinct_count / size
    # Up to twice the mean run length is usual at the mode of a discrete column.
    gap_count = xp.maximum(1 - distinct_count / row_count, run_ratio - 2)
    return RobustScale(
        (median * (xp.maximum(count, 1).astype(gaps.dtype) / _GAUSSIAN_GAP_FACTOR))[:, 0],
        xp.where(widths > 0, widths, np.inf).min(1),
        median[:, 0] * xp.maximum(gap_count, _MIN_RESOLUTION),
        xp.where(longest_run >= _FREQUENT_SHARE * size, sorted_gaps[:, 0], 0),
    )


def find_dominant_outlier(
    rows: Dataset,
    mean: Float[Array, " d"],
    deviation: Float[Array, " d"],
    is_suspected: Bool[Array, ""],
    ratio: float,
) -> Fault:
    """Report the furthest row in the widest column, if outliers inflate it by `ratio`."""

    def locate_outlier() -> Fault:
        column = get_namespace().argmax(deviation).astype(np.int32)
        robust_scale = fetch_to_host(
            RobustScale.from_data(_take_column(rows.sample, column))
        )
        dominates = deviation[column] > ratio * robust_scale.deviation[0]
        row = run_if_needed(dominates, lambda: find_furthest_row(column), 0 * column)
        return create_fault_if(dominates, Cause.DOMINANT_OUTLIER, row, column)

    def find_furthest_row(column: Array) -> Array:
        candidates = (
            (*fetch_to_host(_find_max_distance(chunk, mean, column)), start_index)
            for start_index, chunk in rows.iterate_chunks()
        )
        _, index, start_index = max(candidates, key=lambda each: each[0])
        return index + start_index

    mean, deviation = fetch_to_host(stop_gradient((mean, deviation)))
    return run_if_needed(is_suspected, locate_outlier, create_empty_fault())


@compiled
def _take_column(rows: Rows, column: Array) -> Rows:
    values = lax.dynamic_slice_in_dim(rows.x, column, 1, axis=1)
    return lax.stop_gradient(rows.with_values(values))


@compiled
def _find_max_distance(rows: Rows, mean: Array, column: Array) -> tuple[Array, Array]:
    """Return the largest distance from the mean in one column, and the row's index."""
    rows = _take_column(rows, column)
    distance = jnp.where(rows.get_weights() > 0, jnp.abs(rows.x[:, 0] - mean[column]), 0)
    return distance.max(), jnp.argmax(distance).astype(jnp.int32)
