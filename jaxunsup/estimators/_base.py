"""The base classes of the estimators, which validate data and return NumPy arrays."""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, assert_all_finite, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxunsup._engine.data.conversion import read_array
from jaxunsup._engine.data.inputs import Data, as_matrix
from jaxunsup._engine.result import Fit
from jaxunsup.estimators._table import Table

type Seed = int | np.random.RandomState | None


def draw_key(random_state: Seed) -> PRNGKeyArray:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


class Estimator(BaseEstimator, abc.ABC):
    """A scikit-learn estimator that calls the functions of the module `_model`."""

    _model: ModuleType
    _params: Any  # `fit_.params`, converted to scikit-learn's conventions

    def fit(self, X: Data, y: Any = None, sample_weight: Data | None = None) -> Self:
        """Fit the model to `X`.

        Args:
            X: The data, shape `(n_samples, n_features)`.
            y: Ignored. It exists for compatibility with scikit-learn's pipelines.
            sample_weight: The weight of each row, shape `(n_samples,)`, by default 1.

        Returns:
            This estimator, with its fitted attributes set.

        Raises:
            ValueError: If a parameter is invalid, or a row of positive weight contains NaN
                or inf.
        """
        self.__dict__.pop("fit_", None)  # If this fit fails, the estimator is unfitted.
        table = self._read_table(X, sample_weight, reset=True)
        fit = self._fit_model(table)
        self._params, self._dtype, self.n_iter_ = fit.params, table.dtype, int(fit.n_iter)
        self._set_attributes(fit, table)
        self.fit_ = fit
        return self

    @abc.abstractmethod
    def _fit_model(self, table: Table) -> Fit[Any]:
        """Validate the estimator's parameters, and call `_model.fit`."""

    @abc.abstractmethod
    def _set_attributes(self, fit: Fit[Any], table: Table) -> None:
        """Set the fitted attributes that the corresponding scikit-learn class has."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def _read_fitted_table(self, X: Data, sample_weight: Data | None = None) -> Table:
        check_is_fitted(self)
        return self._read_table(X, sample_weight, reset=False)

    def _read_table(self, X: Data, sample_weight: Data | None, reset: bool) -> Table:
        x = read_array("X", X)
        if x.ndim > 2:
            as_matrix("X", x)  # Raises, and unlike `check_array` suggests a reshape.
        # NaN is detected later, because rows of weight 0 may contain it.
        x = check_array(x, ensure_all_finite=False, estimator=self, input_name="X")
        validate_data(self, X, reset=reset, skip_check_array=True)
        return Table.from_array(x, sample_weight)

    def _compute_per_row(self, function: Callable[[Data], Array], X: Data) -> np.ndarray:
        table = self._read_fitted_table(X)
        return _require_finite_input(table.apply_function(function), table)

    def _compute_scalar(
        self, function: Callable[..., Array], X: Data, sample_weight: Data | None
    ) -> float:
        table = self._read_fitted_table(X, sample_weight)
        total = self._call_model(function, table.x, sample_weight=table.weight)
        return float(_require_finite_input(np.asarray(total), table))

    def _call_model(self, function: Callable[..., Array], x: Data, **options: Any) -> Array:
        return function(self._params, x, **self._get_options(), **options)

    def _get_options(self) -> dict[str, Any]:
        """Return the keyword arguments that every function of the model needs."""
        return {}


def _require_finite_input(result: np.ndarray, table: Table) -> np.ndarray:
    """Return `result`. Scan X for NaN and inf only if they have propagated to `result`."""
    if not (np.isfinite(result) if result.dtype.kind == "f" else result >= 0).all():
        assert_all_finite(table.x, input_name="X")
    return result


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An estimator that maps each row to new features."""

    _n_features_out: int

    def transform(self, X: Data) -> Float[np.ndarray, "n k"]:
        """Map each row to the features of the fitted model.

        Args:
            X: The data, shape `(n_samples, n_features)`.

        Returns:
            The principal components, factor scores or sources, shape
            `(n_samples, n_components)`. For `KMeans`, the distances to the centers, shape
            `(n_samples, n_clusters)`.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return self._compute_per_row(self._transform, X)

    def _transform(self, x: Data) -> Float[Array, "n k"]:
        return self._call_model(self._model.transform, x)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class DensityEstimator(Estimator):
    """An estimator that defines a probability density."""

    def score_samples(self, X: Data) -> Float[np.ndarray, " n"]:
        """Compute the log-density of each row.

        Args:
            X: The data, shape `(n_samples, n_features)`.

        Returns:
            The log-densities, shape `(n_samples,)`.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return self._compute_per_row(self._log_prob, X)

    def score(self, X: Data, y: Any = None, sample_weight: Data | None = None) -> float:
        """Compute the weighted mean log-density of the rows.

        Args:
            X: The data, shape `(n_samples, n_features)`.
            y: Ignored. It exists for compatibility with scikit-learn's pipelines.
            sample_weight: The weight of each row, shape `(n_samples,)`, by default 1.

        Returns:
            The mean log-density. Higher is better.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        table = self._read_fitted_table(X, sample_weight).drop_zero_weight_rows()
        log_probs = _require_finite_input(table.apply_function(self._log_prob), table)
        return float(np.average(log_probs.astype(np.float64), weights=table.weight))

    def _log_prob(self, x: Data) -> Float[Array, " n"]:
        return self._model.log_prob(self._params, x)


class CriterionEstimator(DensityEstimator):
    """A density estimator with information criteria."""

    def bic(self, X: Data, sample_weight: Data | None = None) -> float:
        """Compute the Bayesian information criterion of the model on `X`.

        Args:
            X: The data, shape `(n_samples, n_features)`.
            sample_weight: The weight of each row, shape `(n_samples,)`, by default 1.

        Returns:
            The criterion. Lower is better.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return self._compute_scalar(self._model.bic, X, sample_weight)

    def aic(self, X: Data, sample_weight: Data | None = None) -> float:
        """Compute the Akaike information criterion of the model on `X`.

        Args:
            X: The data, shape `(n_samples, n_features)`.
            sample_weight: The weight of each row, shape `(n_samples,)`, by default 1.

        Returns:
            The criterion. Lower is better.

        Raises:
            ValueError: If `X` contains NaN or inf, or has other columns than in `fit`.
        """
        return self._compute_scalar(self._model.aic, X, sample_weight)


