"""The fit driver's loop, restarts, blocked sum and implicit derivative, on any pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import as_count, as_key
from jaxunsup._engine.data.inputs import Data, as_rows_of_unknown_scale
from jaxunsup._engine.data.padding import Components
from jaxunsup._engine.data.reduction import get_rows_per_block, sum_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.data.sampling import sample_evenly
from jaxunsup._engine.data.stream import Dataset
from jaxunsup._engine.faults import create_empty_fault
from jaxunsup._engine.result import Fit, Restarts, Run, create_fit
from jaxunsup._engine.solvers.driver import attach_derivative
from jaxunsup._engine.solvers.em import Step
from jaxunsup._engine.solvers.loop import run_solver
from jaxunsup._engine.solvers.model import Problem
from jaxunsup._engine.solvers.search import merge_ties, select_best_run
from jaxunsup._engine.tracing import (
    all_finite,
    is_tracing,
    pytree_dataclass,
    static_field,
    stop_gradient,
    with_full_precision,
)
from jaxunsup.extend._pytrees import (
    PytreeEM,
    cast_floats,
    check_same_structure,
    differentiate_root,
    is_float,
    measure_step,
)

_MAX_JACOBIAN_PRODUCTS = 1000  # in one linear solve, as for the derivative of a fit


def sum_blocks[T](
    function: Callable[[Any, Array, Array], T],
    params: Any,
    x: Data,
    *,
    sample_weight: Data | None = None,
) -> T:
    """Sum a function of the rows over blocks and devices, in bounded memory.

    Args:
        function: `(params, x, sample_weight) -> pytree` of weighted sums over one block of
            rows. Multiply each row's terms by its weight, because padding rows have
            weight 0.
        params: Any pytree, which is passed to `function`.
        x: The data, `(n, d)`. Its rows may be sharded.
        sample_weight: Non-negative row weights, `(n,)`.

    Returns:
        The sums over all rows, with the structure and shapes that `function` returns.

    Raises:
        ValueError: If `x` or `sample_weight` has the wrong shape or type.

    Examples:
        >>> def sum_powers(power, x, sample_weight):
        ...     return sample_weight @ x**power
        >>> x = [[1.0], [2]]
        >>> jaxunsup.extend.sum_blocks(sum_powers, 2, x, sample_weight=[3, 4]).tolist()
        [19.0]
    """
    rows = as_rows_of_unknown_scale(x, sample_weight)
    return _sum_blocks(params, rows, function=function)


@compiled
def _sum_blocks(params: Any, rows: Rows, *, function: Any) -> Any:
    sums = sum_over_rows(function, params, rows)
    return jax.tree.map(
        lambda leaf: leaf * rows.get_validity_factor() / rows.get_unit_weight(), sums
    )


def sum_over_rows[T](
    function: Callable[[Any, Array, Array], T], params: Any, rows: Rows
) -> T:
    """Sum `function(params, x, weight)` over the blocks of `rows`, with rescaled weights.

    Rows of weight 0, padding included, are passed as zeros. If `function` is not finite at
    zero, as with a logarithm, they are passed as copies of a row of positive weight.
    """

    def compute_block(shared: tuple[Any, Array], block: Block) -> T:
        params, padding_row = shared
        x = jnp.where(block.weight[:, None] != 0, block.x, padding_row)
        return function(params, x, block.weight)

    data_row = lax.stop_gradient(sample_evenly(rows, 1))
    sums_at_zero = function(
        lax.stop_gradient(params), jnp.zeros_like(data_row), jnp.zeros_like(data_row[0, :1])
    )
    padding_row = jnp.where(all_finite(sums_at_zero), 0, data_row)
    size = get_block_size(params, rows)
    return sum_rows(compute_block, (params, padding_row), rows, size=size)


def get_block_size(params: Any, rows: Rows) -> int:
    """Return the rows per block, if a temporary holds every parameter once for each row."""
    return get_rows_per_block(max(rows.d, sum(map(np.size, jax.tree.leaves(params)))))


def iterate[P](
    step: Callable[[P], tuple[P, Float[Array, ""]]],
    params: P,
    *,
    max_iter: int = 1000,
    tol: ArrayLike | None = None,
) -> Fit[P]:
    """Apply `step` repeatedly until the params converge to a fixed point.

    Args:
        step: `params -> (next_params, loss)`, where `loss` is the scalar loss of `params`.
        params: The initial params, any pytree with at least one float array.
        max_iter: The maximum number of iterations.
        tol: The params have converged when none changes by more than this fraction of its
            array's range. The default is 2e-6 in float32 and 1e-7 in float64.

    Returns:
        A `Fit` whose `params` have the structure and shapes of the initial ones. They have
        the fixed point's implicit derivatives with respect to the values that `step` closes
        over. No warning is issued: pass the result to `jaxunsup.check` for that.

    Raises:
        ValueError: If `max_iter` or `tol` is invalid, or `step` changes the structure or
            shapes of `params`.

    Examples:
        >>> def newton_step(a):  # for the square root of 2
        ...     return (a + 2 / a) / 2, abs(a * a - 2)
        >>> round(float(jaxunsup.extend.iterate(newton_step, 1.0).params), 4)
        1.4142
    """
    max_iter = as_count("max_iter", max_iter)
    dtype = jnp.result_type(np.float32, *filter(is_float, jax.tree.leaves(params)))
    params = stop_gradient(cast_floats(params, dtype))
    dummy_rows = Rows(jnp.zeros((1, 1), dtype))  # The solver takes its dtype from the data.
    # The values that `step` closes over become leaves of `model`, so they may be traced.
    with with_full_precision():
        traced, shapes = jax.make_jaxpr(step, return_shape=True)(params)
    model = _TracedStep(traced.consts, traced.jaxpr, jax.tree.structure(shapes))
    problem = Problem(dummy_rows, Components(1), None, create_empty_fault())
    tolerance = stop_gradient(model.get_tolerance(tol, dummy_rows))
    solver = stop_gradient(model).create_solver(problem, tolerance, None)
    fit = create_fit(run_solver(solver, params, max_iter, np.inf), max_iter)
    if not is_tracing():
        return jax.device_put(fit)
    return attach_derivative(model, dummy_rows, fit, None, is_deferred=True)


@pytree_dataclass
class _TracedStep(PytreeEM):
    """The driver's `Model` for the `step` of `iterate`."""

    constants: list[Array]
    jaxpr: Any = static_field()
    result_structure: Any = static_field()

    def is_accelerated(self) -> bool:
        return False

    def apply_step(self, params: Any, data: Dataset, context: None) -> Step[Any]:
        leaves = jax.core.eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(params))
        next_params, loss = jax.tree.unflatten(self.result_structure, leaves)
        check_same_structure("step", next_params, params)
        return measure_step(
            params, jnp.asarray(loss, data.dtype), cast_floats(next_params, data.dtype)
        )


