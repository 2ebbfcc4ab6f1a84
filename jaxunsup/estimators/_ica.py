"""ICA as a scikit-learn estimator."""

import warnings
from typing import Literal, get_args

import numpy as np
from jaxtyping import Array, Float

from jaxunsup import FitWarning, ica, pca, standardize
from jaxunsup._engine.data.arguments import as_choice
from jaxunsup._engine.data.inputs import Data
from jaxunsup._engine.result import Fit
from jaxunsup.estimators._base import Decomposition, Seed, draw_key
from jaxunsup.estimators._table import Table
from jaxunsup.ica._params import Density

Whiten = Literal["unit-variance", "arbitrary-variance"]


class ICA(Decomposition):
    """Maximum-likelihood ICA, fitted by `ica.fit`, with the interface of `FastICA`.

    With fewer sources than columns, `score` is the likelihood within the subspace of the
    sources, so it cannot compare values of `n_components`.

    Args:
        n_components: The number of sources, by default `min(n_samples, n_features)`.
        whiten: `"unit-variance"` scales each source to variance 1. `"arbitrary-variance"`
            keeps the scale that maximizes the likelihood.
        density: `"adaptive"` selects a density for each source. `"logistic"` separates only
            heavy-tailed sources.
        n_init: The number of restarts. The default is 4 on small data, and less on large
            data.
        max_iter: The maximum number of updates per restart, by default 1000.
        tol: A restart converges when no entry of the relative gradient exceeds `tol`. The
            default is the same as in `ica.fit`.
        random_state: The seed: `None`, an integer or a `numpy.random.RandomState`.

    Attributes:
        components_: The unmixing matrix, shape `(n_components, n_features)`.
        mixing_: The contribution of each source to the columns, shape
            `(n_features, n_components)`.
        whitening_: The leading principal axes divided by their singular values, as in
            `FastICA`, shape `(n_components, n_features)`. The fit does not use this matrix:
            it whitens the standardized columns.
        mean_: The mean of each column, shape `(n_features,)`.
        n_components_: The number of sources.
        n_iter_: The number of iterations of the best restart.
        n_features_in_: The number of columns in `fit`.
        feature_names_in_: The column names, if `X` was a DataFrame with string names.
        fit_: The underlying `Fit`, whose sources are not rescaled.

    Examples:
        >>> from jaxunsup.estimators import ICA
        >>> sources = np.random.default_rng(0).laplace(size=(2000, 2))
        >>> X = sources @ np.array([[1.0, 0.4], [0.6, 1.0]])
        >>> estimated = ICA(random_state=0).fit_transform(X)
        >>> np.abs(np.corrcoef(sources.T, estimated.T)[:2, 2:]).max(1).round(2)
        array([1., 1.])
    """

    _model = ica

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: Whiten = "unit-variance",
        density: Density = "adaptive",
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.density = density
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def _fit_model(self, table: Table) -> Fit[ica.Params]:
        as_choice("whiten", self.whiten, get_args(Whiten))
        return ica.fit(
            draw_key(self.random_state),
            table.x,
            self._resolve_n_components(self.n_components, table),
            n_init=self.n_init,
            max_iter=self.max_iter,
            tol=self.tol,
            density=self.density,
            sample_weight=table.weight,
        )

    def _set_attributes(self, fit: Fit[ica.Params], table: Table) -> None:
        if self.whiten == "unit-variance":
            sources = ica.transform(fit.params, table.x)
            _, _, std = standardize(sources, sample_weight=table.weight)
            unmixing = fit.params.unmixing / std[:, None]
            self._params = fit.params._replace(unmixing=unmixing)
        self._set_components(self._params.unmixing, table)
        self.mixing_ = table.as_result(self._params.mixing)
        self.whitening_ = table.as_result(_compute_whitening(table, self.n_components_))

    def _log_prob(self, x: Data) -> Float[Array, " n"]:
        # The densities assume the fitted scale, which `_params` may not have.
        return ica.log_prob(self.fit_.params, x)


def _compute_whitening(table: Table, k: int) -> Float[np.ndarray, "k d"]:
    """Return `FastICA`'s whitening matrix, with rows of zeros beyond the data's rank."""
    # `ica.fit` has already warned about a low rank.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        axes = pca.fit(table.x, k, sample_weight=table.weight).params
    components, variances = np.asarray(axes.components), np.asarray(axes.variances, float)
    singular_values = np.sqrt(table.observation_count * variances)
    signs = np.where(components[:, 0] < 0, -1, 1)
    return components * (signs / np.where(variances > 0, singular_values, np.inf))[:, None]
