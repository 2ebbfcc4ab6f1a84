"""Downcasting wide host arrays to the working dtype, with a check of the rounding error."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.faults import ENABLE_X64
from jaxunsup._engine.tracing import is_traced

type Deviations = Callable[[], Float[Array, " d"]]
"""Returns a model's standard deviation per column. Called only if rounding is large."""

ROUNDING_LIMIT = 0.01  # the largest error, as a fraction of a column's standard deviation
MAX_EXACT_INTEGER = 2**24  # Beyond this, float32 can't represent every integer.
_IQR_ROUNDING_LIMIT = 0.2  # as a fraction of a column's interquartile range
# As a fraction of a model's standard deviation, which may be far below the training data's.
_MODEL_ROUNDING_LIMIT = 0.1
_MIN_ROWS_FOR_SPREAD = 16  # Fewer rows may lie close together by chance.
# A sample of this many rows rules out the columns whose error is this factor below a limit.
_SCREENING_SAMPLE_SIZE, _SCREENING_MARGIN = 256, 10
_FLOAT64_NOISE = 8  # in eps; a float column that varies by less counts as constant


def downcast_array(
    name: str,
    x: np.ndarray,
    weight: Array | np.ndarray | None,
    expected: Deviations | None,
) -> np.ndarray:
    """Return `x` in float32. With x64 enabled, use float64 if `x` has or needs it."""
    if not _is_wide(x.dtype):
        return x
    has_x64 = get_device_dtype(x.dtype) == np.float64
    if has_x64 and x.dtype.kind == "f":
        return x.astype(np.float64, copy=False)
    is_concrete = weight is not None and not is_traced(weight)
    has_weight = np.asarray(weight) > 0 if is_concrete else np.ones(len(x), bool)
    present, rounded_x = np.flatnonzero(has_weight), np.empty(x.shape, np.float32)
    copy_rounded(rounded_x, x, has_weight, name=name)
    # A sample rules out most columns, which makes a PCA of float64 rows 7 times faster.
    sample = present[:: max(1, len(present) // _SCREENING_SAMPLE_SIZE)]
    errors, _ = _measure_rounding_error(x[sample], rounded_x[sample], _SCREENING_MARGIN)
    for column in np.flatnonzero(errors > 0).tolist():
        error, spread = _measure_rounding_error(
            x[present, column], rounded_x[present, column], margin=1
        )
        if error and has_x64:
            return x.astype(np.float64)
        if error and expected is None:
            raise ValueError(
                f"Column {column} of {name} does not fit float32: rounding would move its "
                f"values by up to {error:.3g}, and they vary by only about {spread:.3g}. "
                f"Subtract an offset (or rescale) first, or {ENABLE_X64}."
            )
        if error and expected is not None:
            deviations = _get_expected_deviations(expected, x.shape[1])
            deviation = deviations[column]
            if len(present) < _MIN_ROWS_FOR_SPREAD:
                # K-means params omit the spread within clusters, so the column's may be
                # unknown. It is then rarely above that of the model's widest column.
                deviation = deviations.max() or np.inf
            if error > _MODEL_ROUNDING_LIMIT * deviation:
                raise ValueError(
                    f"Column {column} of {name} does not fit float32: rounding would move "
                    f"its values by up to {error:.3g}, where the model's scale is about "
                    f"{deviation or spread:.3g}. If the data was shifted or scaled for the "
                    f"fit, do the same here. Otherwise {ENABLE_X64}."
                )
    return rounded_x


def get_device_dtype(dtype: np.dtype) -> np.dtype:
    """Return the device dtype for host data whose values can't all be checked first."""
    return jax.dtypes.canonicalize_dtype(np.float64) if _is_wide(dtype) else dtype


def copy_rounded(
    out: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    start_index: int = 0,
    name: str = "batches",
) -> None:
    """Copy `x` to `out`. Raise if a present row, counted from `start_index`, overflows."""
    overflows: list[object] = []
    with np.errstate(all="ignore", over="call", call=lambda *_: overflows.append(_)):
        out[...] = x
    if (
        overflows
        and (overflowed := np.isinf(out) & np.isfinite(x) & (weight > 0)[:, None]).any()
    ):
        row, column = np.argwhere(overflowed)[0]
        raise ValueError(
            f"Column {column} of {name} does not fit float32: row {start_index + row} "
            f"holds {x[row, column]:.3g}. If that is a fill value, drop or replace it. "
            f"Otherwise rescale the column, or {ENABLE_X64}."
        )


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.itemsize > (4 if dtype.kind == "f" else 2)


@np.errstate(all="ignore")
def _measure_rounding_error(
    exact: np.ndarray, rounded: np.ndarray, margin: float
) -> tuple[Any, Any]:
    """Return each column's rounding error, or 0 if it is negligible, and its spread.

    A sample needs a `margin` above 1, which multiplies the errors, even in a column that
    seems constant.
    """
    noise = _FLOAT64_NOISE * np.finfo(np.float64).eps if exact.dtype.kind == "f" else 0
    exact = exact.astype(np.float64)
    is_finite = np.isfinite(exact)
    count = np.maximum(is_finite.sum(0), 1)
    maximum = np.max(exact, 0, where=is_finite, initial=-np.inf)
    mean = (exact - maximum).sum(0, where=is_finite) / count
    deviation = np.sqrt(np.square(exact - maximum - mean).sum(0, where=is_finite) / count)
    error = np.abs(exact - rounded).max(0, where=is_finite, initial=0)
    varies = (deviation > noise * np.abs(maximum)) | (margin > 1)
    exceeds_deviation = varies & (margin * error > ROUNDING_LIMIT * deviation)
    if exceeds_deviation.all() or error.max() < 1:
        return np.where(exceeds_deviation, error, 0), deviation

    # Use the quartiles too: a few fill values of 0 inflate the deviation of timestamps.
    low, high = np.sort(exact, 0)[[len(exact) // 4, 3 * len(exact) // 4]]
    step = np.spacing(np.minimum(np.abs(low), np.abs(high)).astype(np.float32))
    exceeds_iqr = (
        (step > 1) & (high > low) & (margin * step / 2 > _IQR_ROUNDING_LIMIT * (high - low))
    )
    error = np.select([exceeds_deviation, exceeds_iqr], [error, step / 2])
    return error, np.where(exceeds_deviation, deviation, high - low)


def _get_expected_deviations(expected: Deviations, d: int) -> Float[np.ndarray, " d"]:
    """Return the model's standard deviation in each column, or zeros if they are unknown.

    Similar rows vary little, but their errors matter only on the model's scale.
    """
    with jax.ensure_compile_time_eval():
        deviations = expected()
    if is_traced(deviations) or len(deviations) != d:
        return np.zeros(d)
    return np.nan_to_num(np.asarray(deviations))
