"""ICA in float32 on real data, compared with Picard and with known sources."""

import numpy as np
import pytest

from jaxunsup import ica
from tests.helpers import KEY, compute_source_correlations, f32, f64
from tests.references import KEYS, load_dataset, load_references, needs_reference_data

pytestmark = [pytest.mark.slow, needs_reference_data]


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.parametrize(("name", "margin"), [("foetal_ecg", 0.001), ("eeglab_eeg", 0.01)])
def test_logistic_fit_reaches_picard_likelihood(name, margin):
    x, expected = (
        load_dataset(name),
        load_references(name)["picard_logistic"]["mean_loglik"],
    )
    for key in KEYS:
        params = ica.fit(key, x, density="logistic").params
        sources = (f64(x) - f64(params.mean)) @ f64(params.unmixing).T
        energy = (np.logaddexp(0, sources) + np.logaddexp(0, -sources)).sum(1).mean()
        assert np.linalg.slogdet(f64(params.unmixing))[1] - energy >= expected - margin


def test_fit_recovers_mixed_speech_signals(rng):
    sources = load_dataset("speech_sources")
    for _ in range(3):
        x = f32(sources @ rng.normal(size=(4, 4)))
        estimates = ica.transform(ica.fit(KEY, x).params, x)
        assert compute_source_correlations(sources, estimates).min() > 0.99
