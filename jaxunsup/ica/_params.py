"""The parameters of ICA, their validation, and the inverse of the unmixing matrix."""

from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_choice, as_params
from jaxunsup._engine.data.inputs import Data, as_rows, require_columns
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.dense import compute_right_inverse

Density = Literal["adaptive", "logistic"]


class Params(NamedTuple):
    """The parameters of ICA. The sources are `(x - mean) @ unmixing.T`.

    Attributes:
        mean: The mean of each column, shape `(d,)`.
        unmixing: The unmixing matrix W, shape `(k, d)`. Rows beyond the rank of the data
            are zero.
        scale: The standard deviation of each column, shape `(d,)`. If k < d, `mixing` and
            the likelihood measure distances in these units.
        light_tailed: The code of each source's density, as floats of shape `(k,)`. Code 0
            is the logistic density, which is heavy-tailed. The light-tailed densities are
            1 (flat), 2 (skewed right) and 3 (skewed left).
    """

    mean: Float[Array, " d"]
    unmixing: Float[Array, "k d"]
    scale: Float[Array, " d"]
    light_tailed: Float[Array, " k"]

    @property
    def mixing(self) -> Float[Array, "d k"]:
        """The right inverse of `unmixing`, shape `(d, k)`.

        Column j is the contribution of source j to the columns of the data.
        """
        return _compute_mixing(self.unmixing, self.scale)


def get_active_mask(unmixing: Float[Array, "k d"]) -> Bool[Array, " k"]:
    """Return which sources are active. Padding and sources beyond the rank are zero."""
    return (unmixing != 0).any(1)


def invert_unmixing(
    unmixing: Float[Array, "k d"], scale: Float[Array, " d"]
) -> tuple[Float[Array, "d k"], Float[Array, ""]]:
    """Return the inverse of W and log |det W|, extended to zero rows and to k < d."""
    inverse, log_volume = compute_right_inverse(unmixing * scale[None])
    log_det = log_volume - get_active_mask(unmixing).sum() * jnp.log(scale).mean()
    return inverse * scale[:, None], log_det


@compiled
def _compute_mixing(unmixing: Array, scale: Array) -> Array:
    invert_batch = jnp.vectorize(invert_unmixing, signature="(k,d),(d)->(d,k),()")
    return invert_batch(unmixing, scale)[0]


def is_adaptive(density: str) -> bool:
    return as_choice("density", density, get_args(Density)) == "adaptive"


def validate_params(params: Params, dtype: np.dtype | None) -> Params:
    params = as_params(
        params, Params, dtype, mean="d", unmixing="k d", scale="d", light_tailed="k"
    )
    k, d = params.unmixing.shape
    if k > d:
        raise ValueError(
            f"params.unmixing has {k} sources for {d} columns: keep at most {d}."
        )
    return params


def validate_inputs(
    params: Params, x: Data, sample_weight: Data | None = None, density: str = "adaptive"
) -> tuple[Params, Rows]:
    """Return `params` and the rows in one dtype. `"logistic"` resets the density codes."""
    rows = as_rows(x, sample_weight, expected=lambda: validate_params(params, None).scale)
    params = validate_params(params, rows.dtype)
    require_columns(rows, len(params.mean))
    if not is_adaptive(density):
        params = params._replace(light_tailed=jnp.zeros_like(params.light_tailed))
    return params, rows
