"""Information criteria: twice the negative log-likelihood, plus a complexity penalty."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.rows import Rows


@compiled
def compute_criterion(
    mean_loss: Float[Array, "*batch"],
    parameter_count: ArrayLike,
    rows: Rows,
    *,
    criterion: str,
) -> Float[Array, "*batch"]:
    """Return `"bic"` (Schwarz, 1978) or `"aic"` (Akaike, 1974). Weights count as rows."""
    n = rows.count_observations()
    penalty = jnp.log(n) if criterion == "bic" else 2
    return 2 * n * mean_loss + penalty * jnp.asarray(parameter_count, rows.dtype)
