"""The detection of rows that dominate several sources."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import FitWarning, Status, ica
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.faults import Cause
from jaxunsup.ica._outliers import _compute_tails, _merge_tails, find_outlying_rows
from tests.helpers import KEY, compute_source_correlations, f32, f64


@pytest.mark.parametrize("kind", ["laplace", "uniform"])
@pytest.mark.parametrize("amplitude", [30, 300, 1e4])
def test_corrupt_segment_is_reported_and_dropping_it_recovers_sources(amplitude, kind, rng):
    sources = getattr(rng, kind)(size=(5000, 4))
    x = f32(sources / sources.std() @ rng.normal(size=(4, 4)))
    x[1000:1050] += amplitude * rng.normal(size=(50, 4))
    with pytest.warns(FitWarning, match=r"Rows 100\d to 104\d of x"):
        fit = ica.fit(KEY, x)
    assert fit.status == Status.DEGENERATE
    corrupt = np.sort(np.argsort(f64(ica.log_prob(fit.params, x)))[:50])
    assert_array_equal(corrupt, np.arange(1000, 1050))
    params = ica.fit(KEY, np.delete(x, corrupt, 0)).params
    estimated = np.delete(ica.transform(params, x), corrupt, 0)
    assert (
        compute_source_correlations(np.delete(sources, corrupt, 0), estimated).min() > 0.995
    )


def test_outlier_range_spans_stream_chunks(rng):
    x, unmixing = f32(rng.laplace(size=(400, 3))), f32(np.eye(3))
    x[190:220] += 100
    chunks = [
        _compute_tails(unmixing, Rows(x[start : start + 100]), np.int32(start))
        for start in range(0, 400, 100)
    ]
    products, masses, row_range = functools.reduce(_merge_tails, jax.device_get(chunks))
    tails = np.maximum(np.abs(x) - 8, 0)
    assert_allclose(products, tails.T @ tails, rtol=1e-5)
    assert row_range.tolist() == [190, 219]
    assert masses.tolist() == [30, 30]


def test_outliers_take_precedence_over_low_rank(rng):
    sources = rng.laplace(size=(5000, 3))
    sources[1000:1050] += 300 * rng.normal(size=(50, 3))
    with pytest.warns(FitWarning, match=r"Rows 100\d to 104\d of x"):
        ica.fit(KEY, f32(sources @ rng.normal(size=(3, 4))))


@pytest.mark.parametrize("kind", ["corrupt", "shared scale", "rare pixels"])
def test_outliers_must_be_isolated_and_extreme_in_many_sources(kind, rng):
    sources = rng.laplace(size=(2000, 16))
    if kind == "corrupt":
        sources[100:140, :4] = rng.choice([-30, 30], (40, 4))
    elif kind == "shared scale":  # as in image patches
        sources = rng.normal(size=(2000, 16)) * np.minimum(
            rng.lognormal(0, 1.2, (2000, 1)), 15
        )
    else:  # as at the edges of scanned digits
        sources[[5, 700, 1900], :2] = 200
    scale = f32(sources.std(0))
    fault = find_outlying_rows(np.diag(scale), Rows(f32(sources / scale)), np.True_)
    expected = [Cause.OUTLYING_ROWS, 100, 139] if kind == "corrupt" else [0, 0, 0]
    assert fault.code.tolist() == expected


@pytest.mark.parametrize("kind", ["cauchy", "sparse", "lognormal"])
def test_heavy_tails_are_not_reported_as_outliers(kind, rng):
    sources = {
        "cauchy": rng.standard_cauchy((5000, 4)),
        "sparse": rng.normal(size=(5000, 4)) * (0.01 + (rng.random((5000, 4)) < 0.02)),
        "lognormal": rng.lognormal(0, 2, (5000, 4)),
    }[kind]
    assert ica.fit(KEY, f32(sources @ rng.normal(size=(4, 4)))).status == Status.CONVERGED
