"""Rescaling the data so that squared distances neither overflow nor underflow.

The solver divides the data by a unit, which is a power of two and is 1 for ordinary data.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.rows import AffineTransform, ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, Fault, create_fault_if, select_most_severe
from jaxunsup._engine.linalg.dense import round_to_power_of_two
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup._engine.tracing import fetch_to_host, get_namespace

# Magnitudes within this factor of 1 are not rescaled.
_SAFE_RANGE = 2.0**30
# The unit for data with huge fill values. Their sums stay finite in it, and the squares of
# ordinary values stay above 0.
FILL_UNIT = 2.0**24
# This many saturated squared distances add up without overflow.
_SUM_HEADROOM = 2**28
# A scale below `get_max_square` to this power, 2^-55 in float32, leaves too few digits
# above underflow when it is squared.
_UNDERFLOW_EXPONENT = -0.55


def get_max_square(like: Array) -> float:
    """Return the value at which squared distances saturate in the dtype of `like`."""
    return float(jnp.finfo(like.dtype).max) / _SUM_HEADROOM


def get_inactive_sentinel(like: Array) -> float:
    """Return the coordinate that marks an inactive centroid. It is far from every row."""
    return float(jnp.finfo(like.dtype).max) / 4


def compute_statistics(rows: Dataset) -> ColumnStatistics:
    """Run the first pass. For the cosine metric, a non-finite row was a row of zeros."""
    columns = compute_column_statistics(rows)
    if not rows.sample.spherical:
        return columns
    is_non_finite = columns.fault.cause == int(Cause.NON_FINITE_ROW)
    fault = create_fault_if(is_non_finite, Cause.NO_DIRECTION, columns.fault.which)
    return columns._replace(fault=select_most_severe(columns.fault, fault))


def choose_unit(
    rows: Dataset, columns: ColumnStatistics
) -> tuple[Any, Float[Array, ""], Fault]:
    """Return the rows divided by a unit that suits most of them, the unit, and a fault."""
    xp = get_namespace()
    if rows.sample.spherical:
        return rows, xp.ones((), rows.dtype), columns.fault
    mean, deviation = fetch_to_host((columns.mean, columns.deviation))
    max_scale = deviation.max()

    def compute_median_scale() -> Array:
        scales = xp.sort(fetch_to_host(RobustScale.from_data(rows).deviation))
        count = xp.isfinite(scales).sum()  # If it is 0, the result is inf and is ignored.
        return scales[xp.maximum(count - 1, 0) // 2] / 2 + scales[count // 2] / 2

    median_scale = run_if_needed(max_scale > _SAFE_RANGE, compute_median_scale, max_scale)
    unit = _compute_unit(
        xp.fmin(max_scale, xp.maximum(median_scale, 1) * _SAFE_RANGE * FILL_UNIT)
    )
    # A large constant column must not overflow when the others are tiny.
    max_square = get_max_square(max_scale)
    unit = xp.maximum(unit, round_to_power_of_two(abs(mean).max()) / max_square)
    underflows = (median_scale > 0) & (
        median_scale / unit < max_square**_UNDERFLOW_EXPONENT
    )
    fault = create_fault_if(underflows, Cause.OUT_OF_RANGE, xp.argmax(deviation))
    scaled = rows.with_transform(AffineTransform(1 / unit[None]))
    return scaled, unit, select_most_severe(columns.fault, fault)


def rescale_to_centroids(
    centroids: Float[Array, "k d"], rows: Rows
) -> tuple[Float[Array, "k d"], Rows, Float[Array, ""]]:
    """Divide both by a unit that suits the centroids, and also return that unit."""
    unit = jnp.minimum(_compute_unit(jnp.abs(centroids).max()), FILL_UNIT)
    return centroids / unit, rows.with_transform(AffineTransform(1 / unit[None])), unit


def compute_distortion_unit(rows: Dataset, unit: Float[Array, ""]) -> Float[Array, ""]:
    """Return the factor whose square converts J to the user's units and weights."""
    return unit / rows.get_unit_weight() ** 0.5


def _compute_unit(magnitude: Float[Array, ""]) -> Float[Array, ""]:
    """Return the power of two that brings `magnitude` into the safe range."""
    clipped = get_namespace(magnitude).clip(magnitude, 1 / _SAFE_RANGE, _SAFE_RANGE)
    return round_to_power_of_two(magnitude / clipped)