class Decomposition(Transformer, DensityEstimator):
    """An estimator that models each row as a mean plus a combination of components."""

    def inverse_transform(self, X: Data) -> Float[np.ndarray, "n d"]:
        """Reconstruct rows from the output of `transform`.

        Args:
            X: The transformed data, shape `(n_samples, n_components)`.

        Returns:
            The reconstructed rows, shape `(n_samples, n_features)`.

        Raises:
            ValueError: If `X` contains NaN or inf, or does not have one column per
                component.
        """
        check_is_fitted(self)
        table = Table.from_array(check_array(read_array("X", X), input_name="X"))
        if table.d != self.n_components_:
            raise ValueError(
                f"X has {table.d} columns, but {type(self).__name__} has "
                f"n_components_={self.n_components_}: pass the output of transform."
            )
        return table.apply_function(self._inverse_transform)

    def _inverse_transform(self, z: Data) -> Float[Array, "n d"]:
        return self._call_model(self._model.inverse_transform, z)

    def _resolve_n_components(self, value: Any, table: Table) -> int:
        return table.as_k(
            "n_components", value, min(table.n, table.d), limit_to_columns=True
        )

    def _set_components(self, components: Float[Array, "k d"], table: Table) -> None:
        self.components_, self.mean_ = map(table.as_result, (components, self._params.mean))
        self.n_components_ = self._n_features_out = len(components)
