"""Independent component analysis by maximum likelihood, with any optax optimizer."""

from jaxunsup.ica._fit import fit, fit_from, fit_stream, init
from jaxunsup.ica._functions import (
    gradient,
    inverse_transform,
    log_prob,
    loss,
    remove,
    step,
    transform,
)
from jaxunsup.ica._lbfgs import relative_lbfgs
from jaxunsup.ica._params import Params
from jaxunsup.ica._stability import stability

__all__ = [
    "Params",
    "fit",
    "fit_from",
    "fit_stream",
    "gradient",
    "init",
    "inverse_transform",
    "log_prob",
    "loss",
    "relative_lbfgs",
    "remove",
    "stability",
    "step",
    "transform",
]
