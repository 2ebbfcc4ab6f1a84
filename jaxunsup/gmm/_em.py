"""Expectation-maximization for a Gaussian mixture (Dempster, Laird and Rubin, 1977).

Component j has weight w_j, mean m_j and covariance L_j L_j', where L_j is `scales[j]`.
The E-step (`run_e_step`) computes, for each row x_i,

    z_ij = inv(L_j) (x_i - m_j)                              the whitened row
    log p(x_i, j) = log w_j - log det L_j - |z_ij|² / 2 - (d / 2) log 2 pi
    r_ij = p(x_i, j) / sum_l p(x_i, l)                       the responsibility

and sums the moments of the whitened rows:

    mass_j = sum_i r_ij      first_j = sum_i r_ij z_ij      second_j = sum_i r_ij z_ij z_ij'

The M-step (`run_m_step`) matches them. With u_j = first_j / mass_j,

    w_j <- mass_j / sum_l mass_l
    m_j <- m_j + L_j u_j
    L_j <- L_j cholesky(second_j / mass_j - u_j u_j')

These are the textbook updates, written in z instead of x. Near convergence z has mean 0
and covariance I whatever the data's origin, units or conditioning, so no sum loses
significant digits to cancellation.

The E-step reads one block of b rows at a time. Its arrays have the rows on the last axis,
which vectorizes well for any d.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.control_flow import reduce_batch_max, run_if_needed
from jaxunsup._engine.data.reduction import get_rows_per_block, sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import (
    create_diagonal_matrices,
    get_rounding_bound,
    invert_lower,
    round_to_power_of_two,
    safe_divide,
    safe_sqrt,
)
from jaxunsup._engine.linalg.layout import MAX_UNROLLED_COLUMNS, materialize_transpose
from jaxunsup._engine.stats.moments import standardize_block
from jaxunsup.gmm._floor import Context
from jaxunsup.gmm._params import Params, get_scales_diagonal, is_dense

# Added per column to a squared distance, so that its log is finite for a row at the mean.
DISTANCE_OFFSET = 1 / 16
# A variance is at least this many rounding errors of the second moment that it came from.
_ROUNDING_MARGIN = 8
# This many nats below the highest density, float32 rounding changes the responsibilities.
_OUTLIER_NATS = 1e3
# Divides the whitened coordinates of outliers, so that they do not overflow.
_OUTLIER_SCALE = 2.0**24
# Up to this many columns, elementwise second moments beat a matmul (a fit gains 1.9x).
_MAX_ELEMENTWISE_COLUMNS = 4
# From this n * k * d, the expanded E-step is used (a fit gains 1.9x on 1797 x 64, k = 10).
_MIN_EXPANDED_SIZE = 2**18
# Its rounding error grows with the squared whitened distance from the origin to a mean, so
# that is limited on average over the columns, and in each column.
_MAX_MEAN_SQUARED_OFFSET, _MAX_SQUARED_OFFSET = 4, 32
# With a lower gain, a wide component's squared coordinates could overflow.
_MIN_EXPANDED_GAIN = 1e-6


class Density(NamedTuple):
    """A mixture with the terms of its log-density that do not depend on the row."""

    means: Float[Array, "k d"]
    whiteners: Float[Array, "#k #d"] | Float[Array, "#k d d"]  # inv(L_j)
    log_peaks: Float[Array, " k"]  # log p(x, j) at x = m_j
    max_offsets: Float[Array, "#k #d"]  # Whitening a larger x - m_j could overflow.

    @classmethod
    def from_params(cls, params: Params) -> "Density":
        log_weights = jax.nn.log_softmax(params.log_weights)
        return cls.from_canonical(params._replace(log_weights=log_weights))

    @classmethod
    def from_canonical(cls, params: Params) -> "Density":
        """As `from_params`, for weights that already sum to 1, as they do during a fit."""
        (log_weights, means, scales), d = params, params.means.shape[1]
        whiteners = invert_lower(scales) if is_dense(scales) else 1 / scales
        log_normalizers = compute_log_determinants(params) + d * math.log(2 * math.pi) / 2
        gains = jnp.abs(lax.stop_gradient(whiteners))
        gains = jnp.maximum(gains.max(1) if is_dense(gains) else gains, 1)
        max_offsets = float(jnp.finfo(gains.dtype).max) / (4 * d) / gains
        return cls(means, whiteners, log_weights - log_normalizers, max_offsets)

    @property
    def block_size(self) -> int:
        """The number of rows per block, given that each row has k * d whitened values."""
        return get_rows_per_block(math.ceil(self.means.size / 2))


class Moments(NamedTuple):
    """The sums of 1, z and z z' over the rows, weighted by the responsibilities."""

    mass: Float[Array, " k"]
    first: Float[Array, "k d"]
    second: Float[Array, "k d"] | Float[Array, "k d d"]  # only the diagonal, unless dense


