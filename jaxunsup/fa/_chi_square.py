"""The likelihood-ratio test of a factor model against an unrestricted covariance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import gammaincc
from jaxtyping import Array, ArrayLike, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_number
from jaxunsup._engine.data.inputs import Data, require_columns
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.dense import invert_lower, qr
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.spectrum import project_covariance
from jaxunsup._engine.tracing import is_traced
from jaxunsup.fa._params import (
    Params,
    as_covariance,
    count_degrees_of_freedom,
    get_covariance_matrix,
    validate_inputs,
    validate_params,
)

# A Cholesky pivot within this multiple of its estimated rounding error counts as 0.
_ROUNDING_MARGIN = 4


class ChiSquare(NamedTuple):
    """The test of the hypothesis that k factors suffice. A small `p_value` rejects it.

    Attributes:
        statistic: The scalar likelihood-ratio statistic against an unrestricted
            covariance, with Bartlett's correction.
        dof: The degrees of freedom, as a scalar integer.
        p_value: The scalar probability of a larger statistic if the model is true.
    """

    statistic: Float[Array, ""]
    dof: Int[Array, ""]
    p_value: Float[Array, ""]


def chi_square(params: Params, x: Data, *, sample_weight: Data | None = None) -> ChiSquare:
    """Test whether a model has enough factors for its data, as R's `factanal` does.

    Args:
        params: The model that was fitted to `x`.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `ChiSquare` of three scalars.

    Raises:
        ValueError: If the model leaves no degrees of freedom, if `n <= d`, or if a column
            of `x` is constant, linearly dependent on the others or not finite. Under `jit`,
            such a column gives a NaN `statistic` instead.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))
        >>> test = fa.chi_square(fa.fit(jax.random.key(0), x, 1).params, x)
        >>> int(test.dof), float(test.p_value) > 0.05
        (2, True)

    References:
        Bartlett (1950). Tests of significance in factor analysis.
    """
    params, rows = validate_inputs(params, x, sample_weight)
    _require_testable(params, rows.n)
    return _require_defined(_run_test_on_rows(params, rows), "x")


def chi_square_covariance(params: Params, cov: Data, n: ArrayLike) -> ChiSquare:
    """Test whether a model has enough factors for a covariance or correlation matrix.

    Args:
        params: The model that `fit_covariance` fitted to `cov`.
        cov: The covariance or correlation matrix, of shape `(d, d)`.
        n: The number of rows from which `cov` was computed.

    Returns:
        A `ChiSquare` of three scalars.

    Raises:
        ValueError: If the model leaves no degrees of freedom, if `n <= d`, or if `cov` is
            not positive definite. Under `jit`, that gives a NaN `statistic` instead.

    Examples:
        Two independent pairs of columns need more than one factor.

        >>> cov = np.kron(np.eye(2), [[1, 0.64], [0.64, 1]])
        >>> loadings = np.array([[0.8], [0.8], [0], [0]])
        >>> params = fa.Params(np.zeros(4), loadings, 1 - loadings[:, 0] ** 2)
        >>> test = fa.chi_square_covariance(params, cov, 100)
        >>> round(float(test.statistic), 1), int(test.dof), float(test.p_value) < 0.001
        (50.7, 2, True)

    References:
        Bartlett (1950). Tests of significance in factor analysis.
    """
    cov_rows = as_covariance(cov)
    params = validate_params(params, cov_rows.dtype)
    n = as_number("n", n, None, cov_rows.dtype)
    require_columns(cov_rows, len(params.mean), "cov")
    _require_testable(params, n)
    return _require_defined(_run_test_on_covariance(params, cov_rows, n), "cov")


def _require_testable(params: Params, n: ArrayLike) -> None:
    d, k = params.loadings.shape
    if count_degrees_of_freedom(d, k) < 1:
        raise ValueError(
            f"With {k} factors, {d} columns leave no degrees of freedom to test. Lower k."
        )
    if not is_traced(n) and float(n) <= d:  # type: ignore[arg-type]
        raise ValueError(
            f"The test needs more rows than the {d} columns, or their covariance is "
            "singular. Compare fa.bic or the loss on held-out rows instead."
        )


def _require_defined(test: ChiSquare, name: str) -> ChiSquare:
    if not is_traced(test.statistic) and jnp.isnan(test.statistic):
        hint = " cov must also have no negative eigenvalue." if name == "cov" else ""
        raise ValueError(
            f"The test is undefined: {name} has a column that is constant, repeats "
            "another, is a linear combination of others, or contains NaN or inf. Drop that "
            f"column and fit again.{hint}"
        )
    return test


@compiled
def _run_test_on_rows(params: Params, rows: Rows) -> ChiSquare:
    mean, scale = compute_column_statistics(rows).mean, params.deviations
    whitened_cov = project_covariance(
        rows, Standardization(mean, scale), _compute_whitening(params).T
    )
    input_error = _ROUNDING_MARGIN * rows.eps * (rows.d**0.5 + jnp.abs(mean) / scale)
    return _run_test(params, whitened_cov, rows.count_observations(), input_error)


@compiled
def _run_test_on_covariance(params: Params, cov_rows: Rows, n: ArrayLike) -> ChiSquare:
    cov = get_covariance_matrix(cov_rows)
    # Compare correlations, so that the units of `cov` do not matter.
    scale, whitening = jnp.sqrt(jnp.diag(cov)), _compute_whitening(params)
    whitened_cov = whitening @ (cov / scale[:, None] / scale[None]) @ whitening.T
    return _run_test(params, whitened_cov, jnp.asarray(n), _get_pivot_error(cov) ** 0.5)


def _run_test(
    params: Params, whitened_cov: Float[Array, "d d"], n: Array, input_error: ArrayLike
) -> ChiSquare:
    """Test the discrepancy tr C - log |C| - d, where C is `whitened_cov`.

    It is summed from terms that are each 0 for a perfect fit, so it does not cancel.
    `input_error` is the rounding error of each column, relative to its standard deviation.
    """
    (d, k), cholesky = params.loadings.shape, jnp.linalg.cholesky(whitened_cov)
    # The standard deviation of each column, given the columns before it.
    pivots = jnp.diag(cholesky)
    exceeds_pivot_error = jnp.square(pivots) > _get_pivot_error(whitened_cov) * jnp.diag(
        whitened_cov
    )
    exceeds_input_error = pivots > input_error * jnp.abs(
        jnp.diag(_compute_whitening(params))
    )
    is_full_rank = (n > d) & (exceeds_pivot_error & exceeds_input_error).all()
    excess = jnp.square(pivots) - 1
    discrepancy = (
        jnp.square(jnp.tril(cholesky, -1)).sum() + (excess - jnp.log1p(excess)).sum()
    )
    corrected_n = n - 1 - (2 * d + 5) / 6 - 2 * k / 3  # Bartlett's correction
    statistic = jnp.where(is_full_rank, corrected_n * discrepancy, jnp.nan)
    dof = count_degrees_of_freedom(d, k)
    return ChiSquare(statistic, jnp.int32(dof), gammaincc(dof / 2, statistic / 2))


def _compute_whitening(params: Params) -> Float[Array, "d d"]:
    """Return the inverse Cholesky factor of the model's correlation matrix.

    It uses a QR decomposition, since forming that matrix would round tiny noise away.
    """
    noise = jnp.diag(jnp.sqrt(params.noise) / params.deviations)
    return invert_lower(qr(jnp.vstack([params.standardized_loadings.T, noise]))[1].T)


def _get_pivot_error(cov: Float[Array, "d d"]) -> float:
    """Return the rounding error of a squared Cholesky pivot, relative to the variance."""
    return _ROUNDING_MARGIN * len(cov) ** 0.5 * float(jnp.finfo(cov.dtype).eps)
