"""The parameters of a mixture. The shape of `scales` determines the covariance type.

In shape annotations, `#k` is k, or 1 for a tied covariance; `#d` is d, or 1 for a
spherical one. Full and tied covariances are called dense.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.data.arguments import as_params
from jaxunsup._engine.data.inputs import Data, as_rows, require_columns
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.dense import create_diagonal_matrices, safe_norm
from jaxunsup._engine.linalg.layout import get_diagonal
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.tracing import get_namespace

Covariance = Literal["full", "tied", "diag", "spherical"]


class Params(NamedTuple):
    """A mixture of k Gaussians in d dimensions.

    Functions normalize `log_weights`, read only the lower triangle of a Cholesky factor,
    and accept scales of either sign. So an optimizer can update every field without
    constraints.

    Attributes:
        log_weights: The log of each component's weight, up to a constant. Shape `(k,)`.
        means: Each component's mean. Shape `(k, d)`.
        scales: The square roots of the covariances. They are lower Cholesky factors of
            shape `(k, d, d)` for `"full"` and `(1, d, d)` for `"tied"`, or standard
            deviations of shape `(k, d)` for `"diag"` and `(k, 1)` for `"spherical"`.

    Examples:
        >>> params = gmm.Params(np.zeros(2), np.zeros((2, 2)), np.array([[1.0], [3.0]]))
        >>> params.weights.tolist()
        [0.5, 0.5]
        >>> params.covariances[1].tolist()
        [[9.0, 0.0], [0.0, 9.0]]
    """

    log_weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    scales: Float[Array, "#k #d"] | Float[Array, "#k d d"]

    @property
    def weights(self) -> Float[Array, " k"]:
        """The components' weights, which sum to 1. Shape `(k,)`."""
        return jax.nn.softmax(self.log_weights)

    @property
    def covariances(self) -> Float[Array, "k d d"]:
        """The covariance matrices, of shape `(k, d, d)` for every covariance type."""
        d = self.means.shape[-1]
        check_memory(
            self.means.size * d,
            self.means.dtype,
            "The dense covariances",
            "For a diagonal or spherical mixture, scales**2 holds the variances.",
        )
        if self.scales.ndim > self.means.ndim:  # `is_dense`, allowing for batch axes
            factors = jnp.tril(self.scales)
        else:
            stds = jnp.broadcast_to(self.scales, self.means.shape)
            factors = create_diagonal_matrices(stds)
        covariances = jnp.matmul(factors, factors.mT, precision="highest")
        return jnp.broadcast_to(covariances, (*self.means.shape, d))


def validate_inputs(
    params: Params, x: Data, sample_weight: Data | None = None
) -> tuple[Params, Rows]:
    """Validate a public function's arguments, and convert `params` to the dtype of `x`."""

    def estimate_column_stds() -> Array:
        _, means, scales = validate_params(params, None)
        return means.std(0) + compute_column_stds(scales).min(0)

    rows = as_rows(x, sample_weight, expected=estimate_column_stds)
    params = validate_params(params, rows.dtype)
    require_columns(rows, params.means.shape[1])
    return params, rows


def validate_params(params: Params, dtype: np.dtype | None) -> Params:
    params = as_params(params, Params, dtype, log_weights="k", means="k d", scales="...")
    shapes = get_scales_shapes(*params.means.shape)
    if params.scales.shape not in shapes.values():
        expected = ", ".join(f"{shape} for {name}" for name, shape in shapes.items())
        raise ValueError(
            f"params.scales must have shape {expected}; not {params.scales.shape}."
        )
    return params


def canonicalize_params(params: Params) -> Params:
    """Return the same mixture with normalized weights and triangular, positive scales."""
    log_weights, means, scales = params
    if is_dense(scales):
        scales = (
            jnp.tril(scales) * jnp.where(get_scales_diagonal(scales) < 0, -1, 1)[:, None]
        )
    else:
        scales = jnp.abs(scales)
    return Params(jax.nn.log_softmax(log_weights), means, scales)


def mask_inactive(params: Params, active_mask: Bool[Array, " k"] | None) -> Params:
    """Give inactive (padding) components a weight of exactly 0.

    During a fit their weight is tiny but positive, so an outlier could be assigned to one.
    """
    if active_mask is None:
        return params
    xp = get_namespace(params.log_weights)
    return params._replace(log_weights=xp.where(active_mask, params.log_weights, -jnp.inf))


def get_scales_shapes(k: int, d: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of `scales` for each covariance type."""
    return {"full": (k, d, d), "tied": (1, d, d), "diag": (k, d), "spherical": (k, 1)}


def is_dense(scales: Array) -> bool:
    """Return whether `scales` holds Cholesky factors rather than standard deviations."""
    return scales.ndim == 3


def count_scale_parameters(params: Params) -> int:
    """Return the number of free parameters in one component's covariance."""
    d = params.scales.shape[1]
    return d * (d + 1) // 2 if is_dense(params.scales) else d


def as_factors(scales: Array) -> Float[Array, "#k #d m"]:
    """Return `scales` with three axes. Squares sum over the last to a column's variance."""
    return scales if is_dense(scales) else scales[:, :, None]


def get_scales_diagonal(scales: Array) -> Float[Array, "#k #d"]:
    """Return each column's standard deviation conditional on the columns before it."""
    return get_diagonal(scales) if is_dense(scales) else scales


def compute_column_stds(scales: Array) -> Float[Array, "#k #d"]:
    """Return each component's marginal standard deviation in each column."""
    return safe_norm(jnp.tril(scales), 2) if is_dense(scales) else jnp.abs(scales)


def compute_component_and_pooled_stds(
    params: Params,
) -> tuple[Float[Array, "#k #d"], Float[Array, "1 #d"]]:
    """Return the marginal standard deviations of canonical `params`, and the pooled ones.

    The pooled variance is the weighted mean of the components' variances.
    """
    stds = safe_norm(params.scales, 2) if is_dense(params.scales) else params.scales
    return stds, safe_norm(jnp.exp(params.log_weights / 2)[:, None] * stds, 0)[None]