class Statistics(NamedTuple):
    """The sums of an E-step. Only `_penalty.py` reads the last two."""

    log_likelihood: Float[Array, ""]
    moments: Moments
    tail_sums: Float[Array, " 2"]  # of log y and y², for y = |z|² + d * DISTANCE_OFFSET
    squared_mass: Float[Array, " k"] | None  # `mass` with squared sample weights, if any


# The E-step


def run_e_step(params: Params, rows: Rows) -> Statistics:
    """Sum the statistics of canonical `params` over all the rows."""
    density = Density.from_canonical(params)

    def sum_blocks() -> Statistics:
        return sum_rows(_sum_block, density, rows, size=density.block_size)

    if _is_expansion_faster(density, rows):  # See the end of this file.
        return _run_expanded_e_step(density, rows, fallback_fn=sum_blocks)
    return sum_blocks()


def _sum_block(density: Density, block: Block) -> Statistics:
    whitened = whiten_rows(density, block.x)
    log_joints = compute_log_joints(density, whitened)
    moments_fn = functools.partial(sum_moments, density, whitened)
    return sum_statistics(log_joints, density.log_peaks, moments_fn, block)


def whiten_rows(density: Density, x: Float[Array, "b d"]) -> Float[Array, "k d b"]:
    """Return z_ij: each row in each component's whitened coordinates."""
    offsets = materialize_transpose(x)[None] - density.means[:, :, None]
    # Keep a huge fill value finite: its responsibility is 0, and 0 * inf would be NaN.
    max_offsets = density.max_offsets[:, :, None]
    offsets = jnp.where(jnp.abs(offsets) > max_offsets, max_offsets, offsets)
    return apply_matrices(density.whiteners, offsets)


def compute_log_joints(
    density: Density, whitened: Float[Array, "k d b"]
) -> Float[Array, "k b"]:
    """Return log p(x_i, j)."""
    return density.log_peaks[:, None] - jnp.square(whitened).sum(1) / 2


def compute_posterior(
    log_joints: Float[Array, "k b"],
) -> tuple[Float[Array, " b"], Float[Array, "k b"]]:
    """Return log p(x_i) and the responsibilities r_ij: a logsumexp and a softmax."""
    maximum = lax.stop_gradient(log_joints.max(0, keepdims=True))
    maximum = jnp.where(maximum == -jnp.inf, 0, maximum)  # A density of 0 gives -inf.
    odds = jnp.exp(log_joints - maximum)
    total = odds.sum(0, keepdims=True)
    return (maximum + jnp.log(total))[0], odds / total


