"""Branches and loops that run in Python on concrete arrays, and in XLA when traced."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.tracing import (
    capture_settings,
    flatten_with_key_data,
    is_traced,
    is_tracing,
    select,
    zeros_like_result,
)

_SLICE_SECONDS = 0.2  # Python handles Ctrl-C only between two compiled calls.
# In multiply-adds: about what a CPU does in one slice, and the overhead of one step.
_FIRST_SLICE_COST, _MIN_STEP_COST = 2**30, 2**18
_ACCELERATOR_SPEEDUP = 64  # a rough ratio to a CPU, which only sizes the first slice
_MAX_SLICE_GROWTH = 4  # so that one unusually fast slice can't make the next very long


@custom_vmap
def reduce_batch_max(count: Int[Array, ""]) -> Int[Array, ""]:
    """Return the largest `count` over every enclosing `vmap`, as one unbatched number."""
    return count


@reduce_batch_max.def_vmap
def _batch_max_rule(_size: int, _batched: Any, count: Array) -> tuple[Array, bool]:
    return reduce_batch_max(count.max()), False


@custom_vmap
def _get_batch_mask(needed: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return `needed` under `vmap`, and otherwise a constant that removes a `select`."""
    return jnp.ones_like(needed)


@_get_batch_mask.def_vmap
def _batch_mask_rule(_size: int, batched: Any, needed: Array) -> tuple[Array, bool]:
    return needed, batched[0]


def run_if_needed[T](
    needed: Bool[ArrayLike, ""], fallback_fn: Callable[[], T], otherwise: T
) -> T:
    """Return `fallback_fn()` if `needed`, and else `otherwise`.

    If `needed` is concrete, an unused fallback is neither traced nor compiled. Under
    `vmap`, where `lax.cond` runs both branches, it runs only if some member needs it.
    """
    if not is_traced(needed):
        return fallback_fn() if needed else otherwise
    return lax.cond(
        reduce_batch_max(jnp.asarray(needed, jnp.int32)) > 0,
        lambda: select(_get_batch_mask(needed), fallback_fn(), otherwise),
        lambda: otherwise,
    )


def run_branch[T](
    condition: Bool[Any, ""], if_true: Callable[[], T], if_false: Callable[[], T]
) -> T:
    """As `lax.cond`, but each branch is skipped as in `run_if_needed`."""
    if not is_traced(condition):
        return if_true() if condition else if_false()
    result = run_if_needed(condition, if_true, zeros_like_result(if_true))
    return run_if_needed(~condition, if_false, result)


def map_sequentially_on_cpu[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make `vmap` run the members one at a time, each with its own loop counts.

    That makes 64 small K-means fits 2.3 times faster. A mesh may shard the batch, so within
    one it stays batched. The result has no derivative, and `function` must close over no
    tracer.
    """
    is_sequential = is_cpu() and jax.sharding.get_abstract_mesh().empty
    use_settings = capture_settings()

    def call(*args: Any) -> T:
        args = lax.stop_gradient(args)
        if not is_sequential:
            return function(*args)
        leaves, restore_args = flatten_with_key_data(args)

        @sequential_vmap
        def call_flat(*leaves: Any) -> T:
            with use_settings():
                return function(*restore_args(leaves))

        return call_flat(*leaves)

    return call


@compiled
def run_steps[S](
    condition: Callable[[S], Array],
    body: Callable[[S], S],
    state: S,
    budget: Int[ArrayLike, ""] | None,
) -> tuple[S, Int[Array, ""] | None]:
    """Run a `while_loop` for at most `budget` steps, and return the budget that is left.

    Both functions are `jax.tree_util.Partial`s of module-level functions.
    """
    if budget is None:
        return lax.while_loop(condition, body, state), None
    return lax.while_loop(
        lambda carry: condition(carry[0]) & (carry[1] > 0),
        lambda carry: (body(carry[0]), carry[1] - 1),
        (state, jnp.asarray(budget)),
    )


def run_in_slices[S](
    advance: Callable[[S, Any], tuple[S, Any]],
    state: S,
    step_cost: float,
    on_slice: Callable[[S], None] | None = None,
) -> S:
    """Resume a compiled loop until it ends, so that Python regains control regularly.

    `advance(state, budget)` behaves as `run_steps`, and the result does not depend on the
    budgets. `step_cost` estimates the multiply-adds of a step, and sets the first budget.
    Under a transformation the loop runs in one piece.
    """
    if is_tracing():
        return advance(state, None)[0]
    speedup = 1 if is_cpu() else _ACCELERATOR_SPEEDUP
    budget = speedup * _FIRST_SLICE_COST / max(step_cost, speedup * _MIN_STEP_COST)
    while True:
        start_time = time.perf_counter()
        state, remaining = advance(state, np.int32(max(budget, 1)))
        has_ended = np.asarray(remaining) > 0
        if on_slice is not None:
            on_slice(state)
        if has_ended:
            return state
        growth = _SLICE_SECONDS / (time.perf_counter() - start_time)
        budget = max(budget, 1) * min(growth, _MAX_SLICE_GROWTH)
