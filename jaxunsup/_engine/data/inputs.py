"""Converting the user's data to `Rows`, or raising an error that names the cause."""

import math
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.conversion import as_numbers
from jaxunsup._engine.data.downcast import Deviations, downcast_array
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sharding import get_layout
from jaxunsup._engine.linalg.dense import round_to_power_of_two
from jaxunsup._engine.tracing import get_namespace, is_tracing

type Data = Any
"""A JAX array, or anything NumPy can read: lists, DataFrames, memory maps."""

# Host weights beyond 2 to this power, or its inverse, are rescaled before the cast to
# float32, whose exponents end at 127.
_MAX_WEIGHT_EXPONENT = 60
_ALIGNMENT = 64  # in bytes; XLA's CPU backend copies a buffer that is less aligned


def as_rows(
    x: Data,
    sample_weight: Data | None = None,
    name: str = "x",
    expected: Deviations | None = None,
) -> Rows:
    """Check the shapes and types of the data. Its values are checked by each fit."""
    x = as_matrix(name, x)
    if sample_weight is not None:
        sample_weight = as_per_row("sample_weight", sample_weight, (len(x),))
    if isinstance(x, np.ndarray):
        x = _prepare_for_device(downcast_array(name, x, sample_weight, expected))
    if sample_weight is None:
        return Rows(x, None, get_layout(x))
    layout = get_layout(x) or get_layout(cast(Array, sample_weight))
    weight, unit = _rescale_weights(*_cast_weights(sample_weight, Rows(x).dtype))
    return Rows(x, weight, layout, weight_unit=unit)


def as_rows_of_unknown_scale(x: Data, sample_weight: Data | None = None) -> Rows:
    """As `as_rows`, for a user's own model: a few nearly equal rows raise no error."""
    return as_rows(x, sample_weight, expected=lambda: jnp.zeros(0))


def as_scores(name: str, scores: Data, expected: Deviations | None = None) -> Rows:
    """As `as_rows`, for a model's coordinates, whose scale is by default about 1."""
    scores = as_matrix(name, scores)
    return as_rows(scores, None, name, expected or (lambda: jnp.ones(scores.shape[1])))


def as_matrix(name: str, x: Data, min_rows: int = 1) -> Array | np.ndarray:
    """Return `x` as a 2-D array of real numbers, with at least `min_rows` rows."""
    x = as_numbers(name, x)
    if x.ndim != 2:
        hint = {
            0: "Check the order of the arguments.",
            1: f"For one column use {name}[:, None], and for one row {name}[None].",
        }.get(x.ndim) or (
            f"Reshape it: {name}.reshape(-1, {x.shape[-1]}) if the last axis holds the "
            f"features, as in (batch, time, features), or {name}.reshape({len(x)}, -1) if "
            "the first axis indexes the samples, as in a stack of images."
        )
        raise ValueError(
            f"{name} must have shape (n, d), one sample per row, not {x.shape}. {hint}"
        )
    if len(x) < min_rows or x.shape[1] == 0:
        raise ValueError(
            f"{name} has shape {x.shape}: it needs at least one row and one column."
        )
    return x


def as_floats(name: str, matrix: Data, layout: str) -> Float[Array, "m p"]:
    """Return a `matrix` of parameters, rather than of samples, in the working dtype."""
    matrix = as_numbers(name, matrix)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"{name} must have shape {layout}, not {matrix.shape}.")
    matrix = jnp.asarray(matrix)
    return matrix.astype(Rows(matrix).dtype)


def as_per_row(name: str, values: Data, shape: tuple[int, ...]) -> Array | np.ndarray:
    """Return per-row `values`, such as weights or labels, as an array of `shape`."""
    values = as_numbers(name, values)
    require_shape(name, values, shape)
    return values


def require_shape(name: str, values: Array | np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise `ValueError` unless the per-row `values` have `shape`."""
    if values.shape != shape:
        is_reshapable = len(shape) == 1 and values.size == shape[0]
        hint = " Flatten it with np.ravel." if is_reshapable else ""
        raise ValueError(f"{name} must have shape {shape}, not {values.shape}.{hint}")


def require_columns(rows: Rows, count: int, name: str = "x") -> None:
    """Raise `ValueError` unless `rows` has `count` columns."""
    if rows.d == count:
        return
    hint = (
        "pass the same columns, in the same order, as when fitting"
        if name == "x"
        else "pass one column for each component, as transform returns"
    )
    if rows.n == count:
        hint += f", or {name}.T if it is transposed"
    raise ValueError(f"{name} has {rows.d} columns but params needs {count}: {hint}.")


def _cast_weights(weight: Array | np.ndarray, dtype: np.dtype) -> tuple[Array, np.ndarray]:
    """Return `weight` in `dtype` and its unit, which keeps e.g. exp(-200) in range."""
    unit = np.float64(1)
    if isinstance(weight, np.ndarray) and weight.dtype.kind == "f":
        exponent = np.frexp(weight.max(where=np.isfinite(weight), initial=0))[1]
        if abs(exponent) > _MAX_WEIGHT_EXPONENT:
            weight, unit = np.ldexp(weight, 1 - exponent), np.ldexp(unit, exponent - 1)
    with np.errstate(over="ignore"):
        return cast(Array, weight.astype(dtype)), np.asarray(unit, dtype)


def _rescale_weights(weight: Float[Array, " n"], unit: np.ndarray) -> tuple[Array, Array]:
    """Divide by a power of two near the largest weight, on the host for a host array."""
    if isinstance(weight, Array) or is_tracing():
        return _rescale_on_device(weight, unit)
    with np.errstate(all="ignore"):
        weight, unit = _rescale(weight, unit)
    # A device flushes subnormal numbers to 0, and the host must agree.
    return weight * (abs(weight) >= np.finfo(weight.dtype).tiny), unit


def _rescale(weight: Float[Array, " n"], unit: Any) -> tuple[Array, Array]:
    xp = get_namespace(weight)
    largest = round_to_power_of_two(xp.where(xp.isfinite(weight), weight, 0).max())
    return weight / largest, largest * unit


_rescale_on_device = compiled(_rescale)


def _prepare_for_device(x: np.ndarray) -> Array:
    """Return `x` as a host array: a compiled call transfers it faster than `device_put`."""
    if is_cpu():
        aligned = allocate_aligned(x.shape, x.dtype)
        aligned[...] = x
        x = aligned
    return cast(Array, x)


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an empty aligned array, which a CPU device uses without a copy.

    NumPy fills such a buffer faster than XLA does: a PCA of host rows takes half the time.
    """
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