def sum_statistics(
    log_joints: Float[Array, "k b"],
    log_peaks: Float[Array, " k"],
    moments_fn: Callable[[Float[Array, "k b"]], Moments],
    block: Block,
) -> Statistics:
    """Sum the statistics of one block. `moments_fn` takes the weighted responsibilities."""
    # A row of weight 0 arrives as zeros, whose density may be 0 in every component.
    log_probs, resp = compute_posterior(block.mask_absent(log_joints, axis=1))

    # For the penalty: each row's |z|², averaged over the components.
    half_squares = jnp.where(
        log_joints > -jnp.inf, resp * (log_peaks[:, None] - log_joints), 0
    )
    distances = 2 * jnp.abs(half_squares.sum(0)) + DISTANCE_OFFSET * block.x.shape[1]
    tail_terms = jnp.stack([jnp.log(distances), jnp.square(distances)])

    resp = resp * block.weight[None]
    return Statistics(
        log_likelihood=block.weight @ log_probs,
        moments=moments_fn(resp),
        tail_sums=block.mask_absent(tail_terms, axis=1) @ block.weight,
        squared_mass=None if block.rows.weight is None else resp @ block.weight,
    )


def sum_moments(
    density: Density, whitened: Float[Array, "k d b"], resp: Float[Array, "k b"]
) -> Moments:
    """Sum the moments of one block. `resp` includes the sample weights."""
    weighted = whitened * resp[:, None]
    if not is_dense(density.whiteners):
        second = (weighted * whitened).sum(2)
    elif whitened.shape[1] <= _MAX_ELEMENTWISE_COLUMNS:
        second = (weighted[:, :, None] * whitened[:, None]).sum(3)
    else:
        second = weighted @ whitened.mT
    return Moments(mass=resp.sum(1), first=weighted.sum(2), second=second)


# The M-step


def run_m_step(params: Params, moments: Moments) -> Params:
    """Return the maximum-likelihood params for `moments`, before the variance floor.

    `moments` are in the whitened coordinates of `params`. A component with no mass keeps
    its mean and its covariance.
    """
    weights = moments.mass / moments.mass.sum()
    update_scales = _update_cholesky_factors if is_dense(params.scales) else _update_stds
    return Params(
        log_weights=jnp.log(jnp.maximum(weights, jnp.finfo(weights.dtype).tiny)),
        means=params.means + compute_mean_changes(params, moments),
        scales=update_scales(params.scales, moments),
    )


def compute_mean_changes(params: Params, moments: Moments) -> Float[Array, "k d"]:
    """Return L_j u_j."""
    whitened_means = safe_divide(moments.first, moments.mass[:, None])
    return apply_matrices(params.scales, whitened_means[:, :, None])[:, :, 0]


def _update_stds(stds: Float[Array, "#k #d"], moments: Moments) -> Float[Array, "#k #d"]:
    """Return the new scales of a diagonal or spherical mixture."""
    mass = moments.mass[:, None]
    mean_square, mean = safe_divide(moments.second, mass), safe_divide(moments.first, mass)
    variance = mean_square - jnp.square(mean)
    variance = jnp.maximum(variance, _ROUNDING_MARGIN * get_rounding_bound(mean_square))
    if stds.shape[1] == 1:  # Spherical: average over the columns.
        variance = variance.mean(1, keepdims=True)
    return stds * jnp.where(mass > 0, safe_sqrt(variance), 1)


def _update_cholesky_factors(
    factors: Float[Array, "#k d d"], moments: Moments
) -> Float[Array, "#k d d"]:
    """Return the new scales of a full or tied mixture."""
    mass, second = moments.mass[:, None, None], moments.second
    mean = safe_divide(moments.first, moments.mass[:, None])
    scatter = second - moments.first[:, :, None] * mean[:, None, :]
    if len(factors) == 1:  # Tied: pool the components.
        mass, second, scatter = (a.sum(0, keepdims=True) for a in (mass, second, scatter))

    # The rest computes cholesky(scatter / mass), even if `scatter` is singular. It divides
    # by the columns' norms, so that one ridge matches the rounding error of every entry.
    norms = lax.stop_gradient(safe_sqrt(get_scales_diagonal(second)))
    identity = create_diagonal_matrices(jnp.ones_like(norms))
    ridge = get_ridge(norms.shape[1], norms.dtype)
    normalized_scatter = safe_divide(scatter, norms[:, :, None] * norms[:, None, :])
    update = jnp.linalg.cholesky(normalized_scatter + ridge * identity)
    update = jnp.where(jnp.isfinite(update).all((1, 2), keepdims=True), update, identity)
    row_scales = jnp.maximum(safe_divide(norms[:, :, None], safe_sqrt(mass)), ridge)
    return factors @ jnp.where(mass > 0, row_scales * update, identity)


