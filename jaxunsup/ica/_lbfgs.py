"""Preconditioned L-BFGS on the relative gradient (Picard), as an optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.solvers.lbfgs import SecantMemory
from jaxunsup._engine.solvers.loop import get_rounding_error
from jaxunsup._engine.tracing import select

_MIN_EIGENVALUE = 0.01  # of the Hessian, which is singular for a pair of Gaussian sources
_MIN_STEP_LENGTH = 1e-3  # After ten halvings, accept the step and clear the L-BFGS memory.
# Keeps products of curvatures finite. Only an outlier of tiny weight gives a larger one.
_MAX_CURVATURE = 1e18


class RelativeLBFGSState(NamedTuple):
    """The last accepted point, and the trial step from it."""

    unmixing: Float[Array, "k d"]
    value: Float[Array, ""]
    gradient: Float[Array, "k k"]  # the relative gradient
    step: Float[Array, "k k"]
    length: Float[Array, ""]  # of `step`, as a fraction of the full L-BFGS step
    secants: SecantMemory


def relative_lbfgs(memory_size: int = 10) -> optax.GradientTransformationExtraArgs:
    """Create ICA's default optimizer: preconditioned L-BFGS on the relative gradient.

    Each update replaces W by (I + D) W, so the rate of convergence does not depend on the
    conditioning of the mixing matrix. The line search is spread over updates, so that each
    costs one pass over the data: if the loss has increased, the update halves the previous
    step.

    Args:
        memory_size: The number of past steps that approximate the inverse Hessian.

    Returns:
        An optax transformation of the `(k, d)` unmixing matrix. Its `update` needs the
        extra arguments `value` and `curvature`, which `ica.step` and `ica.fit` supply.

    Examples:
        >>> x = np.random.default_rng(0).logistic(size=(1000, 2))
        >>> params = ica.Params(np.zeros(2), 2 * np.eye(2), np.ones(2), np.zeros(2))
        >>> optimizer = ica.relative_lbfgs()
        >>> state = optimizer.init(params.unmixing)
        >>> for _ in range(10):
        ...     params, state = ica.step(params, state, x, optimizer, density="logistic")
        >>> np.diag(np.asarray(params.unmixing)).round(1)  # The true matrix is I.
        array([1., 1.], dtype=float32)

    References:
        Ablin, Cardoso and Gramfort (2018), *Faster independent component analysis by
        preconditioning with Hessian approximations*.
    """

    def init(params: Any) -> Any:
        unmixing = jnp.asarray(params)
        zeros = jnp.zeros_like(unmixing[:, : len(unmixing)])
        one = jnp.ones((), unmixing.dtype)
        secants = SecantMemory.create(memory_size, zeros)
        return RelativeLBFGSState(unmixing, one * jnp.inf, zeros, zeros, one, secants)

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        value, curvature = extra_args["value"], extra_args["curvature"]
        return _compute_update(updates, state, params, value, curvature)

    return optax.GradientTransformationExtraArgs(init, update)


@compiled
def _compute_update(
    gradient: Float[Array, "k d"],
    last: RelativeLBFGSState,
    unmixing: Float[Array, "k d"],
    value: Float[Array, ""],
    curvature: Float[Array, "k k"],
) -> tuple[Float[Array, "k d"], RelativeLBFGSState]:
    """Accept the trial point `unmixing` and take a new step, or backtrack from it."""
    relative_gradient = gradient @ unmixing.T
    has_stalled = last.length < _MIN_STEP_LENGTH
    gradient_change = relative_gradient - last.gradient
    is_accepted = has_stalled | (value <= last.value + get_rounding_error(last.value))
    inner_product = jnp.where(is_accepted, jnp.vdot(last.step, gradient_change), 0)
    secants = last.secants.add_pair(last.step, gradient_change, inner_product)
    secants = secants.clear_if(has_stalled)
    step = secants.compute_step(
        relative_gradient, lambda vector: _apply_inverse_hessian(vector, curvature)
    )
    # The quadratic model is invalid for steps as large as W, so limit each entry to 1/2.
    step = step / jnp.maximum(1, 2 * jnp.abs(step).max())

    accepted = unmixing, value, relative_gradient, step, jnp.ones_like(value)
    backtracked = last.unmixing, last.value, last.gradient, last.step / 2, last.length / 2
    state = RelativeLBFGSState(*select(is_accepted, accepted, backtracked), secants)
    return (state.unmixing - unmixing) + state.step @ state.unmixing, state


def _apply_inverse_hessian(
    gradient: Float[Array, "k k"], curvature: Float[Array, "k k"]
) -> Float[Array, "k k"]:
    """Solve with the Hessian of independent sources: one 2 x 2 block for each pair."""
    c = regularize_curvature(curvature)
    off_diagonal = (c.T * gradient - gradient.T) / (c * c.T - 1)
    diagonal = gradient / (curvature + 1)
    return jnp.where(np.eye(len(gradient), dtype=bool), diagonal, off_diagonal)


def regularize_curvature(curvature: Float[Array, "k k"]) -> Float[Array, "k k"]:
    """Shift c so that each pair's Hessian, [[c_ij, 1], [1, c_ji]], is positive definite."""
    curvature = jnp.minimum(curvature, _MAX_CURVATURE)
    eigenvalue_gap = jnp.sqrt(jnp.square(curvature - curvature.T) + 4)
    smaller_eigenvalue = (curvature + curvature.T - eigenvalue_gap) / 2
    return curvature + jnp.maximum(_MIN_EIGENVALUE - smaller_eigenvalue, 0)
