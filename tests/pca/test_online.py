"""Incremental PCA: `online_init` and `online_step`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import IncrementalPCA

from jaxunsup import pca
from tests.helpers import f32, f64, make_factor_data
from tests.online import BATCH_SIZE, D, run_steps, scan_steps

pytestmark = pytest.mark.slow


def test_variances_do_not_drift_over_many_small_steps(rng):
    batches = f32(rng.normal(size=(50000, 4, D)) * [3, 1, 0.2])
    state = pca.online_init(batches[:15].reshape(-1, D), D)
    expected = np.linalg.eigvalsh(np.cov(batches.reshape(-1, D).T, bias=True))[::-1]
    assert_allclose(
        scan_steps(pca, state, batches[15:]).params.variances, expected, rtol=2e-4
    )


def test_small_variance_accumulates_from_steps_below_rounding_error(rng):
    batches = f32(rng.normal(size=(5000, 8, 2)) * [1e4, 0.05])
    state = pca.online_init(batches[0] * f32([1, 0]), 2, sample_weight=np.full(8, 5000))
    variances = scan_steps(pca, state, batches).params.variances
    assert_allclose(variances[1], 0.05**2 / 2, rtol=0.03)


@pytest.mark.parametrize(("batch_size", "d"), [(BATCH_SIZE, 12), (4, 12), (1, 3)])
def test_result_is_exact_on_few_columns(batch_size, d, rng):
    mixing = np.linalg.qr(rng.normal(size=(d, d)))[0] * np.logspace(0, -3, d)[:, None]
    trend = np.sort(rng.normal(size=(50 * batch_size, d)), 0)[:, :1] * mixing[0]
    x = f32(trend + rng.normal(size=trend.shape) @ mixing + 3)
    batches = x.reshape(-1, batch_size, d)
    params = run_steps(pca, pca.online_init(batches[0], d), batches[1:]).params
    _, singular_values, axes = np.linalg.svd(f64(x) - f64(x).mean(0), full_matrices=False)
    assert_allclose(params.variances, singular_values**2 / len(x), rtol=1e-3)
    assert_allclose(np.abs(f64(params.components) @ axes.T), np.eye(d), atol=5e-3)
    assert_allclose(params.total_variance, f64(x).var(0).sum(), rtol=1e-5)


@pytest.mark.parametrize("batch_size", [20, 100])
def test_truncated_loss_is_below_sklearn_incremental_pca(batch_size, rng):
    x = make_factor_data(rng, 2000, 80, k=30, noise=2)
    batches = x.reshape(-1, batch_size, 80)
    state = run_steps(pca, pca.online_init(batches[0], 5), batches[1:])
    reference = IncrementalPCA(5, batch_size=batch_size).fit(x)
    residuals = x - reference.inverse_transform(reference.transform(x))
    assert pca.loss(state.params, x) < np.square(residuals).sum(1).mean()
