"""The public fits of ICA, which validate their arguments and call the driver."""

import functools

import jax
import optax
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxunsup._engine.data.arguments import apply_precision, as_count, as_k, as_key
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.sharding import get_shard_length
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import Fit
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options, open_stream
from jaxunsup.ica._ascent import AscentOptions, as_optimizer
from jaxunsup.ica._model import DEFAULT_EPOCHS, DEFAULT_OPTIMIZER, ICA
from jaxunsup.ica._params import Density, Params, is_adaptive, validate_inputs

# Adam's initial learning rate grows as √batch_size, as the gradient noise shrinks.
_LEARNING_RATE_PER_SQRT_ROW, _MAX_LEARNING_RATE = 0.004, 0.1
_LEARNING_RATE_DECAY = 1e-3  # over the whole run, so that the last updates add little noise
_SQUARE_MATRIX_COUNT = 30  # k x k matrices in memory, most of them in the L-BFGS history


def fit(
    key: PRNGKeyArray,
    x: Data,
    k: int | None = None,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    density: Density = "adaptive",
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Fit ICA by maximum likelihood, and return the best of several restarts.

    The rows are whitened first. With the default optimizer, each restart runs FastICA from
    a random rotation, then L-BFGS. Any other optimizer starts from the random rotation.

    Args:
        key: The random key that draws the initial params and the minibatches.
        x: The data, shape `(n, d)`, with one sample per row.
        k: The number of sources, by default d. If k < d, the sources lie in the span of the
            first k principal components of the standardized columns.
        n_init: The number of restarts. The default falls from 4 on small data to 1 on large
            data, but is at least 3 if k > 24.
        max_iter: The maximum number of updates per restart, by default 1000. With
            `batch_size`, the maximum number of epochs, by default 100.
        tol: A restart converges when no entry of the relative gradient,
            `gradient @ unmixing.T`, exceeds `tol` in magnitude. The default is 1e-5 in
            float32, with a fallback tolerance of 1e-4 if the fit stalls before that. It is
            1e-7 in float64, and 1e-2 with `batch_size`.
        density: `"adaptive"` selects a heavy-tailed, flat or skewed density per source.
            `"logistic"` separates only heavy-tailed sources.
        optimizer: An optax optimizer. The default is `relative_lbfgs()`, or with
            `batch_size`, Adam with a decaying learning rate. Reuse one object, because each
            new one is compiled.
        batch_size: The number of rows per update, for stochastic ascent. By default each
            update uses all the rows.
        precision: The precision of an accelerator's matmuls over the rows. `"high"` and
            `"fastest"` are faster but less accurate, and increase the default `tol`.
        progress: Whether to print the restart, iteration and loss to stderr. It has no
            effect under a transformation such as `jit`.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        A `Fit` whose `params.unmixing` has shape `(k, d)`. The sources are ordered by the
        variance that they explain in the standardized columns.

    Raises:
        ValueError: If an option is invalid, k exceeds n or d, or `x` or `sample_weight` has
            invalid values. Under a transformation, invalid values set `status` instead.

    Examples:
        >>> sources = np.random.default_rng(0).laplace(size=(2000, 2))
        >>> x = sources @ np.array([[1.0, 0.4], [0.6, 1.0]])
        >>> fit = ica.fit(jax.random.key(0), x)
        >>> estimated = ica.transform(fit.params, x)
        >>> correlations = np.corrcoef(sources.T, estimated.T)[:2, 2:]
        >>> np.abs(correlations).max(1).round(2)
        array([1., 1.])

    References:
        Bell and Sejnowski (1995), *An information-maximization approach to blind separation
        and blind deconvolution*.

        Lee, Girolami and Sejnowski (1999), *Independent component analysis using an
        extended infomax algorithm for mixed subgaussian and supergaussian sources*.

        Hyvärinen (1999), *Fast and robust fixed-point algorithms for independent component
        analysis*.
    """
    rows = apply_precision(as_rows(x, sample_weight), precision)
    k = _resolve_source_count(k, rows)
    check_memory(
        (get_shard_length(rows.n, rows.layout) + _SQUARE_MATRIX_COUNT * k) * k,
        rows.dtype,
        f"{k:,} sources of {rows.n:,} rows",
        "Pass a smaller k, to fit only the leading principal components, or use "
        "fit_stream.",
    )
    model = create_model(density, optimizer, batch_size, rows.n, max_iter)
    return driver.fit(model, as_key(key), rows, k, Options(n_init, max_iter, tol, progress))


def fit_from(
    params: Params,
    x: Data,
    *,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    density: Density = "adaptive",
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Maximize the likelihood in one run that starts from `params`.

    Args:
        params: The initial params, from `init`, an earlier fit or your own estimate.
        x: The data, shape `(n, d)`.
        max_iter: The maximum number of updates or epochs, as in `fit`.
        tol: The tolerance on the relative gradient, as in `fit`.
        density: `"adaptive"` or `"logistic"`, as in `fit`.
        optimizer: An optax optimizer, as in `fit`.
        batch_size: The number of rows per update, by default all.
        key: The random key that draws the minibatches, by default `jax.random.key(0)`.
        precision: The precision of an accelerator's matmuls, as in `fit`.
        progress: Whether to print the iteration and loss to stderr.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        A `Fit` whose params have the shapes of `params`. The sources get the order and
        signs that `fit` gives them, which may differ from those in `params`.

    Raises:
        ValueError: If an option is invalid, the shapes of the arguments do not match, or an
            array has invalid values. Under a transformation, invalid values set `status`
            instead.

    Examples:
        >>> sources = np.random.default_rng(0).laplace(size=(2000, 2))
        >>> x = sources @ np.array([[1.0, 0.4], [0.6, 1.0]])
        >>> params = ica.Params(np.zeros(2), np.eye(2), np.ones(2), np.zeros(2))
        >>> fit = ica.fit_from(params, x)
        >>> estimated = ica.transform(fit.params, x)
        >>> correlations = np.corrcoef(sources.T, estimated.T)[:2, 2:]
        >>> np.abs(correlations).max(1).round(2)
        array([1., 1.])
    """
    params, rows = validate_inputs(params, x, sample_weight, density)
    model = create_model(density, optimizer, batch_size, rows.n, max_iter)
    key = jax.random.key(0) if key is None else key
    rows = apply_precision(rows, precision)
    options = Options(1, max_iter, tol, progress)
    return driver.fit(model, key, rows, len(params.unmixing), options, params)


def init(
    key: PRNGKeyArray,
    x: Data,
    k: int | None = None,
    *,
    density: Density = "adaptive",
    sample_weight: Data | None = None,
) -> Params:
    """Create initial params: a whitening followed by a random rotation.

    Args:
        key: The random key that draws the rotation.
        x: The data, shape `(n, d)`.
        k: The number of sources, by default d.
        density: `"adaptive"` gives each initial source its most likely density.
            `"logistic"` gives every source the logistic density.
        sample_weight: The weight of each row, shape `(n,)`. By default every weight is 1.

    Returns:
        `Params` with `unmixing` of shape `(k, d)`, for `step` or `fit_from`. They are NaN
        if `x` or `sample_weight` has invalid values.

    Raises:
        ValueError: If k exceeds n or d, or `density` is unknown.

    Examples:
        >>> sources = np.random.default_rng(0).laplace(size=(2000, 2))
        >>> x = sources @ np.array([[1.0, 0.4], [0.6, 1.0]])
        >>> params = ica.init(jax.random.key(0), x)
        >>> np.abs(np.corrcoef(ica.transform(params, x).T)).round(2)  # uncorrelated
        array([[1., 0.],
               [0., 1.]])
    """
    rows = as_rows(x, sample_weight)
    model = ICA(create_model(density).options, has_warm_start=False)
    return driver.initialize(model, key, rows, _resolve_source_count(k, rows))


def fit_stream(
    key: PRNGKeyArray,
    batches: Batches,
    k: int | None = None,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    density: Density = "adaptive",
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Batches | None = None,
) -> Fit[Params]:
    """Fit ICA to batches of rows that need not fit in memory together.

    The restarts run on a sample of the rows. The best one then continues on all the rows,
    and reads the batches once per iteration. It always uses the default optimizer. To use
    another, call `step` on each batch.

    Args:
        key: The random key that draws the sample and the initial params.
        batches: An iterable of arrays of shape `(n_i, d)` that can be iterated repeatedly.
        k: The number of sources, by default d.
        n_init: The number of restarts on the sample, as in `fit`.
        max_iter: The maximum number of iterations on all the rows, by default 1000.
        tol: The tolerance on the relative gradient, as in `fit`.
        density: `"adaptive"` or `"logistic"`, as in `fit`.
        precision: The precision of an accelerator's matmuls, as in `fit`.
        progress: Whether to print the row count of each pass to stderr.
        sample_weight: An iterable with one array of shape `(n_i,)` for each batch.

    Returns:
        A `Fit` whose `params.unmixing` has shape `(k, d)`.

    Raises:
        ValueError: If an option is invalid, the batches differ in their number of columns,
            or a batch or its weights have invalid values.

    Examples:
        >>> sources = np.random.default_rng(0).laplace(size=(2000, 2))
        >>> x = sources @ np.array([[1.0, 0.4], [0.6, 1.0]])
        >>> fit = ica.fit_stream(jax.random.key(0), np.split(x, 4))
        >>> estimated = ica.transform(fit.params, x)
        >>> correlations = np.corrcoef(sources.T, estimated.T)[:2, 2:]
        >>> np.abs(correlations).max(1).round(2)
        array([1., 1.])
    """
    model, options = create_model(density), Options(n_init, max_iter, tol, progress)
    stream = open_stream(
        key,
        batches,
        sample_weight,
        options,
        precision,
        component_count=as_count("k", k, 1),
        correlate=lambda _: True,
    )
    return driver.fit(model, key, stream, _resolve_source_count(k, stream), options)


def _resolve_source_count(k: int | None, data: Dataset) -> int:
    """Return `k`, validated against the shape of `data`, or by default `data.d`."""
    row_count = data.max_components
    if k is None and data.d > row_count:
        raise ValueError(
            f"The data has {row_count:,} rows and {data.d:,} columns, but ICA needs many "
            "more samples than sources. Each row must be one sample, so transpose data "
            "that is channels x time. Otherwise set k to the number of sources."
        )
    return as_k(k, data.d, columns=data.d, rows=row_count)


def create_model(
    density: str,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    row_count: int = 0,
    max_iter: int | None = None,
) -> ICA:
    """Validate the options. `row_count` and `max_iter` set the minibatch schedule."""
    default_optimizer = DEFAULT_OPTIMIZER
    if batch_size is not None:
        batch_size = min(as_count("batch_size", batch_size), row_count)
        epochs = as_count("max_iter", max_iter, DEFAULT_EPOCHS)
        default_optimizer = _create_adam(epochs * (row_count // batch_size), batch_size)
    optimizer = default_optimizer if optimizer is None else as_optimizer(optimizer)
    options = AscentOptions(optimizer, is_adaptive(density), batch_size)
    # Any other optimizer performs the whole ascent, from a random rotation.
    return ICA(options, has_warm_start=optimizer is DEFAULT_OPTIMIZER)


@functools.cache  # An optimizer is a static argument, so a new object would recompile.
def _create_adam(step_count: int, batch_size: int) -> optax.GradientTransformation:
    rate = min(_MAX_LEARNING_RATE, _LEARNING_RATE_PER_SQRT_ROW * batch_size**0.5)
    return optax.adam(optax.exponential_decay(rate, step_count, _LEARNING_RATE_DECAY))
