"""The stability of each source under resampling of the rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_count, as_key
from jaxunsup._engine.data.inputs import Data
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sharding import split_rows
from jaxunsup._engine.linalg.assignment import solve_assignment
from jaxunsup._engine.linalg.dense import safe_divide
from jaxunsup._engine.result import mask_invalid_result
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.spectrum import project_covariance
from jaxunsup.ica._fit import create_model
from jaxunsup.ica._model import ICA
from jaxunsup.ica._params import Density, Params, validate_inputs

_TOL = 1e-3  # far below the variation between subsamples
# A full bootstrap sample keeps too much of the chance structure in Gaussian sources.
_SUBSAMPLE_FRACTION = 0.5
_SCORE_QUANTILE = 0.2  # Four restarts in five reach the reported score.


def stability(
    key: PRNGKeyArray,
    params: Params,
    x: Data,
    *,
    n_init: int = 20,
    density: Density = "adaptive",
    sample_weight: Data | None = None,
) -> Float[Array, " k"]:
    """Score how reliably fits to random halves of the rows recover each source.

    Each restart fits its own subsample, because restarts on the same rows agree even on
    Gaussian sources. The sources of a restart are matched one to one with those of
    `params`. The score of a source is the 20th percentile, over the restarts, of its
    squared correlation with its match. The scores have no derivative.

    Args:
        key: The random key that draws the subsamples and the initial params.
        params: The params of a fit to `x`.
        x: The data, shape `(n, d)`.
        n_init: The number of restarts.
        density: The density of the restarts, as in `fit`.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        The scores, shape `(k,)`, from 0 to 1. Identifiable sources score close to 1. If `x`
        or `sample_weight` has invalid values, the scores are NaN.

    Raises:
        ValueError: If the shapes of `params` and `x` do not match, or an option is invalid.

    Examples:
        >>> x = np.random.default_rng(0).laplace(size=(1000, 2))
        >>> params = ica.Params(np.zeros(2), np.eye(2), np.ones(2), np.zeros(2))
        >>> scores = ica.stability(jax.random.key(0), params, x)
        >>> (np.asarray(scores) > 0.95).tolist()
        [True, True]

    References:
        Meinecke, Ziehe, Kawanabe and Müller (2002), *A resampling approach to estimate the
        stability of one-dimensional or multidimensional independent components*.
    """
    params, rows = validate_inputs(params, x, sample_weight)
    n_init = as_count("n_init", n_init)
    model = create_model(density)
    return _compute_stability(model, as_key(key), params, rows, n_init=n_init)


@compiled
def _compute_stability(
    model: ICA, key: PRNGKeyArray, params: Params, rows: Rows, *, n_init: int
) -> Array:
    params, rows = lax.stop_gradient((params, rows))
    columns, k = compute_column_statistics(rows), len(params.unmixing)

    def score_restart(key: PRNGKeyArray) -> Array:
        mask_key, start_key = jax.random.split(key)
        # Sample rows, not units of weight: a row of large weight would be in every sample.
        mask = jax.random.bernoulli(mask_key, _SUBSAMPLE_FRACTION, (rows.n,))
        weight = jnp.where(split_rows(mask, rows.layout), rows.get_weights(), 0)
        subsample = dataclasses.replace(rows, weight=weight)
        fit = driver.fit(model, start_key, subsample, k, Options(n_init=1, tol=_TOL))
        # The fit of an empty subsample is NaN, which scores 0.
        stacked = jnp.vstack([params.unmixing, jnp.nan_to_num(fit.params.unmixing)])
        standardization = Standardization(columns.mean, columns.scale)
        directions = stacked.T * columns.scale[:, None]
        covariance = project_covariance(rows, standardization, directions)
        variances = jnp.diag(covariance)
        r_squared = safe_divide(
            jnp.square(covariance[:k, k:]), jnp.outer(variances[:k], variances[k:])
        )
        return jnp.minimum(r_squared[jnp.arange(k), solve_assignment(-r_squared)], 1)

    scores = lax.map(score_restart, jax.random.split(key, n_init))
    return mask_invalid_result(jnp.quantile(scores, _SCORE_QUANTILE, axis=0), columns.fault)
