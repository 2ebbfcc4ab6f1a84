"""The public fits. Each validates its arguments and passes a model to the fit driver.

The model is `GaussianMixture` in `_model.py`, and its EM iteration is in `_em.py`.
"""

import math
from collections.abc import Sequence
from typing import get_args

from jaxtyping import ArrayLike, PRNGKeyArray

from jaxunsup._engine.data.arguments import (
    apply_precision,
    as_choice,
    as_count,
    as_flag,
    as_key,
)
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import Fit, check_if_concrete
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options, open_stream, validate_k
from jaxunsup.gmm._model import GaussianMixture
from jaxunsup.gmm._params import Covariance, Params, get_scales_shapes, validate_inputs

# Accelerated EM holds at least this many arrays of the size of `scales` at once.
_EM_COPY_COUNT = 25


def fit(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    covariance: Covariance = "full",
    refine: bool | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Fit a mixture of `k` Gaussians by accelerated EM, with restarts and a local search.

    The run with the lowest `loss + penalty` is returned. The penalty cancels likelihood
    that would not generalize to new rows, such as that of a component on very few rows.
    A fit that is degenerate or does not converge emits a `FitWarning`.

    Args:
        key: The random key for the initial params.
        x: The data, of shape `(n, d)`.
        k: The number of components.
        n_init: The number of restarts. They cycle through K-means, k-means++ and random
            rows for their initial means. The default is 12 on small data, down to 2 on
            large data.
        max_iter: The maximum number of iterations in each run, 2000 by default. An
            iteration is one pass over the data.
        tol: A run converges when an EM step changes no mean or scale by more than `tol`
            standard deviations of its component. By default the target is 2e-6, and a
            run that is slow to reach it stops at a fallback tolerance of 1e-4. In
            float64 these are 1e-7 and 1e-6.
        covariance: The covariance type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        refine: Whether to follow the restarts with a local search, which repeatedly drops
            one component and splits another. `fit.loss` may then differ from every entry
            of `fit.restarts.loss`. The default is `True` unless `n_init=1`.
        precision: The precision of matmuls over the rows on an accelerator. `"high"` and
            `"fastest"` are faster and less accurate, and loosen the default `tol` to match.
        progress: Whether to show the restart, iteration and loss on stderr. It has no
            effect under a transformation such as `jit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `Fit`. Its `params` has `log_weights` of shape `(k,)`, `means` of shape `(k, d)`
        and `scales` of a shape that depends on `covariance` (see `Params`). Its scalar
        `loss` is the negative mean log-likelihood.

    Raises:
        ValueError: If an argument is invalid, `k` exceeds the number of rows, `x` contains
            NaN or inf, or the covariances do not fit in memory. Under a transformation,
            invalid values give the status `INVALID_INPUT` instead.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(400, 2))
        >>> x = noise + np.repeat([[0, 0], [9, 9]], [100, 300], axis=0)
        >>> fit = gmm.fit(jax.random.key(0), x, 2)
        >>> [round(weight, 2) for weight in sorted(fit.params.weights.tolist())]
        [0.25, 0.75]

    References:
        Dempster, Laird and Rubin (1977). Maximum likelihood from incomplete data via the
        EM algorithm.

        Jamshidian and Jennrich (1997). Acceleration of the EM algorithm by using
        quasi-Newton methods.

        Ueda, Nakano, Ghahramani and Hinton (2000). SMEM algorithm for mixture models.
    """
    rows = as_rows(x, sample_weight)
    [result] = fit_each(
        key, rows, [k], n_init, max_iter, tol, covariance, refine, precision, progress
    )
    return check_if_concrete(result)


def fit_each(
    key: PRNGKeyArray,
    rows: Rows,
    ks: Sequence[int],
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    covariance: Covariance = "full",
    refine: bool | None = None,
    precision: Precision = "highest",
    progress: bool = False,
) -> list[Fit[Params]]:
    """Return a fit for each of `ks`, without warnings. `selection.sweep` calls it too."""
    model = _create_model(covariance, n_init, refine)
    rows = apply_precision(rows, precision)
    for k in ks:
        _check_memory(model, rows, k)
    options = Options(n_init, max_iter, tol, progress)
    return driver.fit_each(model, as_key(key), rows, ks, options)


def fit_from(
    params: Params,
    x: Data,
    *,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Run accelerated EM once from `params`, with no restarts and no local search.

    Args:
        params: The initial params, which also determine k and the covariance type.
        x: The data, of shape `(n, d)`.
        max_iter: The maximum number of iterations, 2000 by default.
        tol: The convergence tolerance, as in `fit`.
        precision: The precision of matmuls on an accelerator, as in `fit`.
        progress: Whether to show the iteration and loss on stderr.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `Fit` whose `params` has the same shapes as the given `params`.

    Raises:
        ValueError: In the same cases as `fit`, or if `params` contains NaN or inf or does
            not match the columns of `x`.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(400, 2))
        >>> x = noise + np.repeat([[2, 2], [9, 9]], [100, 300], axis=0)
        >>> means = np.array([[0.0, 0.0], [12.0, 12.0]])
        >>> params = gmm.Params(np.zeros(2), means, np.stack([np.eye(2)] * 2))
        >>> gmm.fit_from(params, x).params.means.round().tolist()
        [[2.0, 2.0], [9.0, 9.0]]
    """
    params, rows = validate_inputs(params, x, sample_weight)
    k, rows = len(params.means), apply_precision(rows, precision)
    shapes = get_scales_shapes(k, rows.d)
    covariance = next(name for name in shapes if shapes[name] == params.scales.shape)
    model = GaussianMixture(covariance)
    _check_memory(model, rows, k)
    return driver.fit(model, None, rows, k, Options(1, max_iter, tol, progress), params)


def fit_stream(
    key: PRNGKeyArray,
    batches: Batches,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    covariance: Covariance = "full",
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Batches | None = None,
) -> Fit[Params]:
    """Fit a mixture to data that is read in batches and need not fit in memory.

    The restarts and the local search run on a sample of the rows. Accelerated EM then
    continues from the best result on all the rows, reading the batches once per iteration.

    Args:
        key: The random key for the sample and the initial params.
        batches: Arrays of shape `(n_i, d)`: a collection that can be iterated repeatedly,
            or a function that yields them.
        k: The number of components.
        n_init: The number of restarts on the sample, as in `fit`.
        max_iter: The maximum number of iterations on all the rows, 2000 by default.
        tol: The convergence tolerance, as in `fit`.
        covariance: The covariance type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        precision: The precision of matmuls on an accelerator, as in `fit`.
        progress: Whether to count the rows of each pass on stderr.
        sample_weight: One array of shape `(n_i,)` for each batch.

    Returns:
        A `Fit` with the same shapes as that of `fit`.

    Raises:
        ValueError: In the same cases as `fit`, or if `batches` can be iterated only once
            or its arrays differ in their number of columns.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> batches = [rng.normal(0, 1, (100, 2)), rng.normal(9, 1, (300, 2))]
        >>> fit = gmm.fit_stream(jax.random.key(0), batches, 2)
        >>> [round(weight, 2) for weight in sorted(fit.params.weights.tolist())]
        [0.25, 0.75]
    """
    model = _create_model(covariance, n_init)
    options = Options(n_init, max_iter, tol, progress)
    k = as_count("k", k)
    stream = open_stream(key, batches, sample_weight, options, precision, component_count=k)
    _check_memory(model, stream, k)
    return driver.fit(model, key, stream, k, options)


def init(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    covariance: Covariance = "full",
    sample_weight: Data | None = None,
) -> Params:
    """Create initial params for `step` or `fit_from`.

    The means come from K-means on standardized columns. Every component has the same
    weight, and the pooled within-cluster variances.

    Args:
        key: The random key for K-means.
        x: The data, of shape `(n, d)`.
        k: The number of components.
        covariance: The covariance type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        `Params` with `means` of shape `(k, d)`. They are NaN if `x` contains NaN or inf.

    Raises:
        ValueError: If an argument is invalid, `k` exceeds the number of rows, or the
            covariances do not fit in memory.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(400, 2))
        >>> x = noise + np.repeat([[2, 2], [9, 9]], [100, 300], axis=0)
        >>> sorted(gmm.init(jax.random.key(0), x, 2).means.round().tolist())
        [[2.0, 2.0], [9.0, 9.0]]
    """
    model, rows = _create_model(covariance, n_init=1), as_rows(x, sample_weight)
    _check_memory(model, rows, k, copy_count=1)
    return driver.initialize(model, key, rows, k)


def _create_model(
    covariance: str, n_init: int | None, refine: bool | None = None
) -> GaussianMixture:
    covariance = as_choice("covariance", covariance, get_args(Covariance))
    if refine is None:
        refine = n_init is None or as_count("n_init", n_init) > 1
    return GaussianMixture(covariance, as_flag("refine", refine))


def _check_memory(
    model: GaussianMixture, data: Dataset, k: int, copy_count: int = _EM_COPY_COUNT
) -> None:
    """Raise `ValueError` unless `copy_count` copies of dense scales fit in memory."""
    shape = get_scales_shapes(validate_k(model, data, k), data.d)[model.covariance]
    if len(shape) == 3:
        check_memory(
            copy_count * math.prod(shape),
            data.dtype,
            f"Full or tied covariances on {data.d:,} columns",
            'Pass covariance="diag", reduce the columns with pca.fit first, or use fa.fit '
            "for one Gaussian with correlated columns.",
        )
