"""The local search: drop one component, split another in two, and run EM again.

EM cannot leave an optimum that has two components on one cluster and one component on two
clusters. This move can. It follows Ueda, Nakano, Ghahramani and Hinton (2000), "SMEM
algorithm for mixture models".
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy
from jaxtyping import Array, Float, Int

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.reduction import sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import safe_divide
from jaxunsup._engine.tracing import zeros_like_result
from jaxunsup.gmm._em import (
    Density,
    Moments,
    apply_matrices,
    compute_log_determinants,
    compute_log_joints,
    compute_posterior,
    has_too_few_rows,
    run_m_step,
    sum_moments,
    whiten_rows,
)
from jaxunsup.gmm._floor import Context
from jaxunsup.gmm._params import Params, is_dense, mask_inactive

# EM refines a split afterwards, so a few iterations of 2-means are enough.
_TWO_MEANS_ITERATIONS = 4
# Each of the at most 6 consecutive attempts starts 2-means from a different direction.
_DIRECTION_COUNT = 6
# The fraction of a Gaussian's variance that lies between the means of its two halves.
_BETWEEN_HALVES_FRACTION = 2 / math.pi
# The least responsibility that the other components count for, so that its log is finite.
_MIN_REMAINING_RESP = 1e-6


class _Hyperplanes(NamedTuple):
    """One hyperplane through each component, in that component's whitened coordinates."""

    normals: Float[Array, "k d"]
    offsets: Float[Array, " k"]


class _SplitStatistics(NamedTuple):
    """The sums over rows from which a move is chosen."""

    half_moments: Moments  # of 2k halves: all the first halves, then all the second halves
    drop_cost: Float[Array, " k"]  # the log-likelihood lost by dropping each component


@compiled
def split_and_drop(
    params: Params, attempt: Int[Array, ""], rows: Rows, context: Context
) -> Params:
    """Return the initial params of the next run.

    `attempt` counts the consecutive failed moves. Each pair of components is tried twice,
    and the most promising pairs come first.
    """
    k = len(params.means)
    half_moments, drop_cost = _split_components(params, attempt, rows, context)
    parents = Params(*(a if len(a) < k else jnp.concatenate([a, a]) for a in params))
    children = run_m_step(parents, half_moments)
    split_gain = _compute_split_gains(parents, children, half_moments)
    has_small_half = _pair_halves(has_too_few_rows(parents, half_moments, context)).any(0)
    split_gain = jnp.where(has_small_half, -jnp.inf, split_gain)
    if context.active_mask is not None:
        drop_cost = jnp.where(context.active_mask, drop_cost, jnp.inf)
    split_index, drop_index = _choose_pair(split_gain, drop_cost, attempt >> 1)

    def insert_children(field: Array, child_field: Array) -> Array:
        if len(field) < k:  # a tied covariance
            return field
        # `where` compiles to one kernel, and two indexed updates to two or three.
        index = np.arange(k).reshape(-1, *[1] * (field.ndim - 1))
        second_child = lax.dynamic_index_in_dim(child_field, k + split_index)
        return jnp.where(
            index == drop_index,
            second_child,
            jnp.where(index == split_index, child_field[:k], field),
        )

    return Params(*map(insert_children, params, children))


def _split_components(
    params: Params, attempt: Int[Array, ""], rows: Rows, context: Context
) -> _SplitStatistics:
    """Split every component in two by 2-means.

    Even attempts measure distances in standardized columns, which separates clusters that
    lie end to end. Odd attempts measure them in the component's whitened coordinates,
    which separates elongated clusters that lie side by side.
    """
    density = Density.from_canonical(mask_inactive(params, context.active_mask))
    column_units = context.robust_std.reshape(1, -1, *[1] * (params.scales.ndim - 2))
    scales = params.scales / column_units

    @jax.jit
    def sum_halves(planes: _Hyperplanes) -> _SplitStatistics:
        return sum_rows(_sum_block, (density, planes), rows, size=density.block_size)

    def update_planes(
        _: Array, carry: tuple[_Hyperplanes, _SplitStatistics]
    ) -> tuple[_Hyperplanes, _SplitStatistics]:
        statistics = sum_halves(carry[0])
        halves = statistics.half_moments
        mean_a, mean_b = _pair_halves(safe_divide(halves.first, halves.mass[:, None]))
        gap = apply_matrices(scales, (mean_a - mean_b)[:, :, None])
        transposed = scales.mT if is_dense(scales) else scales
        standardized_normals = apply_matrices(transposed, gap)[:, :, 0]
        normals = jnp.where(attempt & 1 == 1, mean_a - mean_b, standardized_normals)
        return _Hyperplanes(normals, (normals * (mean_a + mean_b)).sum(1) / 2), statistics

    # The directions are constants, so that the fit's key affects only the restarts.
    directions = np.random.default_rng(0).normal(size=(_DIRECTION_COUNT, rows.d))
    normal = jnp.asarray(directions, rows.dtype)[attempt % _DIRECTION_COUNT]
    planes = _Hyperplanes(
        jnp.broadcast_to(normal, params.means.shape), 0 * params.log_weights
    )
    initial_carry = planes, zeros_like_result(sum_halves, planes)
    return lax.fori_loop(0, _TWO_MEANS_ITERATIONS, update_planes, initial_carry)[1]


