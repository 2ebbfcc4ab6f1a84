"""Data on which naive float32 algorithms fail, and float64 references for it."""

import numpy as np
from scipy.linalg.lapack import dgejsv

from tests.helpers import f32, f64

FILL_VALUES = [-9999, 1e8, 1e20, 9.97e36, np.finfo(np.float32).min]
FILL_LOCATIONS = ["first row", "one cell", "cells", "rows"]
QUANTIZERS = {
    "one decimal": lambda x: x.round(1),
    "integers": lambda x: x.round().astype(np.int16),
    "scaled": lambda x: 1e-6 * x.round(2) + 1e-4,
    "four digits": lambda x: np.char.mod("%.4g", x).astype(float),
    "float16": lambda x: f32(x.astype(np.float16)),
}


def compute_principal_variances(x):
    """Use the Jacobi SVD, which is accurate for small variances beside large ones."""
    x = f64(x) - f64(x).mean(0)
    values, _, _, work, _, _ = dgejsv(x if len(x) >= x.shape[1] else x.T, joba=2)
    return np.sort(values * work[0] / work[1])[::-1] ** 2 / len(x)


def split_by_label(x, labels):
    return [f64(x)[labels == label] for label in np.unique(labels)]


def make_one_factor_data(rng):
    signal = rng.normal(size=(500, 1)) * [0.9, 0.8, 0.7, 0.6, 0.5]
    return signal + 0.5 * rng.normal(size=(500, 5))


def make_average_referenced_data(rng):
    """Return four channels that sum to zero in each row, and their three sources."""
    sources = rng.laplace(size=(2000, 3))
    x = sources @ (30 * np.eye(3, 4) + 10 * rng.normal(size=(3, 4)))
    return x - x.mean(1, keepdims=True), sources


def make_offset_clusters(rng):
    labels = np.arange(400) % 4
    return f32(1e4 + labels[:, None] + 0.05 * rng.normal(size=(400, 2))), labels


def make_close_cluster_pairs(rng):
    centers = np.repeat([-1000, -999.9, 1000, 1000.1], 100)[:, None]
    return f32(centers + 0.01 * rng.normal(size=(400, 2))), np.arange(400) // 100


def make_geographic_clusters(rng):
    """Return four clusters about 100 m apart, as latitude and longitude in degrees."""
    labels = np.arange(400) % 4
    offsets = 1e-3 * np.c_[labels // 2, labels % 2] + 5e-5 * rng.normal(size=(400, 2))
    return f32(offsets + np.array([48.85, -122.3])), labels


WIDE_RANGE_GENERATORS = [
    make_offset_clusters,
    make_close_cluster_pairs,
    make_geographic_clusters,
]


def make_clusters_with_fill(rng, fill_value=1e8, location="first row", n=400, d=2):
    """Return three clusters along column 0, and a fourth of the rows with `fill_value`."""
    labels, x = np.arange(n) % 3, rng.normal(size=(n, d))
    x[:, 0] += 14 * labels
    rows, columns = {
        "first row": np.s_[0, :],
        "one cell": np.s_[1, 0],
        "cells": np.s_[1::20, 0],
        "rows": np.s_[: n // 3, :],
    }[location]
    x[rows, columns], labels[rows] = fill_value, 3
    return f32(x), labels
