"""What the engine's EM solver needs to test convergence and to extrapolate EM's steps.

The solver measures a step by its *shift*: one unitless vector that holds the change in the
weights, the means and the scales, in that order. It extrapolates in the unconstrained
coordinates of `encode_params`.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxunsup._engine.linalg.dense import create_diagonal_matrices, get_rounding_bound
from jaxunsup._engine.solvers.em import subtract_rounding
from jaxunsup.gmm._em import Density, Moments, apply_matrices, has_too_few_rows
from jaxunsup.gmm._floor import Context, apply_floor
from jaxunsup.gmm._params import Params, as_factors, get_scales_diagonal, is_dense

# A change within this many rounding errors counts as 0, so that any `tol` can be met.
_ROUNDING_MARGIN = 4
# Rounding error keeps changing a rank-deficient Cholesky factor by up to this shift.
_RANK_DEFICIENT_JITTER = 0.2

# Log weights, means, the log of the scales' diagonal and, if the scales are dense, their
# strict lower triangle divided by the diagonal.
type Coordinates = tuple[Array, Array, Array, Array | None]


def compute_shift(old: Params, new: Params) -> Float[Array, " m"]:
    """Return `new - old` in each component's whitened coordinates, less rounding error."""
    whiteners = Density.from_canonical(old).whiteners

    def bound_rounding(magnitude: Float[Array, "#k #d 1"]) -> Array:
        return apply_matrices(
            jnp.abs(whiteners), _ROUNDING_MARGIN * get_rounding_bound(magnitude)
        )

    def whiten_change(before: Array, after: Array, rounding: Array) -> Array:
        return subtract_rounding(apply_matrices(whiteners, after - before), rounding)

    old_factors, new_factors = as_factors(old.scales), as_factors(new.scales)
    rounding = bound_rounding(jnp.abs(old_factors).sum(2, keepdims=True))
    scale_shift = whiten_change(
        old_factors,
        new_factors,
        rounding + rounding.mT if is_dense(old.scales) else rounding,
    )
    old_means, new_means = old.means[:, :, None], new.means[:, :, None]
    mean_shift = whiten_change(old_means, new_means, rounding + bound_rounding(old_means))
    # In the coordinates 2 sqrt(weight), the Fisher information is 1.
    weight_shift = 2 * (jnp.exp(new.log_weights / 2) - jnp.exp(old.log_weights / 2))
    return jnp.concatenate([weight_shift, mean_shift.ravel(), scale_shift.ravel()])


def compute_information(params: Params) -> Float[Array, " m"]:
    """Return the complete-data Fisher information in each entry of the shift."""
    (k, d), weights, scales = params.means.shape, jnp.exp(params.log_weights), params.scales
    if is_dense(scales):
        scale_information = 1 + jnp.eye(d, dtype=scales.dtype)[None]
    else:
        scale_information = jnp.full_like(as_factors(scales), 2 * d / scales.shape[1])
    if len(scales) == k:  # A tied covariance is estimated from all the rows.
        scale_information = scale_information * weights[:, None, None]
    return jnp.concatenate(
        [jnp.ones_like(weights), jnp.repeat(weights, d), scale_information.ravel()]
    )


def compute_jitter(
    params: Params, moments: Moments, context: Context
) -> Float[Array, " m"] | None:
    """Return the extra tolerance on the shift for rank-deficient full covariances."""
    k, d = params.means.shape
    if params.scales.shape != (k, d, d):
        return None
    jitter = _RANK_DEFICIENT_JITTER * has_too_few_rows(params, moments, context)
    return jnp.pad(jnp.repeat(jitter.astype(params.means.dtype), d * d), (k + k * d, 0))


def encode_params(params: Params, scale_unit: Float[Array, "#k #d"]) -> Coordinates:
    """Return `params` in coordinates in which every point is a valid mixture."""
    log_weights, means, scales = params
    diagonal = get_scales_diagonal(scales)
    lower = jnp.tril(scales / diagonal[:, None], -1) if is_dense(scales) else None
    return log_weights, means, jnp.log(diagonal / scale_unit), lower


def decode_params(
    coordinates: Coordinates, scale_unit: Float[Array, "#k #d"], context: Context
) -> Params:
    """Invert `encode_params`, then normalize the weights and apply the floor."""
    log_weights, means, log_diagonal, lower = coordinates
    scales = jnp.exp(log_diagonal) * scale_unit
    if lower is not None:
        scales = lower * scales[:, None] + create_diagonal_matrices(scales)
    params = Params(jax.nn.log_softmax(log_weights), means, scales)
    # These scales are extrapolated from floored ones, so their pooled standard deviation
    # already includes the discrete floor. A ratio above 1 would raise that floor again.
    return apply_floor(params, context, discrete_ratio=1)[0]
