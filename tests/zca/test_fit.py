"""ZCA whitening, compared with SciPy's matrix power."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power

from jaxunsup import FitWarning, Status, zca
from tests.helpers import f32, f64, make_factor_data


@pytest.mark.parametrize(("n", "eps"), [(240, 0), (240, 0.5), (5, 0.01)])
def test_whitening_is_inverse_square_root_of_covariance(n, eps, rng):
    x = make_factor_data(rng, n) + f32(100)
    fit = zca.fit(x, eps=eps)
    expected = fractional_matrix_power(np.cov(f64(x).T, bias=True) + eps * np.eye(8), -0.5)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params.whitening, expected, atol=1e-4 * expected.max())
    assert_allclose(fit.loss, zca.loss(fit.params, x), rtol=1e-4, atol=1e-9)
    reconstruction = zca.inverse_transform(fit.params, zca.transform(fit.params, x))
    assert_allclose(reconstruction, x, rtol=1e-6)


def test_rank_deficient_data_warns_and_is_whitened_within_its_span(rng):
    x = make_factor_data(rng)
    x[:, 7] = x[:, 0]
    with pytest.warns(FitWarning, match="rank 7.*eps > 0"):
        fit = zca.fit(x)
    variances = np.linalg.eigvalsh(np.cov(f64(zca.transform(fit.params, x)).T, bias=True))
    assert_allclose(variances, [0] + [1] * 7, atol=1e-4)
    assert_allclose(fit.loss, zca.loss(fit.params, x), rtol=1e-4)


def test_invalid_arguments_raise_value_error(rng):
    x = make_factor_data(rng)
    for eps in (-1, np.inf):
        with pytest.raises(ValueError, match="eps"):
            zca.fit(x, eps=eps)
    x[3, 0] = np.nan
    with pytest.raises(ValueError, match="Row 3"):
        zca.fit(x)