def get_ridge(d: int, dtype: np.dtype) -> np.floating:
    """Return the ridge with which a singular d x d correlation matrix can be factored."""
    return (_ROUNDING_MARGIN + d) * jnp.finfo(dtype).eps


def has_too_few_rows(
    params: Params, moments: Moments, context: Context
) -> Bool[Array, " k"]:
    return moments.mass < get_min_row_count(params) * context.observation_weight


def get_min_row_count(params: Params) -> float:
    """Return the number of rows below which a component counts as collapsed.

    It is half a row more than the minimum for a nonsingular covariance, because that
    minimum always gives a spurious peak of the likelihood. A tied covariance needs none.
    """
    (k, d), scales = params.means.shape, params.scales
    if len(scales) < k:
        return 0.5
    return 0.5 + (d + 1 if is_dense(scales) else 2)


# Operations on scales of any covariance type


def apply_matrices(matrices: Array, vectors: Float[Array, "#k d b"]) -> Array:
    """Return `matrices[j] @ vectors[j]`, for scales or whiteners of any covariance type."""
    if not is_dense(matrices):
        return matrices[:, :, None] * vectors
    d = matrices.shape[2]
    if d > MAX_UNROLLED_COLUMNS:
        return matrices @ vectors
    # Unrolled, a fit on 3 columns is 1.3x faster, and it compiles to fewer kernels.
    terms = (matrices[:, :, i, None] * vectors[:, None, i] for i in range(d))
    return sum(terms, start=jnp.zeros((), vectors.dtype))


def compute_log_determinants(params: Params) -> Float[Array, " k"]:
    """Return log det L_j, which is half the log-determinant of the covariance."""
    log_diagonal = jnp.log(jnp.abs(get_scales_diagonal(params.scales)))
    return jnp.broadcast_to(log_diagonal, params.means.shape).sum(1)


# The E-step for rows that may be far from every component. `fit` does not use it.


def compute_log_odds(density: Density, x: Float[Array, "b d"]) -> Float[Array, "k b"]:
    """Return log p(x_i, j) up to a constant per row, or NaN if the row has NaN or inf.

    Unlike `compute_log_joints`, it gives accurate responsibilities for extreme outliers.
    """

    def compute_outlier_log_odds() -> Array:
        # In each coordinate, subtract the least z² of any component before summing.
        # Otherwise that common term would round away the differences between components.
        scaled_density = density._replace(
            whiteners=density.whiteners / _OUTLIER_SCALE,
            max_offsets=density.max_offsets * _OUTLIER_SCALE,
        )
        z = jnp.abs(whiten_rows(scaled_density, x))
        min_z = lax.stop_gradient(z.min(0, keepdims=True))
        unit = round_to_power_of_two(z.max(1).min(0))[None] * x.shape[1]
        excess = ((z - min_z) * ((z + min_z) / unit[:, None])).sum(1)
        excess = (excess - lax.stop_gradient(excess.min(0, keepdims=True))) * unit
        log_odds = density.log_peaks[:, None] - excess * (_OUTLIER_SCALE**2 / 2)
        log_odds = jnp.where(jnp.isfinite(x).all(1)[None], log_odds, jnp.nan)
        return jnp.where(is_outlier, log_odds, log_joints)

    log_joints = compute_log_joints(density, whiten_rows(density, x))
    max_log_joints = log_joints.max(0, keepdims=True)
    is_outlier = max_log_joints < density.log_peaks.max() - _OUTLIER_NATS - x.shape[1]
    return run_if_needed(is_outlier.any(), compute_outlier_log_odds, log_joints)


