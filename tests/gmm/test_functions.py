import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn.mixture import GaussianMixture

from jaxunsup import FitWarning, gmm
from tests.gmm.reference import compute_m_step, make_params
from tests.helpers import (
    COVARIANCE_TYPES,
    KEY,
    compute_log_joints,
    f64,
    make_blobs,
)

each_covariance = pytest.mark.parametrize("covariance", COVARIANCE_TYPES)


def assert_params_match(params, expected):
    for actual, reference in zip(
        (params.weights, params.means, params.covariances), expected, strict=True
    ):
        assert_allclose(actual, reference, rtol=2e-5, atol=1e-5)


@each_covariance
@pytest.mark.parametrize("d", [3, 40])
def test_densities_and_responsibilities_match_scipy(covariance, d, rng):
    x, params = make_blobs(rng, d=d)[0], make_params(covariance, rng, d=d)
    log_joints = compute_log_joints(params, x)
    assert_allclose(gmm.log_prob(params, x), logsumexp(log_joints, axis=1), rtol=2e-5)
    assert_allclose(gmm.e_step(params, x), softmax(log_joints, axis=1), atol=1e-4)
    assert_array_equal(gmm.predict(params, x), log_joints.argmax(1))


@each_covariance
@pytest.mark.parametrize("offset", [0, 1e3])
def test_m_step_on_one_hot_labels_gives_per_class_estimates(covariance, offset, rng):
    x, labels = make_blobs(rng)
    x, resp = x + offset, np.eye(3)[labels]
    assert_params_match(
        gmm.m_step(make_params(covariance, rng), x, resp),
        compute_m_step(covariance, x, resp),
    )


@each_covariance
def test_step_and_first_fit_iteration_match_textbook_em(covariance, rng):
    x, params = make_blobs(rng)[0], make_params(covariance, rng)
    expected = compute_m_step(covariance, x, softmax(compute_log_joints(params, x), axis=1))
    assert_params_match(gmm.step(params, x), expected)
    with pytest.warns(FitWarning, match="all 1 iterations"):
        assert_params_match(gmm.fit_from(params, x, max_iter=1).params, expected)


@each_covariance
def test_elbo_is_lower_bound_and_tight_at_e_step(covariance, rng):
    (x, labels), params = make_blobs(rng), make_params(covariance, rng)
    likelihood = -gmm.loss(params, x)
    assert_allclose(gmm.elbo(params, x, gmm.e_step(params, x)), likelihood, rtol=1e-6)
    hard_elbo = gmm.elbo(params, x, np.eye(3)[labels])
    assert_allclose(
        hard_elbo,
        compute_log_joints(params, x)[np.arange(len(x)), labels].mean(),
        rtol=1e-5,
    )
    assert hard_elbo < likelihood


def test_m_step_keeps_params_of_empty_component(rng):
    (x, labels), params = make_blobs(rng), make_params("full", rng)
    next_params = gmm.m_step(params, x, np.eye(3)[labels % 2])
    assert next_params.weights[2] < 1e-30
    assert_allclose(next_params.means[2], params.means[2])
    assert_allclose(next_params.covariances[2], params.covariances[2], rtol=1e-5)


@each_covariance
def test_sample_matches_mixture_moments(covariance, rng):
    params = make_params(covariance, rng)
    x = f64(gmm.sample(KEY, params, 200000))
    weights, means = f64(params.weights), f64(params.means)
    between = np.cov(means.T, aweights=weights, bias=True)
    assert_allclose(x.mean(0), weights @ means, atol=0.04)
    assert_allclose(
        np.cov(x.T), between + np.tensordot(weights, params.covariances, 1), atol=0.15
    )


@pytest.mark.parametrize("factor_count", [1, 3])
def test_wide_sample_matches_each_component_covariance(factor_count, rng):
    d, weights = 20, np.array([0.7, 0.25, 0.05])
    scales = np.eye(d) + np.tril(rng.normal(size=(factor_count, d, d)), -1) / 4
    params = gmm.Params(np.log(weights), np.outer([-100, 0, 100], np.ones(d)), scales)
    x = f64(gmm.sample(KEY, params, 100001))
    labels = np.rint(x[:, 0] / 100) + 1
    for label, weight in enumerate(weights):
        offsets = x[labels == label] - params.means[label]
        whitened = np.linalg.solve(scales[label % factor_count], offsets.T)
        assert_allclose(len(offsets) / len(x), weight, atol=0.005)
        assert_allclose(
            whitened @ whitened.T / len(offsets), np.eye(d), atol=7 / len(offsets) ** 0.5
        )
    assert len(np.unique(x, axis=0)) == len(x)


def test_loss_is_trainable_with_optax(rng):
    x, params = make_blobs(rng)[0], make_params("full", rng)
    optimizer = optax.adam(0.05)

    def train_step(carry, _):
        updates, state = optimizer.update(jax.grad(gmm.loss)(carry[0], x), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (trained, _), _ = jax.lax.scan(
        train_step, (params, optimizer.init(params)), length=1000
    )
    assert_allclose(gmm.loss(trained, x), gmm.fit_from(trained, x).loss, atol=2e-3)


@each_covariance
def test_criteria_match_scikit_learn(covariance, rng):
    x, weight = make_blobs(rng)[0], rng.integers(3, size=240)
    reference = GaussianMixture(3, covariance_type=covariance, random_state=0).fit(f64(x))
    shape = {"tied": (1, 3, 3), "spherical": (3, 1)}.get(
        covariance, reference.covariances_.shape
    )
    compute_root = np.linalg.cholesky if covariance in ("full", "tied") else np.sqrt
    scales = compute_root(reference.covariances_.reshape(shape))
    params = gmm.Params(np.log(reference.weights_), reference.means_, scales)
    repeated = np.repeat(x, weight, 0)
    assert_allclose(
        gmm.bic(params, x, sample_weight=weight), reference.bic(repeated), rtol=1e-5
    )
    assert_allclose(
        gmm.aic(params, x, sample_weight=weight), reference.aic(repeated), rtol=1e-5
    )
