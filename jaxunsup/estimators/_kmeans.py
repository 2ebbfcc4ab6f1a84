"""K-means as a scikit-learn estimator."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import Array, Int
from sklearn.base import ClusterMixin
from sklearn.utils import assert_all_finite, check_random_state

from jaxunsup import FitWarning, check, kmeans
from jaxunsup._engine.data.arguments import as_count
from jaxunsup._engine.data.inputs import Data, as_matrix
from jaxunsup._engine.result import Fit
from jaxunsup.estimators._base import Seed, Transformer, draw_key
from jaxunsup.estimators._table import Table
from jaxunsup.kmeans._fit import InitMethod
from jaxunsup.kmeans._params import Metric

_CALLABLE_N_INIT = 10  # as in scikit-learn


class KMeans(ClusterMixin, Transformer):
    """K-means clustering, fitted by `kmeans.fit` or, from given centers, `kmeans.fit_from`.

    Args:
        n_clusters: The number of clusters.
        init: A method's name as for `kmeans.fit`, an array of initial centers of shape
            `(n_clusters, n_features)`, or a function `(X, n_clusters, random_state)` that
            returns such an array. Lloyd's algorithm runs once from an array, and once from
            each of `n_init` calls of a function.
        n_init: The number of restarts. `"auto"` falls from 8 on small data to 1 on large
            data, and is 10 if `init` is a function.
        max_iter: The maximum number of iterations per run, by default 1000.
        tol: A run converges when no center moves by more than `tol` times the radius of its
            cluster. The default is that of `kmeans.fit`, or 0 if `init` is not a name.
        refine: Whether a local search follows the restarts. It has no effect if `init` is
            an array or a function.
        metric: `"euclidean"`, or `"cosine"` to cluster the directions of the rows.
        random_state: The seed: `None`, an integer or a `numpy.random.RandomState`.

    Attributes:
        cluster_centers_: The centers, shape `(n_clusters, n_features)`.
        labels_: The cluster index of each training row, shape `(n_samples,)`.
        inertia_: The weighted sum of squared distances to the nearest center.
        n_iter_: The number of iterations of the best run.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: The column names, if `X` was a DataFrame with string names.
        fit_: The underlying `Fit`.

    Examples:
        >>> from jaxunsup.estimators import KMeans
        >>> X = np.random.default_rng(0).normal(size=(400, 4))
        >>> X[:100] += 10
        >>> labels = KMeans(2, random_state=0).fit_predict(X)
        >>> sorted(np.bincount(labels).tolist())
        [100, 300]
    """

    _model = kmeans

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: InitMethod | Callable[..., Data] | Data = "auto",
        n_init: int | Literal["auto"] = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        refine: bool = True,
        metric: Metric = "euclidean",
        random_state: Seed = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.refine = refine
        self.metric = metric
        self.random_state = random_state

    def predict(self, X: Data) -> Int[np.ndarray, " n"]:
        """Assign each row to its nearest center.

        Args:
            X: The data, shape `(n_samples, n_features)`.

        Returns:
            The cluster indices, shape `(n_samples,)`.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return self._compute_per_row(self._predict, X)

    def score(self, X: Data, y: Any = None, sample_weight: Data | None = None) -> float:
        """Compute the negative inertia of `X`.

        Args:
            X: The data, shape `(n_samples, n_features)`.
            y: Ignored. It exists for compatibility with scikit-learn's pipelines.
            sample_weight: The weight of each row, shape `(n_samples,)`, by default 1.

        Returns:
            The negative weighted sum of squared distances to the nearest center. Higher is
            better.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return -self._compute_scalar(kmeans.loss, X, sample_weight)

    def _predict(self, x: Data) -> Int[Array, " n"]:
        return self._call_model(kmeans.predict, x)

    def _get_options(self) -> dict[str, Any]:
        return {"metric": self.metric}

    def _fit_model(self, table: Table) -> Fit[kmeans.Params]:
        k = table.as_k("n_clusters", self.n_clusters, limit_to_columns=False)
        options: dict[str, Any] = dict(
            self._get_options(),
            max_iter=self.max_iter,
            tol=self.tol,
            sample_weight=table.weight,
        )
        n_init = None if self.n_init == "auto" else self.n_init
        if callable(self.init):
            count = as_count("n_init", n_init, _CALLABLE_N_INIT)
            return _fit_best_of(self._call_init(table, k, count), table, options)
        if not isinstance(self.init, str):
            start = _as_initial_params(self.init, k, table.d)
            return kmeans.fit_from(start, table.x, **options)
        options.update(init=self.init, refine=self.refine)
        return kmeans.fit(draw_key(self.random_state), table.x, k, n_init=n_init, **options)

    def _call_init(self, table: Table, k: int, count: int) -> list[kmeans.Params]:
        init: Any = self.init
        x, rng = table.drop_zero_weight_rows().x, check_random_state(self.random_state)
        assert_all_finite(x, input_name="X")
        centers = (init(x, k, random_state=rng) for _ in range(count))
        return [_as_initial_params(array, k, table.d) for array in centers]

    def _set_attributes(self, fit: Fit[kmeans.Params], table: Table) -> None:
        self.cluster_centers_ = table.as_result(fit.params.centroids)
        self.labels_ = table.apply_function(self._predict)
        self.inertia_ = float(fit.loss)
        self._n_features_out = len(self.cluster_centers_)


def _as_initial_params(centers: Data, k: int, d: int) -> kmeans.Params:
    if np.shape(centers) != (k, d):
        actual = f"shape {np.shape(centers)}" if np.ndim(centers) else repr(centers)
        raise ValueError(
            f"init must be one of {get_args(InitMethod)}, or an array or function that "
            f"gives centers of shape (n_clusters, n_features) = {k, d}, not {actual}."
        )
    centers = np.array(as_matrix("init", centers))  # A function may reuse its buffer.
    if not np.isfinite(centers).all():
        raise ValueError("init contains NaN or inf: every center must be finite.")
    return kmeans.Params(centers)


def _fit_best_of(
    starts: list[kmeans.Params], table: Table, options: dict[str, Any]
) -> Fit[kmeans.Params]:
    """Return the best fit, with all `starts` in its `restarts`. Warn only about it."""
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        fits = [kmeans.fit_from(start, table.x, **options) for start in starts]
    best = min(fits, key=lambda fit: float(fit.loss))
    restarts = jax.tree.map(
        lambda *leaves: np.concatenate(leaves), *(fit.restarts for fit in fits)
    )
    check(best)
    return dataclasses.replace(best, restarts=restarts)
