"""The public functions of a whitening model."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxunsup._engine.data.inputs import Data
from jaxunsup._engine.data.padding import compiled_with_padding
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.linalg.affine import decode, encode
from jaxunsup._engine.stats.axes import Standardization
from jaxunsup._engine.stats.spectrum import project_covariance
from jaxunsup.zca._params import Params, validate_inputs


def transform(params: Params, x: Data) -> Float[Array, "n d"]:
    """Whiten rows: `(x - mean) @ whitening`.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.

    Returns:
        The whitened rows, of shape `(n, d)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = zca.Params(np.zeros(2), np.diag([0.5, 2]), np.diag([2, 0.5]))
        >>> zca.transform(params, [[4.0, 1.5]]).tolist()
        [[2.0, 3.0]]
    """
    params, rows = validate_inputs(params, x)
    return encode(rows, params.whitening.T, params.mean)


def inverse_transform(params: Params, z: Data) -> Float[Array, "n d"]:
    """Map whitened rows back to the units of the data: `mean + z @ coloring`.

    Args:
        params: The model.
        z: The whitened rows, of shape `(n, d)`.

    Returns:
        The rows that `transform` maps to `z`, of shape `(n, d)`.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        >>> params = zca.Params(np.zeros(2), np.diag([0.5, 2]), np.diag([2, 0.5]))
        >>> zca.inverse_transform(params, [[2.0, 3.0]]).tolist()
        [[4.0, 1.5]]
    """
    params, white = validate_inputs(params, z, name="z")
    return decode(white, params.coloring, params.mean)


def loss(params: Params, x: Data, *, sample_weight: Data | None = None) -> Float[Array, ""]:
    """Compute the squared distance of the whitened rows' covariance from the identity.

    Args:
        params: The model.
        x: The data, of shape `(n, d)`.
        sample_weight: How many times each row counts, of shape `(n,)`.

    Returns:
        The scalar |S - I|² / d, where S is the covariance of `transform(params, x)` and the
        norm is the Frobenius norm.

    Raises:
        ValueError: If the shapes of the arguments do not match.

    Examples:
        The first column is whitened exactly, and the second is constant.

        >>> params = zca.Params(np.zeros(2), np.diag([0.5, 2]), np.diag([2, 0.5]))
        >>> round(float(zca.loss(params, [[-2.0, 0.0], [2.0, 0.0]])), 2)
        0.5
    """
    return compute_loss(*validate_inputs(params, x, sample_weight))


@compiled_with_padding
def compute_loss(params: Params, rows: Rows) -> Array:
    standardization = Standardization(params.mean, jnp.ones_like(params.mean))
    covariance = project_covariance(rows, standardization, params.whitening)
    return jnp.square(covariance - jnp.eye(rows.d, dtype=rows.dtype)).sum() / rows.d
