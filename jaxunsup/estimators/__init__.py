"""K-means, mixtures, FA, PCA and ICA as scikit-learn estimators for use in pipelines."""

import sys

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jaxunsup.estimators needs scikit-learn 1.6 or later, which the `estimators` extra "
        'installs. In a clone of jaxunsup, run: pip install ".[estimators]"'
    ) from error

from jaxunsup._engine.entry_points import wrap_entry_points
from jaxunsup.estimators._fa import FactorAnalysis
from jaxunsup.estimators._gmm import GaussianMixture
from jaxunsup.estimators._ica import ICA
from jaxunsup.estimators._kmeans import KMeans
from jaxunsup.estimators._pca import PCA

__all__ = ["ICA", "PCA", "FactorAnalysis", "GaussianMixture", "KMeans"]

wrap_entry_points(sys.modules[__name__])
