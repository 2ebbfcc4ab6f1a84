"""Plots of fits. Each function draws on `ax`, or on a new figure, and returns the Axes.

This module requires matplotlib, so import it explicitly: `from jaxunsup import plot`.
"""

import sys

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jaxunsup.plot needs matplotlib, which comes with the extra 'plot': run "
        'pip install ".[plot]" in a clone of jaxunsup, or pip install matplotlib.'
    ) from error

from jaxunsup._engine.entry_points import wrap_entry_points
from jaxunsup.plot._clusters import clusters, ellipses
from jaxunsup.plot._components import loadings, scree, sources
from jaxunsup.plot._fits import convergence, restarts, scores

__all__ = [
    "clusters",
    "convergence",
    "ellipses",
    "loadings",
    "restarts",
    "scores",
    "scree",
    "sources",
]

wrap_entry_points(sys.modules[__name__])
