"""Gaussian mixtures as a scikit-learn estimator."""

from typing import Any, get_args

import numpy as np
from jaxtyping import Float, Int
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxunsup import gmm
from jaxunsup._engine.data.arguments import as_choice, as_count
from jaxunsup._engine.data.inputs import Data
from jaxunsup._engine.faults import Status
from jaxunsup._engine.result import Fit
from jaxunsup.estimators._base import CriterionEstimator, Seed, draw_key
from jaxunsup.estimators._table import MIN_SAMPLE_SIZE, Table, as_numpy
from jaxunsup.gmm._params import Covariance


class GaussianMixture(CriterionEstimator):
    """A mixture of Gaussians, fitted by `gmm.fit`.

    Args:
        n_components: The number of components.
        covariance_type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        n_init: The number of restarts. The default falls from 12 on small data to 2 on
            large data.
        max_iter: The maximum number of passes over the data per run, by default 2000.
        tol: A run converges when a step changes no mean or scale by more than `tol`
            standard deviations. The default is the same as in `gmm.fit`.
        refine: Whether a local search follows the restarts. By default it does, unless
            `n_init=1`.
        random_state: The seed: `None`, an integer or a `numpy.random.RandomState`.

    Attributes:
        weights_: The mixing weights, shape `(n_components,)`.
        means_: The component means, shape `(n_components, n_features)`.
        covariances_: The covariances. For k components and d features, the shape is
            `(k, d, d)` for `"full"`, `(d, d)` for `"tied"`, `(k, d)` for `"diag"` and
            `(k,)` for `"spherical"`.
        precisions_: The inverses of `covariances_`, in the same shape.
        precisions_cholesky_: Upper triangular factors U such that `U @ U.T` is the
            precision, in the same shape.
        converged_: Whether the best run converged within `max_iter` iterations.
        lower_bound_: The mean log-likelihood of the training rows.
        n_iter_: The number of iterations of the best run.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: The column names, if `X` was a DataFrame with string names.
        fit_: The underlying `Fit`.

    Examples:
        >>> from jaxunsup.estimators import GaussianMixture
        >>> X = np.random.default_rng(0).normal(size=(400, 4))
        >>> X[:100] += 10
        >>> mixture = GaussianMixture(2, random_state=0).fit(X)
        >>> np.sort(mixture.weights_).round(2)
        array([0.25, 0.75])
    """

    _model = gmm

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: Covariance = "full",
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        refine: bool | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.refine = refine
        self.random_state = random_state

    def predict(self, X: Data) -> Int[np.ndarray, " n"]:
        """Assign each row to its most probable component.

        Args:
            X: The data, shape `(n_samples, n_features)`.

        Returns:
            The component indices, shape `(n_samples,)`.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return self._compute_per_row(lambda x: gmm.predict(self._params, x), X)

    def predict_proba(self, X: Data) -> Float[np.ndarray, "n k"]:
        """Compute the posterior probability of each component for each row.

        Args:
            X: The data, shape `(n_samples, n_features)`.

        Returns:
            The responsibilities, shape `(n_samples, n_components)`. Each row sums to 1.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return _normalize_probabilities(
            self._compute_per_row(lambda x: gmm.e_step(self._params, x), X)
        )

    def fit_predict(
        self, X: Data, y: Any = None, sample_weight: Data | None = None
    ) -> Int[np.ndarray, " n"]:
        """Fit the model to `X`, then assign each row to its most probable component.

        Args:
            X: The data, shape `(n_samples, n_features)`.
            y: Ignored. It exists for compatibility with scikit-learn's pipelines.
            sample_weight: The weight of each row, shape `(n_samples,)`, by default 1.

        Returns:
            The component indices, shape `(n_samples,)`.

        Raises:
            ValueError: If a parameter is invalid, or `X` contains NaN or inf.
        """
        return self.fit(X, y, sample_weight).predict(X)

    def sample(
        self, n_samples: int = 1
    ) -> tuple[Float[np.ndarray, "n d"], Int[np.ndarray, " n"]]:
        """Draw rows from the mixture, seeded by `random_state`.

        Args:
            n_samples: The number of rows.

        Returns:
            The rows, shape `(n_samples, n_features)`, and the component index of each,
            shape `(n_samples,)`. The rows are sorted by component.

        Raises:
            ValueError: If `n_samples` is not a positive integer.
        """
        check_is_fitted(self)
        rng = check_random_state(self.random_state)
        weights = _normalize_probabilities(self.weights_.astype(float))
        counts = rng.multinomial(as_count("n_samples", n_samples), weights)
        rows = [self._sample_component(rng, j, int(n)) for j, n in enumerate(counts)]
        labels = np.repeat(np.arange(len(counts)), counts)
        return as_numpy(np.concatenate(rows), self._dtype), labels

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "density_estimator"
        return tags

    def _sample_component(
        self, rng: Seed, component: int, n: int
    ) -> Float[np.ndarray, "n d"]:
        # The modulo handles tied scales, which have one entry for all components.
        params = gmm.Params(*(leaf[component % len(leaf)][None] for leaf in self._params))
        # `n` is random, so round it up to a power of two to limit recompilation.
        size = max(MIN_SAMPLE_SIZE, 2 ** n.bit_length())
        return np.asarray(gmm.sample(draw_key(rng), params, size))[:n]

    def _fit_model(self, table: Table) -> Fit[gmm.Params]:
        as_choice("covariance_type", self.covariance_type, get_args(Covariance))
        return gmm.fit(
            draw_key(self.random_state),
            table.x,
            table.as_k("n_components", self.n_components, limit_to_columns=False),
            n_init=self.n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            refine=self.refine,
            covariance=self.covariance_type,
            sample_weight=table.weight,
        )

    def _set_attributes(self, fit: Fit[gmm.Params], table: Table) -> None:
        self.weights_ = _normalize_probabilities(table.as_result(fit.params.weights))
        self.means_ = table.as_result(fit.params.means)
        scales = np.asarray(fit.params.scales, np.float64)
        if scales.ndim == 3:
            factors = np.triu(np.linalg.inv(scales).mT)
            covariances, precisions = scales @ scales.mT, factors @ factors.mT
        else:
            factors, covariances, precisions = 1 / scales, scales**2, scales**-2
        singleton_axis = {"tied": 0, "spherical": 1}.get(self.covariance_type, ())
        self.covariances_, self.precisions_, self.precisions_cholesky_ = (
            table.as_result(array.squeeze(singleton_axis))
            for array in (covariances, precisions, factors)
        )
        self.lower_bound_ = -float(fit.loss)
        # The status DEGENERATE does not say whether the run reached `max_iter`.
        status, has_stopped_early = int(fit.status), self.n_iter_ < len(fit.history)
        self.converged_ = status == Status.CONVERGED or (
            status == Status.DEGENERATE and has_stopped_early
        )


def _normalize_probabilities(probs: Float[np.ndarray, "*n k"]) -> Float[np.ndarray, "*n k"]:
    """Renormalize in place: NumPy's samplers reject float32 rounding error in float64."""
    probs /= (probs @ np.ones(probs.shape[-1], probs.dtype))[..., None]
    return probs
