"""The parameters of factor analysis, and the validation of its arguments."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.data.arguments import as_number, as_params
from jaxunsup._engine.data.inputs import Data, as_rows, require_columns
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sharding import replicate
from jaxunsup._engine.linalg.dense import create_diagonal_matrices, safe_divide, safe_norm
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.tracing import get_namespace, is_traced

# In units of eps. A smaller share of a column's variance is mostly rounding error.
_MIN_NOISE_FLOOR = 8


class Params(NamedTuple):
    """The model `x = mean + loadings @ z + e`, with Gaussian factors `z` and noise `e`.

    The factors are standard normal, and the noise is independent between columns.

    Attributes:
        mean: The mean of each column, of shape `(d,)`.
        loadings: The coefficient of each factor in each column, of shape `(d, k)`, in the
            units of the data.
        noise: The variance of `e` in each column, of shape `(d,)`.
    """

    mean: Float[Array, " d"]
    loadings: Float[Array, "d k"]
    noise: Float[Array, " d"]

    @property
    def covariance(self) -> Float[Array, "d d"]:
        """The dense covariance `loadings @ loadings.T + diag(noise)`, of shape `(d, d)`."""
        check_memory(
            self.noise.size * self.noise.shape[-1],
            self.noise.dtype,
            "The dense covariance",
            "Work with loadings and noise; log_prob and sample need no dense matrix.",
        )
        common = jnp.matmul(self.loadings, self.loadings.mT, precision="highest")
        return common + create_diagonal_matrices(self.noise)

    @property
    def deviations(self) -> Float[Array, " d"]:
        """The standard deviation of each column under the model, of shape `(d,)`."""
        return jnp.hypot(safe_norm(self.loadings, -1), jnp.sqrt(self.noise))

    @property
    def standardized_loadings(self) -> Float[Array, "d k"]:
        """The correlation of each column with each factor, of shape `(d, k)`.

        These are the loadings that R's `factanal` prints and rotates.
        """
        return safe_divide(self.loadings, self.deviations[..., None])

    @property
    def communalities(self) -> Float[Array, " d"]:
        """The fraction of each column's variance due to the factors, of shape `(d,)`."""
        return jnp.square(self.standardized_loadings).sum(-1)


def count_degrees_of_freedom(d: int, k: int) -> int:
    """Return the number of distinct covariances minus the number of free parameters.

    Rotations of the factors are not free parameters. If the result is negative, the model
    is not identified (Ledermann's bound).
    """
    return ((d - k) ** 2 - d - k) // 2


def validate_params(params: Params, dtype: np.dtype | None) -> Params:
    return as_params(params, Params, dtype, mean="d", loadings="d k", noise="d")


def validate_inputs(
    params: Params, x: Data, sample_weight: Data | None = None
) -> tuple[Params, Rows]:
    """Return `params` and the rows of `x`, with matching dtypes and column counts."""
    rows = as_rows(
        x, sample_weight, expected=lambda: validate_params(params, None).deviations
    )
    params = validate_params(params, rows.dtype)
    require_columns(rows, len(params.mean))
    return params, rows


def as_covariance(cov: Data) -> Rows:
    """Return the square matrix `cov` as `Rows`, which the driver takes."""
    rows = as_rows(cov, name="cov")
    if rows.n != rows.d:
        raise ValueError(
            f"cov must be square, not {rows.x.shape}. For rows of data, use fa.fit and "
            "fa.chi_square."
        )
    return rows


def get_covariance_matrix(cov_rows: Rows) -> Float[Array, "d d"]:
    """Return the matrix that `as_covariance` wrapped, replicated on every device."""
    return replicate(cov_rows.x, cov_rows.layout).astype(cov_rows.dtype)


def as_noise_floor(noise_floor: ArrayLike | None, dtype: np.dtype) -> Float[Array, ""]:
    """Return `noise_floor`, raised to the minimum that `dtype` can resolve."""
    floor = as_number("noise_floor", noise_floor, 0, dtype)
    if not is_traced(floor) and np.asarray(floor) >= 1:
        raise ValueError(
            "noise_floor is a fraction of each column's variance, so it must be below 1, "
            f"not {noise_floor}."
        )
    return get_namespace(floor).maximum(
        floor, _MIN_NOISE_FLOOR * float(np.finfo(dtype).eps)
    )
