"""Data and comparisons that the tests of the estimators share."""

import numpy as np
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris, load_wine
from sklearn.preprocessing import normalize, scale

IRIS, WINE = load_iris().data, scale(load_wine().data)


def assert_results_close(estimator, reference, names, tol, x=None):
    """Compare attributes, or results for `x`, relative to their largest magnitude."""
    for name in names.split():
        actual, expected = getattr(estimator, name), getattr(reference, name)
        if x is not None:
            actual, expected = actual(x), expected(x)
        assert np.shape(actual) == np.shape(expected), name
        assert_allclose(
            actual, expected, rtol=0, atol=tol * np.abs(expected).max(), err_msg=name
        )


def find_signed_permutation(rows, reference_rows):
    """Return the signed permutation matrix that maps `rows` to `reference_rows`."""
    cosines = normalize(reference_rows) @ normalize(rows).T
    return np.sign(cosines) * (np.abs(cosines) == np.abs(cosines).max(1, keepdims=True))
