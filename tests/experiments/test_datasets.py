"""Loading the user's .npy files and the reference sets."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from experiments.benchmarks import benchmark
from experiments.config import ConfigError
from experiments.datasets import load_reference_set, load_user_data
from tests.experiments.helpers import X


@pytest.mark.parametrize(
    "x", [X[:, 0], X > 0, (9 * X).astype(">i2"), X + 1e9, X.reshape(50, 4, 3)], ids=range(5)
)
def test_user_data_of_any_real_dtype_loads_exactly(x):
    np.save("x.npy", x)
    assert_array_equal(load_user_data(Path("x.npy")), x.reshape(len(x), -1))


@pytest.mark.parametrize(
    ("write_fn", "message"),
    [
        (lambda file: None, "not a plain .npy file"),
        (lambda file: np.savez(file, x=X), ".npz archive"),
        (lambda file: pickle.dump(X, file), "pickles are never loaded"),
        (lambda file: np.save(file, X.astype(object)), "pickles are never loaded"),
        (lambda file: (np.save(file, X), file.truncate(999)), "x.npy is truncated, or its"),
        (lambda file: (np.save(file, X), file.truncate(50)), "x.npy is truncated, or is"),
        (lambda file: (np.save(file, X), np.save(file, X)), "more than one array"),
        (
            lambda file: np.lib.format.write_array_header_1_0(
                file, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3)}
            ),
            "24,000,000,000,000 bytes, but 0 follow",
        ),
        (lambda file: np.save(file, X + 1j), "real numbers, not complex128"),
        (
            lambda file: np.save(file, np.r_[X, X[:2] * np.nan]),
            "2 of its rows, first in row 200",
        ),
        (
            lambda file: np.save(file, X[:, 0]),
            "is 200 x 1, but the experiment needs at least 2 x 2",
        ),
        (lambda file: np.save(file, 0 * X), "is the same"),
    ],
    ids=range(12),
)
def test_invalid_user_data_reports_cause(write_fn, message, run_expecting_error):
    with open("x.npy", "wb") as file:
        write_fn(file)
    assert message in run_expecting_error("compression", "data=x.npy")


@pytest.mark.parametrize(
    "name",
    [
        "tour",
        "local-optima",
        "kmeans-failures",
        "elbo",
        "few-rows",
        "compression",
        "cocktail-party",
        "ica-ascent",
        "gaussian-sources",
        "benchmark-short",
    ],
)
def test_missing_data_file_is_named(name, run_expecting_error, monkeypatch):
    monkeypatch.setattr(benchmark, "check_installed", lambda case: None)
    key = "cases.0.data" if name == "benchmark-short" else "data"
    assert "absent.npy: No such file" in run_expecting_error(name, f"{key}=absent.npy")


def test_truncated_reference_set_is_named(monkeypatch):
    monkeypatch.setenv("JAXUNSUP_DATA", ".")
    np.savez("iris.npz", x=X)
    os.truncate("iris.npz", 999)
    with pytest.raises(ConfigError, match=r"iris\.npz is truncated"):
        load_reference_set("iris")
