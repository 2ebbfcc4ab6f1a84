"""The public fits of factor analysis: to rows, a covariance matrix or a stream."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxunsup._engine.data.arguments import apply_precision, as_count, as_key
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import Fit, check_if_concrete
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options, open_stream
from jaxunsup._engine.stats.stream_statistics import MAX_CORRELATION_COLUMNS
from jaxunsup.fa._model import FactorAnalysis
from jaxunsup.fa._params import Params, as_covariance, as_noise_floor, validate_inputs


def fit(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Fit a factor model by accelerated EM, and return the best of several restarts.

    Args:
        key: The PRNG key for the initial params.
        x: The data, of shape `(n, d)`. It may have more columns than rows.
        k: The number of factors.
        n_init: The number of restarts. The default is 8 on small data, down to 1 on large.
        max_iter: The maximum number of iterations of each restart. The default is 2000.
        tol: A restart converges when a step changes no standardized loading and no log
            noise variance by more than this. The default is 5e-6 with a fallback tolerance
            of 2e-5, or 1e-7 in float64.
        noise_floor: The minimum noise variance, as a fraction of each column's variance.
            The default is the lowest that the dtype allows, about 1e-6 in float32. R uses
            0.005.
        precision: The precision of an accelerator's matmuls over the rows. `"high"` and
            `"fastest"` are faster and less accurate than `"highest"`.
        progress: Whether to show the restart, iteration and loss on stderr. It has no
            effect under a transformation such as `jit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `Fit` whose `params` have `mean` and `noise` of shape `(d,)` and `loadings` of
        shape `(d, k)`. Its `loss` is the negative mean log-likelihood.

    Raises:
        ValueError: If an argument is invalid, or a row of positive weight contains NaN or
            inf. Under a transformation, invalid values give the status `INVALID_INPUT`.

    Examples:
        One factor with loadings of 1 is observed in four noisy columns.

        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))
        >>> fit = fa.fit(jax.random.key(0), x, 1)
        >>> print(np.array(fit.params.loadings)[:, 0].round(1))
        [1.  1.  1.1 1. ]

    References:
        Rubin and Thayer (1982). EM algorithms for ML factor analysis.

        Liu, Rubin and Wu (1998). Parameter expansion to accelerate EM: the PX-EM algorithm.
    """
    options = n_init, max_iter, tol, noise_floor, precision, progress
    return check_if_concrete(fit_each(key, as_rows(x, sample_weight), [k], *options)[0])


def fit_covariance(
    key: PRNGKeyArray,
    cov: Data,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
) -> Fit[Params]:
    """Fit a factor model to a covariance or correlation matrix.

    Negative eigenvalues, which pairwise correlations can have, are set to 0. The status is
    then `DEGENERATE`.

    Args:
        key: The PRNG key for the initial params.
        cov: The covariance or correlation matrix, of shape `(d, d)`.
        k: The number of factors.
        n_init: The number of restarts, as for `fit`.
        max_iter: The maximum number of iterations, as for `fit`.
        tol: The convergence tolerance, as for `fit`.
        noise_floor: The minimum noise variance, as for `fit`.

    Returns:
        A `Fit` with `params.loadings` of shape `(d, k)`, and `params.mean` equal to 0.

    Raises:
        ValueError: If an argument is invalid, or `cov` is asymmetric, is not finite, has a
            negative variance or implies a correlation above 1.5.

    Examples:
        >>> loadings = np.array([0.9, 0.8, 0.7, 0.6])
        >>> cov = np.outer(loadings, loadings) + np.diag(1 - loadings**2)
        >>> fit = fa.fit_covariance(jax.random.key(0), cov, 1)
        >>> print(np.array(fit.params.loadings)[:, 0].round(2))
        [0.9 0.8 0.7 0.6]
    """
    cov_rows = as_covariance(cov)
    model = FactorAnalysis(as_noise_floor(noise_floor, cov_rows.dtype), is_covariance=True)
    return driver.fit(model, as_key(key), cov_rows, k, Options(n_init, max_iter, tol))


