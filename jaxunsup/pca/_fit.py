"""The public fits of PCA, and the choice of solver."""

from typing import Literal, get_args

import jax
from jaxtyping import ArrayLike

from jaxunsup._engine.data.arguments import (
    apply_precision,
    as_choice,
    as_count,
    as_flag,
    as_k,
)
from jaxunsup._engine.data.batches import Batches
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import Fit
from jaxunsup._engine.solvers import driver
from jaxunsup._engine.solvers.driver import Options, open_stream
from jaxunsup._engine.stats.stream_statistics import MAX_CORRELATION_COLUMNS
from jaxunsup.pca._lobpcg import can_use_lobpcg, get_block_size
from jaxunsup.pca._model import PCA
from jaxunsup.pca._params import Params

Solver = Literal["auto", "eigh", "svd", "iterative"]

_DEFAULT_MAX_ITER = 500  # of the iterative solver
# The cost of `eigh` on an m x m matrix in units of m³, where forming it costs n d m.
_EIGH_COST = 12
# The cost of a whole LOBPCG run (about 12 passes), per entry of the data and per vector.
_LOBPCG_COST = 80
# The cost of reading the data in a pass, as a number of extra vectors.
_READ_COST = 16
# Above these column counts, LOBPCG is faster than `eigh` on a stream's covariance matrix:
# 3 times faster for 10 components of 2028 columns.
_MAX_EIGH_COLUMNS, _MAX_EIGH_COLUMNS_PER_COMPONENT = 1024, 16


def fit(
    x: Data,
    k: int | None = None,
    *,
    standardize: bool = False,
    solver: Solver = "auto",
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Data | None = None,
) -> Fit[Params]:
    """Find the `k` orthogonal directions of greatest variance.

    Args:
        x: The data, of shape `(n, d)`.
        k: The number of components. The default is `min(n, d)`.
        standardize: Whether to divide each column by its standard deviation first.
        solver: `"eigh"` decomposes the covariance, or the Gram matrix of the rows if
            `n < d`. `"svd"` decomposes the centered data. `"iterative"` runs LOBPCG, for a
            few components of large data. `"auto"` selects the faster of `"eigh"` and
            `"iterative"` for the shape.
        max_iter: The maximum number of iterations of the iterative solver. The default is
            500.
        tol: The iterative solver converges when |C v - λ v| <= tol λ for each component v
            with variance λ, where C is the covariance. The default is 1e-5, or 1e-9 in
            float64.
        precision: The precision of an accelerator's matmuls over the rows. `"high"` and
            `"fastest"` are faster and less accurate than `"highest"`, and loosen the
            default `tol` accordingly.
        progress: Whether to show the iterative solver's iteration and loss on stderr. It
            has no effect under a transformation such as `jit`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        A `Fit` whose `params` have `components` of shape `(k, d)` and `variances` of shape
        `(k,)`. Its `loss` is the mean squared reconstruction error.

    Raises:
        ValueError: If an argument is invalid, or a row of positive weight contains NaN or
            inf. Under a transformation, invalid values give the status `INVALID_INPUT`.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> fit = pca.fit(x, 1)
        >>> print(np.array(fit.params.variances).round(2), round(float(fit.loss), 2))
        [8.] 2.0

    References:
        Pearson (1901). On lines and planes of closest fit to systems of points in space.

        Knyazev (2001). Toward the optimal preconditioned eigensolver: locally optimal block
        preconditioned conjugate gradient method.
    """
    rows = apply_precision(as_rows(x, sample_weight), precision)
    component_count = as_k(k, min(rows.n, rows.d), columns=rows.d, rows=rows.n)
    if as_choice("solver", solver, get_args(Solver)) == "auto":
        solver = _select_solver(rows.n, rows.d, component_count)
    return _fit_dataset(rows, k, standardize, solver, Options(1, max_iter, tol, progress))


def fit_stream(
    batches: Batches,
    k: int | None = None,
    *,
    standardize: bool = False,
    solver: Solver = "auto",
    max_iter: int | None = None,
    tol: ArrayLike | None = None,
    precision: Precision = "highest",
    progress: bool = False,
    sample_weight: Batches | None = None,
) -> Fit[Params]:
    """Fit PCA to batches of rows that need not fit in memory together.

    Args:
        batches: An iterable of arrays of shape `(n_i, d)`, a function that returns one, or
            one array such as a memory map. A generator is accepted if one pass suffices.
        k: The number of components. The default is all of them.
        standardize: Whether to divide each column by its standard deviation first.
        solver: `"eigh"` reads the batches once unless they are ill-conditioned, `"svd"`
            twice, and `"iterative"` once per iteration. `"auto"` reads them as `"eigh"`
            does, or as `"iterative"` does for a few components of over 4096 columns.
        max_iter: The maximum number of iterations, as for `fit`.
        tol: The convergence tolerance, as for `fit`.
        precision: The precision of matmuls over the rows, as for `fit`.
        progress: Whether to count the rows of each pass on stderr.
        sample_weight: One array of shape `(n_i,)` for each batch, or one for all the rows.

    Returns:
        A `Fit` to all the rows, with `params.components` of shape `(k, d)`.

    Raises:
        ValueError: If an argument is invalid, a row of positive weight contains NaN or inf,
            or a generator would have to be read again.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> print(np.array(pca.fit_stream([x[:3], x[3:]]).params.variances).round(2))
        [8. 2.]
    """

    def needs_correlation(d: int) -> bool:
        is_direct = _select_stream_solver(solver, d, k) == "eigh"
        return is_direct or (solver == "auto" and d <= MAX_CORRELATION_COLUMNS)

    as_count("k", k, 1)
    as_choice("solver", solver, get_args(Solver))
    as_flag("standardize", standardize)
    options = Options(1, max_iter, tol, progress)
    stream = open_stream(
        jax.random.key(0),
        batches,
        sample_weight,
        options,
        precision,
        rereads=solver in ("svd", "iterative"),
        correlate=needs_correlation,
    )
    selected = _select_stream_solver(solver, stream.d, k)
    return _fit_dataset(stream, k, standardize, selected, options)


def _fit_dataset(
    data: Dataset, k: int | None, standardize: bool, solver: Solver, options: Options
) -> Fit[Params]:
    component_count = as_count("k", k, min(data.max_components, data.d))
    max_iter = _DEFAULT_MAX_ITER if solver == "iterative" else 1
    if solver == "iterative" and not can_use_lobpcg(component_count, data.d):
        solver = "eigh"
    model = PCA(as_flag("standardize", standardize), solver, max_iter, k is not None)
    return driver.fit(model, None, data, component_count, options)


def _select_solver(n: int, d: int, k: int) -> Solver:
    """Return the solver with the lowest estimated cost on data in memory."""
    m = min(n, d)
    eigh_cost = n * d * m + _EIGH_COST * m**3
    lobpcg_cost = _LOBPCG_COST * n * d * (get_block_size(k) + _READ_COST)
    return "iterative" if eigh_cost > lobpcg_cost else "eigh"


def _select_stream_solver(solver: Solver, d: int, k: int | None) -> Solver:
    """Resolve the requested `solver` for a stream, whose row count is not yet known."""
    if k is None or not can_use_lobpcg(k, d):
        return "svd" if solver == "svd" else "eigh"
    if solver != "auto":
        return solver
    max_columns = max(_MAX_EIGH_COLUMNS, _MAX_EIGH_COLUMNS_PER_COMPONENT * k)
    return "iterative" if d > max_columns else "eigh"
