"""Padding small concrete inputs to a few shapes, so that their programs are shared.

Passes skip the blocks that hold only padding, and nothing that a key draws depends on it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.tracing import (
    get_namespace,
    is_tracing,
    pytree_dataclass,
    static_field,
)

# Up to this many rows, no model draws its initial params from a sample of them.
_MAX_PADDED_ROWS = 8192
# Narrow data shares one capacity up to this many rows; otherwise it is a power of two.
_SHARED_CAPACITY, _MIN_CAPACITY, _MAX_NARROW_COLUMNS = 2048, 128, 64
_MAX_PADDED_SIZE = 2**19  # elements; copying more would add noticeably to a warm call
_COMPONENT_CAPACITIES = (3, 5, 8, 12, 16)  # Padding adds at most 50%, for k >= 2.


@pytree_dataclass
class Components:
    """The number of components k, in arrays with a capacity of `size`."""

    size: int = static_field()
    padded_count: Int[ArrayLike, ""] | None = None  # k, or None if that is `size`

    @property
    def count(self) -> Any:
        return self.size if self.padded_count is None else self.padded_count

    @property
    def mask(self) -> Bool[Array, " size"] | None:
        """Which components are active: always the first ones. `None` means all."""
        if self.padded_count is None:
            return None
        return get_namespace().arange(self.size) < self.padded_count


def get_component_capacity(k: int) -> int:
    """Return the padded size for `k` components."""
    return k if k == 1 else next((size for size in _COMPONENT_CAPACITIES if size >= k), k)


def can_reshape_draws(key: PRNGKeyArray) -> bool:
    """Return whether `key` belongs to a generator for which `reshape_draws` is exact."""
    is_threefry = str(jax.random.key_impl(key)) == "threefry2x32"
    return is_threefry and jax.config.jax_threefry_partitionable


def reshape_draws(draws: Float[Array, "m p"], width: Any) -> Float[Array, "m p"]:
    """Return in the first `width` columns what a draw of shape `(m, width)` would hold.

    JAX's default generator computes each value from its flat index alone.
    """
    if isinstance(width, int):
        return draws
    row_index, column_index = np.indices(draws.shape, np.int32)
    return draws.ravel()[row_index * width + column_index]


def can_pad(rows: Rows) -> bool:
    """Return whether `rows` are small, concrete, unpadded and not committed to a device."""
    return (
        not is_tracing()
        and rows.n <= _MAX_PADDED_ROWS
        and _get_row_capacity(rows) * rows.d <= _MAX_PADDED_SIZE
        and rows.row_count is None
        and jax.sharding.get_abstract_mesh().empty
        and not any(isinstance(a, Array) and a.committed for a in (rows.x, rows.weight))
    )


def _get_row_capacity(rows: Rows) -> int:
    min_capacity = _SHARED_CAPACITY if rows.d <= _MAX_NARROW_COLUMNS else _MIN_CAPACITY
    return max(min_capacity, 1 << (rows.n - 1).bit_length())


def pad_rows(rows: Rows) -> Rows:
    """Pad `rows` to a shared capacity if `can_pad` allows it."""
    if not can_pad(rows):
        return rows
    capacity = _get_row_capacity(rows)
    # Copies of a row are as safe to compute with as the data; zeros might overflow.
    x: Any = np.asarray(rows.x)
    x = np.concatenate([x, x[:1].repeat(capacity - rows.n, axis=0)])
    weight: Any = rows.weight
    if weight is not None:
        weight = np.concatenate([weight, np.zeros(capacity - rows.n, weight.dtype)])
    return dataclasses.replace(rows, x=x, weight=weight, row_count=np.int32(rows.n))


def compiled_with_padding[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """As `compiled`, with any `Rows` argument padded. The result must not be per row."""
    return _with_padding(compiled(function), lambda result, _: result)


def compiled_per_row[**P](function: Callable[P, Array]) -> Callable[P, Array]:
    """As `compiled_with_padding`, for a function that returns one entry per row."""

    def unpad(result: Array, n: int) -> Array:
        sharding = result.sharding if getattr(result, "committed", False) else None
        return jax.device_put(np.asarray(result)[:n], sharding)

    return _with_padding(compiled(function), unpad)


def _with_padding[T](
    function: Callable[..., T], unpad: Callable[[T, int], T]
) -> Callable[..., T]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> T:
        index, rows = next(pair for pair in enumerate(args) if isinstance(pair[1], Rows))
        padded = pad_rows(rows)
        result = function(*args[:index], padded, *args[index + 1 :], **kwargs)
        return result if padded is rows else unpad(result, rows.n)

    return call