def run_restarts[P](
    run: Callable[[PRNGKeyArray], Fit[P]], key: PRNGKeyArray, n_init: int
) -> Fit[P]:
    """Call `run` with `n_init` keys in sequence, and return the fit with the lowest loss.

    Args:
        run: A traceable function `key -> Fit`, such as one that calls `iterate` from random
            initial params.
        key: A JAX random key, which is split into one key per restart.
        n_init: The number of restarts.

    Returns:
        The best `Fit`. The fields of its `restarts` have shape `(n_init,)`.

    Raises:
        ValueError: If `key` is not one random key, or `n_init` is not a positive integer.

    Examples:
        >>> def descend(a):  # This loss has minima near -1 and 1, and the first is lower.
        ...     return a - 0.05 * (4 * a**3 - 4 * a + 1), (a**2 - 1) ** 2 + a
        >>> def run(key):
        ...     return jaxunsup.extend.iterate(descend, jax.random.uniform(key, minval=-1))
        >>> fit = jaxunsup.extend.run_restarts(run, jax.random.key(0), 8)
        >>> round(float(fit.params), 2), fit.restarts.loss.shape
        (-1.11, (8,))
    """
    fits = lax.map(run, jax.random.split(as_key(key), as_count("n_init", n_init)))
    runs = Run(fits.params, fits.loss, fits.n_iter, fits.fault, fits.history)
    best = select_best_run(runs, loss_floor=1.0)
    restarts = Restarts(fits.loss, fits.n_iter, fits.status)
    restarts = merge_ties(restarts, best, loss_floor=1.0)
    return Fit(*best[:3], best.fault.status, best.history, restarts, best.fault)


def attach_implicit_root[P](residual: Callable[[P], P], solution: P) -> P:
    """Make a known root of `residual` differentiable, by the implicit function theorem.

    Args:
        residual: `params -> pytree` of the same structure, which is 0 at `solution`. It
            closes over the values to differentiate with respect to. For a fixed point of
            `step`, it is `params` minus `step(params)`.
        solution: The root, any pytree, computed in any way.

    Returns:
        `solution`, with implicit derivatives of every order.

    Examples:
        >>> def sqrt_at_four(b):
        ...     return jaxunsup.extend.attach_implicit_root(lambda a: a * a - b, 2.0)
        >>> round(float(jax.grad(sqrt_at_four)(4.0)), 4)
        0.25

    References:
        Blondel et al. (2022). Efficient and modular implicit differentiation.
    """
    with with_full_precision():
        solution = jax.tree.map(jnp.asarray, solution)
        return differentiate_root(residual, solution, _MAX_JACOBIAN_PRODUCTS)
