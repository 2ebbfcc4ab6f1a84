"""The status and cause with which a fit ends, and the message for each cause."""

import enum
import functools
import operator
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxunsup._engine.tracing import fetch_to_host, get_namespace, is_traced, is_tracing

CAUSES_PER_STATUS = 100  # Each `Status` has a range of this many `Cause` values.


class Status(enum.IntEnum):
    """The reason that a fit ended. If several apply, the fit reports the largest value.

    Attributes:
        CONVERGED: The fit met its tolerance.
        MAX_ITER: The fit reached `max_iter`. `params` are the best that it found.
        DEGENERATE: The data does not support the model as requested, for example because
            a component collapsed or the rank is below `k`. `params` are usable.
        DIVERGED: An iteration produced NaN or inf. `params` are the last finite ones.
        INVALID_INPUT: The data, the weights or the initial params are invalid. `params`
            are NaN.

    Examples:
        `Fit.status` is an integer array, so that it can be returned from `jit`.

        >>> fit = pca.fit(np.array([[0.0, 1.0], [2.0, 2.0], [1.0, 0.0]]))
        >>> jaxunsup.Status(int(fit.status)).name
        'CONVERGED'
        >>> bool(fit.status == jaxunsup.Status.CONVERGED)
        True
    """

    CONVERGED = 0
    MAX_ITER = 1
    DEGENERATE = 2
    DIVERGED = 3
    INVALID_INPUT = 4


class Cause(enum.IntEnum):
    """The reason for a status, from least to most severe. `cause // 100` is the status.

    Saved fits store these values, so they must not change.
    """

    NONE = 0
    OUT_OF_ITERATIONS = 100
    NOISE_ON_FLOOR = 200
    NOT_IDENTIFIED = 201
    LOW_RANK = 202
    NOT_WHITENED = 203
    TOO_FEW_POINTS = 204
    REDUNDANT_COLUMN = 205
    COLLAPSED = 206
    DOMINANT_OUTLIER = 207
    MERGED_FACTORS = 208
    OUTLYING_ROWS = 210
    INDEFINITE = 211
    DOMINANT_COLUMN = 212
    NON_FINITE_STEP = 300
    OUT_OF_RANGE = 301
    NON_FINITE_START = 400
    NOT_A_COVARIANCE = 401
    INVALID_EPS = 402
    IMPRECISE_COLUMN = 403
    NON_FINITE_ROW = 404
    NO_WEIGHT = 405
    INVALID_WEIGHT = 406
    NO_DIRECTION = 407
    NON_FINITE_LOADING = 408


ENABLE_X64 = 'enable x64 with jax.config.update("jax_enable_x64", True) and pass float64'

MESSAGES = {
    Cause.OUT_OF_ITERATIONS: (
        "The fit used all {index} iterations without meeting tol; params are the best "
        "found. Increase max_iter or tol."
    ),
    Cause.NOISE_ON_FLOOR: (
        "The noise variance of column {index} is on its floor (a Heywood case): the "
        "factors explain all of its variance. Drop the column if it is constant or "
        "duplicates others; otherwise lower k or add rows."
    ),
    Cause.NOT_IDENTIFIED: (
        "These columns can identify at most {index} factors, so the loadings are not "
        "unique. Lower k or add columns; one factor needs three columns."
    ),
    Cause.LOW_RANK: (
        "The centered data has rank {index}, less than k, so the remaining components "
        "are zero. Some columns are constant or linearly dependent, to within rounding "
        "error, or there are too few distinct rows. Pass k={index}. If the samples are the "
        "columns of x, transpose it."
    ),
    Cause.NOT_WHITENED: (
        "The centered data has rank {index}, less than its number of columns, so the other "
        "directions are mapped to 0. Pass eps > 0 to keep them, or drop redundant columns. "
        "If the samples are the columns of x, transpose it."
    ),
    Cause.TOO_FEW_POINTS: (
        "Cluster {index} is empty because the data has fewer distinct points than "
        "clusters. Lower k."
    ),
    Cause.REDUNDANT_COLUMN: (
        "Within every component, column {index} is constant or follows linearly from the "
        "preceding columns, so its variance is at the variance floor and inflates the "
        "likelihood. Drop the column, or reduce the dimension with PCA. If the column has "
        "only a few distinct values, lower k."
    ),
    Cause.COLLAPSED: (
        "Component {index} collapsed: it has too few rows for its covariance, or nearly "
        "all of them share a value. Find its rows with predict, and drop them if they are "
        "outliers or fill values for missing data. Otherwise lower k, or choose a simpler "
        "covariance type."
    ),
    Cause.DOMINANT_OUTLIER: (
        "Row {index} of x is so far from most others, in column {column}, that their "
        "variance is lost to rounding error. If it is a fill value for missing data, drop "
        f"such rows or give them sample_weight 0. Otherwise {ENABLE_X64}."
    ),
    Cause.MERGED_FACTORS: (
        "The rotated factors are so nearly the same that the loadings in row {index} are "
        "very large and cancel. Scale the rows to comparable units (for PCA, pass "
        "standardize=True), keep fewer factors, or use varimax."
    ),
    Cause.OUTLYING_ROWS: (
        "Rows {index} to {column} of x include outliers that are extreme in several "
        "sources at once, so they distort the unmixing of all the other rows. "
        "They are the rows with the lowest ica.log_prob. Drop them or give them "
        "sample_weight 0, and fit again."
    ),
    Cause.INDEFINITE: (
        "The correlations in cov have the negative eigenvalue -{index}.{column:04d}, as "
        "can happen with pairwise, polychoric or rounded correlations. The model was "
        "fitted to the matrix with negative eigenvalues set to 0 and the same variances. "
        "If the eigenvalue is far below 0, drop the columns with the most missing values, "
        "or check cov for errors."
    ),
    Cause.DOMINANT_COLUMN: (
        "Column {index} of x varies so much more than others that their variances are lost "
        "to rounding error, and the components after the first {column} are zero. Pass "
        f"standardize=True, or {ENABLE_X64}."
    ),
    Cause.NON_FINITE_STEP: (
        "Iteration {index} gave a non-finite value; params are the last finite ones. If "
        "you passed initial params, check that they are not singular and are in the units "
        "of x. If you passed an optimizer, lower its learning rate."
    ),
    Cause.OUT_OF_RANGE: (
        "The values in column {index} are too large or too small for the result, such as "
        "their variance, to fit the dtype. Drop any large fill values for missing "
        f"data. Otherwise rescale x and any sample_weight, or {ENABLE_X64}."
    ),
    Cause.NON_FINITE_START: (
        "The starting params contain NaN or inf. Pass the output of init, or finite "
        "fit.params."
    ),
    Cause.NOT_A_COVARIANCE: (
        "cov is not a covariance matrix: column {index} holds NaN or inf, differs from "
        "row {index}, has a negative variance, or implies a correlation far above 1. "
        "Pairwise correlations are NaN for a column that is constant or shares no rows "
        "with another: drop such columns. Otherwise check cov for errors."
    ),
    Cause.INVALID_EPS: "eps is negative, NaN or inf. Pass a variance of 0 or more.",
    Cause.IMPRECISE_COLUMN: (
        "Column {index} of x does not fit float32: its integers are too large relative to "
        f"their standard deviation. Subtract an offset first, or {ENABLE_X64}."
    ),
    Cause.NON_FINITE_ROW: (
        "Row {index} of x holds NaN or inf, in column {column}. Drop or fill it, or give "
        "it sample_weight 0."
    ),
    Cause.NO_WEIGHT: "Every sample_weight is 0. Give at least one row a positive weight.",
    Cause.INVALID_WEIGHT: (
        "The sample_weight of row {index} is negative, NaN or inf. Give it a finite "
        "weight, or 0 to exclude the row."
    ),
    Cause.NO_DIRECTION: (
        "Row {index} of x is all zeros, or holds NaN or inf, so its cosine similarity "
        "is undefined. Drop it, or give it sample_weight 0."
    ),
    Cause.NON_FINITE_LOADING: "Row {index} of loadings holds NaN or inf.",
}


