"""Conversions to and from the standardized problem that EM solves."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import compiled_if_large, compiled_if_large_matrix
from jaxunsup._engine.data.reduction import materialize_rows
from jaxunsup._engine.data.rows import ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import Cause, Fault, create_fault_if, select_most_severe
from jaxunsup._engine.linalg.dense import (
    compute_eigenpairs,
    compute_right_svd,
    get_canonical_signs,
    safe_sqrt,
)
from jaxunsup._engine.stats.moments import center_and_scale
from jaxunsup._engine.stats.spectrum import compute_principal_axes
from jaxunsup._engine.tracing import get_namespace
from jaxunsup.fa._params import Params

# Pairwise covariances can imply a correlation above 1, but not far above.
_MAX_CORRELATION = 1.5
# Asymmetry or indefiniteness up to this size is attributed to rounding of the input.
_CORRELATION_TOLERANCE = 1e-4
# The rounding error of an eigenvalue, in units of eps times the largest eigenvalue.
_EIGENVALUE_ROUNDING = 16
# A `Fault` holds integers, so it reports an eigenvalue in fixed point, with 4 decimals.
_FIXED_POINT_SCALE = 10**4


class StandardizedData(NamedTuple):
    """Centered rows with the correlations of the data, which determine the likelihood."""

    rows: Any  # a `Dataset`, or None while `Problem.data` holds it
    mean: Float[Array, " d"]
    scale: Float[Array, " d"]
    fault: Fault


def standardize_rows(rows: Dataset, columns: ColumnStatistics) -> StandardizedData:
    """Standardize `rows`, and compress them to d rows if `columns` has the correlations.

    Compression made a fit to 30,000 x 48 values 15 times faster.
    """
    standardized: Dataset
    if columns.correlation is None:
        standardized = materialize_rows(center_and_scale(rows, columns, columns.scale))
    else:
        spectrum = compute_principal_axes(rows, columns, rows.d, standardize=True)[1]
        standardized = Rows(_create_equivalent_rows(spectrum.axes, spectrum.deviations))
    # EM needs full precision when a noise variance is near 0.
    return StandardizedData(
        standardized.at_full_precision(), columns.mean, columns.scale, columns.fault
    )


@compiled_if_large_matrix
def standardize_covariance(cov: Float[Array, "d d"]) -> StandardizedData:
    """Validate `cov`, and return d rows that have its correlations.

    Negative eigenvalues of the correlations are set to 0 (Rebonato and Jäckel, 1999).
    """
    xp = get_namespace(cov)
    scale = xp.sqrt(xp.where(xp.diag(cov) == 0, 1, abs(xp.diag(cov))))
    correlation = cov / scale[:, None] / scale[None]
    eigenvalues, axes = compute_eigenpairs(correlation)
    tolerance = (
        _CORRELATION_TOLERANCE
        + _EIGENVALUE_ROUNDING * np.finfo(cov.dtype).eps * eigenvalues[0]
    )
    varies = xp.diag(cov) > 0
    limits = xp.where(varies[:, None] & varies[None], _MAX_CORRELATION, 0).astype(cov.dtype)
    error = xp.maximum(abs(correlation - correlation.T), abs(correlation) - limits)
    error = xp.where(xp.isfinite(error), error, np.inf)
    # Setting negative eigenvalues to 0 raises the variances, so they are scaled back to 1.
    variances = xp.maximum(xp.square(axes * safe_sqrt(eigenvalues)[None]).sum(1), 1)
    fixed_point = xp.round(-float(_FIXED_POINT_SCALE) * eigenvalues[-1]).astype(np.int32)
    fault = select_most_severe(
        create_fault_if(
            variances.max() > 1 + tolerance,
            Cause.INDEFINITE,
            *xp.divmod(fixed_point, _FIXED_POINT_SCALE),
        ),
        create_fault_if(
            error.max() > tolerance,
            Cause.NOT_A_COVARIANCE,
            xp.argmax((error > tolerance).sum(0)),
        ),
    )
    x = _create_equivalent_rows(axes / xp.sqrt(variances)[:, None], safe_sqrt(eigenvalues))
    return StandardizedData(Rows(x), xp.zeros_like(scale), scale, fault)


@compiled_if_large
def to_standard_units(params: Params, scale: Float[Array, " d"]) -> Params:
    """Divide `params` by `scale`, and set the mean to 0, its optimum on centered rows."""
    loadings, noise = params.loadings / scale[:, None], params.noise / (scale * scale)
    return Params(get_namespace(scale).zeros_like(scale), loadings, noise)


@compiled_if_large_matrix
def to_data_units(params: Params, mean: Array, scale: Array) -> Params:
    """Undo the standardization, and give the factors a canonical rotation, order and sign.

    The canonical rotation makes `loadings.T @ diag(1 / noise) @ loadings` diagonal.
    """
    xp = get_namespace(scale)
    _, rotation = compute_right_svd(params.loadings / xp.sqrt(params.noise)[:, None])
    loadings = params.loadings @ rotation
    loadings = loadings[:, xp.argsort(-xp.square(loadings).sum(0), stable=True)]
    loadings = loadings * get_canonical_signs(loadings.T)[None]
    return Params(mean, loadings * scale[:, None], params.noise * xp.square(scale))


@compiled_if_large
def _create_equivalent_rows(axes: Array, deviations: Array) -> Float[Array, "d d"]:
    """Return d rows whose second moment is `axes @ diag(deviations**2) @ axes.T`."""
    return axes.T * (deviations * len(axes) ** 0.5)[:, None]
