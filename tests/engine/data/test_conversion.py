"""Converting lists, DataFrames and masked arrays to NumPy arrays."""

import decimal
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxunsup
from jaxunsup._engine.data.conversion import as_numbers
from jaxunsup._engine.data.labels import as_labels

MASKED = np.ma.masked_equal([[1, 2], [-9999, 4]], -9999)
INCOMPLETE_COLUMNS = [
    pd.array([1, None], "Int64"),
    pd.array([1, None], "Float32"),
    pd.array([True, None], "boolean"),
    pd.Categorical([1, None]),
    np.array([1, "NaT"], "m8[s]"),
    np.array([True, pd.NA], object),
    np.array([decimal.Decimal(1), None], object),
]


def test_array_like_inputs_give_same_result(tmp_path):
    x = np.c_[np.arange(20), np.arange(20) % 2, np.full(20, 0.1)]
    np.save(tmp_path / "x.npy", x)
    frame = pd.DataFrame(x).astype({0: "Int64", 1: bool})
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for array_like in (x, x.tolist(), frame, mapped, x.astype(">f8"), np.asfortranarray(x)):
        z, mean, scale = jaxunsup.standardize(array_like)
        assert_allclose(mean, x.mean(0), rtol=1e-6)
        assert_allclose(scale, [*x.std(0)[:2], 1], rtol=1e-6)
        assert_allclose(z, (x - x.mean(0)) / np.asarray(scale), atol=1e-6)


@pytest.mark.parametrize("column", INCOMPLETE_COLUMNS, ids=lambda column: str(column.dtype))
def test_missing_values_of_any_column_type_become_nan(column):
    frame = pd.DataFrame({"a": column, "b": [2, 4]})
    original = frame.copy()
    assert_array_equal(as_numbers("x", frame), [[1, 2], [np.nan, 4]])
    assert_array_equal(as_numbers("x", frame[["a"]]), [[1], [np.nan]])
    for vector in (column, frame["a"]):
        assert_array_equal(as_numbers("sample_weight", vector), [1, np.nan])
        assert_array_equal(as_labels(vector, 2, 2)[0], [1, -1])
    pd.testing.assert_frame_equal(frame, original)


def test_masked_entries_become_nan():
    for x in (MASKED, list(MASKED), ([1, 2], MASKED[1]), MASKED.astype("m8[s]")):
        array = as_numbers("x", x)
        assert type(array) is np.ndarray
        assert_array_equal(array, [[1, 2], [np.nan, 4]])
    assert_array_equal(as_numbers("sample_weight", list(MASKED[:, 0])), [1, np.nan])
    assert_array_equal(as_labels(MASKED[:, 0], 2, 2)[0], [1, -1])
    assert as_numbers("x", MASKED.astype(np.float32)).dtype == np.float32


def test_mixed_dtype_frame_creates_no_object_per_cell():
    frame = pd.DataFrame(np.ones((10_000, 20))).astype({0: bool, 1: "Int64", 2: "category"})
    tracemalloc.start()
    array = as_numbers("x", frame)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(array, 1)
    assert peak_bytes < 2 * array.nbytes  # Objects would take 4 times as much.
