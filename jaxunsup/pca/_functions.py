"""The public functions of a PCA model: projections, the loss and the density."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.arguments import as_count, as_flag
from jaxunsup._engine.data.inputs import Data, as_scores, require_columns
from jaxunsup._engine.data.padding import compiled_per_row, compiled_with_padding
from jaxunsup._engine.data.reduction import average_rows, get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.affine import decode, encode
from jaxunsup._engine.linalg.dense import round_to_power_of_two, safe_divide, safe_sqrt
from jaxunsup._engine.linalg.layout import compute_squared_norms
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.stats.moments import standardize_block
from jaxunsup.pca._params import (
    Params,
    get_residual_variance,
    validate_inputs,
    validate_params,
)

# In units of eps. A reconstruction error below this fraction of the retained variance is
# recomputed with a correction for rounding.
_MIN_RELATIVE_ERROR = 100
# Bounds that correction, in units of eps times the sum of a row's absolute scores.
_MAX_SCORE_ROUNDING = 32


def transform(params: Params, x: Data, *, whiten: bool = False) -> Float[Array, "n k"]:
    """Compute the coordinates of each row along the components.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        whiten: Whether to scale each coordinate to unit variance.

    Returns:
        The coordinates, of shape `(n, k)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> white = pca.transform(pca.fit(x, 1).params, x, whiten=True)
        >>> print(np.array(white)[:2, 0].round(2))
        [-1.41  1.41]
    """
    return _compute_scores(*validate_inputs(params, x), whiten=as_flag("whiten", whiten))


@compiled_per_row
def _compute_scores(params: Params, rows: Rows, *, whiten: bool) -> Array:
    matrix = params.components / params.scale[None]
    if whiten:
        matrix = safe_divide(matrix, safe_sqrt(params.variances)[:, None])
    return encode(rows, matrix, params.mean)


def inverse_transform(
    params: Params, z: Data, *, whiten: bool = False
) -> Float[Array, "n d"]:
    """Reconstruct rows from their coordinates along the components.

    Args:
        params: The model.
        z: The coordinates from `transform`, of shape `(n, k)`.
        whiten: The value that was passed to `transform`.

    Returns:
        The reconstructed rows in the units of the data, of shape `(n, d)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> print(np.array(pca.inverse_transform(pca.fit(x, 1).params, [[3.0]])).round(2))
        [[3. 0.]]
    """

    def compute_deviations() -> Array:
        return jnp.sqrt(validate_params(params, None).variances)

    whiten = as_flag("whiten", whiten)
    scores = as_scores("z", z, None if whiten else compute_deviations)
    params = validate_params(params, scores.dtype)
    require_columns(scores, len(params.components), "z")
    return _reconstruct_rows(params, scores, whiten=whiten)


@compiled_per_row
def _reconstruct_rows(params: Params, scores: Rows, *, whiten: bool) -> Array:
    matrix = params.components * params.scale[None]
    if whiten:
        matrix = matrix * safe_sqrt(params.variances)[:, None]
    return decode(scores, matrix, params.mean)


def truncate(params: Params, k: int) -> Params:
    """Keep the first `k` components, as if `fit` had been called with that `k`.

    Args:
        params: The model.
        k: The number of components to keep. It is static under `jit`.

    Returns:
        `Params` with `components` of shape `(k, d)` and an updated `residual_variance`.

    Raises:
        ValueError: If `k` is not between 1 and the number of components in `params`.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> params = pca.truncate(pca.fit(x).params, 1)
        >>> params.components.shape, round(float(params.residual_variance), 2)
        ((1, 2), 2.0)
    """
    params, k = validate_params(params, None), as_count("k", k)
    if k > len(params.variances):
        raise ValueError(
            f"k={k} is more than the {len(params.variances)} components of params."
        )
    return _truncate_params(params, k=k)


@compiled
def _truncate_params(params: Params, *, k: int) -> Params:
    return params._replace(
        components=params.components[:k],
        variances=params.variances[:k],
        residual_variance=get_residual_variance(params) + params.variances[k:].sum(),
    )


def loss(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute the mean squared distance from each row to its reconstruction.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar loss, with each column in units of `params.scale`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> round(float(pca.loss(pca.fit(x, 1).params, [[5.0, 3.0]])), 2)
        9.0
    """
    return compute_loss(*validate_inputs(params, x, sample_weight))


