"""The memory of L-BFGS (Nocedal, 1980), shared by accelerated EM, ICA and rotations."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxunsup._engine.linalg.layout import set_entry


class SecantMemory(NamedTuple):
    """Past steps and the corresponding changes of the gradient, stored in a ring buffer."""

    steps: Float[Array, "m ..."]
    changes: Float[Array, "m ..."]
    weights: Float[Array, " m"]  # 1 / <step, change>; 0 for an unused entry
    next_index: Int[Array, ""]

    @classmethod
    def create(cls, size: int, like: Array) -> "SecantMemory":
        """Return an empty memory for `size` pairs of arrays shaped as `like`."""
        buffer = jnp.zeros((size, *like.shape), like.dtype)
        return cls(buffer, buffer, jnp.zeros(size, like.dtype), jnp.int32(0))

    def clear_if(self, condition: Array) -> "SecantMemory":
        return self._replace(weights=jnp.where(condition, 0, self.weights))

    def add_pair(self, step: Array, change: Array, curvature: Array) -> "SecantMemory":
        """Add a pair whose inner product is `curvature`, if that is positive."""
        index, is_added = self.next_index, curvature > 0

        def write_entry(buffer: Array, new: Array) -> Array:
            return set_entry(buffer, index, jnp.where(is_added, new, buffer[index]))

        weight = 1 / jnp.where(is_added, curvature, 1)
        steps, changes, weights = map(write_entry, self[:3], (step, change, weight))
        index = index + is_added
        return SecantMemory(
            steps, changes, weights, jnp.where(index < len(weights), index, 0)
        )

    def get_pair(self, age: Int[ArrayLike, ""]) -> tuple[Array, Array, Float[Array, ""]]:
        """Return the step, the change and the weight from `age` pairs ago."""
        index = self.next_index - 1 - age  # A negative index wraps around.
        return self.steps[index], self.changes[index], self.weights[index]

    def compute_step(
        self,
        gradient: Array,
        precondition: Callable[[Array], Array],
        inner: Callable[[Array, Array], Array] = jnp.vdot,
    ) -> Array:
        """Return minus the estimated inverse Hessian times `gradient`.

        This is the two-loop recursion. XLA runs each small loop as one kernel, which is
        faster than a triangular solve.
        """

        def subtract_change(vector: Array, age: Array) -> tuple[Array, Array]:
            step, change, weight = self.get_pair(age)
            coefficient = weight * inner(step, vector)
            return vector - coefficient * change, coefficient

        def add_step(vector: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
            (step, change, weight), coefficient = self.get_pair(entry[0]), entry[1]
            return vector + (coefficient - weight * inner(change, vector)) * step, None

        ages = jnp.arange(len(self.weights), dtype=jnp.int32)
        vector, coefficients = lax.scan(subtract_change, gradient, ages)
        entries = ages, coefficients
        direction, _ = lax.scan(add_step, precondition(vector), entries, reverse=True)
        return -direction
