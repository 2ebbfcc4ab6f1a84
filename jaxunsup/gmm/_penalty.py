"""The criterion that ranks a mixture's restarts, local-search moves and values of k.

The training likelihood can be raised without finding a cluster: by a covariance that has
few rows for its columns, by rows that share a value, and by a component that only collects
the other components' tails. So a solution is ranked by an estimate of the loss that its
clusters would have on new rows, which excludes those gains. This score is `loss + penalty`.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.linalg.dense import safe_divide
from jaxunsup._engine.linalg.layout import get_diagonal
from jaxunsup.gmm._em import DISTANCE_OFFSET, Statistics, get_min_row_count, get_ridge
from jaxunsup.gmm._floor import Context
from jaxunsup.gmm._params import (
    Params,
    compute_component_and_pooled_stds,
    count_scale_parameters,
    get_scales_diagonal,
    is_dense,
)

# Divides the cost of inferring each row's scale. The theoretical value is 1, but a Gaussian
# fit absorbs part of the tails. Above 3, nested Gaussians would count as heavy tails.
_TAIL_DISCOUNT = 3


def compute_penalty(
    params: Params, unfloored_params: Params, statistics: Statistics, context: Context
) -> Float[Array, ""]:
    """Return the score minus the loss, per row.

    The loss depends on the covariances through their mean log-determinant and the mean
    squared Mahalanobis distance, and the score replaces those two terms. The number of
    parameters is subtracted: it is the same for every solution, and a sweep's criterion
    already counts it. `unfloored_params` is the M-step from `params`, before the floor.
    All terms are computed as deviances (twice the loss), and halved at the end.
    """
    (k, d), scales = params.means.shape, params.scales
    mass, _, second_moments = statistics.moments
    total_mass, squared_mass = mass.sum(), statistics.squared_mass
    weights, counts, total_count = mass / total_mass, mass, total_mass
    if squared_mass is not None:  # Kish's (1965) effective sample size
        counts = mass * safe_divide(mass, squared_mass)
        total_count = total_mass * (total_mass / squared_mass.sum())
    is_active = np.ones(k, bool) if context.active_mask is None else context.active_mask
    active_count = is_active.sum(dtype=mass.dtype)

    # A component with too few rows for a covariance costs (d + 4) log n nats. That is more
    # than it gains by chance, and far less than it gains by isolating a fill value. One of
    # at least half the average size is exempt, or wide data would favor merged clusters.
    min_count = jnp.minimum(get_min_row_count(params), total_count / (2 * active_count))
    is_too_small = is_active & (counts < min_count)
    size_cost = 2 * (d + 4) * jnp.log(total_count) * is_too_small.sum(dtype=mass.dtype)
    is_tied = len(scales) < k
    size_cost -= 2 * (
        active_count * d + (1 if is_tied else active_count) * count_scale_parameters(params)
    )
    if is_tied:
        weights, counts = jnp.ones(1, mass.dtype), total_count[None]

    log_dets = 2 * (d // scales.shape[1]) * jnp.log(get_scales_diagonal(scales)).sum(1)
    # The mean squared distance is d, minus the number of directions that are on the floor.
    squares = get_diagonal(second_moments) if is_dense(scales) else second_moments
    rank = squares.sum() / total_mass
    expected_log_det = _score_covariances(
        unfloored_params, weights, counts, active_count, context, is_tied=is_tied
    )
    tail_gain = _estimate_tail_gain(
        statistics.tail_sums / total_mass, rank, total_count / active_count, d
    )
    deviance_change = expected_log_det + d - tail_gain - (weights * log_dets).sum() - rank
    return (deviance_change + size_cost / total_count) / 2


def _score_covariances(
    params: Params,
    weights: Float[Array, " #k"],
    counts: Float[Array, " #k"],
    active_count: Float[ArrayLike, ""],
    context: Context,
    *,
    is_tied: bool,
) -> Float[Array, ""]:
    """Return the mean log-determinant plus its optimism, under the best covariance type.

    The optimism is the expected excess of the deviance on new rows over that on the
    training rows. Dense covariances are also scored as diagonal and as tied. With few rows
    those types predict new rows better, and depend less on which rows a component holds.
    """
    d, scales = len(context.resolution), params.scales
    columns_per_scale = d // scales.shape[1]
    # Dequantize: spread each value over its interval, so that ties gain nothing. See
    # Theis, van den Oord and Bethge (2016), A note on the evaluation of generative models.
    log_rounding_variances = 2 * jnp.log(context.resolution)[None] - math.log(12)
    if columns_per_scale > 1:
        log_rounding_variances = log_rounding_variances.min(keepdims=True)

    def compute_log_det(stds: Array) -> Array:
        log_variances = jnp.logaddexp(2 * jnp.log(stds), log_rounding_variances)
        return columns_per_scale * log_variances.sum(1)

    def compute_score(stds: Array, count: Array, mean_count: Any, block_size: int) -> Array:
        """Add the AICc term of Bedrick and Tsai (1994), for independent column blocks.

        The covariance is estimated from `count` rows about `mean_count` fitted means.
        """
        dof = count - mean_count - (block_size + 1) / columns_per_scale
        optimism = jnp.where(dof >= 1, d * ((count + mean_count) / dof - 1), jnp.inf)
        return compute_log_det(stds) + optimism

    mean_count = active_count if is_tied else 1
    stds, pooled_std = compute_component_and_pooled_stds(params)
    scores = compute_score(stds, counts, mean_count, 1)
    # A component with too few rows to estimate a variance is scored at the pooled one.
    scores = jnp.where(scores < jnp.inf, scores, compute_log_det(pooled_std))
    if is_dense(scales):
        dense_scores = compute_score(get_scales_diagonal(scales), counts, mean_count, d)
        scores = jnp.minimum(scores, dense_scores)
    separate_score = (weights * scores).sum()
    if not is_dense(scales) or len(scales) == 1:
        return separate_score

    factors = safe_divide(
        scales * jnp.exp(params.log_weights / 2)[:, None, None], pooled_std[:, :, None]
    )
    ridge = get_ridge(d, scales.dtype) * np.eye(d, dtype=scales.dtype)
    pooled_correlation = jnp.einsum("kij,klj->il", factors, factors) + ridge
    tied_factor = lax.linalg.cholesky(pooled_correlation, symmetrize_input=False)
    tied_stds = get_diagonal(tied_factor) * pooled_std[0]
    tied_score = compute_score(tied_stds[None], counts.sum(), active_count, d)[0]
    return jnp.fmin(separate_score, tied_score)


def _estimate_tail_gain(
    tail_means: Float[Array, " 2"], rank: Float[Array, ""], count: Float[Array, ""], d: int
) -> Float[Array, ""]:
    """Return twice the log-likelihood that heavy-tailed components would gain, per row.

    Let y be a row's squared distance plus the offset; `tail_means` holds E log y and E y².
    If each row has its own scale, log E y - E log y is larger than for a Gaussian. Knowing
    the scales would gain d times that excess, and inferring them costs the `log1p` term.
    So the gain on Gaussian rows is close to 0.
    """
    mean = rank + DISTANCE_OFFSET * d
    excess = rank * (jnp.log(mean) - tail_means[0]) - d * _compute_gaussian_gap(d)
    # An outlier among `count` rows distorts their covariance by half its squared leverage.
    excess += (tail_means[1] - mean**2 - 2 * rank) / (2 * count)
    excess = jnp.maximum(excess, 0)
    return excess - jnp.log1p(_TAIL_DISCOUNT * excess) / _TAIL_DISCOUNT


@functools.cache
def _compute_gaussian_gap(d: int) -> float:
    """Return log E y - E log y for y = chi²(d) plus the offset, by Frullani's integral."""
    step, offset = 0.1, DISTANCE_OFFSET * d
    t = np.exp(np.arange(-30, 8, step))  # The integrand is negligible outside this range.
    laplace_transform = np.exp(-offset * t - d / 2 * np.log1p(2 * t))
    return float(step * (laplace_transform - np.exp(-(d + offset) * t)).sum())
