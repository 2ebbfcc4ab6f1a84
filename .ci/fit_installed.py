"""Fit all five models with an installed jaxunsup, not the checkout."""

import jax
import numpy as np

import jaxunsup
from jaxunsup import fa, gmm, ica, kmeans, pca

assert "site-packages" in jaxunsup.__file__, jaxunsup.__file__
rng, key = np.random.default_rng(0), jax.random.key(0)
x = rng.laplace(size=(500, 2)) @ rng.normal(size=(2, 8)) + rng.normal(size=(500, 8))
fits = [pca.fit(x, 2), *(model.fit(key, x, 2) for model in (kmeans, gmm, fa, ica))]
assert all(fit.status == jaxunsup.Status.CONVERGED for fit in fits)
print("The installed wheel fits all five models.")
