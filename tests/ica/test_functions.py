"""The likelihood, its gradient and `step`."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from jaxunsup import ica, pca
from tests.helpers import (
    KEY,
    compute_amari_distance,
    compute_source_correlations,
    f32,
    f64,
    make_mixed_sources,
)


def make_random_params(rng, k=3, d=3, light_tailed=0):
    fields = (
        rng.normal(size=d),
        rng.normal(size=(k, d)),
        rng.uniform(0.5, 2, d),
        np.zeros(k) + light_tailed,
    )
    return ica.Params(*map(f32, fields))


def test_logistic_likelihood_and_gradient_match_formulas(rng):
    x, params = make_mixed_sources(rng)[0], make_random_params(rng, light_tailed=[1, 2, 3])
    w, centered = f64(params.unmixing), f64(x) - params.mean
    g = expit(centered @ w.T)
    log_prob = np.log(g * (1 - g)).sum(1) + np.linalg.slogdet(w)[1]
    gradient = (1 - 2 * g).T @ centered / len(x) + np.linalg.inv(w).T
    assert_allclose(ica.log_prob(params, x, density="logistic"), log_prob, rtol=1e-5)
    assert_allclose(ica.loss(params, x, density="logistic"), -log_prob.mean(), rtol=1e-6)
    assert_allclose(
        ica.gradient(params, x, density="logistic"), gradient, rtol=1e-5, atol=1e-5
    )
    assert_allclose(params.mixing, np.linalg.inv(w), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("density", ["adaptive", "logistic"])
@pytest.mark.parametrize("k", [2, 3])
def test_gradient_matches_autodiff(k, density, rng):
    x, params = (
        make_mixed_sources(rng)[0],
        make_random_params(rng, k, light_tailed=np.arange(k) + 2 * (k == 2)),
    )
    options = {"density": density, "sample_weight": rng.uniform(size=len(x))}
    autodiff_gradient = jax.grad(ica.loss)(params, x, **options).unmixing
    assert_allclose(
        ica.gradient(params, x, **options), -autodiff_gradient, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["batch", "single row"])
def test_sgd_step_is_gradient_ascent(rows, rng):
    x, params, optimizer = (
        make_mixed_sources(rng)[0][rows],
        make_random_params(rng),
        optax.sgd(0.1),
    )
    updated, _ = ica.step(
        params, optimizer.init(params.unmixing), x, optimizer, density="logistic"
    )
    assert_allclose(
        updated.unmixing, params.unmixing + 0.1 * ica.gradient(params, x), rtol=1e-5
    )


@pytest.mark.parametrize(
    "optimizer", [optax.lbfgs(), ica.relative_lbfgs()], ids=["optax", "relative"]
)
def test_steps_with_line_search_converge(optimizer, rng):
    x, mixing = make_mixed_sources(rng)
    params = ica.init(KEY, x, density="logistic")
    state = optimizer.init(params.unmixing)
    for _ in range(60):
        params, state = ica.step(params, state, x, optimizer, density="logistic")
    assert np.abs(ica.gradient(params, x)).max() < 2e-3
    assert compute_amari_distance(params.unmixing, mixing) < 0.06


@pytest.mark.parametrize(
    ("kind", "size"), [("laplace", 1), ("laplace", 10), ("uniform", 200)]
)
def test_adaptive_steps_on_small_batches_separate_sources(kind, size, rng):
    sources, mixing = getattr(rng, kind)(size=(2000, 3)), rng.normal(size=(3, 3))
    x = pca.transform(pca.fit(sources @ mixing).params, sources @ mixing, whiten=True)
    optimizer = optax.sgd(optax.exponential_decay(0.02 * size**0.5, 10000, 0.1))
    params = ica.init(KEY, x, density="logistic")
    batches = np.asarray(x)[rng.integers(2000, size=(10000, size))]
    start = (params, optimizer.init(params.unmixing))
    (params, _), _ = jax.lax.scan(
        lambda s, batch: (ica.step(*s, batch, optimizer), None), start, batches
    )
    assert compute_source_correlations(sources, ica.transform(params, x)).min() > 0.99
    assert (params.light_tailed == (kind == "uniform")).all()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.sophia(0.05),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01)),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
    ],
    ids=["sophia", "sam", "opaque sam"],
)
def test_step_passes_extra_arguments_to_optimizer(optimizer, rng):
    x, start = make_mixed_sources(rng)[0], make_random_params(rng)
    params, state = start, optimizer.init(start.unmixing)
    for _ in range(4):
        params, state = ica.step(params, state, x, optimizer, density="logistic")
    assert ica.loss(params, x) < ica.loss(start, x)
