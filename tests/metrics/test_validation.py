"""The error messages for invalid arguments."""

import jax
import numpy as np
import pytest

from jaxunsup import metrics

X = np.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.silhouette(X, [0, 1]), r"labels must have shape \(3,\)"),
        (lambda: metrics.silhouette(X, [0, 1, 2], 2), "from 0 to 1.*not 0 to 2"),
        (lambda: metrics.silhouette(X, [0, 1, 2**40], 3), "np.unique"),
        (lambda: metrics.match_components(X, X, scale=[1]), r"shape \(2,\)"),
        (lambda: metrics.match_components(X, X, scale=[1, 0]), r"scale\[1\] is 0"),
        (lambda: metrics.davies_bouldin(X, [0.5, 1, 1]), "must be integers.* 0.5"),
        (lambda: jax.jit(metrics.calinski_harabasz)(X, np.arange(3)), "pass k"),
        (lambda: metrics.adjusted_rand(X, X), "one label for each row"),
        (lambda: metrics.adjusted_rand([0, 1], [0]), r"shapes \(2,\) and \(1,\)"),
        (
            lambda: metrics.match_components(X, X.cumsum(0) + 2e9, by="distance"),
            "fit float32",
        ),
        (lambda: metrics.amari_distance(X, X), r"\(k, d\) and \(d, k\)"),
        (lambda: metrics.match_components(X, X[:2]), "at least as many rows"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
