"""The first stage of every fit: the moments of the columns."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.compilation import compiled, compiled_if_large
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.reduction import (
    GRAM_BLOCK_ROWS,
    MIN_BLOCK_ROWS,
    average_rows,
    get_rows_per_block,
    map_rows,
    sum_rows,
)
from jaxunsup._engine.data.rows import AffineTransform, Block, ColumnStatistics, Rows
from jaxunsup._engine.data.sampling import sample_evenly, take_rows
from jaxunsup._engine.data.stream import Dataset, Stream
from jaxunsup._engine.faults import Cause, create_fault_at, select_most_severe
from jaxunsup._engine.linalg.dense import (
    add_exactly,
    get_rounding_bound,
    round_to_power_of_two,
    safe_divide,
    safe_norm,
    safe_sqrt,
)
from jaxunsup._engine.linalg.layout import get_diagonal
from jaxunsup._engine.linalg.products import sum_weighted_moments, sum_weighted_rows
from jaxunsup._engine.stats.validity import find_input_fault, find_integer_fault
from jaxunsup._engine.tracing import get_namespace, select, stop_gradient

# E[z²] - E[z]² loses under two digits if E[z²] exceeds E[z]² by this factor.
_MIN_MOMENT_RATIO = 1.02
_PIVOT_ROWS = 256  # Their mean is within about 0.06 standard deviations of the mean.
# Above this size the pivot comes from a sample, which saves a pass. Together with the
# split in `sum_outer_products`, that makes a tall PCA about 1.7 times as fast.
_MAX_TWO_PASS_SIZE = 2**16


class _Moments(NamedTuple):
    """The first and second moments of `(x - pivot) / unit`."""

    pivot: Float[Array, " d"]
    unit: Float[Array, " d"]
    first: Float[Array, " d"]
    second: Float[Array, " d"] | Float[Array, "d d"]

    @property
    def squares(self) -> Float[Array, " d"]:
        return self.second if self.second.ndim == 1 else get_diagonal(self.second)

    def is_accurate(self) -> Bool[Array, ""]:
        """Return whether `squares` is free of overflow, underflow and cancellation."""
        xp = get_namespace(self.first)
        min_square = xp.maximum(
            _MIN_MOMENT_RATIO * xp.square(self.first),
            float(np.finfo(self.unit.dtype).tiny) ** 0.5,
        )
        in_range = xp.isfinite(self.squares) & (self.squares >= min_square)
        return (in_range | ((self.first == 0) & (self.squares == 0))).all()


def compute_column_statistics(rows: Dataset, correlate: bool = False) -> ColumnStatistics:
    """Return the statistics of the columns, and their correlations if `correlate`.

    Moments are taken about a pivot near the mean. For large data, the pivot comes from a
    sample, and an extra pass computes it only if the moments turn out to be inaccurate.
    """
    if rows.statistics is not None:
        return rows.statistics
    rows = rows.sample if correlate else rows.sample.at_full_precision()
    is_large = (
        rows.row_count is None
        and rows.n > 4 * _PIVOT_ROWS
        and rows.x.size > _MAX_TWO_PASS_SIZE
    )
    compute_moments = functools.partial(_compute_moments, rows, correlate=correlate)
    moments = compute_moments(from_sample=is_large)
    if is_large:
        is_inaccurate = ~_is_accurate(moments)
        moments = run_if_needed(
            is_inaccurate, lambda: compute_moments(from_sample=False), moments
        )
    columns = _convert_moments(moments)
    faults = (
        find_input_fault(rows, columns.mean),
        find_integer_fault(rows, columns.mean, columns.deviation),
    )
    return columns._replace(fault=select_most_severe(columns.fault, *faults))


@compiled
def _compute_moments(rows: Rows, *, correlate: bool, from_sample: bool) -> _Moments:
    def compute_sums(
        standardization: tuple[Array, Array], block: Block
    ) -> tuple[Array, Any]:
        z = standardize_block(standardization, block)
        if correlate:
            return sum_weighted_moments(z, block.weight)
        if block.present is None:
            first = sum_weighted_rows(block.weight, z)
            return first, sum_weighted_rows(block.weight, z * z)
        # Multiply by the weight first: the square of a row with a tiny weight may overflow.
        weighted = z * block.weight[:, None]
        return weighted.sum(0), (weighted * z).sum(0)

    sample = (
        Rows(sample_evenly(lax.stop_gradient(rows), _PIVOT_ROWS)) if from_sample else rows
    )
    standardization = _estimate_pivot_and_unit(sample)
    size = get_rows_per_block(rows.d, GRAM_BLOCK_ROWS if correlate else MIN_BLOCK_ROWS)
    first, second = average_rows(compute_sums, standardization, rows, size=size)
    return _Moments(*standardization, first, second)


_is_accurate = compiled_if_large(_Moments.is_accurate)


@compiled_if_large
def _convert_moments(moments: _Moments) -> ColumnStatistics:
    pivot, unit, shift, second = moments
    xp = get_namespace(pivot)
    mean, mean_error = add_exactly(pivot, shift * unit)
    std = safe_sqrt(moments.squares - xp.square(shift))
    # Variation below the floating-point spacing of the column's values is rounding error.
    varies = ~(std * unit < np.finfo(unit.dtype).tiny)
    is_constant = ~varies | (std * unit <= get_rounding_bound(mean))
    correlation = None
    if second.ndim == 2:
        inverse = xp.where(is_constant, 0, 1 / xp.where(is_constant, 1, std))
        correlation = (second - xp.outer(shift, shift)) * xp.outer(inverse, inverse)
    deviation = xp.where(is_constant, 0, std * unit)
    scale = xp.where(is_constant, xp.where(varies, abs(stop_gradient(mean)), 1), deviation)
    fault = create_fault_at(~xp.isfinite(deviation), Cause.OUT_OF_RANGE)
    return ColumnStatistics(mean, mean_error, deviation, scale, fault, correlation)


def merge_column_statistics(
    a: ColumnStatistics, a_mass: Array, b: ColumnStatistics, b_mass: Array
) -> tuple[ColumnStatistics, Float[Array, " d"]]:
    """Return the statistics of `a` and `b` combined (Chan, Golub and LeVeque, 1979).

    Also return the signed standard deviation that the difference of their means adds.
    """
    if a.correlation is None or b.correlation is None:
        a, b = a._replace(correlation=None), b._replace(correlation=None)
    # Update the mean with the larger mass: the change is small, so it can't cancel.
    (a, a_mass), (b, b_mass) = select(
        a_mass >= b_mass, ((a, a_mass), (b, b_mass)), ((b, b_mass), (a, a_mass))
    )
    a_fraction, b_fraction = (
        safe_divide(mass, a_mass + b_mass) for mass in (a_mass, b_mass)
    )
    half_gap = (b.mean / 2 - a.mean / 2) + (b.mean_error - a.mean_error) / 2
    mean, mean_error = add_exactly(a.mean, a.mean_error + 2 * b_fraction * half_gap)
    between = 2 * safe_sqrt(a_fraction * b_fraction) * half_gap
    parts = (
        safe_sqrt(a_fraction) * a.deviation,
        safe_sqrt(b_fraction) * b.deviation,
        between,
    )
    std = safe_norm(jnp.stack(parts), 0)
    is_constant = std <= get_rounding_bound(mean)
    deviation, correlation = jnp.where(is_constant, 0, std), None
    if a.correlation is not None and b.correlation is not None:
        ratios = (safe_divide(part, deviation) for part in parts)
        a_factor, b_factor, gap_factor = (jnp.outer(ratio, ratio) for ratio in ratios)
        correlation = a_factor * a.correlation + b_factor * b.correlation + gap_factor
    scale = jnp.where(is_constant, jnp.where(std > 0, jnp.abs(mean), a.scale), deviation)
    fault = select_most_severe(
        create_fault_at(~jnp.isfinite(deviation), Cause.OUT_OF_RANGE), a.fault, b.fault
    )
    return ColumnStatistics(mean, mean_error, deviation, scale, fault, correlation), between


def standardize_block(
    standardization: tuple[Float[Array, " d"], Float[Array, " d"]], block: Block
) -> Float[Array, "b d"]:
    """Return `(block.x - mean) / scale`. Absent rows stay 0."""
    mean, scale = standardization
    return block.mask_absent(block.x - mean[None]) * (1 / scale)[None]


def center_and_scale[S: (Rows, Stream, Dataset)](
    rows: S, columns: ColumnStatistics, scale: Float[Array, " d"]
) -> S:
    """Return `rows` minus their mean, divided by `scale`.

    `columns.mean_error` is subtracted too, or it would appear as an extra principal axis.
    """
    return rows.with_transform(
        AffineTransform(1 / scale, columns.mean, columns.mean_error / scale)
    )


def standardize(
    x: Data, *, sample_weight: Data | None = None
) -> tuple[Float[Array, "n d"], Float[Array, " d"], Float[Array, " d"]]:
    """Center each column and scale it to unit variance.

    Variances divide by the total weight, not by `n - 1`. A constant column has a scale of
    1. A column that varies only by rounding error is scaled by the magnitude of its mean.
    Both are therefore near 0 in the result.

    Args:
        x: The data, of shape `(n, d)`.
        sample_weight: Non-negative row weights, of shape `(n,)`. Rows of weight 0 are
            standardized too, but do not affect the mean and the scale.

    Returns:
        The tuple `(z, mean, scale)`, where `z = (x - mean) / scale` has shape `(n, d)`, and
        `mean` and `scale` have shape `(d,)`.

    Raises:
        ValueError: If `x` or `sample_weight` is not a real array of the shape above, or if
            a column of a host array loses its variation when it is rounded to float32.

    Examples:
        >>> z, mean, scale = jaxunsup.standardize([[1, 7], [5, 7]])
        >>> z.tolist(), mean.tolist(), scale.tolist()
        ([[-1.0, 0.0], [1.0, 0.0]], [3.0, 7.0], [2.0, 1.0])
    """
    return _standardize(as_rows(x, sample_weight))


@compiled
def _standardize(rows: Rows) -> tuple[Array, Array, Array]:
    def standardize_finite(standardization: tuple[Array, Array], block: Block) -> Array:
        # A NaN in an absent row stays in z, but must not reach the scale's gradient.
        is_finite = jnp.isfinite(block.x)
        z = standardize_block(
            standardization, block._replace(x=jnp.where(is_finite, block.x, 0))
        )
        return jnp.where(is_finite, z, block.x)

    columns = compute_column_statistics(rows)
    standardization = columns.mean, columns.scale
    unweighted, size = Rows(rows.x, None, rows.layout), get_rows_per_block(rows.d)
    z = map_rows(standardize_finite, standardization, unweighted, size=size)
    return z, *standardization


def _estimate_pivot_and_unit(rows: Rows) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """Return a pivot near the mean, and a power of two near each column's scale.

    Moments about that pivot don't cancel, and in that unit they stay in range.
    """

    def compute_sums(params: tuple[Array, Array], block: Block) -> tuple[Array, Array]:
        row, total = params
        half_offsets = block.x / 2 - row[None] / 2
        shift = sum_weighted_rows(block.weight / total, half_offsets)
        return shift, sum_weighted_rows(block.weight, jnp.abs(half_offsets))

    # Offsets from one of the rows make the pivot of a constant column exact. They are
    # halved, so that they can't overflow.
    rows = lax.stop_gradient(rows.at_full_precision())
    max_weight_index = (
        jnp.zeros(1, jnp.int32)
        if rows.weight is None
        else jnp.argmax(rows.get_weights())[None]
    )
    row, total = take_rows(rows, max_weight_index)[0], rows.sum_weights()
    size = get_rows_per_block(rows.d)
    half_shift, abs_sum = sum_rows(compute_sums, (row, total), rows, size=size)
    return row + half_shift + half_shift, round_to_power_of_two(abs_sum / total)
