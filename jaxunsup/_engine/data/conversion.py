"""Converting the user's containers to NumPy arrays, with NaN for every missing value."""

import datetime
import os
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

_TEXT_HINT = "Drop text columns or encode them as numbers."
_TIME_HINT = (
    "Convert times to numbers in a unit of your choice: "
    '(times - start) / np.timedelta64(1, "s").'
)
# Keyed by the type of an array's elements. The first match applies.
_HINTS: dict[Any, str] = {
    str | bytes: _TEXT_HINT,
    complex | np.complexfloating: "Put real and imaginary parts in separate columns.",
    datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64: _TIME_HINT,
    list | tuple | np.ndarray | Array: "Join rows of equal length with np.stack.",
    np.void: "Use numpy.lib.recfunctions.structured_to_unstructured.",
}


def as_numbers(name: str, values: Any) -> Array | np.ndarray:
    """Return a JAX array unchanged, and anything else as a NumPy array of real numbers."""
    if isinstance(values, str | os.PathLike):
        raise ValueError(f"{name} must be an array, not {values!r}. Load a file first.")
    if not isinstance(values, Array):
        values = read_array(name, values)
        if values.dtype == object:
            values = _convert_objects(name, values)
    if not any(
        jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)
    ):
        hint = _get_hint(values.dtype.type) or "Check the order of the arguments."
        raise ValueError(f"{name} must hold real numbers, not {values.dtype}. {hint}")
    return values


def read_array(name: str, values: Any) -> np.ndarray:
    """Return `values` as a plain array, in which masked entries, NA and NaT are NaN.

    A duration becomes a count of its dtype's unit. Other non-numeric dtypes are kept.
    """
    require_dense(name, values)
    pandas = sys.modules.get("pandas")  # Its objects exist only if the caller imported it.
    if pandas and isinstance(values, pandas.DataFrame):
        values = _read_frame(name, values)
    # `np.asarray` drops the masks of a list's rows, and `np.ma.asarray` is 8 times slower.
    has_masks = isinstance(values, list | tuple) and any(map(np.ma.isMaskedArray, values))
    try:
        array = np.ma.stack(values) if has_masks else np.asanyarray(values)
    except ValueError as error:
        raise ValueError(
            f"{name} can't be read as an array. Give every row the same length."
        ) from error
    except TypeError as error:
        raise ValueError(
            f"{name} can't be read as a NumPy array. Convert it to one, or under jit pass "
            f"one JAX array (jnp.stack joins a list). The cause: {error}"
        ) from error
    if array.dtype.kind == "m":
        array = np.ma.masked_array(array.astype(np.float64), np.isnat(array))
    if np.ma.isMaskedArray(array) and array.dtype.names is None:
        data = np.ma.getdata(array)
        data = data.astype(object) if data.dtype.kind in "SUM" else data
        array = np.where(np.ma.getmaskarray(array), np.nan, data)
    if pandas and array.dtype == object and array.ndim:
        array = np.where(pandas.isna(array), np.nan, array)
    array = np.asarray(array)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def require_dense(name: str, values: Any) -> None:
    """Raise `ValueError` for a SciPy or JAX sparse matrix, or a list of sparse rows."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if hasattr(first, "todense"):
        method = "toarray" if hasattr(first, "toarray") else "todense"
        raise ValueError(
            f"{name} is sparse ({type(first).__name__}), but must be dense: convert it "
            f"with .{method}(). If the data would not fit in memory, convert a slice of "
            "rows at a time in the batches of fit_stream."
        )


def _read_frame(name: str, frame: Any) -> np.ndarray:
    """Convert a pandas DataFrame without creating a Python object for each cell."""
    dtypes = frame.dtypes.tolist()
    kinds = {dtype.kind if isinstance(dtype, np.dtype) else "O" for dtype in set(dtypes)}
    if kinds <= set("iuf") or kinds in ({"b"}, {"m"}):
        return frame.to_numpy()
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(dtypes):
        if dtype.kind not in "biufm":  # `to_numpy` would parse text and accept dates.
            column_name = f"{name}[{frame.columns.tolist()[index]!r}]"
            frame.isetitem(index, as_numbers(column_name, frame.iloc[:, index]))
    return frame.to_numpy(np.float64, na_value=np.nan)


def _convert_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Convert Python numbers, such as `Decimal`, to float64. `None` becomes NaN."""
    if array.ndim == 0 and not hasattr(array.item(), "__float__"):
        raise ValueError(
            f"{name} must be an array, not {type(array.item()).__name__}. Pass an array, "
            "a DataFrame or a list; only fit_stream reads an iterator of batches."
        )
    invalid_types = {
        cell_type
        for cell_type in set(map(type, array.flat)) - {type(None), type(np.ma.masked)}
        if _get_hint(cell_type) or not hasattr(cell_type, "__float__")
    }
    if invalid_types:
        index, value = next(
            cell for cell in np.ndenumerate(array) if type(cell[1]) in invalid_types
        )
        raise ValueError(
            f"{name} holds {value!r:.60} at index {list(index)}, which is not a real "
            f"number. {_get_hint(type(value)) or 'Drop it or encode it as a number.'}"
        )
    return array.astype(np.float64)


def _get_hint(cell_type: type) -> str | None:
    """Return the advice for elements of `cell_type`, if it is known to be non-numeric."""
    hints = (hint for types, hint in _HINTS.items() if issubclass(cell_type, types))
    return next(hints, None)