class Fault(NamedTuple):
    """A `Cause`, and the row, column, component or count that its message names."""

    # XLA compiles a kernel for each array, so the three integers share one array.
    code: Int[Array, "*batch 3"]

    @property
    def cause(self) -> Int[Array, "*batch"]:
        return self.code[..., 0]

    @property
    def which(self) -> Int[Array, "*batch"]:
        """The first number in the message, which replaces its `{index}` field."""
        return self.code[..., 1]

    @property
    def column(self) -> Int[Array, "*batch"]:
        """The second number in the message: usually the column, where `which` is a row."""
        return self.code[..., 2]

    @property
    def status(self) -> Int[Array, "*batch"]:
        if not is_traced(self.code):
            return self.cause // CAUSES_PER_STATUS
        # XLA fuses comparisons into other kernels, but not an integer division.
        levels = (
            (self.cause >= CAUSES_PER_STATUS * level).astype(np.int32)
            for level in range(1, len(Status))
        )
        return functools.reduce(operator.add, levels)


def create_fault_if(
    condition: Bool[ArrayLike, ""],
    cause: Cause | Int[Array, ""],
    which: Int[ArrayLike, ""] = 0,
    column: Int[ArrayLike, ""] = 0,
) -> Fault:
    """Return `cause` if `condition` holds, and otherwise no fault."""
    if not is_tracing():
        fields = (cause, which, column) if condition else (0, 0, 0)
        return Fault(cast(Array, np.array(fields, np.int32)))
    cause, which, column = (jnp.asarray(a, np.int32) for a in (cause, which, column))
    field = np.arange(3)
    code = jnp.where(field == 0, cause, jnp.where(field == 1, which, column))
    return Fault(jnp.where(condition, code, 0))


def create_fault_at(flags: Bool[Array, " m"], cause: Cause) -> Fault:
    """Return `cause` at the index of the first true flag, if there is one."""
    xp, flags = get_namespace(), fetch_to_host(flags)
    index = xp.where(flags, xp.arange(len(flags), dtype=np.int32), len(flags)).min()
    return create_fault_if(index < len(flags), cause, index)


def create_empty_fault() -> Fault:
    return Fault(get_namespace().zeros(3, np.int32))


def select_most_severe(*faults: Fault) -> Fault:
    """Return the fault with the largest `Cause`, or the first such fault on a tie."""
    if not is_tracing():
        return Fault(
            max((fetch_to_host(fault.code) for fault in faults), key=lambda code: code[0])
        )
    most_severe, *others = faults
    for other in others:
        most_severe = Fault(
            jnp.where(other.cause > most_severe.cause, other.code, most_severe.code)
        )
    return most_severe
