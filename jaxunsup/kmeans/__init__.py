"""K-means: centroids that minimize the distortion J, the sum of squared distances.

Examples:
    >>> x = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
    >>> fit = kmeans.fit(jax.random.key(0), x, 2)
    >>> sorted(fit.params.centroids.tolist()), float(fit.loss)
    ([[0.0, 1.0], [10.0, 1.0]], 4.0)
"""

from jaxunsup.kmeans._fit import fit, fit_from, fit_stream, init
from jaxunsup.kmeans._fit import fit_each as _fit_each  # noqa: F401 (for selection)
from jaxunsup.kmeans._functions import (
    loss,
    predict,
    quantize,
    soft_assign,
    step,
    transform,
    update,
)
from jaxunsup.kmeans._online import OnlineState, online_init, online_step
from jaxunsup.kmeans._params import CosineParams, Params

__all__ = [
    "CosineParams",
    "OnlineState",
    "Params",
    "fit",
    "fit_from",
    "fit_stream",
    "init",
    "loss",
    "online_init",
    "online_step",
    "predict",
    "quantize",
    "soft_assign",
    "step",
    "transform",
    "update",
]
