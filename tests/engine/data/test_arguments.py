"""An invalid argument raises an error that names the cause."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental import sparse
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import fa, gmm, ica, kmeans, pca
from tests.engine.helpers import (
    AXES,
    CENTROIDS,
    FACTORS,
    FITS,
    MIXTURE,
    SOURCES,
    TIMESTAMPS,
    X,
)
from tests.helpers import KEY


@pytest.mark.parametrize("model", [kmeans, gmm, fa, pca, ica])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 21}, "k=21 is more than"),
        ({"k": 0}, "k must be an integer"),
        ({"k": 2.0}, "k must be an integer"),
        ({"k": True}, "k must be an integer"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"tol": -1}, "tol must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"x": X[:0]}, "at least one row"),
        ({"x": X[:, 0]}, r"x\[:, None\]"),
        ({"x": X.reshape(4, 5, 3)}, r"x.reshape\(-1, 3\) .* x.reshape\(4, -1\)"),
        ({"x": X * 1j}, "imaginary"),
        ({"x": [["a", "b"], ["c", "d"]]}, "text"),
        ({"x": [[1, 2], [3]]}, "same length"),
        ({"x": pd.DataFrame({"a": [1, 2], "b": ["3", "4"]})}, r"x\['b'\] holds '3'.*text"),
        ({"x": pd.DataFrame({"a": [True], "b": [1j]})}, r"x\['b'\] .* imaginary"),
        ({"x": pd.DataFrame({"t": pd.to_datetime(["2020"])})}, r"x\['t'\] .* times"),
        ({"x": np.array([[1, "2"]], object)}, r"'2' at index \[0, 1\]"),
        ({"x": pd.Series(list(X))}, "np.stack"),
        ({"x": "x.csv"}, "Load a file"),
        ({"x": iter([X])}, "not list_iterator.* fit_stream"),
        ({"x": scipy.sparse.csr_array(X)}, "sparse .* .toarray"),
        ({"x": sparse.BCOO((X[0], np.ones((3, 2), int)), shape=(2, 2))}, "BCOO.* .todense"),
        ({"x": TIMESTAMPS}, "Column 1 .* Subtract an offset .* x64"),
        ({"x": TIMESTAMPS.astype(np.int64)}, "Column 1 .* Subtract an offset .* x64"),
        ({"x": np.r_[TIMESTAMPS, [[0, 0]]]}, "Column 1 .* Subtract an offset .* x64"),
        ({"x": X.astype(float) * [1, 1e-60, 1]}, "Column 1 .* does not fit float32"),
        (
            {"x": np.insert(np.ones((999, 2)), 1, [1, 1e300], 0)},
            "Column 1 .* row 1 holds 1e.300",
        ),
        ({"x": X.astype(float) * [1, 1, 1e60]}, "Column 2 .* does not fit float32"),
        ({"sample_weight": np.ones((20, 1))}, "np.ravel"),
        ({"sample_weight": np.ones(19)}, r"sample_weight must have shape \(20,\)"),
    ],
)
def test_fit_rejects_invalid_argument(model, arguments, message):
    key = {} if model is pca else {"key": KEY}
    with pytest.raises(ValueError, match=message):
        model.fit(**key, **{"x": X, "k": 1, **arguments})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kmeans.fit(0, X, 2), r"jax.random.key\(0\)"),
        (lambda: gmm.fit(jax.random.split(KEY), X, 2), "jax.vmap"),
        (lambda: jax.jit(kmeans.fit)(KEY, X, 2), "static_argnames"),
        (lambda: kmeans.fit(KEY, X, 2, init="best"), "init must be one of"),
        (lambda: kmeans.fit(KEY, X, 2, n_init=0), "n_init must be"),
        (lambda: gmm.fit(KEY, X, 2, covariance="diagonal"), "'diag'"),
        (lambda: pca.fit(X, 4), "3 columns"),
        (lambda: pca.fit(X, solver="arpack"), "solver must be one of"),
        (lambda: pca.fit(X, standardize="no"), "standardize must be"),
        (lambda: fa.fit(KEY, X, 1, noise_floor=2), "below 1"),
        (lambda: fa.fit_covariance(KEY, X, 1), "cov must be square"),
        (lambda: ica.fit(KEY, X, density="tanh"), "density must be one of"),
        (lambda: ica.fit(KEY, X, optimizer="adam"), "optax.adam"),
        (lambda: ica.fit(KEY, X, batch_size=0), "batch_size must be"),
        (lambda: kmeans.predict(X[:2], X), "must be a kmeans.Params"),
        (lambda: gmm.predict(CENTROIDS, X), "gmm.Params, not kmeans.Params"),
        (
            lambda: kmeans.predict(kmeans.Params(X[None]), X),
            r"centroids must have shape \(k, d\)",
        ),
        (
            lambda: fa.loss(FACTORS._replace(noise=np.ones(4)), X),
            "params.noise must have shape",
        ),
        (lambda: gmm.loss(MIXTURE._replace(scales=np.ones(2)), X), "for spherical"),
        (lambda: kmeans.update(CENTROIDS, X, np.full(20, 2)), "from 0 to 1"),
        (lambda: kmeans.update(CENTROIDS, X, X[:, 0]), "must be integers"),
        (
            lambda: gmm.m_step(MIXTURE, X, np.ones((20, 3))),
            r"resp must have shape \(20, 2\)",
        ),
        (lambda: fa.m_step(FACTORS, X, np.ones((20, 1))), "the pair"),
        (lambda: kmeans.predict(CENTROIDS, X[:, :2]), "x has 2 columns but params needs 3"),
        (lambda: gmm.log_prob(MIXTURE, X.T), r"x has 20 columns .* x\.T"),
        (lambda: fa.transform(FACTORS, X[:, :2]), "x has 2 columns"),
        (lambda: ica.transform(SOURCES, X[:, :2]), "x has 2 columns"),
        (lambda: pca.inverse_transform(AXES, X), "z has 3 columns .* each component"),
        (lambda: jaxunsup.check(CENTROIDS), "what a fit returned"),
        (lambda: kmeans.fit_from(kmeans.Params(X[:2] * np.nan), X), "starting params"),
        (
            lambda: pca.fit(np.ma.masked_greater(X, 1)),
            "Row 2 of x holds NaN or inf, in column 0",
        ),
    ],
)
def test_invalid_call_raises_error_that_names_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["kmeans", "gmm", "fa", "ica"])
def test_row_count_error_suggests_transpose_only_for_wide_data(name):
    with pytest.raises(ValueError, match="so transpose x"):
        FITS[name](np.ones((1, 2)))
    with pytest.raises(ValueError, match=r"must be one sample\.$"):
        FITS[name](np.ones((1, 1)))


def test_raw_key_matches_typed_key():
    raw, typed = (kmeans.init(key, X, 2) for key in (jax.random.PRNGKey(0), KEY))
    assert_allclose(raw.centroids, typed.centroids)


def test_integer_params_can_be_sampled():
    params = gmm.Params([0], [[5]], [[1]])
    assert_allclose(gmm.sample(KEY, params, 1000).mean(), 5, atol=0.1)
