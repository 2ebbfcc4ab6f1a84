"""Test params and float64 references for mixtures."""

import numpy as np

from jaxunsup import gmm
from tests.helpers import f32, f64


def make_params(covariance, rng, k=3, d=3):
    """Return params with unnormalized weights, signed scales and a full upper triangle."""
    shapes = {"full": (k, d, d), "tied": (1, d, d), "diag": (k, d), "spherical": (k, 1)}
    shape = shapes[covariance]
    scales = rng.choice([-1, 1], shape) * rng.uniform(1.5, 3, shape)
    if len(shape) == 3:
        scales *= 0.2 + 0.8 * np.eye(d)
    means = 3.5 * np.arange(k)[:, None] + rng.normal(size=(k, d))
    return gmm.Params(*map(f32, (rng.normal(size=k), means, scales)))


def compute_m_step(covariance, x, resp):
    """Return the weights, means and covariances of the textbook M-step, in float64."""
    mass, d = resp.sum(0), x.shape[1]
    means = resp.T @ f64(x) / mass[:, None]
    full = np.stack([np.cov(f64(x).T, aweights=r, bias=True) for r in resp.T])
    covariances = {
        "full": full,
        "tied": np.broadcast_to(np.average(full, axis=0, weights=mass), full.shape),
        "diag": full * np.eye(d),
        "spherical": np.einsum("kii->k", full)[:, None, None] / d * np.eye(d),
    }[covariance]
    return mass / mass.sum(), means, covariances
