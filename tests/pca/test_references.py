"""PCA in float32 on real data, compared with R's prcomp."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxunsup import pca
from tests.helpers import f64
from tests.references import load_dataset, load_references, needs_reference_data

pytestmark = [pytest.mark.slow, needs_reference_data]


@pytest.mark.parametrize("solver", ["eigh", "svd", "iterative"])
@pytest.mark.parametrize("name", ["wine", "usarrests", "digits"])
def test_fit_matches_prcomp(name, solver):
    x = load_dataset(name)
    for case in load_references(name)["prcomp"]:
        rotation = np.array(case["rotation"])
        k = rotation.shape[1] if solver == "iterative" else None
        params = pca.fit(x, k, standardize=case["scale"], solver=solver).params
        variances = np.square(case["sdev"]) * (1 if case["scale"] else 1 - 1 / len(x))
        assert_allclose(params.variances, variances[:k], rtol=1e-4, atol=1e-12)
        components = f64(params.components)[: rotation.shape[1]].T
        signs = np.sign((components * rotation).sum(0))
        assert_allclose(components * signs, rotation, atol=1e-4)
