"""Principal axes, and their numerical rank."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jaxunsup._engine.compilation import compiled_if_large
from jaxunsup._engine.data.rows import ColumnStatistics
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, Fault, create_fault_if
from jaxunsup._engine.linalg.dense import get_rounding_bound, safe_norm
from jaxunsup._engine.stats.robust_scale import find_dominant_outlier
from jaxunsup._engine.tracing import fetch_to_host, get_namespace

_SOLVER_ROUNDING = 8  # a decomposition's error, in rounding bounds of the largest value
# Just above 1 / sqrt(3), the standard deviation of a uniform error in units of its bound.
_UNIFORM_ERROR_SCALE = 0.6
# Outliers that inflate a column by this over eps * sqrt(d) nearly truncate the other axes.
_OUTLIER_INFLATION = 0.03
# In eps times the widest column's standard deviation. A narrower column may be truncated.
_MIN_RESOLVED_DEVIATION = 64


class Standardization(NamedTuple):
    """The mean and scale that are applied before the axes are computed."""

    mean: Float[Array, " d"]
    scale: Float[Array, " d"]

    @classmethod
    def from_statistics(
        cls, columns: ColumnStatistics, standardize: bool
    ) -> "Standardization":
        """Scale by column if `standardize`, else by one unit to keep squares in range."""
        if standardize:
            return cls(columns.mean, columns.scale)
        deviation = fetch_to_host(columns.deviation)
        xp, largest = get_namespace(), deviation.max()
        return cls(columns.mean, xp.full_like(deviation, xp.where(largest > 0, largest, 1)))


class Spectrum(NamedTuple):
    """The first k principal axes, in the units of a `Standardization`."""

    deviations: Float[Array, " k"]  # the standard deviation along each axis
    axes: Float[Array, "d k"]
    remainder: Float[Array, ""]  # the variance along all other axes
    extra_axes: Float[Array, "m d"]  # the other known axes, times their deviations


def truncate_to_rank(
    spectrum: Spectrum,
    rows: Dataset,
    columns: ColumnStatistics,
    standardization: Standardization,
) -> Spectrum:
    """Zero the axes whose variance is only rounding error."""
    return _truncate_to_rank(
        spectrum, rows.count_rows(), columns.deviation, standardization
    )


@compiled_if_large
def _truncate_to_rank(
    spectrum: Spectrum, row_count: Array, deviation: Array, standardization: Standardization
) -> Spectrum:
    return keep_axes(
        exceeds_rounding(spectrum, row_count, deviation, standardization), spectrum
    )


def exceeds_rounding(
    spectrum: Spectrum, row_count: Array, deviation: Array, standardization: Standardization
) -> Bool[Array, " k"]:
    """Return whether each axis exceeds the rounding error of the solver and the data.

    The usual threshold, n times eps, would discard real components in float32.
    """
    data_rounding = estimate_data_rounding(
        spectrum.axes, row_count, deviation, standardization
    )
    solver_rounding = _SOLVER_ROUNDING * get_rounding_bound(spectrum.deviations[0])
    return spectrum.deviations > solver_rounding + data_rounding


def estimate_data_rounding(
    axes: Array,
    row_count: Array,
    deviation: Float[Array, " d"],
    standardization: Standardization,
) -> Float[Array, " k"]:
    """Return the standard deviation that rounding the data can add along each axis."""
    xp = get_namespace(axes)
    spacing = xp.where(
        deviation > 0, get_rounding_bound(standardization.mean) / standardization.scale, 0
    )
    # Where columns outnumber rows, independent errors accumulate along some axis.
    growth = xp.sqrt((deviation > 0).sum(dtype=axes.dtype) / row_count)
    bound = safe_norm(axes * spacing[:, None], 0)
    return bound * xp.maximum(1, _UNIFORM_ERROR_SCALE * (1 + growth))


def keep_axes(is_kept: Bool[Array, " k"], spectrum: Spectrum) -> Spectrum:
    """Zero the axes where `is_kept` is false, and move them to the end."""
    deviations, axes, remainder, extra_axes = zero_axes(~is_kept, spectrum)
    order = get_namespace(axes).argsort(~is_kept, stable=True)
    return Spectrum(deviations[order], axes[:, order], remainder, extra_axes)


@compiled_if_large
def zero_axes(is_truncated: Bool[Array, " k"], spectrum: Spectrum) -> Spectrum:
    """Zero the axes where `is_truncated` is true, and add their variance to `remainder`."""
    deviations, axes, remainder, extra_axes = spectrum
    xp = get_namespace(axes)
    return Spectrum(
        xp.where(is_truncated, 0, deviations),
        xp.where(is_truncated[None], 0, axes),
        remainder + xp.square(xp.where(is_truncated, deviations, 0)).sum(),
        extra_axes,
    )


@compiled_if_large
def take_leading_axes(
    deviations: Float[Array, " m"], axes: Float[Array, "d m"], *, k: int
) -> Spectrum:
    """Return the first `k` axes, with the others as `extra_axes`."""
    extra = deviations[k:]
    return Spectrum(deviations[:k], axes[:, :k], extra @ extra, axes.T[k:] * extra[:, None])


def find_outlier_fault(
    rows: Dataset, columns: ColumnStatistics, spectrum: Spectrum
) -> Fault:
    """Report an outlier if axes were truncated only because it dominates the variance."""
    rank, max_rank = _count_axes(rows, columns, spectrum)
    ratio = _OUTLIER_INFLATION / rows.eps / rows.d**0.5
    return find_dominant_outlier(
        rows, columns.mean, columns.deviation, rank < max_rank, ratio
    )


def find_scale_fault(rows: Dataset, columns: ColumnStatistics, spectrum: Spectrum) -> Fault:
    """Report the widest column if axes were truncated because a few columns dominate."""
    rank, max_rank = _count_axes(rows, columns, spectrum)
    deviation = fetch_to_host(columns.deviation)
    min_deviation = _MIN_RESOLVED_DEVIATION * rows.eps * deviation.max()
    resolved_count = (deviation > min_deviation).sum()
    is_truncated = (rank < max_rank) & (resolved_count < max_rank)
    return create_fault_if(is_truncated, Cause.DOMINANT_COLUMN, deviation.argmax(), rank)


def _count_axes(
    rows: Dataset, columns: ColumnStatistics, spectrum: Spectrum
) -> tuple[Array, Array]:
    """Return how many axes are not zero, and how many the data's shape allows."""
    deviation, deviations, count = fetch_to_host(
        (columns.deviation, spectrum.deviations, rows.count_rows())
    )
    xp = get_namespace()
    max_rank = xp.minimum((deviation > 0).sum().astype(count.dtype), count - 1)
    return (deviations > 0).sum(), xp.minimum(max_rank, len(deviations))


def find_rank_fault(spectrum: Spectrum) -> Fault:
    rank = (fetch_to_host(spectrum.deviations) > 0).sum()
    return create_fault_if(rank < len(spectrum.deviations), Cause.LOW_RANK, rank)
