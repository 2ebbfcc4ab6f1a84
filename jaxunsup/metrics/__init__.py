"""Scores of a clustering, and comparisons between fits.

Labels are integers or strings. A label of -1, or a missing one, excludes its row. Under
`jit` and `vmap`, pass `k` and number the labels from 0 to k - 1; some may be unused.

Examples:
    >>> x, labels = np.array([[0.0], [1], [10], [11]]), np.array([0, 0, 1, 1])
    >>> round(float(metrics.silhouette(x, labels)), 2)
    0.9
"""

from jaxunsup.metrics._components import Matching, amari_distance, match_components
from jaxunsup.metrics._rand import adjusted_rand
from jaxunsup.metrics._separation import calinski_harabasz, davies_bouldin
from jaxunsup.metrics._silhouette import silhouette, silhouette_samples

__all__ = [
    "Matching",
    "adjusted_rand",
    "amari_distance",
    "calinski_harabasz",
    "davies_bouldin",
    "match_components",
    "silhouette",
    "silhouette_samples",
]
