"""The variance floor, and the scales of the data from which it is computed.

The likelihood is unbounded: it grows without limit as a component shrinks onto one row.
So every M-step ends with `apply_floor`. docs/numerics.md lists the floor's values.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.autodiff.perturbation import matrix_abs
from jaxunsup._engine.compilation import compiled_if_large
from jaxunsup._engine.control_flow import run_if_needed
from jaxunsup._engine.data.rows import ColumnStatistics
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.linalg.dense import (
    create_diagonal_matrices,
    get_rounding_bound,
    qr,
    round_to_power_of_two,
    solve_lower,
)
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup._engine.tracing import get_namespace
from jaxunsup.gmm._params import (
    Params,
    compute_component_and_pooled_stds,
    get_scales_diagonal,
    is_dense,
)

# Outliers dominate a column whose standard deviation is this many times its robust one.
_OUTLIER_RATIO = 64
# The step of a flag that is set in 1 of 256 rows, in standard deviations of its column.
_RARE_FLAG_STEP = 16
# Components within this ratio of the pooled standard deviation share one floor.
_NARROW_RATIO = 64
# The narrowest cluster in the data is at least this many floors wide, so it is not blurred.
_MIN_FLOORS_PER_CLUSTER = 16
# A discrete column's floor is at most this many pooled standard deviations, so that
# components which each hold a single value stay exact.
_DISCRETE_RATIO = 4
# Below these multiples of the rounding error of a component's mean, and of eps times its
# marginal standard deviation, a scale is mostly rounding error.
_MEAN_ROUNDING_MARGIN, _SCALE_ROUNDING_MARGIN = 4, 256
# The least floor, in smallest normal numbers, so that its reciprocal does not overflow.
_UNDERFLOW_MARGIN = 2**10
# A scale that the floor raises by less than this factor does not count as on the floor.
_MIN_REPORTED_RATIO = 1.01


class Context(NamedTuple):
    """Properties of the whole data set, computed once before a fit.

    Attributes:
        column_std: Each column's standard deviation.
        robust_std: `column_std`, or less if outliers or wide gaps inflate that.
        min_pooled_std: The value that replaces a pooled standard deviation of 0.
        min_cluster_width: The width of the narrowest cluster of values in each column.
        resolution: The width of the interval that one value represents.
        discrete_floor: The floor of a discrete column, and 0 in a continuous one.
        observation_weight: The weight of a single observation.
        active_mask: Which components are not padding. `None` means all of them.
    """

    column_std: Float[Array, " d"]
    robust_std: Float[Array, " d"]
    min_pooled_std: Float[Array, " d"]
    min_cluster_width: Float[Array, " d"]
    resolution: Float[Array, " d"]
    discrete_floor: Float[Array, " d"]
    observation_weight: Float[Array, ""]
    active_mask: Bool[Array, " k"] | None = None

    @classmethod
    def from_statistics(
        cls, data: Dataset, columns: ColumnStatistics, robust_scale: RobustScale
    ) -> "Context":
        return _create_context(columns, robust_scale, data.get_observation_weight())

    @property
    def has_outliers(self) -> Bool[Array, " d"]:
        """Whether outliers dominate each column's standard deviation."""
        return self.column_std > _OUTLIER_RATIO * self.robust_std


def apply_floor(
    params: Params, context: Context, discrete_ratio: float = _DISCRETE_RATIO
) -> tuple[Params, Bool[Array, "#k #d"]]:
    """Raise every variance that is below the floor, and return which scales were raised.

    The result is the exact maximum of the M-step under this constraint. Unlike a ridge, it
    does not bias the variances that are above the floor.
    """
    floor = _compute_floor(params, context, discrete_ratio)
    if is_dense(params.scales):
        scales = _clip_eigenvalues(params.scales, floor)
    else:
        scales = jnp.maximum(params.scales, floor)
    after, before = get_scales_diagonal(scales), get_scales_diagonal(params.scales)
    return params._replace(scales=scales), after > _MIN_REPORTED_RATIO * before