def _sum_block(arguments: tuple[Density, _Hyperplanes], block: Block) -> _SplitStatistics:
    density, (normals, offsets) = arguments
    whitened = whiten_rows(density, block.x)
    log_joints = compute_log_joints(density, whitened)
    _, resp = compute_posterior(block.mask_absent(log_joints, axis=1))
    is_above = (whitened * normals[:, :, None]).sum(1) > offsets[:, None]
    half_resp = jnp.where(
        jnp.stack([is_above, ~is_above]), (resp * block.weight[None])[None], 0
    )
    halves = jax.vmap(functools.partial(sum_moments, density, whitened))(half_resp)
    # Renormalizing the remaining weights recovers about `resp` per row.
    drop_cost = -jnp.log(jnp.maximum(1 - resp, _MIN_REMAINING_RESP)) - resp
    return _SplitStatistics(
        Moments(*map(jnp.concatenate, halves)), drop_cost @ block.weight
    )


def _compute_split_gains(
    parents: Params, children: Params, halves: Moments
) -> Float[Array, " k"]:
    """Return each split's gain in log-likelihood, minus the gain on a true Gaussian."""
    half_mass, d = _pair_halves(halves.mass), parents.means.shape[1]
    mass = half_mass.sum(0)
    if len(parents.scales) == 1:  # With a tied covariance, only the means change.
        half_gains = safe_divide(jnp.square(halves.first).sum(1), 2 * halves.mass)
        gaussian_gain = _BETWEEN_HALVES_FRACTION / 2
    else:
        half_gains = halves.mass * (
            compute_log_determinants(parents) - compute_log_determinants(children)
        )
        columns_per_scale = d // parents.scales.shape[1]
        variance_ratio = 1 - _BETWEEN_HALVES_FRACTION / columns_per_scale
        gaussian_gain = -columns_per_scale * math.log(variance_ratio) / 2
    label_log_likelihood = xlogy(half_mass, safe_divide(half_mass, mass[None])).sum(0)
    gains = _pair_halves(half_gains).sum(0) + label_log_likelihood
    return gains + mass * (math.log(2) - gaussian_gain)


def _choose_pair(
    split_gain: Float[Array, " k"], drop_cost: Float[Array, " k"], index: Int[Array, ""]
) -> tuple[Array, Array]:
    """Sort the pairs (split, drop) by the sum of their two ranks, and return pair `index`.

    An infinite `drop_cost` marks an inactive component.
    """

    def compute_ranks(values: Array) -> Array:
        return (values[:, None] > values[None]).sum(1, dtype=values.dtype)

    k, is_inactive = len(split_gain), jnp.isinf(drop_cost)
    is_invalid = jnp.eye(k, dtype=bool) | jnp.isinf(split_gain)[:, None] | is_inactive[None]
    ranks = compute_ranks(-split_gain)[:, None] + compute_ranks(drop_cost)[None]
    ranks = jnp.where(is_invalid, 2 * k, ranks)
    # Inactive components come last, so that padding does not change the order.
    ranks += 2 * k * (is_inactive[:, None] | is_inactive[None])
    return jnp.divmod(jnp.argsort(ranks.ravel()).at[index].get(mode="clip"), k)


def _pair_halves(values: Array) -> Array:
    """Reshape a leading axis of 2k halves to `(2, k)`."""
    return values.reshape(2, -1, *values.shape[1:])
