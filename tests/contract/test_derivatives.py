"""Derivatives through fits, compared with central differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_wine

from jaxunsup import Status, fa, gmm, ica, kmeans, pca, zca
from tests.derivatives import Problem, Program, assert_close_in_norm, assert_gradients_match
from tests.helpers import KEY, f32, make_blobs, make_factor_data, make_mixed_sources

pytestmark = pytest.mark.slow


def create_rng():
    return np.random.default_rng(0)


def bind_fit(model, k, **options):
    keys = () if model is pca else (KEY,)
    options = options if model is pca else {"n_init": 1, **options}
    return lambda x, weight, tol: model.fit(
        *keys, x, k, tol=tol, sample_weight=weight, **options
    )


def bind_fit_from(model, **options):
    return lambda x, weight, tol, params: model.fit_from(
        params, x, tol=tol, sample_weight=weight, **options
    )


def fit_zca(x, weight, _, eps=0.0):
    return zca.fit(x, eps=eps, sample_weight=weight)


def fit_fa_with_floor(x, weight, tol, noise_floor):
    params = fa.Params(np.zeros(8), NOISE[:8, :2], np.ones(8))
    return fa.fit_from(params, x, tol=tol, noise_floor=noise_floor, sample_weight=weight)


def fit_fa_to_covariance(x, weight, tol):
    x = jnp.where(weight[:, None] > 0, x, 0)
    weight = jnp.where(weight > 0, weight, 0)[:, None]
    weight = weight / weight.sum()
    centered = x - (weight * x).sum(0, keepdims=True)
    return fa.fit_covariance(KEY, (weight * centered).T @ centered, 3, tol=tol)


def fit_tied_gmm(x, weight, tol, duplicates_column):
    x = x.at[:, -1].set(jnp.where(duplicates_column, 2 * x[:, 0], x[:, -1]))
    return bind_fit(gmm, 3, covariance="tied")(x, weight, tol)


def create_full_gmm_problem(x, **options):
    """Pad `x` to a common row count, so that these problems share their programs."""
    params = gmm.Params(np.zeros(3), x[[0, 1, -1]], np.tile(2 * np.eye(3), (3, 1, 1)))
    padding_count = len(TWO_OUTLIERS) + 3 - len(x)
    return Problem(FULL_GMM, x, (params,), padding_count=padding_count, **options)


NOISE = create_rng().normal(size=(300, 60))
BLOBS, _ = make_blobs(create_rng(), gap=4.5)
BLOBS_AND_NOISE = np.c_[BLOBS, NOISE[:240, -1]]
TWO_OUTLIERS = np.r_[make_blobs(create_rng(), k=2)[0], f32([[40, 50, -60], [43, 48, -61]])]
# The clusters overlap so much that plain EM converges very slowly.
FLAT_LIKELIHOOD, _ = make_blobs(create_rng(), 3000, 2, 2, gap=1.5)
FACTORS = make_factor_data(create_rng())
NARROW = make_factor_data(create_rng(), 300, 4, 3)
WIDE = make_factor_data(create_rng(), 20, 40, 3)
WINE = load_wine().data
SOURCES = make_mixed_sources(create_rng())[0]
LIGHT_TAILS = np.c_[create_rng().uniform(size=(1000, 2)), SOURCES[:, :1]] @ (
    np.eye(3) + 0.3
)
GRADED = NOISE[:, :4] * [1, 0.1, 0.01, 1e-4] @ np.linalg.qr(NOISE[:4, 4:8])[0]

FULL_GMM = Program(bind_fit_from(gmm), "forward")
TIED_GMM = Program(fit_tied_gmm)
FA = Program(fit_fa_with_floor, "forward")
PCA = Program(bind_fit(pca, 3), "forward")
ZCA = Program(fit_zca, "forward")

PROBLEMS = {
    "kmeans": Problem(
        Program(bind_fit_from(kmeans), "forward"), BLOBS, (kmeans.Params(BLOBS[:3]),)
    ),
    "kmeans restarts": Problem(Program(bind_fit(kmeans, 3, n_init=4), "reverse"), BLOBS),
    "gmm": create_full_gmm_problem(BLOBS),
    "gmm collapsed": create_full_gmm_problem(TWO_OUTLIERS, status=Status.DEGENERATE),
    "gmm flat likelihood": Problem(Program(bind_fit(gmm, 2)), FLAT_LIKELIHOOD),
    "gmm restarts": Problem(Program(bind_fit(gmm, 3, n_init=3, covariance="diag")), BLOBS),
    "gmm spherical": Problem(
        Program(bind_fit_from(gmm)),
        BLOBS,
        (gmm.Params(np.zeros(3), BLOBS[[0, 1, -1]], np.ones((3, 1))),),
    ),
    "gmm tied": Problem(TIED_GMM, BLOBS_AND_NOISE, (False,)),
    "gmm duplicate column": Problem(TIED_GMM, BLOBS_AND_NOISE, (True,), Status.DEGENERATE),
    "fa": Problem(FA, FACTORS, (1e-6,)),
    "fa variance floor": Problem(FA, FACTORS, (0.2,), Status.DEGENERATE),
    "fa heywood": Problem(
        Program(bind_fit(fa, 5, n_init=8)), WINE, status=Status.DEGENERATE, step_size=1e-4
    ),
    "fa wide": Problem(Program(bind_fit(fa, 3)), WIDE),
    "fa singular covariance": Problem(Program(fit_fa_to_covariance, "reverse"), WIDE),
    "pca": Problem(PCA, NARROW),
    "pca ill-conditioned": Problem(PCA, GRADED, step_size=1e-6),
    "pca wide": Problem(PCA, WIDE),
    "pca standardized svd": Problem(
        Program(bind_fit(pca, 3, standardize=True, solver="svd")), WINE
    ),
    "pca iterative": Problem(Program(bind_fit(pca, 3, solver="iterative")), NOISE),
    "ica": Problem(Program(bind_fit(ica, 3), "forward"), LIGHT_TAILS),
    "ica logistic": Problem(
        Program(bind_fit_from(ica, density="logistic")),
        SOURCES,
        (ica.Params(np.zeros(3), np.eye(3), np.ones(3), np.zeros(3)),),
    ),
    "ica reduced": Problem(
        Program(bind_fit(ica, 3), "reverse"), make_mixed_sources(create_rng(), d=6)[0]
    ),
    "zca": Problem(ZCA, NARROW),
    "zca ill-conditioned": Problem(ZCA, GRADED, step_size=2e-8),
    "zca wide": Problem(ZCA, WIDE[:8, :12], (0.1,)),
    "zca wide, no eps": Problem(ZCA, WIDE[:8, :12], (0.0,), Status.DEGENERATE),
}
MODEL_NAMES = {"kmeans", "gmm", "fa", "pca", "ica", "zca"}
FORWARD_MODE = MODEL_NAMES | {"gmm collapsed", "fa heywood", "pca iterative"}
SECOND_ORDER = MODEL_NAMES | {
    "kmeans restarts",
    "fa singular covariance",
    "pca wide",
    "ica reduced",
    "zca wide, no eps",
}
assert PROBLEMS.keys() >= FORWARD_MODE | SECOND_ORDER


@pytest.fixture(autouse=True)
def _enable_x64():
    with jax.enable_x64():
        yield


# The module scope orders the tests by problem, so one worker traces each program.
@pytest.fixture(scope="module", params=PROBLEMS)
def name(request):
    return request.param


def test_float64_derivatives_match_central_differences(name):
    problem = PROBLEMS[name]
    expected_tangents, expected_product = problem.central_differences
    assert_gradients_match(problem, expected_tangents, np.float64, 1e-5)
    result = problem.differentiate(problem.cotangent)
    if name in FORWARD_MODE:
        tangents = result.tangents or problem.program.compute_tangents(
            problem.args, problem.point, problem.direction
        )
        for field, expected in expected_tangents.items():
            assert_close_in_norm(tangents[field], expected, 1e-5, field)
    if name in SECOND_ORDER:
        for actual, expected in zip(result.hessian_product, expected_product, strict=True):
            assert_close_in_norm(actual, expected, 1e-5, "Hessian-vector product")


def test_float32_gradients_match_float64_at_default_tol(name):
    problem = PROBLEMS[name]
    if name.endswith("ill-conditioned"):
        # Compare whole gradients, since their terms nearly cancel along any one direction.
        for field in problem.cotangent:
            cotangent = {key: a * (key == field) for key, a in problem.cotangent.items()}
            single, double = (
                problem.differentiate(cotangent, dtype).gradients
                for dtype in (np.float32, np.float64)
            )
            for actual, expected in zip(single, double, strict=True):
                assert_close_in_norm(actual, expected, 1e-2, field)
        return
    expected_tangents = problem.central_differences[0]
    if name == "gmm collapsed":
        # The loss depends on the variance floor, which depends on the dtype.
        expected_tangents = expected_tangents | {"loss": 0 * expected_tangents["loss"]}
    assert_gradients_match(problem, expected_tangents, np.float32, 1e-2)


def test_noise_floor_and_eps_are_differentiable():
    def compute_results(floor):
        x = np.float64(FACTORS)
        fa_fit = fa.fit(KEY, x, 2, n_init=1, tol=1e-12, noise_floor=floor)
        zca_fit = zca.fit(x, eps=floor)
        return jnp.stack([fa_fit.loss, zca_fit.loss, zca_fit.params.whitening.sum()])

    jvp = jax.jit(lambda floor: jax.jvp(compute_results, (floor,), (1.0,)))
    expected = (jvp(0.2 + 1e-6)[0] - jvp(0.2 - 1e-6)[0]) / 2e-6
    np.testing.assert_allclose(jvp(0.2)[1], expected, rtol=1e-5)
