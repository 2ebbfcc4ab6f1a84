"""Incremental PCA (Ross, Lim, Lin and Yang, 2008).

The past rows are summarized by their column statistics and their m leading axes, each
scaled by its standard deviation. The Gram matrix of the scaled axes approximates the
covariance, so a step stacks them on the batch and decomposes the result.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxunsup._engine.autodiff.perturbation import differentiate_axes
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.arguments import as_fraction, as_k
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sharding import replicate
from jaxunsup._engine.faults import create_empty_fault
from jaxunsup._engine.linalg.dense import (
    compute_right_svd,
    get_canonical_signs,
    safe_divide,
    safe_norm,
    safe_sqrt,
)
from jaxunsup._engine.result import mask_invalid_result, raise_if_invalid
from jaxunsup._engine.stats.axes import (
    Spectrum,
    Standardization,
    exceeds_rounding,
    take_leading_axes,
)
from jaxunsup._engine.stats.moments import (
    ColumnStatistics,
    compute_column_statistics,
    merge_column_statistics,
)
from jaxunsup._engine.stats.online import (
    accept_step,
    as_batch,
    as_state,
    compute_value_limit,
    rescale_with_past,
    skip_invalid_rows,
)
from jaxunsup._engine.stats.spectrum import (
    compute_weighted_rows,
    compute_wide_spectrum,
    decompose_gram,
    multiply_covariance,
    project_covariance,
    refine_axes,
)
from jaxunsup._engine.stats.validity import find_host_fault
from jaxunsup._engine.tracing import attach_derivative_of, select
from jaxunsup.pca._params import Params, validate_inputs

# Axes that are tracked beyond k, which reduce the error from truncating at every step.
_EXTRA_AXIS_COUNT = 10
# Rounding error accumulates in `recent`, so it is moved to `older` after this many batches.
_MAX_RECENT_BATCHES = 1024


class _Summary(NamedTuple):
    """A low-rank approximation of a set of rows."""

    mass: Float[Array, ""]
    columns: ColumnStatistics
    scaled_axes: Float[Array, "m d"]  # the axes, each times its standard deviation
    # Whether each axis exceeds rounding error. The others are kept, since they may grow.
    is_resolved: Bool[Array, " m"]


class _Batch(NamedTuple):
    fraction: Float[Array, ""]  # of the total mass
    rows: Rows
    standardization: Standardization


class OnlineState(NamedTuple):
    """The state of incremental PCA: the current model, and summaries of the past rows.

    Attributes:
        params: The current `Params`, with `components` of shape `(k, d)`.
        mass: The scalar total weight of the rows so far, after decay.
        recent: An internal summary of the latest batches, with up to k + 10 axes.
        older: The same summary of all earlier batches. It is updated about once in 1000
            steps, so it accumulates little rounding error.
        skipped_row_count: The scalar number of invalid rows that the steps have skipped. It
            is a float, so that a state can be differentiated.
    """

    params: Params
    mass: Float[Array, ""]
    recent: _Summary
    older: _Summary
    skipped_row_count: Float[ArrayLike, ""] = 0.0


def online_init(
    x: Data, k: int | None = None, *, sample_weight: Data | None = None
) -> OnlineState:
    """Create the state of incremental PCA from a first batch.

    Args:
        x: The first batch, of shape `(n, d)`.
        k: The number of components. The default is `d`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        An `OnlineState` with `params.components` of shape `(k, d)`. Components beyond the
        rank of the batch start as zeros.

    Raises:
        ValueError: If an argument is invalid, or a row of positive weight contains NaN or
            inf.

    Examples:
        >>> state = pca.online_init([[-3.0, 0], [3, 0]], 2)
        >>> print(np.array(state.params.variances).round(2))
        [9. 0.]
    """
    rows = as_rows(x, sample_weight)
    k = as_k(k, rows.d, columns=rows.d)
    raise_if_invalid(find_host_fault(rows))
    state = _create_state(rows, k=k)
    raise_if_invalid(state.recent.columns.fault)
    return state


def online_step(
    state: OnlineState,
    x: Data,
    *,
    decay: ArrayLike = 1.0,
    sample_weight: Data | None = None,
) -> OnlineState:
    """Update the principal components with one batch.

    The result is exact with at most k + 10 columns. With more, the variance beyond that
    many axes is discarded at each step. Rows that contain NaN, inf or a huge fill value are
    skipped, and counted in `skipped_row_count`.

    Args:
        state: The result of `online_init` or `online_step`.
        x: The batch, of shape `(n, d)` for any `n`.
        decay: The factor, from 0 to 1, that multiplies the weight of the past rows.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The updated `OnlineState`, with the shapes of `state`.

    Raises:
        ValueError: If `state` is not an `OnlineState`, the shapes of the arguments do not
            match, or `decay` is not in [0, 1].

    Examples:
        >>> state = pca.online_init([[-3.0, 0], [3, 0]], 2)
        >>> state = pca.online_step(state, [[0.0, -1], [0, 1]])
        >>> print(np.array(state.params.variances).round(2))
        [4.5 0.5]

    References:
        Ross, Lim, Lin and Yang (2008). Incremental learning for robust visual tracking.
    """
    dtype = as_state(state, OnlineState).mass.dtype
    _, rows = validate_inputs(state.params, x, sample_weight)
    return _update_state(state, as_batch(rows, dtype), as_fraction("decay", decay, dtype))


@compiled
def _create_state(rows: Rows, *, k: int) -> OnlineState:
    m, zeros = min(rows.d, k + _EXTRA_AXIS_COUNT), jnp.zeros(rows.d, rows.dtype)
    columns = ColumnStatistics(zeros, zeros, zeros, zeros + 1, create_empty_fault(), None)
    empty = _Summary(zeros[0], columns, jnp.zeros((m, rows.d), rows.dtype), zeros[:m] > 0)
    recent = _add_batch(empty, rows, k)
    recent = recent._replace(mass=recent.mass / rows.get_unit_weight())
    return OnlineState(_extract_params(recent, k), recent.mass, recent, empty, zeros[0])


@compiled
def _update_state(state: OnlineState, rows: Rows, decay: ArrayLike) -> OnlineState:
    k = len(state.params.components)
    masses = jnp.stack([state.recent.mass, state.older.mass])
    magnitude = jnp.abs(state.params.mean) + safe_sqrt(state.params.total_variance)
    rows, skipped_row_count = skip_invalid_rows(rows, compute_value_limit(magnitude))
    rows, masses = rescale_with_past(rows, masses, decay)
    recent = _add_batch(state.recent._replace(mass=masses[0]), rows, k)
    older = state.older._replace(mass=masses[1])
    merged = run_if_needed(
        older.mass > 0, lambda: _merge_summaries(older, recent, rows), recent
    )
    is_recent_full = recent.mass > _MAX_RECENT_BATCHES * rows.sum_weights()
    recent, older = select(
        is_recent_full, (recent._replace(mass=0 * recent.mass), merged), (recent, older)
    )
    merged, recent, older = (
        summary._replace(mass=summary.mass / rows.get_unit_weight())
        for summary in (merged, recent, older)
    )
    next_state = state._replace(
        params=_extract_params(merged, k), mass=merged.mass, recent=recent, older=older
    )
    return accept_step(state, next_state, rows, skipped_row_count)


def _extract_params(summary: _Summary, k: int) -> Params:
    _, columns, scaled_axes, is_resolved = summary
    scaled_axes = jnp.where(is_resolved[:, None], scaled_axes, 0)[jnp.argsort(~is_resolved)]
    (m, d), total = scaled_axes.shape, jnp.square(columns.deviation).sum()
    untracked = total - jnp.square(scaled_axes).sum() if m < d else 0 * total
    leading, extra = scaled_axes[:k], scaled_axes[k:]
    residual_variance = jnp.square(extra).sum() + jnp.maximum(untracked, 0)
    deviations = safe_norm(leading, 1)
    axes = safe_divide(leading, deviations[:, None])
    params = Params(
        mean=columns.mean,
        scale=jnp.ones_like(columns.mean),
        components=axes * get_canonical_signs(axes)[:, None],
        variances=jnp.square(deviations),
        total_variance=total,
        residual_variance=residual_variance,
    )
    return mask_invalid_result(params, columns.fault)


def _add_batch(past: _Summary, rows: Rows, k: int) -> _Summary:
    m, mass = len(past.scaled_axes), past.mass + rows.sum_weights()
    # Decompose the smaller matrix: the covariance, or the Gram matrix of the stacked rows.
    batch_columns = compute_column_statistics(rows, correlate=rows.n + m >= rows.d)
    columns, mean_shift = merge_column_statistics(
        past.columns, past.mass, batch_columns, rows.sum_weights()
    )
    scale = lax.stop_gradient(Standardization.from_statistics(columns, False).scale)
    past_rows = jnp.vstack([_weight_axes(past, mass), mean_shift[None]]) / scale[None]
    fraction = safe_divide(rows.sum_weights(), mass)
    batch = _Batch(fraction, rows, Standardization(batch_columns.mean, scale))
    spectrum = _compute_spectrum(
        *lax.stop_gradient((past_rows, batch, batch_columns)), k, m
    )
    is_resolved = exceeds_rounding(
        spectrum, rows.count_rows(), columns.deviation, Standardization(columns.mean, scale)
    )
    scaled_axes = _scale_axes(spectrum, is_resolved, past_rows, batch)
    return _Summary(mass, columns, scaled_axes * scale[None], is_resolved)


def _merge_summaries(a: _Summary, b: _Summary, rows: Rows) -> _Summary:
    mass = a.mass + b.mass
    columns, mean_shift = merge_column_statistics(a.columns, a.mass, b.columns, b.mass)
    standardization = lax.stop_gradient(Standardization.from_statistics(columns, False))
    stacked = jnp.vstack([_weight_axes(a, mass), _weight_axes(b, mass), mean_shift[None]])
    stacked = stacked / standardization.scale[None]
    spectrum = take_leading_axes(
        *compute_right_svd(lax.stop_gradient(stacked)), k=len(a.scaled_axes)
    )
    is_resolved = exceeds_rounding(
        spectrum, rows.count_rows(), columns.deviation, standardization
    )
    scaled_axes = _scale_axes(spectrum, is_resolved, stacked, None)
    return _Summary(mass, columns, scaled_axes * standardization.scale[None], is_resolved)


def _weight_axes(summary: _Summary, total_mass: Array) -> Float[Array, "m d"]:
    """Return rows whose Gram matrix is the summary's term of the combined covariance."""
    return safe_sqrt(safe_divide(summary.mass, total_mass)) * summary.scaled_axes


