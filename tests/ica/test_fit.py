"""Fits with the default optimizer and with others."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import skew

import jaxunsup
from jaxunsup import FitWarning, Status, ica, pca
from tests.helpers import (
    KEY,
    assert_never_rises,
    compute_amari_distance,
    compute_source_correlations,
    f32,
    f64,
    make_mixed_sources,
)

SKEWED_SOURCES = {
    "bernoulli": lambda rng, size: (rng.random(size) < 0.25) + 0.1 * rng.normal(size=size),
    "zero kurtosis": lambda rng, size: (rng.random(size) < 0.2113) + rng.random(size) / 9,
    "beta": lambda rng, size: rng.beta(1, 3, size),
    "half-normal": lambda rng, size: np.abs(rng.normal(size=size)),
    "poisson": lambda rng, size: rng.poisson(1, size),
}


@pytest.mark.parametrize("kind", SKEWED_SOURCES)
def test_skewed_sources_are_separated(kind, rng):
    sources = SKEWED_SOURCES[kind](rng, (5000, 4))
    x = f32(sources @ rng.normal(size=(4, 4)))
    fit = ica.fit(KEY, x)
    estimated = ica.transform(fit.params, x)
    assert compute_source_correlations(sources, estimated).min() > 0.995
    assert_array_equal(fit.params.light_tailed, np.where(skew(f64(estimated)) > 0, 2, 3))
    assert_allclose(fit.loss, ica.loss(fit.params, x), rtol=1e-5)
    assert ica.fit_from(fit.params, x).n_iter <= 1


def test_fit_selects_density_of_each_source(rng):
    skewed = SKEWED_SOURCES["beta"](rng, (5000, 2))
    sources = np.c_[rng.laplace(size=5000), rng.random(5000), skewed]
    x = f32(sources @ rng.normal(size=(4, 4)))
    params = ica.fit(KEY, x).params
    assert compute_source_correlations(sources, ica.transform(params, x)).min() > 0.995
    assert sorted(np.minimum(params.light_tailed, 2)) == [0, 1, 2, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optax.sgd(1.0)},
        {"optimizer": optax.MultiSteps(optax.adam(0.05), 2)},
        {"optimizer": optax.lbfgs()},
        {"batch_size": 50},
        {
            "batch_size": 1,
            "optimizer": optax.sgd(optax.exponential_decay(0.02, 10000, 0.1)),
        },
    ],
    ids=["sgd", "accumulated adam", "lbfgs", "minibatch", "single row"],
)
def test_other_optimizers_match_default_loss(options, rng):
    x, _ = make_mixed_sources(rng)
    reference = ica.fit(KEY, x, n_init=1, density="logistic")
    fit = ica.fit(KEY, x, n_init=1, density="logistic", **options)
    assert_allclose(
        fit.loss, reference.loss, atol=2e-3 if "batch_size" in options else 1e-5
    )
    assert_allclose(fit.loss, ica.loss(fit.params, x), rtol=1e-6)
    assert_never_rises(fit.history)


def test_lookahead_raises_with_advice(rng):
    with pytest.raises(ValueError, match="its fast optimizer"):
        ica.fit(
            KEY, make_mixed_sources(rng)[0], optimizer=optax.lookahead(optax.sgd(1), 2, 0.5)
        )


@pytest.mark.parametrize("function", [ica.fit, ica.init])
def test_transposed_data_raises_with_advice(function, rng):
    with pytest.raises(ValueError, match=r"3 rows and 1,000 columns.* transpose"):
        function(KEY, make_mixed_sources(rng)[0].T)


def test_minibatches_respect_weights_and_sharding(rng):
    x, mixing = make_mixed_sources(rng)
    padded = np.r_[x, np.full((501, 3), np.nan)]
    data, weight = jaxunsup.shard(padded, np.isfinite(padded[:, 0]))
    fit = ica.fit(KEY, data, n_init=1, batch_size=50, sample_weight=weight)
    assert compute_amari_distance(fit.params.unmixing, mixing) < 0.06


def test_divergence_keeps_finite_parameters(rng):
    x = f32(rng.uniform(-50, 50, (1000, 3)))
    with pytest.warns(FitWarning, match="learning rate"):
        fit = ica.fit(KEY, x, n_init=1, optimizer=optax.sgd(100.0))
    assert fit.status == Status.DIVERGED
    assert_allclose(fit.loss, ica.loss(fit.params, x), rtol=1e-6)


def test_fit_with_k_below_d_uses_principal_subspace(rng):
    sources = np.c_[rng.laplace(size=2000), rng.uniform(-1, 1, 2000)]
    x = f32(sources @ rng.normal(size=(2, 6)) + 0.01 * rng.normal(size=(2000, 6)))
    fit = ica.fit(KEY, x, 2)
    estimated = ica.transform(fit.params, x)
    assert compute_source_correlations(sources, estimated).min() > 0.995
    axes = pca.fit(x, 2, standardize=True).params
    projected = pca.inverse_transform(axes, pca.transform(axes, x))
    assert_allclose(ica.inverse_transform(fit.params, estimated), projected, atol=1e-4)
    assert_allclose(fit.loss, ica.loss(fit.params, x), rtol=1e-5)
    explained = np.square(f64(fit.params.mixing) / x.std(0)[:, None]).sum(0) * f64(
        estimated
    ).var(0)
    assert explained[0] > explained[1]


def test_fit_separates_ill_conditioned_mixture(rng):
    sources = rng.laplace(size=(1000, 3))
    x = f32(sources @ (1 + 1e-4 * rng.normal(size=(3, 3))))
    assert (
        compute_source_correlations(sources, ica.transform(ica.fit(KEY, x).params, x)).min()
        > 0.99
    )


@pytest.mark.slow
def test_warm_start_on_sample_limits_full_iterations(rng):
    sources = np.c_[rng.laplace(size=(30000, 4)), rng.uniform(-1, 1, (30000, 4))]
    mixing = rng.normal(size=(8, 8))
    padded = np.r_[np.full((20000, 8), np.nan), sources @ mixing.T]
    data, weight = jaxunsup.shard(padded, np.isfinite(padded[:, 0]))
    fit = ica.fit(KEY, data, n_init=1, sample_weight=weight)
    assert compute_amari_distance(fit.params.unmixing, mixing) < 0.02
    assert fit.params.light_tailed.sum() == 4
    assert fit.n_iter < 10


def test_fit_recovers_source_absent_from_samples(rng):
    sources, mixing = rng.laplace(size=(40000, 4)), rng.normal(size=(4, 4))
    sources[:, 0] *= 1e-3
    sources[rng.integers(40000, size=4), 0] = 100
    x = f32(sources @ mixing.T)
    fit = ica.fit(KEY, x)
    assert fit.status == Status.CONVERGED
    assert compute_source_correlations(sources, ica.transform(fit.params, x)).min() > 0.999
