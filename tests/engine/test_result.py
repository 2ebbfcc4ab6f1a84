"""Reporting the status of a fit."""

import jax
import numpy as np
import pytest

import jaxunsup
from jaxunsup import FitWarning, pca
from tests.engine.helpers import X


def test_check_counts_degenerate_batch_members_and_warns_at_caller():
    fits = jax.vmap(lambda x: pca.fit(x, 3))(np.stack([X, X[:, [0, 1, 1]], X]))
    with pytest.warns(
        FitWarning, match=r"1 of 3 fits ended DEGENERATE. Fit \[1\].*rank 2"
    ) as batch:
        jaxunsup.check(fits)
    with pytest.warns(FitWarning) as single:
        pca.fit(X[:, [0, 1, 1]], 3)
    assert batch[0].filename == single[0].filename == __file__
