"""Detecting and locating invalid values in the data."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.downcast import MAX_EXACT_INTEGER, ROUNDING_LIMIT
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.faults import (
    Cause,
    Fault,
    create_empty_fault,
    create_fault_at,
    create_fault_if,
    select_most_severe,
)
from jaxunsup._engine.linalg.dense import get_rounding_bound
from jaxunsup._engine.tracing import all_finite, fetch_to_host, get_namespace, stop_gradient

# In units of the smallest normal number. It leaves room for entries far below their scale.
_MIN_SCALE = 2**13


def find_host_fault(rows: Rows) -> Fault:
    """Search a host array for NaN and inf, without compiling anything."""
    x, weight = rows.x, rows.weight
    if isinstance(x, Array) or isinstance(weight, Array):
        return create_empty_fault()
    has_valid_weights = weight is None or 0 < rows.sum_weights() < np.inf
    # Two reductions are faster than one `isfinite` mask, and allocate nothing.
    if has_valid_weights and np.isfinite(x.max()) and np.isfinite(x.min()):
        return create_empty_fault()
    return _locate_fault(_find_non_finite_columns(x), weight)


def find_input_fault(rows: Rows, mean: Float[Array, " d"]) -> Fault:
    """Locate an invalid value or weight. One exists only if `mean` is not finite."""
    needed = ~all_finite(fetch_to_host(mean))
    return run_if_needed(
        needed, lambda: _locate_on_device(stop_gradient(rows)), create_empty_fault()
    )


def _find_non_finite_columns(x: Array) -> Int[Array, " n"]:
    """Return each row's first column that is not finite, or -1."""
    xp = get_namespace(x)
    is_invalid = ~xp.isfinite(x)
    return xp.where(is_invalid.any(1), is_invalid.argmax(1), -1).astype(np.int32)


def _locate_fault(columns: Int[Array, " n"], weight: Array | None) -> Fault:
    xp = get_namespace(columns)
    is_invalid = columns >= 0 if weight is None else (columns >= 0) & (weight != 0)
    row = xp.argmax(is_invalid)
    column = xp.where(is_invalid & (xp.arange(len(columns)) == row), columns, -1).max()
    fault = create_fault_if(column >= 0, Cause.NON_FINITE_ROW, row, column)
    if weight is None:
        return fault
    return select_most_severe(
        fault,
        create_fault_if((weight == 0).all(), Cause.NO_WEIGHT),
        create_fault_at(~xp.isfinite(weight) | (weight < 0), Cause.INVALID_WEIGHT),
    )


@compiled
def _locate_on_device(rows: Rows) -> Fault:
    rows, size = rows.as_one_block(), get_rows_per_block(rows.d)
    columns = map_rows(
        lambda _, block: _find_non_finite_columns(block.x), None, rows, size=size
    )
    return _locate_fault(columns, None if rows.weight is None else rows.get_weights())


def find_integer_fault(rows: Rows, mean: Array, deviation: Array) -> Fault:
    """Report a column of wide JAX integers, such as timestamps, that float32 can't hold."""
    x = rows.x
    if not jnp.issubdtype(x.dtype, jnp.integer) or x.dtype.itemsize < 4:
        return create_empty_fault()
    mean, deviation = fetch_to_host((mean, deviation))
    is_imprecise = (abs(mean) > MAX_EXACT_INTEGER) & (
        get_rounding_bound(mean) > ROUNDING_LIMIT * deviation
    )

    return run_if_needed(
        is_imprecise.any(),
        lambda: _find_imprecise_column(rows, is_imprecise),
        create_empty_fault(),
    )


@compiled
def _find_imprecise_column(rows: Rows, is_imprecise: Bool[Array, " d"]) -> Fault:
    x, has_weight, limits = rows.x, rows.get_weights()[:, None] > 0, jnp.iinfo(rows.x.dtype)
    lowest, highest = (x.dtype.type(limit) for limit in (limits.min, limits.max))
    maximum = jnp.where(has_weight, x, lowest).max(0)
    varies = maximum > jnp.where(has_weight, x, highest).min(0)
    return create_fault_at(is_imprecise & varies, Cause.IMPRECISE_COLUMN)


def find_range_fault(scale: Float[Array, " d"]) -> Fault:
    """Report the first column in which `scale` or `1 / scale` is close to underflow."""
    scale = fetch_to_host(scale)
    min_scale = float(jnp.finfo(scale.dtype).tiny) * _MIN_SCALE
    return create_fault_at(
        (scale < min_scale) | (scale > 1 / min_scale), Cause.OUT_OF_RANGE
    )
