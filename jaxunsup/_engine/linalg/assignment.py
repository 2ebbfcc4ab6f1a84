"""Pairing the components of two fits, whose order is arbitrary."""

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int


def solve_assignment(costs: Float[Array, "k m"]) -> Int[Array, " k"]:
    """Return a distinct column for each row, at minimum total cost (Kuhn, 1955)."""
    costs = lax.stop_gradient(costs)
    # The algorithm does not terminate on NaN.
    costs = jnp.where(jnp.isfinite(costs), costs, 0)
    rows, columns = optax.assignment.hungarian_algorithm(costs)
    return columns[jnp.argsort(rows)].astype(jnp.int32)
