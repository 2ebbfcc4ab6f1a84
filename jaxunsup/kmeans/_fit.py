"""The public fits of K-means, which validate their arguments and call the driver."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxunsup._engine.data.arguments import as_choice, as_count, as_flag, as_key
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import Fit, check_if_concrete
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options, open_stream
from jaxunsup.kmeans._model import KMeans
from jaxunsup.kmeans._params import (
    Metric,
    Params,
    apply_metric,
    convert_to_metric,
    require_finite,
    require_hopper,
    validate_inputs,
    with_options,
)

InitMethod = Literal["auto", "k-means++", "random", "split"]

# The least d, k and n d k, and rows per cluster, of a fit that has its own defaults. Exact
# convergence and the full local search would lower J by only 1 to 2% more.
_MIN_WIDE_COLUMNS, _MIN_WIDE_CLUSTERS, _MIN_WIDE_COST = 128, 64, 2**28
_MIN_WIDE_CLUSTER_SIZE = 4


def fit(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    init: InitMethod = "auto",
    refine: bool = True,
    metric: Metric = "euclidean",
    precision: Precision = "highest",
    fused: bool = False,
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Fit K-means by restarts of Lloyd's algorithm, then a local search from the best.

    Args:
        key: The random key for the initial centroids and the local search.
        x: The data, of shape `(n, d)`.
        k: The number of clusters.
        n_init: The number of restarts. The default falls from 8 on small data to 1 on
            large data, or from 16 to 3 if `refine` is false.
        max_iter: The maximum number of iterations of each run; 1000 by default.
        tol: A run has converged when no centroid moves by more than `tol` times its
            cluster's root mean squared radius; 0.001 by default. With 0, it continues
            until no label changes. If `"auto"` chooses `"split"` and `tol` is not given,
            a run also converges when its update step lowers J by less than 0.3%.
        init: How the initial centroids are drawn: by greedy `"k-means++"`, as `"random"`
            rows, or by `"split"`, which grows them from fewer clusters. `"auto"` is
            `"split"` if `refine` is true, d >= 128, 64 <= k <= n / 4 and n d k >= 2^28, as
            for embeddings, and is otherwise `"k-means++"`.
        refine: Whether a local search follows the restarts. It adds and merges centroids,
            so `loss` may be lower than every entry of `restarts.loss`.
        metric: `"euclidean"` or `"cosine"`. With `"cosine"`, rows and centroids are
            normalized to length 1, so J is twice the sum of 1 - cosine. The result then
            holds `CosineParams`, so later calls need no `metric`.
        precision: The precision of an accelerator's matmuls over the rows. `"high"` and
            `"fastest"` are faster and less accurate than `"highest"`.
        fused: Whether to assign rows with a Pallas kernel, which needs a Hopper GPU.
        progress: Whether to print the restart, iteration and loss to stderr. It has no
            effect under a transformation such as `jit`.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A `Fit` whose `params.centroids` has shape `(k, d)` and whose `loss` is the
        distortion J.

    Raises:
        ValueError: If a shape or an option is invalid, or if `x` or `sample_weight` holds
            invalid values. Under a transformation, invalid values set `status` instead.

    Examples:
        >>> x = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
        >>> fit = kmeans.fit(jax.random.key(0), x, 2)
        >>> fit.params.centroids.tolist(), float(fit.loss)
        ([[0.0, 1.0], [10.0, 1.0]], 4.0)

    References:
        Lloyd (1982), "Least squares quantization in PCM".

        Fritzke (2020), "Breathing k-means".

        Dhillon and Modha (2001), "Concept decompositions for large sparse text data using
        clustering".
    """
    options = n_init, max_iter, tol, init, refine, metric, precision, fused, progress
    return check_if_concrete(fit_each(key, as_rows(x, sample_weight), [k], *options)[0])