def fit_from(
    params: Params,
    x: Data,
    *,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Run accelerated EM once, from the given initial params.

    Args:
        params: The initial params, which also determine the number of factors.
        x: The data, of shape `(n, d)`.
        max_iter: The maximum number of iterations, as for `fit`.
        tol: The convergence tolerance, as for `fit`.
        noise_floor: The minimum noise variance, as for `fit`.
        precision: The precision of matmuls over the rows, as for `fit`.
        progress: Whether to show the iteration and loss on stderr, as for `fit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `Fit` whose `params` have the shapes of the initial params.

    Raises:
        ValueError: If an argument is invalid, or `params` or a row of positive weight
            contains NaN or inf.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))
        >>> initial = fa.Params(np.zeros(4), np.full((4, 1), 0.1), np.ones(4))
        >>> print(np.array(fa.fit_from(initial, x).params.loadings)[:, 0].round(1))
        [1.  1.  1.1 1. ]
    """
    params, rows = validate_inputs(params, x, sample_weight)
    model = FactorAnalysis(as_noise_floor(noise_floor, rows.dtype))
    k, options = params.loadings.shape[1], Options(1, max_iter, tol, progress)
    return driver.fit(model, None, apply_precision(rows, precision), k, options, params)


def init(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    noise_floor: ArrayLike | None = None,
    sample_weight: Data | None = None,
) -> Params:
    """Draw initial params: random noise variances, and loadings roughly fitted to them.

    Args:
        key: The PRNG key.
        x: The data, of shape `(n, d)`.
        k: The number of factors.
        noise_floor: The minimum noise variance, as for `fit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        `Params` for `step` or `fit_from`, with `loadings` of shape `(d, k)`.

    Raises:
        ValueError: If an argument is invalid, or a row of positive weight contains NaN or
            inf.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))
        >>> params = fa.init(jax.random.key(0), x, 1)
        >>> params.loadings.shape, bool((np.array(params.noise) < x.var(0)).all())
        ((4, 1), True)
    """
    rows = as_rows(x, sample_weight)
    model = FactorAnalysis(as_noise_floor(noise_floor, rows.dtype))
    return driver.initialize(model, key, rows, k)


def fit_stream(
    key: PRNGKeyArray,
    batches: Batches,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Batches | None = None,
) -> Fit[Params]:
    """Fit a factor model to batches of rows that need not fit in memory together.

    With up to 4096 columns, EM runs on the correlation matrix, so the batches are read once
    unless they are ill-conditioned. With more, the restarts run on a sample, and each later
    iteration reads the batches twice.

    Args:
        key: The PRNG key for the initial params and the sample.
        batches: An iterable of arrays of shape `(n_i, d)`, a function that returns one,
            or one array such as a memory map. A generator is accepted if one pass suffices.
        k: The number of factors.
        n_init: The number of restarts, as for `fit`.
        max_iter: The maximum number of iterations, as for `fit`.
        tol: The convergence tolerance, as for `fit`.
        noise_floor: The minimum noise variance, as for `fit`.
        precision: The precision of matmuls over the rows, as for `fit`.
        progress: Whether to count the rows of each pass on stderr.
        sample_weight: One array of shape `(n_i,)` for each batch, or one for all the rows.

    Returns:
        A `Fit` to all the rows, with `params.loadings` of shape `(d, k)`.

    Raises:
        ValueError: If an argument is invalid, a row of positive weight contains NaN or inf,
            or a generator would have to be read again.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))
        >>> fit = fa.fit_stream(jax.random.key(0), [x[:300], x[300:]], 1)
        >>> print(np.array(fit.params.loadings)[:, 0].round(1))
        [1.  1.  1.1 1. ]
    """
    as_noise_floor(noise_floor, np.dtype(np.float32))  # Validate before reading batches.
    options = Options(n_init, max_iter, tol, progress)
    stream = open_stream(
        key,
        batches,
        sample_weight,
        options,
        precision,
        rereads=False,
        component_count=as_count("k", k),
        correlate=lambda d: d <= MAX_CORRELATION_COLUMNS,
    )
    model = FactorAnalysis(as_noise_floor(noise_floor, stream.dtype))
    return driver.fit(model, key, stream, k, options)


def fit_each(
    key: PRNGKeyArray,
    rows: Rows,
    ks: Sequence[int],
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    noise_floor: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
) -> list[Fit[Params]]:
    """Return the result of `fit` for each of `ks`, without reporting their faults."""
    model = FactorAnalysis(as_noise_floor(noise_floor, rows.dtype))
    options = Options(n_init, max_iter, tol, progress)
    return driver.fit_each(
        model, as_key(key), apply_precision(rows, precision), ks, options
    )
