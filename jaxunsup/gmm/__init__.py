"""Gaussian mixtures with full, tied, diagonal or spherical covariances, fitted by EM.

Examples:
    >>> noise = np.random.default_rng(0).normal(size=(400, 2))
    >>> x = noise + np.repeat([[0, 0], [9, 9]], [100, 300], axis=0)
    >>> fit = gmm.fit(jax.random.key(0), x, 2)
    >>> sorted(np.bincount(gmm.predict(fit.params, x)).tolist())
    [100, 300]
"""

from jaxunsup.gmm._fit import fit, fit_from, fit_stream, init
from jaxunsup.gmm._fit import fit_each as _fit_each  # noqa: F401 (for selection.sweep)
from jaxunsup.gmm._functions import (
    aic,
    bic,
    e_step,
    elbo,
    log_prob,
    loss,
    m_step,
    n_parameters,
    predict,
    sample,
    step,
)
from jaxunsup.gmm._online import OnlineState, online_init, online_step
from jaxunsup.gmm._params import Params

__all__ = [
    "OnlineState",
    "Params",
    "aic",
    "bic",
    "e_step",
    "elbo",
    "fit",
    "fit_from",
    "fit_stream",
    "init",
    "log_prob",
    "loss",
    "m_step",
    "n_parameters",
    "online_init",
    "online_step",
    "predict",
    "sample",
    "step",
]
