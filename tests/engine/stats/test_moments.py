"""Column moments."""

import numpy as np
from numpy.testing import assert_allclose

import jaxunsup


def test_distant_row_with_tiny_weight_contributes_to_variance():
    weight = np.r_[1e-24, np.ones(19)]
    x = np.r_[[[1e12]], np.zeros((19, 1))]
    assert_allclose(jaxunsup.standardize(x, sample_weight=weight)[2], 19**-0.5, rtol=1e-5)
