"""Data, params and fits that the engine's tests share, so that they share programs."""

import numpy as np
import pytest

from jaxunsup import fa, gmm, ica, kmeans, pca, zca
from tests.helpers import KEY, f32

MODELS = {"kmeans": kmeans, "gmm": gmm, "fa": fa, "pca": pca, "ica": ica}
parametrize_models = pytest.mark.parametrize("name", MODELS)

X = f32(np.random.default_rng(0).normal(size=(20, 3)))
CENTROIDS = kmeans.Params(X[:2])
MIXTURE = gmm.Params(np.zeros(2), X[:2], np.ones((2, 1)))
FACTORS = fa.Params(np.zeros(3), np.ones((3, 1)), np.ones(3))
SOURCES = ica.Params(np.zeros(3), np.eye(3), np.ones(3), np.zeros(3))
AXES = pca.Params(np.zeros(3), np.ones(3), np.eye(3)[:1], np.ones(1), 3.0)
TIMESTAMPS = np.c_[X[:, 0], 1.7e9 + 100 * X[:, 1].astype(float)]
FITS = {
    "kmeans": lambda x: kmeans.fit(KEY, x, 2),
    "cosine": lambda x: kmeans.fit(KEY, x, 2, metric="cosine"),
    "cosine from": lambda x: kmeans.fit_from(
        kmeans.Params(np.ones((2, 37), np.float32)), x, metric="cosine"
    ),
    "gmm": lambda x: gmm.fit(KEY, x, 2),
    "fa": lambda x: fa.fit(KEY, x, 2),
    "ica": lambda x: ica.fit(KEY, x, 2),
    "pca": pca.fit,
    "zca": zca.fit,
    "online kmeans": lambda x: kmeans.online_init(KEY, x, 2),
    "online gmm": lambda x: gmm.online_init(KEY, x, 2),
    "online pca": pca.online_init,
}


def generate_data(name, n, k=3, d=8):
    rng = np.random.default_rng(0)
    if name in ("kmeans", "gmm"):
        latent = 3 * np.eye(k)[rng.integers(k, size=n)]
    else:
        latent = rng.laplace(size=(n, k))
    return f32(latent @ rng.normal(size=(k, d)) + 0.5 * rng.normal(size=(n, d)))


def fit_model(name, x, k, key=KEY, **options):
    return (
        pca.fit(x, k, **options)
        if name == "pca"
        else MODELS[name].fit(key, x, k, **options)
    )
