"""ZCA, or symmetric whitening: the whitening transform that changes the data least.

Unlike PCA whitening, it involves no choice of order or sign, so it is smooth in the data.

Examples:
    >>> x = np.array([[-3.0, 0], [3, 0], [0, -1], [0, 1]]) @ [[0.8, 0.6], [-0.6, 0.8]]
    >>> white = zca.transform(zca.fit(x).params, x)
    >>> np.allclose(np.cov(white.T, bias=True), np.eye(2), atol=1e-6)
    True
"""

from jaxunsup.zca._fit import fit
from jaxunsup.zca._functions import inverse_transform, loss, transform
from jaxunsup.zca._params import Params

__all__ = ["Params", "fit", "inverse_transform", "loss", "transform"]
