"""Inputs on which naive float32 ICA fails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, ica
from tests.hard_inputs import QUANTIZERS, make_average_referenced_data
from tests.helpers import KEY, compute_amari_distance, compute_source_correlations


def test_fit_separates_light_and_heavy_tailed_sources(rng):
    t = np.arange(2000)
    sources = np.c_[
        np.sin(t / 7),
        np.sign(np.sin(t / 17.1)),
        rng.laplace(size=2000),
        rng.uniform(-1, 1, 2000),
    ]
    mixing = rng.normal(size=(4, 4))
    params = ica.fit(KEY, sources @ mixing.T).params
    assert compute_amari_distance(params.unmixing, mixing * sources.std(0)) < 0.025
    assert params.light_tailed.sum() == 3


@pytest.mark.parametrize("scenario", ["average reference", "constant channel"])
def test_rank_deficient_data_leaves_last_source_inactive(scenario, rng):
    x = rng.laplace(size=(2000, 4)) @ rng.normal(size=(4, 4))
    if scenario == "constant channel":
        x[:, 1] = 3.1
    else:
        x -= x.mean(1, keepdims=True)
    with pytest.warns(FitWarning, match="rank 3"):
        fit = ica.fit(KEY, x)
    assert np.asarray(fit.params.unmixing).any(1).tolist() == [True, True, True, False]
    reconstruction = ica.inverse_transform(fit.params, ica.transform(fit.params, x))
    assert_allclose(reconstruction, x, atol=1e-4)
    assert_allclose(fit.loss, ica.loss(fit.params, x), rtol=1e-5)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_quantization_noise_does_not_count_toward_rank(quantizer, rng):
    x, sources = make_average_referenced_data(rng)
    x = QUANTIZERS[quantizer](x)
    with pytest.warns(FitWarning, match="rank 3"):
        params = ica.fit(KEY, x).params
    assert np.asarray(params.unmixing).any(1).tolist() == [True, True, True, False]
    assert (
        compute_source_correlations(sources, ica.transform(params, x)[:, :3]).min() > 0.99
    )


@pytest.mark.parametrize(("n", "min_correlation"), [(500, 0.8), (20000, 0.98)])
def test_fit_converges_with_gaussian_sources(n, min_correlation, rng):
    sources = np.c_[rng.laplace(size=(n, 2)), rng.normal(size=(n, 6))]
    x = sources @ rng.normal(size=(8, 8))
    fit = ica.fit(KEY, x)
    assert (fit.restarts.status == Status.CONVERGED).all()
    correlations = compute_source_correlations(sources[:, :2], ica.transform(fit.params, x))
    assert correlations.min() > min_correlation


def test_log_prob_does_not_overflow():
    def create_params(unmixing):
        d = len(unmixing)
        return ica.Params(np.zeros(d), unmixing, np.ones(d), np.zeros(d))

    assert_allclose(ica.log_prob(create_params(np.eye(1)), [[120], [-120]]), -120)
    log_prob = ica.log_prob(create_params(2 * np.eye(130)), np.zeros((1, 130)))
    assert_allclose(log_prob, -130 * np.log(2), rtol=1e-5)


def test_fit_converges_when_the_square_of_an_outlier_source_overflows():
    x, weight = np.zeros((600, 3), np.float32), np.ones(600, np.float32)
    x[140, 0], weight[140] = 1, 1e-18
    with pytest.warns(FitWarning, match="rank 1"):
        fit = ica.fit(KEY, x, sample_weight=weight)
    # The other rows have the source value -a, and the optimum has a (1 + tanh(a / 2)) = 1.
    a = float(fit.params.unmixing[0, 0]) * 1e-18 / 599
    assert_allclose(a * (1 + np.tanh(a / 2)), 1, rtol=1e-3)
