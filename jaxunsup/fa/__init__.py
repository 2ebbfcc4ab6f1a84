"""Factor analysis: a Gaussian whose covariance is low rank plus diagonal, fitted by EM.

Examples:
    >>> loadings = np.array([0.9, 0.8, 0.7, 0.6])
    >>> cov = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
    >>> params = fa.fit_covariance(jax.random.key(0), cov, 1).params
    >>> print(np.array(params.noise).round(2))
    [0.19 0.36 0.51 0.64]
"""

from jaxunsup.fa._chi_square import ChiSquare, chi_square, chi_square_covariance
from jaxunsup.fa._fit import fit, fit_covariance, fit_from, fit_stream, init
from jaxunsup.fa._fit import fit_each as _fit_each  # noqa: F401 (for sweep)
from jaxunsup.fa._functions import (
    Posterior,
    aic,
    bartlett_scores,
    bic,
    e_step,
    inverse_transform,
    log_prob,
    loss,
    m_step,
    n_parameters,
    sample,
    step,
    transform,
)
from jaxunsup.fa._params import Params
from jaxunsup.fa._rotation import Rotation, rotate, rotate_scores

__all__ = [
    "ChiSquare",
    "Params",
    "Posterior",
    "Rotation",
    "aic",
    "bartlett_scores",
    "bic",
    "chi_square",
    "chi_square_covariance",
    "e_step",
    "fit",
    "fit_covariance",
    "fit_from",
    "fit_stream",
    "init",
    "inverse_transform",
    "log_prob",
    "loss",
    "m_step",
    "n_parameters",
    "rotate",
    "rotate_scores",
    "sample",
    "step",
    "transform",
]
