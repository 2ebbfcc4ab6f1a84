"""Rotations of loadings and scores."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, fa, pca
from tests.helpers import f32, f64, make_factor_data

LOADINGS = np.array(
    [
        [-0.91, 0.14, -0.14],
        [0.96, 0.0, -0.13],
        [0.94, -0.17, -0.04],
        [0.88, 0.29, 0.15],
        [-0.69, 0.45, 0.18],
        [0.86, -0.38, 0.24],
    ]
)
# The first two rotated rows, from GPArotation in R 4.2.2 with eps = 1e-9.
GPAROTATION_LOADINGS = {
    "quartimax": [[-0.9253, -0.0441, 0.0957], [0.9435, 0.0591, 0.2116]],
    "oblimin": [[-0.4214, -0.5526, 0.0145], [0.8354, 0.0171, -0.2639]],
}
SLOW_METHODS = [
    pytest.param(method, marks=pytest.mark.slow)
    for method in ("quartimax", "promax", "oblimin")
]


@pytest.mark.slow
@pytest.mark.parametrize("method", GPAROTATION_LOADINGS)
def test_rotate_matches_gparotation(method):
    loadings = fa.rotate(LOADINGS, method).loadings
    assert_allclose(loadings[:2], GPAROTATION_LOADINGS[method], atol=1e-4)


@pytest.mark.parametrize("method", ["varimax", *SLOW_METHODS])
def test_rotate_recovers_simple_structure_from_any_rotation_and_scale(method, rng):
    expected = np.kron(np.eye(3), [[0.8], [0.6]]) * [1, 0.9, 0.8]
    expected[5] = 0
    saddle_point = np.array([[1, 1, 0], [1, -1, 0], [0, 0, 2**0.5]]) / 2**0.5
    for rotation_matrix in (saddle_point, np.linalg.qr(rng.normal(size=(3, 3)))[0]):
        for scale in (1, 1e-20, 1e20):
            loadings, correlations = fa.rotate(expected @ rotation_matrix * scale, method)
            assert_allclose(f64(loadings) / scale, expected, atol=2e-5)
            assert_allclose(correlations, np.eye(3), atol=2e-5)
    loadings, correlations = map(f64, fa.rotate(LOADINGS, method))
    assert_allclose(loadings @ correlations @ loadings.T, LOADINGS @ LOADINGS.T, atol=1e-5)
    with pytest.raises(ValueError, match="Row 2 of loadings"):
        fa.rotate(np.where(LOADINGS == 0.94, np.nan, LOADINGS), method)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["varimax", "promax", "oblimin"])
def test_rotate_gradient_matches_central_difference_under_vmap(method, rng):
    def compute_objective(loadings):
        rotated, correlations = fa.rotate(loadings, method)
        return (rotated**3).sum() + correlations.sum()

    direction, batch = rng.normal(size=LOADINGS.shape), f32([LOADINGS, np.nan * LOADINGS])
    gradients = jax.jit(jax.vmap(jax.grad(compute_objective)))(batch)
    with jax.enable_x64():
        upper, lower = (compute_objective(LOADINGS + h * direction) for h in (1e-5, -1e-5))
        expected = float(upper - lower) / 2e-5
    assert_allclose(np.vdot(f64(gradients[0]), direction), expected, rtol=1e-3)


@pytest.mark.slow
def test_rotate_only_fixes_sign_of_single_factor():
    loadings = fa.rotate(-LOADINGS[:, :1], "promax").loadings
    assert_allclose(loadings, LOADINGS[:, :1], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["varimax", "promax", "oblimin"])
def test_rotate_ignores_zero_factor(method):
    loadings, correlations = fa.rotate(LOADINGS * [1, 0, 1], method, n_init=1)
    expected = fa.rotate(LOADINGS[:, ::2], method, n_init=1)
    assert_allclose(loadings, np.c_[expected.loadings, np.zeros(6)], atol=2e-5)
    assert_allclose(correlations[:2, :2], expected.correlations, atol=2e-5)


@pytest.mark.slow
def test_rotate_warns_of_collinear_factors_and_max_iter():
    with pytest.warns(FitWarning, match="nearly the same.*standardize=True"):
        fa.rotate(LOADINGS * np.logspace(4, 0, 6)[:, None], "promax")
    with pytest.warns(FitWarning, match="all 1 iterations"):
        fa.rotate(LOADINGS, max_iter=1)


@pytest.mark.slow
def test_rotated_pca_scores_preserve_reconstruction(rng):
    x = make_factor_data(rng, k=3)
    params = pca.fit(x, 3).params
    whitened = pca.transform(params, x, whiten=True)
    loadings, correlations = fa.rotate(params.loadings, "oblimin")
    scores = f64(fa.rotate_scores(whitened, params.loadings, loadings))
    assert_allclose(np.cov(scores.T, bias=True), correlations, atol=1e-5)
    expected = pca.inverse_transform(params, whitened, whiten=True)
    assert_allclose(scores @ f64(loadings).T + f64(params.mean), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: fa.rotate(fa.Params(np.zeros(6), LOADINGS, np.ones(6))),
            "standardized_loadings",
        ),
        (lambda: fa.rotate(LOADINGS.T), "transpose it"),
        (lambda: fa.rotate(LOADINGS[0]), r"shape \(d, k\)"),
        (lambda: fa.rotate(LOADINGS, "varmax"), "method must be one of"),
        (lambda: fa.rotate_scores(LOADINGS, LOADINGS, LOADINGS[1:]), "rotated has shape"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