def sum_moments_about(
    reference: Params, params: Params, rows: Rows, resp: Array | None = None
) -> Moments:
    """Sum the moments of all the rows in the whitened coordinates of `reference`.

    The responsibilities are `resp`, of shape `(n, k)`, or by default those of `params`.
    """

    def sum_block(
        densities: tuple[Density, Density], block: Block, resp: Array | None
    ) -> Moments:
        density, reference = densities
        if resp is None:
            _, resp = compute_posterior(compute_log_odds(density, block.x))
        else:
            resp = resp.T
        whitened = whiten_rows(reference, block.x)
        return sum_moments(reference, whitened, resp * block.weight[None])

    density = Density.from_params(params)
    densities = density, Density.from_params(reference)
    return sum_rows(sum_block, densities, rows, resp, size=density.block_size)


# A faster E-step for large diagonal and spherical mixtures. With (x - m_j)² expanded about
# one origin as x² - 2 x m_j + m_j², the log joints and the moments are one matmul each.
# The expansion suffers from cancellation unless every component is near that origin.


class _Expansion(NamedTuple):
    """A mixture in which z_ij = gains[j] * (x_i - origin) / unit - offsets[j]."""

    origin: Float[Array, " d"]
    unit: Float[Array, " d"]
    gains: Float[Array, "k d"]
    offsets: Float[Array, "k d"]
    log_peaks: Float[Array, " k"]


def _is_expansion_faster(density: Density, rows: Rows) -> bool:
    is_large = rows.n * density.means.size >= _MIN_EXPANDED_SIZE
    return is_large and rows.d > MAX_UNROLLED_COLUMNS and not is_dense(density.whiteners)


def _run_expanded_e_step(
    density: Density, rows: Rows, fallback_fn: Callable[[], Statistics]
) -> Statistics:
    """Sum the statistics by the expansion if it is accurate, and else by `fallback_fn`."""
    means = density.means
    whiteners = jnp.broadcast_to(density.whiteners, means.shape)
    unit = 1 / whiteners.max(0)
    gains = whiteners * unit[None]
    # Narrow components lose the most accuracy, so the origin is nearest to their means.
    precisions = jnp.square(gains)
    origin = (means * (precisions / precisions.sum(0, keepdims=True))).sum(0)
    offsets = (means - origin[None]) * whiteners
    expansion = _Expansion(origin, unit, gains, offsets, density.log_peaks)

    def sum_blocks() -> Statistics:
        size = get_rows_per_block(2 * max(means.shape))
        return sum_rows(_sum_expanded_block, expansion, rows, size=size)

    squared_offsets = jnp.square(offsets)
    is_accurate = (squared_offsets.mean(1) < _MAX_MEAN_SQUARED_OFFSET).all()
    is_accurate &= (squared_offsets < _MAX_SQUARED_OFFSET).all()
    is_accurate &= (gains > _MIN_EXPANDED_GAIN).all()
    # All members of a vmap take the same branch, so that only one branch runs.
    needs_fallback = reduce_batch_max((~is_accurate).astype(jnp.int32)) > 0
    return lax.cond(needs_fallback, fallback_fn, sum_blocks)


def _sum_expanded_block(expansion: _Expansion, block: Block) -> Statistics:
    origin, unit, gains, offsets, log_peaks = expansion
    x = standardize_block((origin, unit), block)
    features = jnp.hstack([x, x * x])
    coefficients = jnp.hstack([offsets * gains, -gains * gains / 2])
    constants = log_peaks - jnp.square(offsets).sum(1) / 2

    def sum_expanded_moments(resp: Float[Array, "k b"]) -> Moments:
        mass, (linear, quadratic) = resp.sum(1), jnp.hsplit(resp @ features, 2)
        first = gains * linear - mass[:, None] * offsets
        second = gains * gains * quadratic - offsets * (gains * linear + first)
        return Moments(mass, first, second)

    log_joints = coefficients @ features.T + constants[:, None]
    return sum_statistics(log_joints, log_peaks, sum_expanded_moments, block)
