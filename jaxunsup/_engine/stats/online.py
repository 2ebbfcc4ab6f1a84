"""Shared parts of the online updates: validating a batch, and decaying past weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import round_to_power_of_two
from jaxunsup._engine.tracing import select

_FILL_VALUE_MAGNITUDE = 2.0**63  # Its square is within a factor of 4 of float32's maximum.
_FILL_VALUE_RATIO = 2.0**24  # At this ratio, float32 rounds the model's own values away.
_MAX_PAST_MASS = 2.0**30  # in weight units, so that sums weighted by it stay in range


def as_state[T](state: Any, state_type: type[T]) -> T:
    model = state_type.__module__.split(".")[1]
    if not isinstance(state, state_type):
        raise ValueError(
            f"state must be a {model}.OnlineState, not {type(state).__name__}: pass the "
            f"result of {model}.online_init or {model}.online_step."
        )
    return state


def as_batch(rows: Rows, dtype: np.dtype) -> Rows:
    """Return `rows` in the state's `dtype`, so that the state can be a loop's carry."""
    return rows if rows.dtype == dtype else jax.tree.map(lambda a: a.astype(dtype), rows)


def compute_value_limit(magnitude: Float[Array, " d"]) -> Float[Array, " d"]:
    """Return each column's threshold for fill values, given the model's `magnitude`."""
    return _FILL_VALUE_MAGNITUDE + _FILL_VALUE_RATIO * magnitude


def skip_invalid_rows(
    rows: Rows, limit: Float[Array, " d"]
) -> tuple[Rows, Float[Array, ""]]:
    """Return `rows` with a weight of 0 for each invalid one, and the number of those.

    A row is invalid unless its weight is finite and not negative, and its values are
    smaller in magnitude than `limit`.
    """

    def check_block(limit: Array, block: Block) -> Array:
        return (jnp.abs(block.x) < limit[None]).all(1)

    weight, size = rows.get_weights(), get_rows_per_block(rows.d)
    is_valid = map_rows(check_block, *lax.stop_gradient((limit, rows)), size=size)
    is_skipped = (weight != 0) & ~(is_valid & (weight > 0) & (weight < jnp.inf))
    valid_rows = dataclasses.replace(rows, weight=jnp.where(is_skipped, 0, weight))
    return valid_rows, is_skipped.sum(dtype=rows.dtype)


def accept_step(old: Any, new: Any, rows: Rows, skipped_row_count: Array) -> Any:
    """Return the state `new`, or `old` if `rows` have no weight or `new` has overflowed.

    After an overflow, all of `rows` are added to the state's `skipped_row_count`.
    """
    # A logarithm may be -inf.
    has_overflowed = jnp.stack(
        [
            ((before < jnp.inf) & ~(after < jnp.inf)).any()
            for before, after in zip(*map(jax.tree.leaves, (old, new)), strict=True)
            if jnp.issubdtype(after.dtype, jnp.floating)
        ]
    ).any()
    skipped_row_count += jnp.where(has_overflowed, rows.count_rows(), 0)
    state = select(has_overflowed | (rows.sum_weights() == 0), old, new)
    return state._replace(skipped_row_count=old.skipped_row_count + skipped_row_count)


def rescale_with_past(
    rows: Rows, mass: Float[Array, "*k"], decay: ArrayLike
) -> tuple[Rows, Float[Array, "*k"]]:
    """Return `rows` and `mass * decay`, in a weight unit that keeps both in range."""
    is_valid = jnp.less_equal(decay, 1) & jnp.greater_equal(decay, 0)
    past_mass = mass * jnp.where(is_valid, decay, jnp.nan)
    if rows.weight is None or rows.weight_unit is None:
        return rows, past_mass
    min_unit = jnp.maximum(
        lax.stop_gradient(past_mass).max() * (1 / _MAX_PAST_MASS),
        jnp.finfo(past_mass.dtype).tiny,
    )
    unit = jnp.maximum(rows.weight_unit, round_to_power_of_two(min_unit))
    weight = rows.weight * (rows.weight_unit / unit)
    return dataclasses.replace(rows, weight=weight, weight_unit=unit), past_mass / unit
