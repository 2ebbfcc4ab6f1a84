"""Inputs on which naive float32 EM fails. The fits use the default options."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import FitWarning, Status, gmm
from tests.hard_inputs import (
    FILL_LOCATIONS,
    FILL_VALUES,
    WIDE_RANGE_GENERATORS,
    make_clusters_with_fill,
    split_by_label,
)
from tests.helpers import COVARIANCE_TYPES, KEY, expect_warning_if, f32, is_same_partition

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@pytest.mark.parametrize("make_data", WIDE_RANGE_GENERATORS)
def test_fit_resolves_clusters_in_wide_dynamic_range(make_data, covariance, rng):
    x, labels = make_data(rng)
    params = gmm.fit(KEY, x, 4, covariance=covariance).params
    assert is_same_partition(gmm.predict(params, x), labels)
    expected = np.mean([cluster.var(0) for cluster in split_by_label(x, labels)])
    assert_allclose(np.einsum("kii->ki", params.covariances).mean(), expected, rtol=1e-3)


@pytest.mark.parametrize("location", FILL_LOCATIONS)
@pytest.mark.parametrize("fill_value", FILL_VALUES)
@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_fill_values_form_separate_component(covariance, fill_value, location, rng):
    x, labels = make_clusters_with_fill(rng, fill_value, location)
    collapses = covariance != "tied" and (covariance, location) != ("spherical", "cells")
    with expect_warning_if(collapses, "collapsed.*missing data"):
        fit = gmm.fit(KEY, x, 4, covariance=covariance)
    predicted = np.asarray(gmm.predict(fit.params, x))
    assert is_same_partition(predicted, labels)
    assert_allclose(gmm.loss(fit.params, x), fit.loss, rtol=1e-5, atol=1e-5)
    inlier_means = np.asarray(fit.params.means)[np.unique(predicted[labels < 3])]
    assert_allclose(np.sort(inlier_means[:, 0]), [0, 14, 28], atol=0.3)


@pytest.mark.parametrize("fill_value", FILL_VALUES)
@pytest.mark.parametrize("is_dense", [False, True])
def test_outlier_is_assigned_to_widest_component(is_dense, fill_value):
    scales = f32([[1e-3], [2e-3], [1e-3]])
    if is_dense:
        scales = scales[:, :, None] * f32([[[1, 0], [0.5, 1]]])
    params = gmm.Params(np.zeros(3), np.eye(3, 2), scales)
    x = f32([[fill_value, fill_value], [np.inf, 0]])
    assert gmm.predict(params, x).tolist() == [1, -1]
    assert_array_equal(gmm.e_step(params, x), [[0, 1, 0], [np.nan] * 3])
    log_prob = gmm.log_prob(params, x)[0]
    assert log_prob == -np.inf if abs(fill_value) > 1e16 else -np.inf < log_prob < -1e12


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_predict_ignores_shift_in_column_that_was_constant(covariance, rng):
    labels = np.arange(400) % 4
    x = f32(np.c_[14 * labels + rng.normal(size=400), np.zeros(400)])
    with pytest.warns(FitWarning, match="column 1 is constant"):
        params = gmm.fit(KEY, x, 4, covariance=covariance).params
    assert is_same_partition(gmm.predict(params, x + f32([0, 16])), labels)


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_wide_components_do_not_inflate_small_variances(covariance, rng):
    labels = np.arange(400) % 4
    means, scales = np.array([-1000, 0, 1000, 2000]), np.array([1e-2, 1e-3, 100, 100])
    x = f32(means[labels, None] + scales[labels, None] * rng.normal(size=(400, 2)))
    params = gmm.fit(KEY, x, 4, covariance=covariance).params
    order = np.argsort(params.means[:, 0])
    expected = [cluster.var(0).sum() for cluster in split_by_label(x, labels)]
    assert_allclose(np.einsum("kii->k", params.covariances)[order], expected, rtol=1e-3)


def test_fit_finds_clusters_in_one_of_many_columns(rng):
    labels, x = np.arange(400) % 4, rng.normal(size=(400, 12))
    x[:, 0] += 12 * labels
    x *= np.logspace(-3, 3, 12)
    for seed in range(5):
        params = gmm.fit(jax.random.key(seed), x, 4).params
        assert is_same_partition(gmm.predict(params, x), labels)


@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
@pytest.mark.parametrize("point_count", [1, 2, 3])
def test_too_few_distinct_points_give_degenerate_status(point_count, covariance):
    labels = np.arange(400) % point_count
    x = f32(np.eye(3, 2)[labels])
    with pytest.warns(FitWarning, match="collapsed|constant"):
        fit = gmm.fit(KEY, x, 4, covariance=covariance)
    assert (fit.restarts.status == Status.DEGENERATE).all()
    assert np.isfinite(fit.loss)
    assert is_same_partition(gmm.predict(fit.params, x), labels)


def test_initialization_is_invariant_to_column_scales(rng):
    labels = np.arange(400) % 2
    x = np.c_[100 * rng.normal(size=400), labels + 0.05 * rng.normal(size=400)]
    assert is_same_partition(gmm.predict(gmm.fit(KEY, x, 2).params, x), labels)


@pytest.mark.parametrize("redundancy", ["multiples", "constants"])
def test_redundant_columns_do_not_change_labels(redundancy, rng):
    column = f32(100 * rng.normal(size=(300, 1)) + 400 * (np.arange(300) % 2)[:, None])
    if redundancy == "multiples":
        x = np.c_[column, 2 * column, 3 * column]
    else:
        x = np.c_[column, 0 * column + 3.1, 0 * column]
    with pytest.warns(FitWarning, match="column 1 is constant or follows"):
        fit = gmm.fit(KEY, x, 2)
    assert fit.status == Status.DEGENERATE
    assert fit.restarts.n_iter.max() < 500
    expected = gmm.predict(gmm.fit(KEY, column, 2).params, column)
    assert is_same_partition(gmm.predict(fit.params, x), expected)


def test_non_degenerate_restart_is_preferred_to_collapsed_restart(rng):
    fit = gmm.fit(KEY, rng.normal(size=(150, 2)), 10, n_init=64, refine=False)
    losses, is_collapsed = fit.restarts.loss, fit.restarts.status == Status.DEGENERATE
    assert losses[is_collapsed].min() < fit.loss == losses[~is_collapsed].min()
    assert 150 * fit.params.weights.min() > 3


def test_initial_params_do_not_overflow_with_outliers_in_two_columns():
    x = np.zeros((400, 2), np.float32)
    x[0], x[1:200:2, 1], x[32, 1] = [3e32, 1], np.arange(100), 1e12
    with pytest.warns(FitWarning, match="collapsed"):
        fit = gmm.fit(KEY, x, 4, covariance="spherical")
    assert fit.params.means.max() == pytest.approx(3e32)
