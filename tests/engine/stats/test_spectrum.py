"""Principal axes by direct decomposition."""

import numpy as np

from jaxunsup import pca
from tests.helpers import f32, record_compilations


def test_refinement_is_compiled_only_if_needed(rng):
    x = f32(rng.normal(size=(300, 11)))
    with record_compilations() as names:
        pca.fit(x)
    assert names == ["jit(_compute_moments)"]
    with record_compilations() as names:
        pca.fit(x * f32(np.logspace(0, -3, 11)))
    assert names == ["jit(project_covariance)"]
