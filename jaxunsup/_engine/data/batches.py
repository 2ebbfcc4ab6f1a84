"""The user's batches and their weights, checked one at a time."""

import itertools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxunsup._engine.data.conversion import require_dense
from jaxunsup._engine.data.downcast import get_device_dtype
from jaxunsup._engine.data.inputs import as_matrix, as_per_row
from jaxunsup._engine.faults import MESSAGES, Cause
from jaxunsup._engine.tracing import is_traced

type Batches = Iterable[Any] | Callable[[], Iterable[Any]]
"""Arrays that can be iterated again, a function that yields them, or just one array."""

REITERABLE_HINT = (
    "Pass a list, an object whose __iter__ restarts, or the generator function "
    "itself without calling it."
)
UNTRACEABLE_MESSAGE = "fit_stream reads on the host, so it can't be traced. Use fit."
_SLICE_SIZE = 2**22  # elements read at a time from an array that may be on disk


def iterate_batches(
    batches: Batches, weights: Batches | None
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield each non-empty batch, validated, and its weights in float64."""
    if weights is None:
        return ((x, None) for _, x in _iterate_matrices(batches) if len(x))
    zip_weights = (
        _zip_weight_slices if getattr(weights, "ndim", None) == 1 else _zip_weight_arrays
    )
    return (
        (x, _as_weight(batch_index, weight, len(x)))
        for batch_index, x, weight in zip_weights(_iterate_matrices(batches), weights)
        if len(x)
    )


def _iterate_matrices(batches: Any) -> Iterator[tuple[int, np.ndarray]]:
    if is_traced(batches):
        raise ValueError(UNTRACEABLE_MESSAGE)
    if isinstance(batches, np.ndarray) and batches.ndim == 1 and batches.dtype != object:
        as_matrix("batches", batches)  # Raises, with advice for a vector.
    if getattr(batches, "ndim", None) == 2:
        require_dense("batches", batches)
        step = max(1, _SLICE_SIZE // max(1, batches.shape[1]))
        source: Iterable[Any] = (
            batches[i : i + step] for i in range(0, batches.shape[0], step)
        )
    else:
        source = _as_iterable("batches", batches)
    first_format, first_names, first_units = None, None, None
    for batch_index, batch in enumerate(source):
        name = f"batches[{batch_index}]"
        x = _as_batch(name, batch)
        if len(x):
            first_format = first_format or (x.shape[1], x.dtype)
            if hasattr(batch, "columns"):
                names = list(batch.columns)
                first_names = first_names or names
                _require_same_names(name, names, first_names)
            _require_same_format(name, x, *first_format)
            units = _get_duration_dtypes(batch, x.shape[1])
            first_units = units if first_units is None else first_units
            _require_same_units(name, units, first_units)
        yield batch_index, x


def _as_iterable(name: str, source: Any) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike):
        raise ValueError(
            f'{name} is a path. Open a .npy file with np.load(path, mmap_mode="r").'
        )
    if hasattr(source, "__iter__") or hasattr(source, "__getitem__"):
        return source
    if callable(source):
        return _as_iterable(name, source())
    raise ValueError(
        f"{name} must be an iterable of arrays, not {type(source).__name__}. Pass a list "
        "of arrays, a function that yields them, or one array."
    )


def _as_batch(name: str, batch: Any) -> np.ndarray:
    if is_traced(batch):
        raise ValueError(UNTRACEABLE_MESSAGE)
    is_sequence = isinstance(batch, tuple | list)
    if is_sequence and not batch:
        return np.empty(0)
    if isinstance(batch, dict) or (is_sequence and getattr(batch[0], "ndim", 0) > 1):
        raise ValueError(
            f"{name} is a {type(batch).__name__} of arrays. Yield only the rows, and pass "
            "any weights as sample_weight."
        )
    return np.asarray(as_matrix(name, batch, min_rows=0))


def _require_same_format(name: str, x: np.ndarray, d: int, dtype: np.dtype) -> None:
    if x.shape[1] != d:
        raise ValueError(f"{name} has {x.shape[1]} columns, but the first batch had {d}.")
    if not np.can_cast(get_device_dtype(x.dtype), get_device_dtype(dtype)):
        raise ValueError(
            f"{name} holds {x.dtype}, but the first batch held {dtype}. Give every batch "
            f"the same dtype, as with .astype(np.{np.result_type(x.dtype, np.float32)})."
        )


def _require_same_names(name: str, names: list[Any], expected: list[Any]) -> None:
    if names == expected:
        return
    if set(names) == set(expected):
        moved = [a for a, b in zip(names, expected, strict=False) if a != b]
        difference = f"the columns {reprlib.repr(moved)} in another order"
    else:
        extra = [column for column in names if column not in expected]
        missing = [column for column in expected if column not in names]
        difference = (
            f"other columns (extra: {reprlib.repr(extra)}, missing: "
            f"{reprlib.repr(missing)})"
        )
    raise ValueError(
        f"{name} has {difference} than earlier batches. Select the same columns from "
        "every batch, as in batch[columns]."
    )


def _get_duration_dtypes(batch: Any, d: int) -> dict[int, Any]:
    """Return the dtype of each timedelta column, whose unit its numbers are counted in."""
    if isinstance(batch, np.ndarray):
        return dict.fromkeys(range(d), batch.dtype) if batch.dtype.kind == "m" else {}
    dtypes = enumerate(getattr(batch, "dtypes", ()))
    return {index: dtype for index, dtype in dtypes if getattr(dtype, "kind", "") == "m"}


def _require_same_units(name: str, units: dict[int, Any], expected: dict[int, Any]) -> None:
    if units != expected:
        column = min(index for index, _ in units.items() ^ expected.items())
        raise ValueError(
            f"Column {column} of {name} holds {units.get(column, 'numbers')}, but in the "
            f"first batch it held {expected.get(column, 'numbers')}. Convert durations to "
            'one unit, as in column / np.timedelta64(1, "s").'
        )


type _IndexedBatches = Iterator[tuple[int, np.ndarray]]
type _WeightedBatches = Iterator[tuple[int, np.ndarray, Any]]


def _zip_weight_arrays(batches: _IndexedBatches, weights: Any) -> _WeightedBatches:
    for batch, weight in itertools.zip_longest(
        batches, _as_iterable("sample_weight", weights)
    ):
        if batch is None or weight is None:
            ended = "batches" if batch is None else "sample_weight"
            raise ValueError(
                f"sample_weight must give one array for each batch, but {ended} ended "
                "first. For one weight per row, pass a 1-D NumPy array. If either is a "
                f"one-shot iterator, it may be exhausted. {REITERABLE_HINT}"
            )
        yield *batch, weight


def _zip_weight_slices(batches: _IndexedBatches, weights: Any) -> _WeightedBatches:
    end = 0
    for batch_index, x in batches:
        end += len(x)
        if end <= len(weights):
            yield batch_index, x, weights[end - len(x) : end]
    if end not in (0, len(weights)):
        raise ValueError(f"sample_weight has {len(weights):,} weights for {end:,} rows.")


def _as_weight(batch_index: int, weight: Any, n: int) -> np.ndarray:
    if is_traced(weight):
        raise ValueError(UNTRACEABLE_MESSAGE)
    weight = np.asarray(
        as_per_row(f"sample_weight[{batch_index}]", weight, (n,)), np.float64
    )
    invalid_indices = np.flatnonzero(~np.isfinite(weight) | (weight < 0))
    if len(invalid_indices):
        index = f"{invalid_indices[0]} of batches[{batch_index}]"
        raise ValueError(MESSAGES[Cause.INVALID_WEIGHT].format(index=index))
    return weight