def _compute_spectrum(
    past_rows: Array, batch: _Batch, columns: ColumnStatistics, k: int, m: int
) -> Spectrum:
    """Decompose the Gram matrix of `past_rows` plus the weighted covariance of `batch`."""
    fraction, rows, standardization = batch

    def project_gram(basis: Array) -> Array:
        projected = past_rows @ basis
        gram = projected.T @ projected
        return gram + fraction * project_covariance(rows, standardization, basis)

    if columns.correlation is None:
        batch_rows = safe_sqrt(fraction) * replicate(
            compute_weighted_rows(rows, columns, standardization), rows.layout
        )
        return compute_wide_spectrum(jnp.vstack([past_rows, batch_rows]), m, by_svd=False)
    deviations = columns.deviation / standardization.scale
    gram = past_rows.T @ past_rows
    gram += fraction * columns.correlation * jnp.outer(deviations, deviations)
    refined = refine_axes(decompose_gram(gram), project_gram, k, by_svd=False)
    return take_leading_axes(*refined, k=m)


def _scale_axes(
    spectrum: Spectrum, is_resolved: Array, past_rows: Array, batch: _Batch | None
) -> Float[Array, "m d"]:
    """Return the axes times their standard deviations. Resolved ones have a derivative."""

    def compute_primal(spectrum: Spectrum, *_: Any) -> Array:
        return spectrum.axes.T * spectrum.deviations[:, None]

    constants = lax.stop_gradient((spectrum, is_resolved))
    return attach_derivative_of(
        _differentiate_scaled_axes, compute_primal, *constants, past_rows, batch
    )


def _differentiate_scaled_axes(
    spectrum: Spectrum, is_resolved: Array, past_rows: Array, batch: _Batch | None
) -> Array:
    def multiply_gram(vectors: Array) -> Array:
        product = past_rows.T @ (past_rows @ vectors)
        if batch is None:
            return product
        fraction, rows, standardization = batch
        return product + fraction * multiply_covariance(rows, standardization, vectors)

    spectrum = spectrum._replace(
        deviations=jnp.where(is_resolved, spectrum.deviations, 0),
        axes=spectrum.axes * is_resolved[None],
    )
    axes = differentiate_axes(multiply_gram, spectrum)
    return axes.T * safe_sqrt((axes * multiply_gram(axes)).sum(0))[:, None]
