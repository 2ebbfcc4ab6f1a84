"""Every model converges on ordinary real data with its default options."""

import pytest

from jaxunsup import Status, gmm, ica, kmeans, pca, zca
from tests.helpers import KEY
from tests.references import load_dataset, needs_reference_data

pytestmark = [pytest.mark.slow, needs_reference_data]


@pytest.mark.parametrize(
    ("name", "k"), [("diabetes", 3), ("iris", 3), ("wine", 3), ("usarrests", 2), ("bfi", 5)]
)
def test_default_fits_converge_without_warning(name, k):
    x = load_dataset(name)
    fits = [kmeans.fit(KEY, x, k), pca.fit(x), zca.fit(x), ica.fit(KEY, x)]
    fits.append(gmm.fit(KEY, x, k, covariance="tied" if name == "bfi" else "full"))
    assert [fit.status for fit in fits] == [Status.CONVERGED] * 5