@compiled_with_padding
def compute_loss(params: Params, rows: Rows) -> Float[Array, ""]:
    def sum_block(shared: tuple[Standardization, Array], block: Block) -> Array:
        standardization, axes = shared
        retained, error = (
            block.weight @ jnp.square(part).sum(1)
            for part in project_block(standardization, axes, block)
        )

        def compute_corrected_error() -> Array:
            # Project again, since closing over the first result would store it per block.
            scores, residuals = project_block(standardization, axes, block)
            # Residuals are orthogonal to the axes, apart from the scores' rounding error.
            bound = _MAX_SCORE_ROUNDING * rows.eps * jnp.abs(scores).sum(1, keepdims=True)
            rounding = jnp.clip(residuals @ axes, -bound, bound) @ axes.T
            return block.weight @ jnp.square(residuals - lax.stop_gradient(rounding)).sum(1)

        is_imprecise = error < _MIN_RELATIVE_ERROR * rows.eps * retained
        return run_if_needed(is_imprecise, compute_corrected_error, error)

    # In this unit, the square root of the data's scale, the sums of squares stay in range.
    unit = round_to_power_of_two(lax.stop_gradient(params.total_variance) ** 0.25)
    shared = Standardization(params.mean, params.scale * unit), params.components.T
    error = average_rows(sum_block, shared, rows, size=get_rows_per_block(rows.d))
    return error * unit * unit


def project_block(
    standardization: Standardization, axes: Float[Array, "d k"], block: Block
) -> tuple[Float[Array, "b k"], Float[Array, "b d"]]:
    """Return the standardized rows' coordinates along `axes`, and their residuals."""
    standardized = standardize_block(standardization, block)
    scores = standardized @ axes
    return scores, standardized - scores @ axes.T


def log_prob(params: Params, x: Data) -> Float[Array, " n"]:
    """Compute the log-density of each row under probabilistic PCA.

    The density is Gaussian. Each component has its own variance, and the discarded axes
    share the residual variance equally. If that is 0, their standard deviation is set to
    the rounding error of the data.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.

    Returns:
        The log-densities, of shape `(n,)`. They refer to the units of the data, even if the
        model was fitted with `standardize=True`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> x = np.array([[-4.0, 0], [4, 0], [0, -2], [0, 2]])
        >>> log_densities = pca.log_prob(pca.fit(x, 1).params, [[0.0, 0.0], [4.0, 0.0]])
        >>> print(np.array(log_densities).round(2))
        [-3.22 -4.22]

    References:
        Tipping and Bishop (1999). Probabilistic principal component analysis.
    """
    return _compute_log_prob(*validate_inputs(params, x))


def compute_noise_variance(params: Params) -> Float[Array, ""]:
    """Return the mean variance of the discarded axes, or 0 if there are none."""
    d, dtype = len(params.mean), params.variances.dtype
    discarded_count = d - (params.variances > 0).sum(dtype=dtype)
    return safe_divide(get_residual_variance(params), discarded_count)


@compiled_per_row
def _compute_log_prob(params: Params, rows: Rows) -> Array:
    def compute_squared_distances(shared: Any, block: Block) -> Array:
        standardization, axes, inverse_deviations, inverse_noise_deviation = shared
        scores, residuals = project_block(standardization, axes, block)
        # Residuals are orthogonal to the axes, apart from the scores' rounding error.
        residuals = residuals - (residuals @ axes) @ axes.T
        along_axes = compute_squared_norms(scores * inverse_deviations[None])
        return along_axes + compute_squared_norms(residuals * inverse_noise_deviation)

    unit = round_to_power_of_two(safe_sqrt(params.total_variance))
    is_active, deviations = params.variances > 0, safe_sqrt(params.variances) / unit
    noise_deviation = safe_sqrt(compute_noise_variance(params)) / unit
    rounding = rows.eps * (1 + jnp.abs(params.mean / params.scale).max() / unit)
    noise_deviation = jnp.where(
        noise_deviation > 0, noise_deviation, lax.stop_gradient(rounding)
    )
    discarded_count = rows.d - is_active.sum(dtype=rows.dtype)
    half_log_determinant = (
        jnp.log(jnp.where(is_active, deviations, 1)).sum()
        + discarded_count * jnp.log(noise_deviation)
        + jnp.log(params.scale * unit).sum()
    )
    shared = (
        Standardization(params.mean, params.scale * unit),
        params.components.T,
        safe_divide(jnp.ones_like(deviations), deviations),
        jnp.where(discarded_count > 0, 1 / noise_deviation, 0),
    )
    squared_distances = map_rows(
        compute_squared_distances, shared, rows, size=get_rows_per_block(rows.d)
    )
    return (
        -squared_distances / 2 - half_log_determinant - rows.d * math.log(2 * math.pi) / 2
    )
