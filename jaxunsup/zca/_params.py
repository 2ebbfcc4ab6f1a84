"""The parameters of ZCA, and their validation."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.data.arguments import as_params
from jaxunsup._engine.data.inputs import Data, as_rows, require_columns
from jaxunsup._engine.data.rows import Rows


class Params(NamedTuple):
    """A symmetric whitening transform and its inverse, for data with covariance C.

    Attributes:
        mean: The mean of each column, of shape `(d,)`.
        whitening: The inverse of `coloring`, or its pseudo-inverse if it is singular, of
            shape `(d, d)`.
        coloring: The symmetric square root of C + eps I, of shape `(d, d)`.
    """

    mean: Float[Array, " d"]
    whitening: Float[Array, "d d"]
    coloring: Float[Array, "d d"]


def validate_inputs(
    params: Params, x: Data, sample_weight: Data | None = None, name: str = "x"
) -> tuple[Params, Rows]:
    """Return `params` and the rows of `x`, with matching dtypes and column counts."""

    def validate_params(dtype: np.dtype | None) -> Params:
        return as_params(params, Params, dtype, mean="d", whitening="d d", coloring="d d")

    rows = as_rows(x, sample_weight, name, lambda: jnp.diag(validate_params(None).coloring))
    params = validate_params(rows.dtype)
    require_columns(rows, len(params.mean), name)
    return params, rows
