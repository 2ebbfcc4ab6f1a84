"""Numerically hard inputs that several models, or `standardize`, must handle alike."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, fa, gmm, ica, kmeans, pca, standardize, zca
from jaxunsup._engine.stats.quantization import _estimate_steps
from tests.hard_inputs import make_offset_clusters, make_one_factor_data
from tests.helpers import KEY, expect_warning_if, f32, f64, is_same_partition


@pytest.mark.parametrize(
    "fit",
    [pca.fit, zca.fit, lambda x: fa.fit(KEY, x, 1), lambda x: ica.fit(KEY, x)],
    ids=["pca", "zca", "fa", "ica"],
)
def test_warning_names_dominant_outlier_row(fit, rng):
    x = f32(make_one_factor_data(rng))
    x[17] = [1e10, 1e10, 2e10, 1e10, 1e10]
    with pytest.warns(FitWarning, match="Row 17 of x .* column 2"):
        assert fit(x).status == Status.DEGENERATE


@pytest.mark.parametrize("model", [pca, fa], ids=["pca", "fa"])
def test_loss_accounts_for_rounding_of_mean(model, rng):
    x = f32(1e-4 * make_one_factor_data(rng) + [48.85, -122.3, 35.7, 139.7, -70.6])
    fit = fa.fit(KEY, x, 1) if model is fa else pca.fit(x, 1)
    assert_allclose(fit.loss, model.loss(fit.params, x), rtol=1e-6)
    assert fit.history[-1] == fit.restarts.loss.min() == fit.loss


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-27, 1e25])
def test_fits_handle_scales_whose_squares_exceed_float32_range(scale, rng):
    x, labels = make_offset_clusters(rng)
    x = f32((x - 1e4) * np.float64(scale))
    with expect_warning_if(scale > 1, "too large or too small"):
        fit = kmeans.fit(KEY, x, 4)
    assert is_same_partition(kmeans.predict(fit.params, x), labels)
    assert is_same_partition(gmm.predict(gmm.fit(KEY, x, 4).params, x), labels)
    with pytest.warns(FitWarning, match="too large or too small"):
        pca.fit(x, 1)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_standardize_handles_extreme_columns(is_weighted, rng):
    """With 10,000 rows, the initial sample of rows misses the rare values."""
    x = np.zeros((10000, 5))
    x[:, 0], x[:, 1] = rng.normal(size=10000), 9.97e36
    x[1, 0], x[[1, 2], 2], x[:, 3] = 1e30, 1e-25, 1e10 + 1024 * (np.arange(10000) % 9 == 0)
    x[:, 4] = 1e-30 * rng.normal(size=10000)
    weight = np.arange(10000) % 7 != 3 if is_weighted else None
    included = f64(f32(x))[weight if is_weighted else ...]
    z, mean, scale = standardize(f32(x), sample_weight=weight)
    expected_scale = np.where([1, 0, 1, 0, 1], included.std(0), [0, 1, 0, 1e10, 0])
    assert_allclose(scale, expected_scale, rtol=1e-3)
    assert_allclose((mean - included.mean(0)) / expected_scale, 0, atol=1e-5)
    assert np.abs(z[:, 1]).max() == 0 < np.abs(z[:, 3]).max() < 1e-6


def test_float32_quantization_is_detected_in_float64(rng):
    values = f64(f32(rng.normal(size=(1, 2048))))
    expected = np.sqrt(np.square(f64(np.spacing(f32(values)))).mean(1))
    assert_allclose(_estimate_steps(values, np.ones(1))[0], expected, rtol=0.2)
