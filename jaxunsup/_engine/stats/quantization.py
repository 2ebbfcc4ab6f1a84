"""Detecting principal axes that hold only quantization error, as from saving few digits.

Such an axis hides a loss of rank, and whitening would amplify it to unit variance.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.rows import ColumnStatistics, Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.stats.axes import Spectrum, Standardization, zero_axes
from jaxunsup._engine.tracing import (
    fetch_to_host,
    get_namespace,
    sort_last_axis,
    stop_gradient,
)

_SAMPLE_SIZE = 2048  # enough rows for many to fall on adjacent points of a fine grid
_FORMAT_SAMPLE_SIZE = 128  # fewer rows, since each is tested against every format
_MAX_HOST_SORT_SIZE = 2**24  # NumPy sorts faster than XLA, so it takes any usual sample.
_BINARY_DIGITS = 8, 11, 24  # of bfloat16, float16 and float32
_MAX_GRID_ERROR = 0.25  # in steps; half of all values that are not on a grid exceed it
# A column with fewer distinct values, or fewer steps per standard deviation, is treated as
# exact counts.
_MIN_DISTINCT_VALUES, _MIN_STEPS_PER_DEVIATION = 64, 12
# A column is on a grid if this many gaps are within this ratio of the smallest gap.
_MIN_UNIT_GAPS, _MAX_UNIT_GAP_RATIO = 8, 1.25
_UNIFORM_DIVISOR = 12  # Rounding to a grid adds a variance of step² over this.
_VARIANCE_MARGIN = 1.5  # over that variance, for sampling error
_MIN_SPECTRAL_GAP = 3  # the ratio of the last kept standard deviation to the next
# The thresholds that identify rounding error in integer data. See `_may_be_exact`.
_MIN_INTEGER_GAP, _MIN_UNIFORMITY = 100, 0.995


class _QuantizationErrors(NamedTuple):
    """For each axis, power sums of the standard deviations that quantized columns add."""

    variance: Float[Array, " k"]
    cubes: Float[Array, " k"]
    fourth_powers: Float[Array, " k"]
    non_integer_variance: Float[Array, " k"]  # from the columns that are not integers


def truncate_quantized_axes(
    spectrum: Spectrum,
    data: Dataset,
    columns: ColumnStatistics,
    standardization: Standardization,
    is_enabled: Bool[ArrayLike, ""] = True,
) -> Spectrum:
    """Zero the last axes if they are rounding error, and clearly apart from the others."""
    xp = get_namespace()
    deviations, axes, deviation, scale = fetch_to_host(
        (spectrum.deviations, spectrum.axes, columns.deviation, standardization.scale)
    )

    def is_within_error(variances: Array) -> Array:
        return (xp.square(deviations) < _VARIANCE_MARGIN * variances) | (deviations == 0)

    def find_threshold() -> Array:
        values = _draw_values(stop_gradient(data.sample))
        steps, is_integer = fetch_to_host(_estimate_steps(values, deviation))
        errors = _sum_errors(axes, steps / scale, is_integer)
        last_kept = xp.where(is_within_error(errors.variance), np.inf, deviations).min()
        is_exact = _may_be_exact(
            deviations, last_kept, errors, len(deviations) == len(axes)
        )
        first_truncated = xp.where(
            (deviations < last_kept) & ~is_exact, deviations, 0
        ).max()
        return xp.where(_MIN_SPECTRAL_GAP * first_truncated < last_kept, first_truncated, 0)

    max_steps = deviation / scale / _MIN_STEPS_PER_DEVIATION
    max_variances = xp.square(axes * max_steps[:, None]).sum(0) / _UNIFORM_DIVISOR
    is_suspected = is_within_error(max_variances) & (deviations > 0)
    no_threshold = xp.zeros((), deviations.dtype)
    threshold = run_if_needed(is_suspected.any() & is_enabled, find_threshold, no_threshold)
    return zero_axes(deviations <= threshold, spectrum)


def _sum_errors(
    axes: Float[Array, "d k"], steps: Float[Array, " d"], is_integer: Bool[Array, " d"]
) -> _QuantizationErrors:
    xp = get_namespace()
    magnitudes = abs(axes * steps[:, None])[None] / _UNIFORM_DIVISOR**0.5
    powers = np.array([2, 3, 4, 2], magnitudes.dtype)[:, None, None]
    is_counted = (np.arange(4) < 3)[:, None] | ~is_integer[None]
    return _QuantizationErrors(
        *xp.where(is_counted[:, :, None], magnitudes**powers, 0).sum(1)
    )


def _may_be_exact(
    deviations: Float[Array, " k"],
    last_kept: Float[Array, ""],
    errors: _QuantizationErrors,
    is_complete: bool,
) -> Bool[Array, " k"]:
    """Return whether each axis is the last of integer data, and may be a real source.

    Exact counts times a nearly singular integer matrix give one such axis. It is treated as
    rounding error only if it has that error's variance, and either is far below the axis
    before it or weights its columns equally, as a total or an average reference does.
    """
    xp = get_namespace()
    next_deviations = xp.concatenate([deviations[1:], deviations[-1:] * (not is_complete)])
    # The Cauchy-Schwarz inequality is tight only if all nonzero terms are equal.
    is_uniform = errors.cubes / errors.variance > (
        _MIN_UNIFORMITY * errors.fourth_powers / errors.cubes
    )
    is_rounded = (_VARIANCE_MARGIN * xp.square(deviations) > errors.variance) & (
        is_uniform | (last_kept > _MIN_INTEGER_GAP * deviations)
    )
    return (next_deviations == 0) & (errors.non_integer_variance == 0) & ~is_rounded


@compiled
def _draw_values(rows: Rows) -> Float[Array, "d m"]:
    return sample_evenly(rows, _SAMPLE_SIZE).T


@functools.partial(compiled_if_large, max_host_size=_MAX_HOST_SORT_SIZE)
def _estimate_steps(
    values: Float[Array, "d m"], deviation: Float[Array, " d"]
) -> tuple[Float[Array, " d"], Bool[Array, " d"]]:
    """Return each column's root mean square step, or 0, and whether it holds integers."""
    xp = get_namespace(values)
    gaps = xp.diff(sort_last_axis(values))
    gaps = xp.where(gaps > 0, gaps, np.inf)
    min_gap = gaps.min(1)
    limits = xp.stack([_MAX_UNIT_GAP_RATIO * min_gap, xp.full_like(min_gap, np.inf)], 1)
    counts = (gaps[:, None] < limits[:, :, None]).sum(2, dtype=gaps.dtype)
    is_on_grid = counts[:, 0] >= _MIN_UNIT_GAPS
    steps = xp.maximum(
        xp.where(is_on_grid, min_gap, 0),
        _estimate_floating_steps(values[:, :_FORMAT_SAMPLE_SIZE], deviation) * deviation,
    )
    is_measurement = (counts[:, 1] >= _MIN_DISTINCT_VALUES) & (
        _MIN_STEPS_PER_DEVIATION * steps <= deviation
    )
    return xp.where(is_measurement, steps, 0), min_gap == xp.round(min_gap)


def _estimate_floating_steps(
    values: Float[Array, "d m"], deviation: Float[Array, " d"]
) -> Float[Array, " d"]:
    """Return the step, over `deviation`, of the shortest format that holds all `values`."""
    xp, dtype = get_namespace(values), values.dtype
    info = np.finfo(dtype)
    formats = [(10, digits) for digits in range(2, info.precision + 1)]
    formats += [(2, digits) for digits in _BINARY_DIGITS if digits < info.nmant]
    base, digits = np.array(formats, dtype).T[:, :, None, None]
    magnitudes = abs(values)[None]
    steps = base ** (xp.floor(xp.log(magnitudes) / np.log(base)) + 1 - digits)
    # A value of 0 gives NaN, and so counts as exact.
    is_inexact = abs(magnitudes / steps - xp.round(magnitudes / steps)) > _MAX_GRID_ERROR
    squares = xp.where(is_inexact, -np.inf, xp.square(steps / deviation[None, :, None]))
    return xp.sqrt(xp.maximum(squares.mean(2).max(0), 0))
