"""The parameters of PCA, and their validation."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.data.arguments import as_params
from jaxunsup._engine.data.inputs import Data, as_rows, require_columns
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.dense import safe_divide, safe_sqrt

# The rounding error of `total_variance - variances.sum()`, in eps times the total.
_VARIANCE_ROUNDING = 64


class Params(NamedTuple):
    """The principal components of `(x - mean) / scale`.

    Attributes:
        mean: The mean of each column, of shape `(d,)`.
        scale: The standard deviation of each column with `standardize=True`, and otherwise
            1, of shape `(d,)`.
        components: Orthonormal rows in order of decreasing variance, of shape `(k, d)`.
            Rows beyond the rank of the data are zero.
        variances: The variance along each component, of shape `(k,)`. It divides by n, not
            n - 1.
        total_variance: The scalar variance along all axes, including the discarded ones.
        residual_variance: The scalar variance along the discarded axes. It is stored since
            `total_variance - variances.sum()` cancels when it is small. Drop components
            with `truncate`, which updates it.
    """

    mean: Float[Array, " d"]
    scale: Float[Array, " d"]
    components: Float[Array, "k d"]
    variances: Float[Array, " k"]
    total_variance: Float[Array, ""]
    residual_variance: Float[ArrayLike, ""] = 0.0

    @property
    def explained_variance_ratio(self) -> Float[Array, " k"]:
        """The fraction of the total variance along each component, of shape `(k,)`."""
        return safe_divide(self.variances, self.total_variance[..., None])

    @property
    def loadings(self) -> Float[Array, "d k"]:
        """The components times their standard deviations, of shape `(d, k)`.

        This is the matrix that `fa.rotate` takes.
        """
        return self.components.mT * safe_sqrt(self.variances)[..., None, :]


def get_residual_variance(params: Params) -> Float[Array, ""]:
    """Return `residual_variance`, or recompute it if it contradicts the other fields."""
    difference = params.total_variance - params.variances.sum()
    tolerance = _VARIANCE_ROUNDING * jnp.finfo(difference.dtype).eps * params.total_variance
    is_consistent = jnp.abs(difference - params.residual_variance) <= tolerance
    return jnp.maximum(jnp.where(is_consistent, params.residual_variance, difference), 0)


def validate_params(params: Params, dtype: np.dtype | None) -> Params:
    return as_params(
        params,
        Params,
        dtype,
        mean="d",
        scale="d",
        components="k d",
        variances="k",
        total_variance="",
        residual_variance="",
    )


def validate_inputs(
    params: Params, x: Data, sample_weight: Data | None = None
) -> tuple[Params, Rows]:
    """Return `params` and the rows of `x`, with matching dtypes and column counts."""

    def estimate_deviations() -> Array:
        _, scale, _, _, total_variance, _ = validate_params(params, None)
        return scale * jnp.sqrt(total_variance / len(scale))

    rows = as_rows(x, sample_weight, expected=estimate_deviations)
    params = validate_params(params, rows.dtype)
    require_columns(rows, len(params.mean))
    return params, rows
