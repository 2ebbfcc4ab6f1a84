"""A matrix-free linear solver.

It is GMRES in the adaptive form of Jiránek and Rozložník (2010, "Adaptive version of
Simpler GMRES"), which needs no Hessenberg matrix and one product per step. Where plain
iteration needs 1 / λ products for a smallest eigenvalue λ, it needs about 1 / sqrt(λ).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxunsup._engine.linalg.dense import round_to_power_of_two
from jaxunsup._engine.linalg.layout import set_entry

# The stored directions. Large systems keep fewer, so that each buffer has at most
# `_MAX_BUFFER_SIZE` elements.
_MIN_MEMORY, _MAX_MEMORY, _MAX_BUFFER_SIZE = 4, 48, 2**19
_MIN_GAIN = 32  # in eps; a direction that the matrix shrinks more is in its null space
_STALL_RATIO = 0.99  # An iteration has stalled if this fraction of the residual remains.


class _State(NamedTuple):
    solution: Float[Array, " m"]
    residual: Float[Array, " m"]
    direction: Float[Array, " m"]  # the next search direction
    directions: Float[Array, "memory m"]
    images: Float[Array, "memory m"]  # the matrix times `directions`; orthonormal
    target_norm: Float[Array, ""]
    iteration: Int[Array, ""]
    is_done: Bool[Array, ""]


def solve_gmres(
    matvec: Callable[[Array], Array],
    b: Float[Array, " m"],
    tol: float,
    budget: Int[ArrayLike, ""],
) -> Float[Array, " m"]:
    """Return x such that `matvec(x) == b`, or a finite least-squares x if there is none.

    The matrix should be roughly symmetric, with no eigenvalue far above 1. Then overwriting
    the oldest directions barely slows convergence. `tol` is relative to the residual after
    the first iteration, and `budget` is the maximum number of products.
    """
    eps = float(jnp.finfo(b.dtype).eps)
    memory = min(len(b), _MAX_MEMORY, max(_MIN_MEMORY, _MAX_BUFFER_SIZE // len(b)))
    unit = round_to_power_of_two(jnp.abs(b).max())
    b = b / unit

    def norm(vector: Array) -> Array:
        return jnp.sqrt(jnp.vdot(vector, vector, precision="highest"))

    def iterate(state: _State) -> _State:
        solution, residual, direction, directions, images, target_norm, iteration, _ = state
        direction = direction / norm(direction)
        image = matvec(direction)
        for _ in range(2):  # A second Gram-Schmidt pass corrects for cancellation.
            direction_overlap, image_overlap = _project(directions, images, image)
            direction, image = direction - direction_overlap, image - image_overlap
        is_usable = norm(image) > _MIN_GAIN * eps * norm(direction)
        direction, image = (
            jnp.where(is_usable, a / norm(image), 0) for a in (direction, image)
        )
        directions = set_entry(directions, lax.rem(iteration, np.int32(memory)), direction)
        images = set_entry(images, lax.rem(iteration, np.int32(memory)), image)
        # Project on the older images too, where rounding leaves some of the residual.
        step, reduction = _project(directions, images, residual)
        new_residual = residual - reduction
        # Large entries that the first iteration solves must not mask the others' errors.
        target_norm = jnp.where(
            iteration == 0, tol * norm(new_residual) + eps * norm(b), target_norm
        )
        # If the iteration stalled, the residual would repeat the last direction.
        has_stalled = norm(new_residual) > _STALL_RATIO * norm(residual)
        return _State(
            solution + step,
            new_residual,
            jnp.where(has_stalled, image, new_residual),
            directions,
            images,
            target_norm,
            iteration + 1,
            ~(is_usable & (norm(new_residual) > target_norm)) | (iteration + 1 >= budget),
        )

    empty_buffer, zero = jnp.zeros((memory, len(b)), b.dtype), jnp.zeros((), b.dtype)
    initial = _State(
        0 * b, b, b, empty_buffer, empty_buffer, zero, jnp.int32(0), ~(norm(b) > 0)
    )
    final = lax.while_loop(lambda state: ~state.is_done, iterate, initial)
    # Adding the residual needs no product, and is exact where the matrix is the identity.
    return (final.solution + final.residual) * unit


def _project(directions: Array, images: Array, vector: Array) -> tuple[Array, Array]:
    """Return the preimage and the value of the projection of `vector` on `images`."""
    coefficients = jnp.matmul(images, vector, precision="highest")[:, None]
    return (coefficients * directions).sum(0), (coefficients * images).sum(0)
