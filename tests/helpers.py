"""Data generators, float64 references and assertions shared by the tests."""

import contextlib

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

from jaxunsup import FitWarning
from tests.accelerators import find_equations

KEY = jax.random.key(0)
COVARIANCE_TYPES = ["full", "tied", "diag", "spherical"]


def f32(x):
    return np.asarray(x, np.float32)


def f64(x):
    return np.asarray(x, np.float64)


def make_blobs(rng, n=240, d=3, k=3, gap=6.0):
    """Return unit-variance clusters near the diagonal, `gap` apart, and their labels."""
    labels = np.arange(n) % k
    centers = gap * (np.arange(k)[:, None] + 0.3 * rng.normal(size=(k, d))) / d**0.5
    return f32(centers[labels] + rng.normal(size=(n, d))), labels


def make_factor_data(rng, n=240, d=8, k=2, noise=0.7):
    signal = rng.normal(size=(n, k)) @ rng.normal(size=(k, d))
    return f32(signal + noise * rng.normal(size=(n, d)))


def make_mixed_sources(rng, n=1000, d=3):
    """Return mixed Laplace sources and the mixing matrix."""
    mixing = np.eye(d) + 0.4 * rng.normal(size=(d, d))
    return f32(rng.laplace(size=(n, d)) @ mixing.T), mixing


def is_same_partition(a, b):
    pairs = set(zip(np.asarray(a).tolist(), np.asarray(b).tolist(), strict=True))
    return len(pairs) == len({p[0] for p in pairs}) == len({p[1] for p in pairs})


def compute_squared_distances(centroids, x):
    return np.square(f64(x)[:, None] - f64(centroids)[None]).sum(2)


def compute_log_joints(params, x):
    parts = zip(
        f64(params.weights), f64(params.means), f64(params.covariances), strict=True
    )
    return np.stack(
        [np.log(w) + multivariate_normal(m, c).logpdf(f64(x)) for w, m, c in parts], 1
    )


def compute_amari_distance(unmixing, mixing):
    """Return a distance from 0, for a perfect separation, to 1."""
    p = np.abs(f64(unmixing) @ mixing)
    p = p / p.max(1, keepdims=True)
    k = len(p)
    return ((p.sum(1) - 1).sum() + (p.sum(0) / p.max(0) - 1).sum()) / (2 * k * (k - 1))


def compute_source_correlations(sources, estimates):
    """Return each true source's highest absolute correlation with an estimated one."""
    k = sources.shape[1]
    return np.abs(np.corrcoef(f64(sources).T, f64(estimates).T)[:k, k:]).max(1)


def assert_never_rises(losses, rounding=2e-6):
    losses = f64(losses)
    assert (np.diff(losses) <= rounding * (1 + np.abs(losses[1:]))).all(), losses


def expect_warning_if(expected, match):
    return pytest.warns(FitWarning, match=match) if expected else contextlib.nullcontext()


def get_matmul_precisions(jaxpr):
    return (each.params["precision"] for each in find_equations(jaxpr, "dot_general"))


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives the name of each program that is compiled or loaded."""
    names = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
