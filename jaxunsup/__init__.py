"""K-means, Gaussian mixtures, factor analysis, PCA and ICA as pure JAX functions."""

import sys

from jaxunsup import extend, fa, gmm, ica, kmeans, metrics, pca, selection, zca
from jaxunsup._engine.data.placement import shard
from jaxunsup._engine.entry_points import wrap_entry_points
from jaxunsup._engine.faults import Status
from jaxunsup._engine.result import Fit, FitWarning, check
from jaxunsup._engine.stats.moments import standardize
from jaxunsup._storage import load, save

__all__ = [
    "Fit",
    "FitWarning",
    "Status",
    "check",
    "extend",
    "fa",
    "gmm",
    "ica",
    "kmeans",
    "load",
    "metrics",
    "pca",
    "save",
    "selection",
    "shard",
    "standardize",
    "zca",
]

wrap_entry_points(sys.modules[__name__])
