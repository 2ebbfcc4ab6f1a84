"""Derivatives of a fit from the equations that it solves, not from its iterations.

A fit is found on data that is held constant. A second function gives the solution's
derivatives, by solving for its displacement with `attach_root_derivative`. That function is
traced only under differentiation.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxunsup._engine.autodiff import gmres
from jaxunsup._engine.faults import Status
from jaxunsup._engine.result import Fit
from jaxunsup._engine.tracing import attach_derivative_of

_MAX_PRODUCTS = 1000  # a safeguard; a solve at an optimum meets its tolerance far sooner
_EXTRA_PRODUCTS = 8  # beyond `n_iter`, for a fit that reached `max_iter`
# GMRES tolerances, as powers of eps. A direction with a small eigenvalue λ magnifies the
# residual of a tangent by 1 / λ, but that of a cotangent by only 1 / sqrt(λ), because the
# data barely moves the solution in that direction.
_FORWARD_TOLERANCE_EXPONENT, _BACKWARD_TOLERANCE_EXPONENT = 0.55, 0.47


def attach_implicit_jvp[P](
    fit: Fit[P], differentiate: Callable[..., tuple[P, Float[Array, ""]]], *inputs: Any
) -> Fit[P]:
    """Give the params and the loss the derivatives of `differentiate(params, *inputs)`.

    Any rows among `inputs` must be at full precision, or the linear solve can't converge.
    """
    params, loss = attach_derivative_of(
        lambda result, *inputs: differentiate(result[0], *inputs),
        lambda result, *_: result,
        (fit.params, fit.loss),
        *inputs,
    )
    return dataclasses.replace(fit, params=params, loss=loss)


@jax.custom_jvp
def detect_differentiation(*inputs: Any) -> Bool[Array, ""]:
    """Return whether a derivative is being taken with respect to any of `inputs`."""
    return jnp.bool(False)


@functools.partial(detect_differentiation.defjvp, symbolic_zeros=True)
def _detect_differentiation_jvp(inputs: Any, tangents: Any) -> tuple[Array, Any]:
    return jnp.bool(True), np.zeros((), jax.dtypes.float0)


def get_solve_budget(fit: Fit[Any]) -> Int[Array, ""]:
    """Return the maximum number of matrix-vector products for a linear solve.

    Away from an optimum the system may be indefinite, and a full solve slow and unstable.
    """
    is_unfinished = (fit.n_iter >= len(fit.history)) & (fit.status != Status.CONVERGED)
    return jnp.where(is_unfinished, fit.n_iter + _EXTRA_PRODUCTS, _MAX_PRODUCTS)


def attach_root_derivative(
    residual: Callable[[Array], Array],
    solution: Array,
    budget: Int[Array, ""],
    surrogate: Callable[[Array], Array] | None = None,
) -> Array:
    """Return `solution`, with derivatives of every order that keep `residual` constant.

    The residual's Jacobian should suit `gmres.solve_gmres`. `surrogate` is a cheaper
    function with the same Jacobian, which the solver then applies instead.
    """
    flat_solution = solution.ravel()

    def flatten_function(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda vector: function(vector.reshape(solution.shape)).ravel()

    eps = float(jnp.finfo(flat_solution.dtype).eps)
    solve = functools.partial(gmres.solve_gmres, budget=budget)
    solve_forward = functools.partial(solve, tol=eps**_FORWARD_TOLERANCE_EXPONENT)
    solve_backward = functools.partial(solve, tol=eps**_BACKWARD_TOLERANCE_EXPONENT)

    def solve_tangent(jacobian: Callable[[Array], Array], b: Array) -> Array:
        if surrogate is None:
            return lax.custom_linear_solve(jacobian, b, solve_forward, solve_backward)
        # Higher derivatives still need the true Jacobian, which depends on the data.
        surrogate_jvp = jax.linearize(flatten_function(surrogate), flat_solution)[1]
        transposed = jax.linear_transpose(surrogate_jvp, flat_solution)
        return lax.custom_linear_solve(
            jacobian,
            b,
            lambda _, b: solve_forward(surrogate_jvp, b),
            lambda _, b: solve_backward(lambda vector: transposed(vector)[0], b),
        )

    return lax.custom_root(
        flatten_function(residual),
        flat_solution,
        lambda _, solution: solution,
        solve_tangent,
    ).reshape(solution.shape)


def attach_identity_root_derivative(
    residual: Callable[[Array], Array], solution: Array
) -> Array:
    """As `attach_root_derivative`, for a `residual` whose Jacobian is the identity."""

    def solve_tangent(jacobian: Callable[[Array], Array], b: Array) -> Array:
        return lax.custom_linear_solve(jacobian, b, lambda _, b: b, lambda _, b: b)

    return lax.custom_root(residual, solution, lambda _, solution: solution, solve_tangent)