def fit_from(
    params: Params,
    x: Data,
    *,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    metric: Metric | None = None,
    precision: Precision = "highest",
    fused: bool = False,
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Run Lloyd's algorithm from `params`, without restarts or a local search.

    Args:
        params: The initial centroids, of shape `(k, d)`.
        x: The data, of shape `(n, d)`.
        max_iter: The maximum number of iterations; 1000 by default.
        tol: As for `fit`, but the default is 0, which continues until no label changes.
        metric: `"euclidean"` or `"cosine"`; `params.metric` by default.
        precision: The precision of an accelerator's matmuls, as for `fit`.
        fused: Whether to assign rows with the kernel for Hopper GPUs.
        progress: Whether to print the iteration and loss to stderr.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        A `Fit` whose `params.centroids` has shape `(k, d)`, in the order of `params`.

    Raises:
        ValueError: As for `fit`, and if `params` is not finite or does not match the
            columns of `x`.

    Examples:
        >>> x = np.array([[0.0, 0], [0, 2], [10, 0], [10, 2]])
        >>> params = kmeans.Params(np.array([[9.0, 0], [1, 0]]))
        >>> kmeans.fit_from(params, x).params.centroids.tolist()
        [[10.0, 1.0], [0.0, 1.0]]

    References:
        Lloyd (1982), "Least squares quantization in PCM".

        Hamerly (2010), "Making k-means even faster".
    """
    params, rows = validate_inputs(params, x, sample_weight)
    require_finite(rows, params.metric if metric is None else metric)
    params, rows = apply_metric(params, rows, metric)
    options = Options(1, max_iter, 0 if tol is None else tol, progress)
    rows = with_options(rows, precision, fused)
    return driver.fit(KMeans(), None, rows, len(params.centroids), options, params)


def init(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    init: InitMethod = "k-means++",
    metric: Metric = "euclidean",
    sample_weight: Data | None = None,
) -> Params:
    """Draw `k` initial centroids.

    Args:
        key: The random key.
        x: The data, of shape `(n, d)`.
        k: The number of clusters.
        init: Greedy `"k-means++"`, which favors rows far from the centroids drawn so far,
            `"random"`, which draws distinct rows in proportion to their weights, or
            `"split"`, which grows the centroids from the means of fewer clusters.
        metric: `"euclidean"`, or `"cosine"` to normalize the rows first.
        sample_weight: The weight of each row, of shape `(n,)`.

    Returns:
        `Params`, or `CosineParams`, with `centroids` of shape `(k, d)`.

    Raises:
        ValueError: If a shape or an option is invalid. Invalid values in `x` give NaN.

    Examples:
        >>> x = np.array([[0.0, 1], [0, 1], [0, 1], [10, 1]])
        >>> sorted(kmeans.init(jax.random.key(0), x, 2).centroids.tolist())
        [[0.0, 1.0], [10.0, 1.0]]

    References:
        Arthur and Vassilvitskii (2007), "k-means++: the advantages of careful seeding".

        Linde, Buzo and Gray (1980), "An algorithm for vector quantizer design".
    """
    rows = convert_to_metric(as_rows(x, sample_weight), metric)
    return driver.initialize(_create_model(init, refine=False), key, rows, k)


def fit_stream(
    key: PRNGKeyArray,
    batches: Batches,
    k: int,
    *,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    init: InitMethod = "auto",
    refine: bool = True,
    precision: Precision = "highest",
    fused: bool = False,
    progress: bool = False,
    sample_weight: Batches | None = None,
) -> Fit[Params]:
    """Fit Euclidean K-means to data that is read in batches.

    The restarts and the local search run on a sample. Lloyd's algorithm then continues on
    all the rows, and reads the batches once per iteration.

    Args:
        key: The random key for the sample, the initial centroids and the local search.
        batches: Arrays of shape `(batch_size, d)`, which can be iterated more than once.
        k: The number of clusters.
        n_init: The number of restarts on the sample, as for `fit`.
        max_iter: The maximum number of iterations of each run; 1000 by default.
        tol: The convergence tolerance, as for `fit`.
        init: How the initial centroids are drawn, as for `fit`.
        refine: Whether a local search on the sample follows the restarts.
        precision: The precision of an accelerator's matmuls, as for `fit`.
        fused: Whether to assign rows with the kernel for Hopper GPUs.
        progress: Whether to print the row count of each pass to stderr.
        sample_weight: One array of shape `(batch_size,)` for each batch.

    Returns:
        A `Fit` whose `params.centroids` has shape `(k, d)` and whose `loss` is the
        distortion J of all the rows.

    Raises:
        ValueError: If an option or a batch is invalid, or if the batches change between
            passes.

    Examples:
        >>> batches = [np.zeros((3, 2)), np.full((500, 2), 8.0)]
        >>> fit = kmeans.fit_stream(jax.random.key(0), batches, 2)
        >>> fit.params.centroids.tolist()
        [[0.0, 0.0], [8.0, 8.0]]
    """
    create_model = functools.partial(_create_model, init, refine, tol)
    create_model()  # Validates the options before the batches are read.
    options = Options(n_init, max_iter, tol, progress)
    if as_flag("fused", fused):
        require_hopper()
    component_count = as_count("k", k)
    stream = open_stream(
        key, batches, sample_weight, options, precision, component_count=component_count
    )
    sample = with_options(stream.sample, precision, fused)
    model = create_model(_is_wide(stream, component_count))
    return driver.fit(model, key, dataclasses.replace(stream, sample=sample), k, options)


def fit_each(
    key: PRNGKeyArray,
    rows: Rows,
    ks: Sequence[int],
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    init: InitMethod = "auto",
    refine: bool = True,
    metric: Metric = "euclidean",
    precision: Precision = "highest",
    fused: bool = False,
    progress: bool = False,
) -> list[Fit[Params]]:
    """Return a fit for each value in `ks`, without warning about its status."""
    options = Options(n_init, max_iter, tol, progress)
    require_finite(rows, metric)
    key, rows = as_key(key), convert_to_metric(with_options(rows, precision, fused), metric)
    fits: dict[int, Fit[Params]] = {}
    ks = [driver.validate_k(KMeans(), rows, k) for k in ks]
    for is_wide in (False, True):
        group = [k for k in ks if _is_wide(rows, k) == is_wide]
        model = _create_model(init, refine, tol, is_wide)
        fits |= zip(group, driver.fit_each(model, key, rows, group, options), strict=True)
    return [fits[k] for k in ks]


def _is_wide(data: Dataset, k: int) -> bool:
    """Return whether the fit has many clusters of wide rows, such as embeddings."""
    return (
        data.d >= _MIN_WIDE_COLUMNS
        and _MIN_WIDE_CLUSTERS <= k <= data.n // _MIN_WIDE_CLUSTER_SIZE
        and data.n * data.d * k >= _MIN_WIDE_COST
    )


def _create_model(
    init: InitMethod, refine: bool, tol: ArrayLike | None = None, is_wide: bool = False
) -> KMeans:
    """Only the local search makes the defaults for wide rows safe on separated clusters."""
    as_choice("init", init, get_args(InitMethod))
    refine = as_flag("refine", refine)
    has_wide_defaults = init == "auto" and is_wide and refine
    return KMeans(
        is_greedy=np.bool(init != "random"),
        refine=refine,
        splits=has_wide_defaults or init == "split",
        stops_early=has_wide_defaults and tol is None,
    )
