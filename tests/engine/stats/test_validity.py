"""Detecting invalid values in the data."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxunsup
from jaxunsup import pca, zca
from tests.engine.helpers import (
    AXES,
    CENTROIDS,
    FACTORS,
    FITS,
    MIXTURE,
    MODELS,
    SOURCES,
    TIMESTAMPS,
    X,
    fit_model,
)
from tests.helpers import record_compilations


@pytest.mark.parametrize("name", [*MODELS, "zca"])
@pytest.mark.parametrize("weighted", [False, True])
def test_nan_in_large_host_array_raises_before_compiling(name, weighted):
    x, weight = np.ones((9001, 7)), np.ones(9001) if weighted else None
    x[8000, 5] = np.nan
    fit = (
        zca.fit if name == "zca" else lambda x, **options: fit_model(name, x, 2, **options)
    )
    message = "Row 8000 of x holds NaN or inf, in column 5"
    with record_compilations() as names, pytest.raises(ValueError, match=message):
        fit(x, sample_weight=weight)
    assert names == []


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", FITS)
def test_non_finite_host_value_raises_before_compiling(name, value):
    x = np.ones((30, 37))  # No other test compiles this width.
    x[4, 2] = value
    with record_compilations() as names, pytest.raises(ValueError, match=r"Row 4 .* 2\."):
        FITS[name](x)
    assert names == []


def test_timestamps_in_integer_jax_array_are_rejected():
    x = jnp.asarray(TIMESTAMPS.astype(np.int32))
    with pytest.raises(ValueError, match=r"Column 1 .* Subtract an offset .* x64"):
        pca.fit(x)
    assert pca.fit(x.at[:, 1].set(1_700_000_001)).status == jaxunsup.Status.CONVERGED


@pytest.mark.parametrize("params", [CENTROIDS, MIXTURE, FACTORS, AXES, SOURCES])
def test_loss_is_nan_for_invalid_values(params):
    model = getattr(jaxunsup, type(params).__module__.split(".")[1])
    ones, with_nan = np.ones(20), np.r_[X[1:], [[0, np.nan, 0]]]
    assert np.isfinite(model.loss(params, X, sample_weight=ones))
    for x, weight in [(with_nan, ones), (X, 0 * ones), (X, np.r_[-1, ones[1:]])]:
        assert np.isnan(model.loss(params, x, sample_weight=weight))
