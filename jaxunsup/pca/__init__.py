"""Principal component analysis: the orthogonal directions of greatest variance.

Examples:
    >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
    >>> print(np.array(pca.fit(x).params.explained_variance_ratio).round(2))
    [0.8 0.2]
"""

from jaxunsup.pca._fit import fit, fit_stream
from jaxunsup.pca._functions import inverse_transform, log_prob, loss, transform, truncate
from jaxunsup.pca._online import OnlineState, online_init, online_step
from jaxunsup.pca._params import Params

__all__ = [
    "OnlineState",
    "Params",
    "fit",
    "fit_stream",
    "inverse_transform",
    "log_prob",
    "loss",
    "online_init",
    "online_step",
    "transform",
    "truncate",
]
