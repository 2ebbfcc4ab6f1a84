"""Rules for the number of principal components to keep."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxunsup import pca
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_count, as_flag, as_fraction, as_key
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.faults import Fault
from jaxunsup._engine.linalg.dense import safe_divide, safe_norm
from jaxunsup._engine.result import mask_invalid_result, raise_if_invalid
from jaxunsup._engine.solvers.search import choose_repetition_count
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.spectrum import compute_principal_axes, needs_correlation
from jaxunsup._engine.tracing import is_traced
from jaxunsup.pca._params import get_residual_variance, validate_params

# The range of the default `n_draws`. Each draw is an eigendecomposition of the scatter.
_N_DRAWS_RANGE = 20, 200
# The draws get this many times the budget of a fit's restarts, which run many iterations.
_DRAW_BUDGET_FACTOR = 16
# In multiples of eps: rounding error must not decide whether a share of variance is
# reached, nor whether a variance exceeds its threshold.
_SHARE_MARGIN, _THRESHOLD_MARGIN = 4, 16


class ParallelAnalysis(NamedTuple):
    """The result of `parallel_analysis`. With n rows and d columns, m is `min(n, d)`.

    Attributes:
        k: The number of leading variances that exceed their thresholds, an integer
            scalar. It may be 0.
        variances: The data's principal variances, in descending order. Shape `(m,)`.
        thresholds: The chosen quantile of each principal variance of noise. Shape `(m,)`.
    """

    k: Int[Array, ""]
    variances: Float[Array, " m"]
    thresholds: Float[Array, " m"]


def k_for_variance(params: pca.Params, share: ArrayLike) -> Int[Array, ""]:
    """Find the fewest principal components that explain a given fraction of the variance.

    Args:
        params: The params of a PCA fit.
        share: The fraction of the total variance to explain, from 0 to 1.

    Returns:
        The number of components, an integer scalar. Under a transformation such as `jit`,
        it is -1 if all the components of `params` explain less than `share`.

    Raises:
        ValueError: If `share` is not between 0 and 1, or, outside a transformation, if
            all the components of `params` explain less than `share`.

    Examples:
        >>> variances = np.array([6.0, 3.0, 1.0])
        >>> params = pca.Params(np.zeros(3), np.ones(3), np.eye(3), variances, 10.0)
        >>> int(selection.k_for_variance(params, 0.8))
        2
    """
    params = validate_params(params, None)
    k = _count_components(params, as_fraction("share", share, params.variances.dtype))
    if not is_traced(k) and k < 0:
        raise ValueError(
            f"The {len(params.variances)} components of params keep "
            f"{params.explained_variance_ratio.sum():.2%} of the variance, less than "
            f"share={share}. Fit more components, or all of them with pca.fit(x)."
        )
    return k


def parallel_analysis(
    key: PRNGKeyArray,
    x: Data,
    *,
    standardize: bool = True,
    quantile: ArrayLike = 0.95,
    n_draws: int | None = None,
    sample_weight: Data | None = None,
) -> ParallelAnalysis:
    """Count the principal components whose variance exceeds that expected from noise.

    The noise has the shape of `x` and independent Gaussian columns.

    Args:
        key: The random key for the noise.
        x: The data, of shape `(n, d)`.
        standardize: Whether to analyze correlations instead of covariances. If `False`,
            the noise has the variances of the columns of `x`, which is meaningful only
            if all columns have the same unit.
        quantile: The quantile of the noise's variances that the data's must exceed.
        n_draws: The number of noise data sets. The default is 200, down to 20 for data
            with many columns.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `ParallelAnalysis` with the scalar `k`, and `variances` and `thresholds` of shape
        `(min(n, d),)`.

    Raises:
        ValueError: If an argument is invalid. Outside a transformation, also if `x`
            contains NaN or inf.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(300, 1)) + rng.normal(size=(300, 3))  # one common factor
        >>> int(selection.parallel_analysis(jax.random.key(0), x).k)
        1

    References:
        Horn (1965). A rationale and test for the number of factors in factor analysis.
    """
    rows = as_rows(x, sample_weight)
    cost = rows.d * min(rows.n, rows.d) ** 2 / _DRAW_BUDGET_FACTOR
    result, fault = _compare_with_noise(
        as_key(key),
        rows,
        as_fraction("quantile", quantile, rows.dtype),
        standardize=as_flag("standardize", standardize),
        n_draws=as_count(
            "n_draws", n_draws, choose_repetition_count(cost, *_N_DRAWS_RANGE)
        ),
    )
    raise_if_invalid(fault)
    return result


@compiled
def _count_components(params: pca.Params, share: ArrayLike) -> Array:
    # Entry i is the variance that the first i + 1 components leave unexplained.
    later_variances = jnp.append(params.variances[1:], get_residual_variance(params))
    unexplained = jnp.cumsum(later_variances[::-1])[::-1]
    margin = _SHARE_MARGIN * jnp.finfo(unexplained.dtype).eps
    is_enough = unexplained <= (1 - share + margin) * params.total_variance
    return jnp.where(is_enough.any(), jnp.argmax(is_enough) + 1, -1).astype(jnp.int32)


@compiled
def _compare_with_noise(
    key: PRNGKeyArray, rows: Rows, quantile: ArrayLike, *, standardize: bool, n_draws: int
) -> tuple[ParallelAnalysis, Fault]:
    rows, m = lax.stop_gradient(rows), min(rows.n, rows.d)
    columns = compute_column_statistics(rows, needs_correlation(rows))
    standardization, spectrum = compute_principal_axes(rows, columns, m, standardize)
    column_stds, n = columns.deviation / standardization.scale, rows.count_observations()

    def draw_noise_variances(key: PRNGKeyArray) -> Array:
        factor = _draw_scatter_factor(key, n - 1, rows.d, m)
        factor = safe_divide(factor, safe_norm(factor, 1)[:, None]) * column_stds[:, None]
        return jnp.maximum(jnp.linalg.eigvalsh(factor.T @ factor)[::-1], 0)

    noise_variances = lax.map(draw_noise_variances, jax.random.split(key, n_draws))
    variances = jnp.square(spectrum.deviations)
    thresholds = jnp.quantile(noise_variances, quantile, 0)
    is_above = variances > thresholds * (1 + _THRESHOLD_MARGIN * rows.eps)
    k = jnp.cumprod(is_above).sum(dtype=jnp.int32)
    unit = 1 if standardize else jnp.square(standardization.scale[0])
    spectra = mask_invalid_result((variances * unit, thresholds * unit), columns.fault)
    return ParallelAnalysis(k, *spectra), columns.fault


def _draw_scatter_factor(
    key: PRNGKeyArray, dof: Array, d: int, m: int
) -> Float[Array, "d m"]:
    """Draw the Cholesky factor of the scatter matrix of `dof` standard normal rows.

    By Bartlett's decomposition, its entries are normal below the diagonal and their
    squares are chi-squared on it, so the rows themselves are never drawn.
    """
    normal_key, chi_key = jax.random.split(key)
    dofs = dof - jnp.arange(m, dtype=dof.dtype)
    chi = jnp.sqrt(jax.random.chisquare(chi_key, jnp.maximum(dofs, 1), dtype=dof.dtype))
    lower = jnp.tril(jax.random.normal(normal_key, (d, m), dof.dtype), -1)
    return jnp.where(dofs[None] > 0, lower + jnp.eye(d, m, dtype=dof.dtype) * chi[None], 0)
