"""The engine's representation of data in memory."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxunsup._engine.data.sharding import Layout, split_rows
from jaxunsup._engine.faults import Fault
from jaxunsup._engine.precision import MATMUL_PRECISIONS, Precision
from jaxunsup._engine.tracing import get_namespace, pytree_dataclass, static_field


class ColumnStatistics(NamedTuple):
    """Statistics of the columns. Variances divide by the total weight."""

    mean: Float[Array, " d"]
    mean_error: Float[Array, " d"]  # the exact mean minus `mean`
    deviation: Float[Array, " d"]  # the standard deviation; exactly 0 for a constant column
    scale: Float[Array, " d"]  # the divisor for standardizing; never 0
    fault: Fault
    correlation: Float[Array, "d d"] | None  # all 0 for a constant column


class Block(NamedTuple):
    """A block of rows in the working dtype. A row of weight 0 holds zeros."""

    x: Float[Array, "b d"]
    weight: Float[Array, " b"]
    rows: "Rows"  # the same rows in their stored dtype, for a pass within the block
    present: Bool[Array, " b"] | None  # None if no row can be absent

    def mask_absent(self, values: Array, axis: int = 0) -> Array:
        """Zero `values` in absent rows, since a weight of 0 does not remove NaN or inf."""
        if self.present is None:
            return values
        other_axes = [index for index in range(values.ndim) if index != axis]
        return jnp.where(jnp.expand_dims(self.present, other_axes), values, 0)


class AffineTransform(NamedTuple):
    """The map `(x - origin) * gain - offset`, for rows as they are read."""

    gain: Float[Array, " #d"] | Float[Array, "d e"]  # A matrix mixes the columns.
    origin: Float[Array, " d"] | None = None
    offset: Float[Array, " e"] | None = None


def promote_rows(
    x: Shaped[Array, "b d"], transform: AffineTransform | None
) -> Float[Array, "b e"]:
    """Return the stored rows `x` in the working dtype, with `transform` applied."""
    x = x.astype(_get_working_dtype(x))
    if transform is None:
        return x
    gain, origin, offset = transform
    x = x if origin is None else x - origin[None]
    x = x @ gain if gain.ndim == 2 else x * gain[None]
    return x if offset is None else x - offset[None]


def _get_working_dtype(x: Array) -> np.dtype:
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


@pytree_dataclass
class Rows:
    """The data in its original dtype, with its weights and its sharding.

    The weights are rescaled to about 1, so that no sum leaves the dtype's range.
    """

    x: Shaped[Array, "n d"]
    weight: Float[Array, " n"] | None = None
    layout: Layout | None = static_field(default=None)
    transform: AffineTransform | None = None
    weight_unit: Float[Array, ""] | None = None  # the user's weights over `weight`
    # The matmul precision of a pass, and whether it may run a Pallas kernel.
    precision: Precision = static_field(default="highest")
    fused: bool = static_field(default=False)
    spherical: bool = static_field(default=False)  # whether every row has length 1
    row_count: Int[ArrayLike, ""] | None = None  # before `pad_rows`; None if not padded

    is_streamed: ClassVar[bool] = False
    statistics: ClassVar[None] = None  # Only a `Stream` has precomputed statistics.

    @property
    def max_components(self) -> int:
        return self.n

    def iterate_chunks(self) -> Iterator[tuple[int, "Rows"]]:
        """Yield the index of each chunk's first row, and the chunk. There is only one."""
        yield 0, self

    def fold[T](self, summarize: Callable[["Rows"], T], merge: Callable[[T, T], T]) -> T:
        """Merge the summaries of all the chunks."""
        return summarize(self)

    @property
    def n(self) -> int:
        return self.x.shape[0]

    @property
    def d(self) -> int:
        if self.transform is not None and self.transform.gain.ndim == 2:
            return self.transform.gain.shape[1]
        return self.x.shape[1]

    @property
    def sample(self) -> "Rows":
        """Rows in memory that represent the dataset, as `Stream.sample` does."""
        return self

    @property
    def dtype(self) -> np.dtype:
        """The working dtype."""
        return _get_working_dtype(self.x)

    @property
    def eps(self) -> float:
        """The relative rounding step of the working dtype."""
        return float(np.finfo(self.dtype).eps)

    @property
    def product_eps(self) -> float:
        """The relative rounding step of the factors in a pass's matmuls."""
        return max(self.eps, MATMUL_PRECISIONS[self.precision].rounding)

    @property
    def axes(self) -> tuple[str, ...]:
        """The mesh axes over which the rows are split."""
        return () if self.layout is None else self.layout.collective_axes

    def get_weights(self) -> Float[Array, " n"]:
        """Return every row's weight, sharded as the rows are."""
        if self.weight is not None:
            return split_rows(self.weight, self.layout)
        if self.row_count is not None:
            return (jnp.arange(self.n) < self.row_count).astype(self.dtype)
        # Without the barrier XLA spends seconds constant-folding uses of the weights.
        one = lax.optimization_barrier(jnp.ones((), self.dtype))
        return split_rows(jnp.broadcast_to(one, self.n), self.layout)

    def sum_weights(self) -> Float[Array, ""]:
        """Return the sum of the weights. A negative weight gives NaN, which propagates."""
        xp = get_namespace(self.weight)
        if self.weight is None:
            count = float(self.n) if self.row_count is None else self.row_count
            return xp.asarray(count, self.dtype)
        # `where` also gives a weight of 0 a gradient of 0.
        fill_value = xp.where(self.weight == 0, 0, np.nan).astype(self.dtype)
        return xp.where(self.weight > 0, self.weight, fill_value).sum()

    def count_rows(self) -> Float[Array, ""]:
        """Return the number of rows with a positive weight."""
        if self.weight is None:
            return self.sum_weights()
        return (self.weight > 0).sum(dtype=self.dtype)

    def get_unit_weight(self) -> Float[Array, ""]:
        """Return the rescaled weight of a row whose `sample_weight` is 1."""
        one = get_namespace().ones((), self.dtype)
        return one if self.weight_unit is None else one / self.weight_unit

    def get_observation_weight(self) -> Float[Array, ""]:
        """Return the rescaled weight of a single observation."""
        if self.weight is None:
            return self.get_unit_weight()
        # Weights above 1 count repeated rows; smaller ones may have been normalized.
        weights, one = self.get_weights(), self.get_unit_weight()
        xp = get_namespace(weights)
        return xp.minimum(xp.where(weights > 0, weights, one).min(), one)

    def count_observations(self) -> Float[Array, ""]:
        """Return the sum of the user's weights, or the number of present rows if larger."""
        return jnp.maximum(self.sum_weights() / self.get_unit_weight(), self.count_rows())

    def compute_mean(self, values: Float[Array, " n"]) -> Float[Array, ""]:
        """Return the weighted mean of `values`, which has one entry per row."""
        weights = self.get_weights()
        return jnp.where(weights != 0, weights * values, 0).sum() / self.sum_weights()

    def get_validity_factor(self) -> Float[Array, ""]:
        """Return 1, or NaN if the weights are invalid."""
        return jnp.where(self.sum_weights() > 0, 1, jnp.nan).astype(self.dtype)

    def with_transform(self, transform: AffineTransform) -> "Rows":
        """Return the stored rows with `transform` applied lazily, without a copy."""
        return dataclasses.replace(self, transform=transform)

    def at_full_precision(self) -> "Rows":
        return dataclasses.replace(self, precision="highest", fused=False)

    def with_values(self, x: Shaped[Array, "n e"]) -> "Rows":
        """Return rows with the values `x`, and the same weights and options."""
        return dataclasses.replace(self, x=x, transform=None)

    def as_one_block(self) -> "Rows":
        """Return the rows with any padding as weights of 0, so that no pass skips it."""
        if self.row_count is None:
            return self
        return dataclasses.replace(self, weight=self.get_weights(), row_count=None)
