"""Factor analysis as a scikit-learn estimator."""

from typing import get_args

import numpy as np
from jaxtyping import Array, Float
from sklearn.utils.validation import check_is_fitted

from jaxunsup import fa
from jaxunsup._engine.data.arguments import as_choice, as_count
from jaxunsup._engine.data.inputs import Data
from jaxunsup._engine.result import Fit
from jaxunsup.estimators._base import CriterionEstimator, Decomposition, Seed, draw_key
from jaxunsup.estimators._table import Table, as_numpy, round_up_sample_size
from jaxunsup.fa._rotation import Method


class FactorAnalysis(Decomposition, CriterionEstimator):
    """Maximum-likelihood factor analysis, fitted by `fa.fit`.

    Args:
        n_components: The number of factors. `None` means `min(n_samples, n_features)`,
            which is more than the data can identify.
        rotation: `None`, `"varimax"`, `"quartimax"`, `"promax"` or `"oblimin"`. As in
            scikit-learn, the loadings are rotated in the units of the data, without Kaiser
            normalization.
        n_init: The number of restarts. The default falls from 8 on small data to 1 on large
            data.
        max_iter: The maximum number of iterations per restart, by default 2000.
        tol: A restart converges when a step changes no standardized loading and no log
            noise variance by more than `tol`. The default is the same as in `fa.fit`.
        noise_floor: The minimum noise variance, as a fraction of each column's variance.
        random_state: The seed: `None`, an integer or a `numpy.random.RandomState`.

    Attributes:
        components_: The loadings after any rotation, shape `(n_components, n_features)`.
        factor_correlations_: The correlations of the factors, shape
            `(n_components, n_components)`. Only promax and oblimin give correlated factors.
        noise_variance_: The noise variance of each column, shape `(n_features,)`.
        mean_: The mean of each column, shape `(n_features,)`.
        loglike_: The total log-likelihood after each iteration, shape `(n_iter_,)`. Rows
            are counted as in `bic`.
        n_components_: The number of factors.
        n_iter_: The number of iterations of the best restart.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: The column names, if `X` was a DataFrame with string names.
        fit_: The underlying `Fit`, whose loadings are not rotated.

    Examples:
        >>> from jaxunsup.estimators import FactorAnalysis
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(2000, 1)) * [1, 2, 3, 4] + rng.normal(size=(2000, 4))
        >>> FactorAnalysis(1).fit(X).components_.round()
        array([[1., 2., 3., 4.]])
    """

    _model = fa

    def __init__(
        self,
        n_components: int | None = None,
        *,
        rotation: Method | None = None,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        noise_floor: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.rotation = rotation
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.noise_floor = noise_floor
        self.random_state = random_state

    def get_covariance(self) -> Float[np.ndarray, "d d"]:
        """Compute the covariance of the columns under the model.

        Returns:
            The covariance matrix, shape `(n_features, n_features)`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        return as_numpy(self._compute_covariance(), self._dtype)

    def get_precision(self) -> Float[np.ndarray, "d d"]:
        """Compute the inverse of `get_covariance()`.

        Returns:
            The precision matrix, shape `(n_features, n_features)`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        return as_numpy(np.linalg.inv(self._compute_covariance()), self._dtype)

    def sample(self, n_samples: int = 1) -> Float[np.ndarray, "n d"]:
        """Draw rows from the model, seeded by `random_state`.

        Args:
            n_samples: The number of rows.

        Returns:
            The rows, shape `(n_samples, n_features)`.

        Raises:
            ValueError: If `n_samples` is not a positive integer.
        """
        check_is_fitted(self)
        n = as_count("n_samples", n_samples)
        rows = fa.sample(draw_key(self.random_state), self._params, round_up_sample_size(n))
        return as_numpy(np.asarray(rows)[:n], self._dtype)

    def _compute_covariance(self) -> Float[np.ndarray, "d d"]:
        check_is_fitted(self)
        loadings = np.asarray(self._params.loadings, np.float64)
        return loadings @ loadings.T + np.diag(np.asarray(self._params.noise))

    def _fit_model(self, table: Table) -> Fit[fa.Params]:
        if self.rotation is not None:
            as_choice("rotation", self.rotation, get_args(Method))
        return fa.fit(
            draw_key(self.random_state),
            table.x,
            self._resolve_n_components(self.n_components, table),
            n_init=self.n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            noise_floor=self.noise_floor,
            sample_weight=table.weight,
        )

    def _set_attributes(self, fit: Fit[fa.Params], table: Table) -> None:
        loadings = fit.params.loadings
        correlations: Data = np.eye(loadings.shape[1])
        self._rotated: Array | None = None
        if self.rotation is not None:
            loadings, correlations = fa.rotate(loadings, self.rotation, normalize=False)
            self._rotated = loadings
        self._set_components(loadings.T, table)
        self.factor_correlations_ = table.as_result(correlations)
        self.noise_variance_ = table.as_result(fit.params.noise)
        history = table.as_result(fit.history)[: self.n_iter_]
        self.loglike_ = -table.observation_count * history

    def _transform(self, x: Data) -> Float[Array, "n k"]:
        scores = fa.transform(self._params, x)
        if self._rotated is None:
            return scores
        return fa.rotate_scores(scores, self._params.loadings, self._rotated)

    def _inverse_transform(self, z: Data) -> Float[Array, "n d"]:
        loadings = self._params.loadings if self._rotated is None else self._rotated
        return fa.inverse_transform(self._params._replace(loadings=loadings), z)
