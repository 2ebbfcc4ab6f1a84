"""Choosing the number of clusters, factors or components.

Examples:
    >>> x = np.random.default_rng(0).normal(size=(300, 3)) @ np.diag([5, 3, 0.1])
    >>> int(selection.k_for_variance(pca.fit(x).params, 0.95))
    2
"""

from jaxunsup.selection._components import (
    ParallelAnalysis,
    k_for_variance,
    parallel_analysis,
)
from jaxunsup.selection._sweep import Sweep, sweep

__all__ = ["ParallelAnalysis", "Sweep", "k_for_variance", "parallel_analysis", "sweep"]