def _compute_floor(
    params: Params, context: Context, discrete_ratio: float
) -> Float[Array, "#k #d"]:
    """Return each component's minimum standard deviation in each column.

    The main term is sqrt(eps) times the pooled within-component standard deviation. A
    fraction of the column's standard deviation would blur narrow clusters in a wide range,
    and a fraction of each component's own would change the labels. Only a component that
    is `_NARROW_RATIO` times narrower than the pooled value gets a lower floor.
    """
    _, means, scales = params
    dtype_info = jnp.finfo(means.dtype)
    eps = float(dtype_info.eps)
    # A single or tied covariance cannot shrink onto one value of a discrete column.
    has_separate_covariances = len(scales) > 1 and (
        context.active_mask is None or context.active_mask[1]
    )
    column_limits = (
        _MEAN_ROUNDING_MARGIN * get_rounding_bound(means),
        context.min_pooled_std[None],
        context.min_cluster_width[None] / _MIN_FLOORS_PER_CLUSTER,
        jnp.where(has_separate_covariances, context.discrete_floor[None], 0),
    )
    is_spherical = scales.shape[1] < means.shape[1]
    mean_rounding, min_pooled_std, max_floor, discrete_floor = (
        limit.min(1, keepdims=True) if is_spherical else limit for limit in column_limits
    )
    if len(scales) < len(means):  # tied
        mean_rounding = mean_rounding.min(0, keepdims=True)
    stds, pooled_std = compute_component_and_pooled_stds(params)
    reference_std = jnp.clip(_NARROW_RATIO * stds, eps**0.5 * pooled_std, pooled_std)
    floors = (
        jnp.minimum(eps**0.5 * jnp.maximum(reference_std, min_pooled_std), max_floor),
        jnp.minimum(discrete_floor, discrete_ratio * pooled_std),
        mean_rounding,
        _SCALE_ROUNDING_MARGIN * eps * stds,
    )
    return functools.reduce(jnp.maximum, floors, _UNDERFLOW_MARGIN * dtype_info.tiny)


def _clip_eigenvalues(
    factors: Float[Array, "k d d"], floor: Float[Array, "k d"]
) -> Float[Array, "k d d"]:
    """Return the Cholesky factors after raising each covariance's eigenvalues to the floor.

    With C the covariance in units of `floor`, every eigenvalue of C below 1 becomes 1.
    """
    d = floor.shape[1]
    relative_factors = factors / floor[:, :, None]
    identity = create_diagonal_matrices(jnp.ones_like(floor))

    def clip_factors() -> Array:
        # C's eigenvalues span too wide a range for eigh, so work with inv(C + I). For each
        # eigenvalue c, max(c, 1) = (c + 1) * (1/2 + |1 / (c + 1) - 1/2|).
        q, r = qr(jnp.concatenate([relative_factors.mT, identity], axis=1))  # r'r = C + I
        inverse = q[:, d:].mT @ q[:, d:]
        multiplier = identity / 2 + jax.vmap(matrix_abs)(inverse - identity / 2)
        clipped = r.mT @ jnp.linalg.cholesky(multiplier)
        return clipped * jnp.sign(get_scales_diagonal(clipped))[:, None] * floor[:, :, None]

    # If the trace of inv(C) is below 1, every eigenvalue of C is above 1.
    is_unchanged = jnp.square(solve_lower(relative_factors, identity)).sum((1, 2)) < 1
    # Under vmap, a finished restart holds NaN, which must not trigger the clipping.
    is_unchanged |= ~jnp.isfinite(factors).all((1, 2))
    return run_if_needed(
        ~is_unchanged.all(),
        lambda: jnp.where(is_unchanged[:, None, None], factors, clip_factors()),
        factors,
    )


@compiled_if_large
def _create_context(
    columns: ColumnStatistics, robust_scale: RobustScale, observation_weight: Array
) -> Context:
    xp, is_varying = get_namespace(observation_weight), columns.deviation > 0
    ratio = xp.where(is_varying, xp.minimum(robust_scale.deviation / columns.scale, 1), 1)
    # Round to a power of two, or any small change in the data would change the starts.
    robust_std = xp.where(
        ratio > 1 / _OUTLIER_RATIO,
        columns.scale * round_to_power_of_two(ratio),
        round_to_power_of_two(robust_scale.deviation),
    )
    dtype_info = np.finfo(robust_std.dtype)
    # A constant column keeps a wide floor, because new rows may differ there.
    min_pooled_std = xp.where(is_varying, dtype_info.eps * robust_std, robust_std)
    # If the sampled rows hold a single value, the column is at most a rare flag.
    resolution = xp.where(
        xp.isinf(robust_scale.resolution),
        _RARE_FLAG_STEP * columns.scale,
        robust_scale.resolution,
    )
    max_step = xp.minimum(_RARE_FLAG_STEP * columns.deviation, dtype_info.max)
    step = xp.minimum(robust_scale.step, max_step)
    return Context(
        column_std=columns.scale,
        robust_std=robust_std,
        min_pooled_std=min_pooled_std,
        min_cluster_width=robust_scale.min_width,
        resolution=xp.clip(resolution, dtype_info.tiny, dtype_info.max),
        # Rounding to `step` has a variance of step² / 12. Without this floor, EM shrinks a
        # component onto one value of a discrete column and reassigns its other rows.
        discrete_floor=step / 12**0.5,
        observation_weight=observation_weight,
    )
