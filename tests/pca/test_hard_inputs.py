"""Inputs on which naive float32 PCA fails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, pca
from tests.hard_inputs import compute_principal_variances
from tests.helpers import expect_warning_if, f32, f64

SOLVERS = ["eigh", "svd", "iterative"]
STANDARD_DEVIATIONS = np.r_[3, 2, 1, np.full(37, 0.2)]


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("scenario", ["offset", "outlier"])
@pytest.mark.parametrize("n", [30, 1000])
def test_small_variances_are_accurate(n, scenario, solver, rng):
    x = rng.normal(size=(n, 40)) * STANDARD_DEVIATIONS
    if scenario == "outlier":
        x[0] += 1e3 * n
    else:
        x += 1e4
    fit, expected = pca.fit(f32(x), 3, solver=solver), compute_principal_variances(f32(x))
    assert_allclose(fit.params.variances, expected[:3], rtol=5e-3)
    assert_allclose(fit.loss, expected[3:].sum(), rtol=5e-3)
    assert_allclose(pca.loss(fit.params, f32(x)), fit.loss, rtol=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("n", [30, 1000])
def test_small_variances_are_accurate_with_row_of_fill_values(n, solver, rng):
    x = f32(rng.normal(size=(n, 40)) * STANDARD_DEVIATIONS)
    x[0] = 1e6
    fit = pca.fit(x, 3, solver=solver)
    assert_allclose(fit.params.variances, compute_principal_variances(x)[:3], rtol=5e-3)
    assert_allclose(pca.loss(fit.params, x), fit.loss, rtol=1e-5)


@pytest.mark.parametrize("scenario", ["scales", "fill value", "duplicate"])
@pytest.mark.parametrize("solver", ["eigh", "svd"])
def test_small_variances_are_accurate_with_dominant_column(solver, scenario, rng):
    x = rng.normal(size=(1000, 40)) @ (np.eye(40) + 0.1 * rng.normal(size=(40, 40)))
    if scenario == "scales":
        x *= rng.permutation(np.logspace(-7, 7, 40))
    elif scenario == "fill value":
        x[7, 5] = 1e12
    else:
        x[:, [5, 9]] = [1e6, 3e6] * x[:, [5]]
    rank, x = 39 if scenario == "duplicate" else 40, f32(x)
    params = pca.fit(x, solver=solver).params
    assert_allclose(
        params.variances[:rank], compute_principal_variances(x)[:rank], rtol=5e-3
    )
    whitened = f64(pca.transform(params, x, whiten=True))
    assert_allclose(whitened.std(0), np.arange(40) < rank, rtol=0.01)


@pytest.mark.parametrize(("n", "k", "solver"), [(30, None, "auto"), (1000, 3, "iterative")])
def test_warning_reports_variances_lost_to_dominant_column(n, k, solver, rng):
    x = f32(rng.normal(size=(n, 40)) * np.where(np.arange(40) == 5, 1e9, 1))
    with pytest.warns(FitWarning, match=r"Column 5 .* first 1 are zero.* standardize=True"):
        assert pca.fit(x, k, solver=solver).status == Status.DEGENERATE


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("n", [30, 1000])
def test_variances_beyond_rank_of_duplicate_columns_are_zero(n, solver, offset, rank, rng):
    columns = rng.normal(size=(n, rank))[:, np.arange(40) % rank]
    x = f32(offset + columns * rng.uniform(1, 2, 40))
    with expect_warning_if(rank < 3, f"rank {rank}"):
        params = pca.fit(x, 3, solver=solver).params
    expected = compute_principal_variances(x)[:3] * (np.arange(3) < rank)
    assert_allclose(params.variances, expected, rtol=1e-3)


def test_rounding_of_mean_does_not_raise_rank_of_wide_data(rng):
    x = f32(1e4 + rng.normal(size=(30, 400)))
    assert np.count_nonzero(pca.fit(x).params.variances) == 29


@pytest.mark.parametrize("solver", ["eigh", "svd"])
def test_whitening_is_accurate_on_ill_conditioned_data(solver, rng):
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    x = f32(rng.normal(size=(500, 4)) * [1, 1e-2, 1e-4, 1e-9] @ rotation)
    with pytest.warns(FitWarning, match="rank 3"):
        params = pca.fit(x, 4, solver=solver).params
    assert_allclose(pca.transform(params, x, whiten=True).std(0), [1, 1, 1, 0], rtol=0.01)


@pytest.mark.parametrize("solver", ["auto", "iterative"])
def test_leading_axis_is_accurate_on_flat_spectrum(solver, rng):
    x = rng.normal(size=(600, 200))
    expected = np.linalg.svd(x - x.mean(0), full_matrices=False)[2][0]
    assert abs(f64(pca.fit(x, 1, solver=solver).params.components[0]) @ expected) > 0.99999
