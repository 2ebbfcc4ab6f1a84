"""PCA as a scikit-learn estimator."""

from typing import Any

import numpy as np
from jaxtyping import Array, Float
from sklearn.utils.validation import check_is_fitted

from jaxunsup import pca, selection
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_choice, as_flag
from jaxunsup._engine.result import Fit
from jaxunsup.estimators._base import Decomposition, Seed
from jaxunsup.estimators._table import Table, as_numpy
from jaxunsup.pca._fit import Solver
from jaxunsup.pca._functions import compute_noise_variance

_SOLVERS: dict[str, Solver] = {
    "auto": "auto",
    "full": "svd",
    "covariance_eigh": "eigh",
    "arpack": "iterative",
    "randomized": "iterative",
}
_ROUNDING_EPS_COUNT = 16  # A relative standard deviation below 16 eps is rounding error.


class PCA(Decomposition):
    """Principal component analysis, fitted by `pca.fit`.

    Variances are divided by n - 1. With weights, n is the total weight, or the number of
    rows with a positive weight if that is larger.

    Args:
        n_components: The number of components, or a float between 0 and 1 that gives the
            fraction of the variance to keep. The default is `min(n_samples, n_features)`.
        whiten: Whether `transform` scales each component to variance 1.
        svd_solver: `"auto"`, `"full"`, `"covariance_eigh"`, `"arpack"` or `"randomized"`.
            The last two both select the iterative solver of `pca.fit`.
        max_iter: The maximum number of iterations of the iterative solver, by default 500.
        tol: The tolerance of the iterative solver, as in `pca.fit`.
        random_state: Ignored, because every solver is deterministic.

    Attributes:
        components_: The principal axes as unit rows, shape `(n_components, n_features)`.
            Rows beyond the rank of the data are zero.
        explained_variance_: The variance along each component, shape `(n_components,)`.
        explained_variance_ratio_: Each component's fraction of the total variance, shape
            `(n_components,)`.
        singular_values_: The singular values of the centered data, shape `(n_components,)`.
        noise_variance_: The mean variance along the discarded axes.
        mean_: The mean of each column, shape `(n_features,)`.
        n_components_: The number of components that were kept.
        n_samples_: The number of training rows.
        n_iter_: The number of iterations, which is 1 for a direct solver.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: The column names, if `X` was a DataFrame with string names.
        fit_: The underlying `Fit`. Its variances are divided by n, and it has every
            component unless `n_components` is an integer.

    Examples:
        >>> from jaxunsup.estimators import PCA
        >>> X = np.random.default_rng(0).normal(size=(2000, 4)) * [9, 3, 0.1, 0.1]
        >>> PCA(2).fit(X).explained_variance_ratio_.round(1)
        array([0.9, 0.1])
    """

    _model = pca

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        whiten: bool = False,
        svd_solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def get_covariance(self) -> Float[np.ndarray, "d d"]:
        """Compute the covariance of the columns under probabilistic PCA.

        Returns:
            The covariance matrix, shape `(n_features, n_features)`. It does not depend on
            `whiten`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        return as_numpy(self._compute_covariance(), self._dtype)

    def get_precision(self) -> Float[np.ndarray, "d d"]:
        """Compute the inverse of `get_covariance()`, or its pseudoinverse if singular.

        Returns:
            The precision matrix, shape `(n_features, n_features)`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        components, variances = self._get_nonzero_axes()
        # If the components span the data, the noise variance is only rounding error.
        eps = np.finfo(self._params.variances.dtype).eps
        has_noise = (
            len(variances) == self.n_components_
            and self.noise_variance_ > (_ROUNDING_EPS_COUNT * eps) ** 2 * variances.sum()
        )
        if has_noise or len(variances) == self.n_features_in_:
            return as_numpy(np.linalg.inv(self._compute_covariance()), self._dtype)
        return as_numpy(components.T / variances @ components, self._dtype)

    def _get_nonzero_axes(self) -> tuple[Float[np.ndarray, "r d"], Float[np.ndarray, " r"]]:
        check_is_fitted(self)
        variances = np.asarray(self._params.variances, np.float64)
        components = np.asarray(self._params.components, np.float64)
        return components[variances > 0], variances[variances > 0]

    def _compute_covariance(self) -> Float[np.ndarray, "d d"]:
        components, variances = self._get_nonzero_axes()
        excess = np.maximum(variances - self.noise_variance_, 0)
        noise = self.noise_variance_ * np.eye(self.n_features_in_)
        return components.T * excess @ components + noise

    def _get_options(self) -> dict[str, Any]:
        return {"whiten": self.whiten}

    def _get_variance_fraction(self) -> float | None:
        if not isinstance(self.n_components, float | np.floating):
            return None
        if not 0 < self.n_components < 1:
            raise ValueError(
                "n_components must be an integer, or a fraction of the variance strictly "
                f"between 0 and 1, not {self.n_components}."
            )
        return float(self.n_components)

    def _fit_model(self, table: Table) -> Fit[pca.Params]:
        as_flag("whiten", self.whiten)
        # Pass k only if the user did, because `pca.fit` warns if k exceeds the rank.
        needs_all = self.n_components is None or self._get_variance_fraction() is not None
        return pca.fit(
            table.x,
            None if needs_all else self._resolve_n_components(self.n_components, table),
            solver=_SOLVERS[as_choice("svd_solver", self.svd_solver, list(_SOLVERS))],
            max_iter=self.max_iter,
            tol=self.tol,
            sample_weight=table.weight,
        )

    def _set_attributes(self, fit: Fit[pca.Params], table: Table) -> None:
        params, n = fit.params, table.observation_count
        fraction = self._get_variance_fraction()
        if fraction is None:
            k = self._resolve_n_components(self.n_components, table)
        else:
            k = int(selection.k_for_variance(params, fraction))
        if k < len(params.variances):
            params = pca.truncate(params, k)
        self._params, ratio, noise = _scale_variances(params, n / (n - 1) if n > 1 else 1.0)
        self._set_components(params.components, table)
        self.explained_variance_ = table.as_result(self._params.variances)
        self.explained_variance_ratio_ = table.as_result(ratio)
        self.singular_values_ = n**0.5 * np.sqrt(table.as_result(params.variances))
        self.noise_variance_, self.n_samples_ = float(noise), table.n


@compiled
def _scale_variances(
    params: pca.Params, factor: float
) -> tuple[pca.Params, Float[Array, " k"], Float[Array, ""]]:
    """Return the scaled `params`, their variance ratios and their noise variance."""
    params = params._replace(
        variances=params.variances * factor,
        total_variance=params.total_variance * factor,
        residual_variance=params.residual_variance * factor,
    )
    return params, params.explained_variance_ratio, compute_noise_variance(params)
