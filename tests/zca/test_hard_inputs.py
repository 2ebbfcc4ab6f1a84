"""Inputs on which naive float32 whitening fails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import FitWarning, Status, zca
from tests.hard_inputs import (
    QUANTIZERS,
    compute_principal_variances,
    make_average_referenced_data,
    make_one_factor_data,
)
from tests.helpers import f32, f64


def test_whitening_is_accurate_at_extreme_column_scales(rng):
    x = f32(make_one_factor_data(rng) * [1e-9, 1e5, 1, 1e9, 1e-4])
    whitened = zca.transform(zca.fit(x).params, x)
    assert_allclose(np.cov(whitened.T, bias=True), np.eye(5), atol=1e-4)


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_whitening_is_accurate_on_ill_conditioned_data(scale, rng):
    rotation = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    x = f32(scale * rng.normal(size=(240, 8)) * np.geomspace(1, 1e-4, 8) @ rotation)
    whitened = zca.transform(zca.fit(x).params, x)
    assert_allclose(np.cov(f64(whitened).T, bias=True), np.eye(8), atol=2e-3)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_quantization_noise_does_not_count_toward_rank(quantizer, rng):
    x = QUANTIZERS[quantizer](make_average_referenced_data(rng)[0])
    with pytest.warns(FitWarning, match="rank 3"):
        whitened = zca.transform(zca.fit(x).params, x)
    assert_allclose(compute_principal_variances(whitened), [1, 1, 1, 0], atol=1e-3)


def test_exact_counts_keep_full_rank_under_nearly_singular_integer_mixing(rng):
    matrices = rng.integers(1, 10, (400, 4, 4))
    min_singular_values = np.linalg.svd(matrices)[1][:, -1]
    matrices = matrices[(min_singular_values > 1e-3) & (min_singular_values < 0.16)]
    assert len(matrices) > 20
    for mixing in matrices:
        x = f32(rng.poisson(5, (2000, 4)) @ mixing)
        assert zca.fit(x).status == Status.CONVERGED


@pytest.mark.parametrize(("rank", "gain"), [(3, 1000), (2, 20)])
def test_integer_mixtures_of_fewer_sources_have_low_rank(rank, gain, rng):
    mixing = np.linalg.qr(rng.normal(size=(4, 4)))[0][:rank]
    with pytest.warns(FitWarning, match=f"rank {rank}"):
        zca.fit(f32(np.round(2 * gain * rng.laplace(size=(2000, rank)) @ mixing)))


@pytest.mark.parametrize(
    "scenario", ["weak source", "counts", "indicators", "no gap", "eps"]
)
def test_small_variances_are_not_mistaken_for_quantization_noise(scenario, rng):
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    normal, counts = rng.normal(size=(2000, 4)), rng.poisson(3, (2000, 4))
    x = {
        "weak source": (normal * [30, 30, 30, 0.06] @ rotation).round(1),
        "counts": np.c_[counts[:, :3], counts[:, 0] + (counts[:, 3] > 6)],
        "indicators": counts > 6,
        "no gap": (normal * [30, 30, 0.05, 0] @ rotation).round(1),
        "eps": (normal * [30, 30, 30, 0] @ rotation).round(1),
    }[scenario]
    params = zca.fit(f32(x), eps=1e-9 * (scenario == "eps")).params
    assert_allclose(
        compute_principal_variances(zca.transform(params, f32(x))), 1, rtol=1e-2
    )
