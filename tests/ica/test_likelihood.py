"""The four densities of a source."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import ica
from jaxunsup.ica._likelihood import EnergyTerms, differentiate_energy
from tests.helpers import f32, f64


def test_densities_are_normalized_and_fit_gaussian_equally():
    s = np.linspace(-40, 40, 8001)
    gaussian = np.exp(-((s / 1.7488) ** 2) / 2)
    losses = []
    for light_tailed in range(4):
        params = ica.Params(np.zeros(1), np.eye(1), np.ones(1), np.full(1, light_tailed))
        assert_allclose(
            np.trapezoid(np.exp(f64(ica.log_prob(params, s[:, None]))), s), 1, rtol=1e-5
        )
        assert abs(ica.gradient(params, s[:, None], sample_weight=gaussian)) < 1e-3
        losses.append(ica.loss(params, s[:, None], sample_weight=gaussian))
    assert_allclose(losses, losses[0], atol=1e-4)


@pytest.mark.parametrize("code", range(4))
def test_energy_derivatives_match_finite_differences(code):
    s = np.linspace(-12, 12, 2401)
    score = np.gradient(EnergyTerms.from_sources(s).compute_energies()[code], s)
    actual = differentiate_energy(np.full((1, 1), float(code)), f32(s)[None])
    for derivative, expected in zip(actual, (score, np.gradient(score, s)), strict=True):
        assert_allclose(derivative[0, 2:-2], expected[2:-2], atol=1e-4)
