"""Online EM (Cappé and Moulines, 2009): a running average of the E-step's statistics.

In a mixture's own whitened coordinates, the statistics that produced it are those of a
standard normal, up to rounding error. So the state holds the mixture instead of the
statistics. It also holds the rounding errors, which would accumulate over many small steps.

For the same reason, second moments are handled as their *excess* over the identity, which
keeps its significant digits when it is small.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.arguments import as_fraction, as_key
from jaxunsup._engine.data.inputs import Data, as_rows
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.dense import (
    add_exactly,
    create_diagonal_matrices,
    safe_divide,
    solve_lower,
)
from jaxunsup._engine.result import check_if_concrete
from jaxunsup._engine.stats.moments import compute_column_statistics
from jaxunsup._engine.stats.online import (
    accept_step,
    as_batch,
    as_state,
    compute_value_limit,
    rescale_with_past,
    skip_invalid_rows,
)
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup._engine.tracing import all_finite
from jaxunsup.gmm._em import (
    Density,
    Moments,
    apply_matrices,
    compute_mean_changes,
    run_e_step,
    run_m_step,
    sum_moments_about,
)
from jaxunsup.gmm._fit import fit_each
from jaxunsup.gmm._floor import Context, apply_floor
from jaxunsup.gmm._params import (
    Covariance,
    Params,
    canonicalize_params,
    compute_column_stds,
    is_dense,
    validate_inputs,
)

# Above this multiple of the old variance, the M-step's rounding error is noticeable.
_MAX_VARIANCE_RATIO = 100
# Above this relative change in a covariance, its rounding error is not carried forward.
_MAX_COMPENSATED_CHANGE = 0.5
# Beyond this many standard deviations from a mean, sums of squares could overflow float32.
_MAX_STANDARD_SCORE = 2.0**50


class _RoundingErrors(NamedTuple):
    """The exact running statistics minus those that the stored mixture represents."""

    mass: Float[Array, " k"]
    means: Float[Array, "k d"]
    covariances: Array  # in whitened coordinates, with the shape of the scales


class OnlineState(NamedTuple):
    """The state of online EM: a pytree of fixed shapes.

    Attributes:
        params: The current mixture, with `means` of shape `(k, d)`.
        mass: The decayed total weight of each component's rows. Shape `(k,)`.
        errors: The rounding errors of `mass`, `params.means` and the covariances, which
            the next step compensates. They have the shapes of the fields of `params`.
        context: The scales of the first batch's columns, each of shape `(d,)`, from which
            the variance floor is computed.
        skipped_row_count: How many invalid rows the steps have skipped. It is a float
            scalar, so that a state can be differentiated.
    """

    params: Params
    mass: Float[Array, " k"]
    errors: _RoundingErrors
    context: Context
    skipped_row_count: Float[ArrayLike, ""] = 0.0


def online_init(
    key: PRNGKeyArray,
    x: Data,
    k: int,
    *,
    covariance: Covariance = "full",
    sample_weight: Data | None = None,
) -> OnlineState:
    """Create the state for `online_step` by running `fit` on a first batch.

    Args:
        key: The random key for `fit`.
        x: The first batch, of shape `(n, d)`. It should contain rows of every cluster.
        k: The number of components.
        covariance: The covariance type: `"full"`, `"tied"`, `"diag"` or `"spherical"`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        An `OnlineState`, with `params.means` of shape `(k, d)` and `mass` of shape `(k,)`.

    Raises:
        ValueError: In the same cases as `fit`.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(400, 2))
        >>> x = noise + np.repeat([[0, 0], [9, 9]], [100, 300], axis=0)
        >>> state = gmm.online_init(jax.random.key(0), x, 2)
        >>> sorted(state.mass.round().tolist())
        [100.0, 300.0]
    """
    key, rows = as_key(key), as_rows(x, sample_weight)
    [fit] = fit_each(key, rows, [k], covariance=covariance)
    return _create_state(check_if_concrete(fit).params, rows)


def online_step(
    state: OnlineState,
    x: Data,
    *,
    decay: ArrayLike = 1.0,
    sample_weight: Data | None = None,
) -> OnlineState:
    """Run an E-step on one batch, and an M-step on the statistics of all batches so far.

    Rows that contain NaN, inf or a huge fill value are skipped, and counted in
    `state.skipped_row_count`.

    Args:
        state: The result of `online_init` or `online_step`.
        x: The batch, of shape `(n, d)`.
        decay: The factor, from 0 to 1, by which the weight of earlier batches is
            multiplied. With 1 all batches count equally, and with 0 this equals `step`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The new `OnlineState`, with the same shapes as `state`.

    Raises:
        ValueError: If `state` is not a `gmm.OnlineState`, `x` has the wrong number of
            columns, or `decay` is not between 0 and 1.

    Examples:
        >>> noise = np.random.default_rng(0).normal(size=(400, 2))
        >>> x = noise + np.repeat([[0, 0], [9, 9]], [100, 300], axis=0)
        >>> state = gmm.online_init(jax.random.key(0), x, 2)
        >>> state = gmm.online_step(state, x[:20], decay=0.5)
        >>> sorted(state.mass.round().tolist())
        [70.0, 150.0]

    References:
        Cappé and Moulines (2009). On-line expectation-maximization algorithm for latent
        data models.
    """
    dtype = as_state(state, OnlineState).mass.dtype
    _, rows = validate_inputs(state.params, x, sample_weight)
    return _update_state(state, as_batch(rows, dtype), as_fraction("decay", decay, dtype))


@compiled
def _create_state(params: Params, rows: Rows) -> OnlineState:
    mass = params.weights * (rows.sum_weights() / rows.get_unit_weight())
    errors = _RoundingErrors(*map(jnp.zeros_like, params))
    rows = lax.stop_gradient(rows)
    scale = RobustScale.from_data(rows)
    # In a small batch every value is frequent, so only ties show that a column is discrete.
    scale = scale._replace(step=jnp.where(scale.resolution > scale.step / 2, scale.step, 0))
    context = Context.from_statistics(rows, compute_column_statistics(rows), scale)
    return OnlineState(params, mass, errors, context, jnp.zeros((), rows.dtype))


@compiled
def _update_state(state: OnlineState, rows: Rows, decay: ArrayLike) -> OnlineState:
    params, errors = canonicalize_params(state.params), state.errors
    rows, skipped_row_count = skip_invalid_rows(rows, _compute_value_limit(params))
    rows, (past_mass, mass_error) = rescale_with_past(
        rows, jnp.stack([state.mass, errors.mass]), decay
    )

    def add_past(batch: Moments, reference: Params) -> Moments:
        """Add the past to `batch`, in the whitened coordinates of `reference`.

        The `second` field of the result is the excess over the identity.
        """
        offsets = (params.means - reference.means + errors.means)[:, :, None]
        whiteners = Density.from_params(reference).whiteners
        past_mean = apply_matrices(whiteners, offsets)[:, :, 0]
        past_excess = _transform_excess(errors.covariances, params, reference)
        past_excess += _compute_outer_products(past_mean, params)
        batch_excess = batch.second - _scale_components(batch.mass, _get_identity(params))
        return Moments(
            past_mass + batch.mass,
            _scale_components(past_mass, past_mean) + batch.first,
            _scale_components(past_mass, past_excess) + batch_excess,
        )

    def estimate_params(moments: Moments, reference: Params) -> Params:
        second = moments.second + _scale_components(moments.mass, _get_identity(params))
        unfloored_params = run_m_step(reference, moments._replace(second=second))
        return apply_floor(unfloored_params, state.context)[0]

    def reestimate_params(reference: Params, _: None) -> tuple[Params, None]:
        moments = add_past(sum_moments_about(reference, params, rows), reference)
        return estimate_params(moments, reference), None

    batch = run_e_step(params, rows).moments
    moments = add_past(batch, params)
    means, mean_error = add_exactly(params.means, compute_mean_changes(params, moments))
    next_params = estimate_params(moments, params)._replace(means=means)
    excess = _compute_covariance_excess(moments, params)
    # If the batch is far from the old components, its moments about them are inaccurate.
    # Then sum them again about the new components, twice.
    max_second = _scale_components(
        _MAX_VARIANCE_RATIO * moments.mass, jnp.ones_like(moments.second)
    )
    is_far = (moments.second > max_second).any()
    next_params = run_if_needed(
        is_far, lambda: lax.scan(reestimate_params, next_params, length=2)[0], next_params
    )

    mass, mass_error = add_exactly(past_mass, batch.mass + mass_error)
    change = jnp.abs(excess).max(range(1, excess.ndim), keepdims=True)
    is_compensated = (change < _MAX_COMPENSATED_CHANGE) & ~is_far
    covariance_error = lax.stop_gradient(
        jnp.where(is_compensated, _transform_excess(excess, params, next_params), 0)
    )
    next_errors = _RoundingErrors(
        mass_error / rows.get_unit_weight(),
        jnp.where(is_far, 0, mean_error),
        covariance_error,
    )
    # The M-step can turn an overflow into finite params, and `accept_step` must detect it.
    mass = jnp.where(all_finite(moments), mass / rows.get_unit_weight(), jnp.nan)
    next_state = state._replace(params=next_params, mass=mass, errors=next_errors)
    return accept_step(state, next_state, rows, skipped_row_count)


def _compute_value_limit(params: Params) -> Float[Array, " d"]:
    """Return the magnitude in each column from which a value counts as a fill value."""
    magnitudes, stds = jnp.abs(params.means), compute_column_stds(params.scales)
    return jnp.minimum(
        compute_value_limit((magnitudes + stds).max(0)),
        (magnitudes + _MAX_STANDARD_SCORE * stds).max(0),
    )


def _compute_covariance_excess(moments: Moments, params: Params) -> Array:
    """Return the new covariances minus I, in the whitened coordinates of `params`."""
    mass, mean = moments.mass, safe_divide(moments.first, moments.mass[:, None])
    scatter = moments.second - _scale_components(
        mass, _compute_outer_products(mean, params)
    )
    if len(params.scales) < len(mass):  # tied
        mass, scatter = mass.sum(keepdims=True), scatter.sum(0, keepdims=True)
    if params.scales.shape[1] < scatter.shape[1]:  # spherical
        scatter = scatter.mean(1, keepdims=True)
    return _scale_components(safe_divide(jnp.ones_like(mass), mass), scatter)


def _transform_excess(excess: Array, old: Params, new: Params) -> Array:
    """Convert a covariance minus I from `old`'s whitened coordinates to `new`'s.

    It uses the difference of the scales, so a small excess keeps its significant digits.
    """
    if not is_dense(old.scales):
        gap = (old.scales - new.scales) / new.scales
        return gap * (2 + gap) + excess * jnp.square(1 + gap)
    gap = solve_lower(new.scales, old.scales - new.scales)
    ratio = gap + _get_identity(old)
    return gap + gap.mT + gap @ gap.mT + ratio @ excess @ ratio.mT


def _get_identity(params: Params) -> Array:
    """Return the identity covariance: a matrix for dense scales, and else its diagonal."""
    ones = jnp.ones_like(params.means[:1])
    return create_diagonal_matrices(ones) if is_dense(params.scales) else ones


def _compute_outer_products(vectors: Float[Array, "k d"], params: Params) -> Array:
    """Return each vector's outer product for dense scales, and else its diagonal."""
    return vectors[:, :, None] * vectors[:, None] if is_dense(params.scales) else vectors**2


def _scale_components(factors: Float[Array, " k"], values: Array) -> Array:
    return jnp.expand_dims(factors, range(1, values.ndim)) * values
