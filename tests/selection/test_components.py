"""The rules for the number of principal components."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine

from jaxunsup import pca, selection
from tests.helpers import KEY, f32, f64, make_factor_data

slow = pytest.mark.slow


def compute_ppca_log_prob(x, k, scale):
    mean, z = x.mean(0), (x - x.mean(0)) / scale
    _, values, axes = np.linalg.svd(z / len(x) ** 0.5, full_matrices=False)
    variances = np.r_[values[:k] ** 2, [np.mean(values[k:] ** 2) for _ in values[k:]]]
    scores = (x - mean) / scale @ axes.T
    terms = np.square(scores) / variances + np.log(2 * np.pi * variances)
    return -terms.sum(1) / 2 - np.log(scale * np.ones(x.shape[1])).sum()


@pytest.mark.parametrize("standardize", [False, pytest.param(True, marks=slow)])
def test_pca_log_prob_keeps_noise_below_rounding_of_total_variance(standardize):
    x = f32(load_wine().data)
    full = pca.fit(x, standardize=standardize).params
    scale = x.std(0) if standardize else 1
    direct = pca.fit(x, 11, standardize=standardize).params
    constructed = pca.Params(*full[:2], full.components[:1], full.variances[:1], *full[4:])
    for params in (full, direct, pca.truncate(full, 11), constructed):
        expected = compute_ppca_log_prob(f64(x), len(params.variances), scale)
        assert_allclose(pca.log_prob(params, x), expected, rtol=1e-3)


def test_k_for_variance_returns_fewest_components():
    variances = np.array([5.0, 3, 1.5, 0.5, 0])
    params = pca.Params(np.zeros(5), np.ones(5), np.eye(5), variances, 10.0)
    result = jax.vmap(selection.k_for_variance, (None, 0))(
        params, f32([0, 0.5, 0.8, 0.81, 1])
    )
    assert result.tolist() == [1, 1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"keep 80.00% of the variance"):
        selection.k_for_variance(pca.truncate(params, 2), 0.9)
    with pytest.raises(ValueError, match="share is a fraction"):
        selection.k_for_variance(params, 90)


@slow
@pytest.mark.parametrize(("n", "d", "standardize"), [(300, 12, True), (20, 50, False)])
def test_parallel_analysis_thresholds_match_simulated_noise(n, d, standardize, rng):
    x, weight = make_factor_data(rng, 2 * n, d, k=3), np.arange(2 * n) < n
    result = selection.parallel_analysis(
        KEY, x, standardize=standardize, sample_weight=weight
    )
    noise = rng.normal(size=(500, n, d))
    noise = (noise - noise.mean(1, keepdims=True)) / noise.std(1, keepdims=True)
    noise *= 1 if standardize else x[:n].std(0)
    expected = np.quantile(np.linalg.svd(noise, compute_uv=False) ** 2 / n, 0.95, axis=0)
    assert result.k == 3
    assert_allclose(result.thresholds[: min(n - 1, d)], expected[: n - 1], rtol=0.06)
