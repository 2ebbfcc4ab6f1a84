"""Rows that are read from the host a chunk at a time, with the interface of `Rows`.

Code that takes a `Dataset` runs a stream's passes from Python, outside `jit`. A compiled
loop that called back for its data would deadlock if the batches were computed by JAX.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.chunks import Reader
from jaxunsup._engine.data.rows import AffineTransform, ColumnStatistics, Rows

# A larger change between passes is not rounding error. It is in standard deviations for a
# column's moments, and a fraction for the total weight.
_MAX_PASS_CHANGE = 0.05
_MEAN_ROUNDING = 4  # in units in the last place of the mean; added to that limit


@dataclasses.dataclass(frozen=True)
class Stream:
    """Batches, and the statistics from the first pass over them."""

    reader: Reader
    sample: Rows  # weighted to represent all rows, and read with the same options
    statistics: ColumnStatistics  # of the rows as they are stored
    present_count: int
    mass: float  # The three weights are in the user's units.
    min_weight: float
    weight_unit: float

    is_streamed: ClassVar[bool] = True

    @property
    def max_components(self) -> int:
        return self.present_count

    @property
    def n(self) -> int:
        return self.reader.n

    @property
    def d(self) -> int:
        return self.sample.d

    @property
    def dtype(self) -> np.dtype:
        return self.sample.dtype

    @property
    def eps(self) -> float:
        return self.sample.eps

    def sum_weights(self) -> Any:
        return np.asarray(self.mass / self.weight_unit, self.dtype)

    def count_rows(self) -> Any:
        return np.asarray(float(self.present_count), self.dtype)

    def get_unit_weight(self) -> Any:
        return 1 / np.asarray(self.weight_unit, self.dtype)

    def get_observation_weight(self) -> Any:
        return np.asarray(min(self.min_weight, 1) / self.weight_unit, self.dtype)

    def with_transform(self, transform: AffineTransform) -> "Stream":
        return dataclasses.replace(self, sample=self.sample.with_transform(transform))

    def at_full_precision(self) -> "Stream":
        return dataclasses.replace(self, sample=self.sample.at_full_precision())

    def iterate_chunks(self) -> Iterator[tuple[int, Rows]]:
        """Yield the index of each chunk's first row, and the chunk, for one pass."""
        template = dataclasses.replace(self.sample, weight_unit=1 / self.get_unit_weight())
        # Batches that change between passes already differ in the second, so check only it.
        is_checked = self.reader.pass_count == 1
        sums = np.zeros((3, len(self.statistics.mean)))  # A transform may change `self.d`.
        for chunk in self.reader.read_chunks():
            weight = chunk.scale_weights(self.weight_unit)
            if weight.any():
                if is_checked:
                    sums += _sum_moments(chunk.x, weight, self.statistics)
                x, weight = jax.device_put((chunk.x, weight))
                yield chunk.start_index, dataclasses.replace(template, x=x, weight=weight)
        if is_checked:
            _require_same_moments(sums, self.mass / self.weight_unit, self.statistics)

    def fold[T](self, summarize: Callable[[Rows], T], merge: Callable[[T, T], T]) -> T:
        """Merge the summaries of all the chunks. Both functions should be compiled."""
        return reduce_pairwise(
            merge, prefetch_results(summarize(rows) for _, rows in self.iterate_chunks())
        )


type Dataset = Rows | Stream
"""Rows in memory, sharded or streamed. Both classes have the same reading interface."""


@np.errstate(all="ignore")
def _sum_moments(
    x: np.ndarray, weight: np.ndarray, columns: ColumnStatistics
) -> Float[np.ndarray, "3 d"]:
    """Return the weighted sums of powers 0, 1 and 2 of the standardized columns."""
    z = np.subtract(x, np.asarray(columns.mean), dtype=weight.dtype)
    z /= np.asarray(columns.scale)
    z[weight == 0] = 0
    first = weight @ z
    return np.stack(
        [np.full_like(first, weight.sum()), first, weight @ np.square(z, out=z)]
    )


@np.errstate(all="ignore")
def _require_same_moments(
    sums: Float[np.ndarray, "3 d"], mass: float, columns: ColumnStatistics
) -> None:
    """Raise `ValueError` if the `sums` of a pass contradict the first one's statistics."""
    mean, deviation, scale = map(
        np.asarray, (columns.mean, columns.deviation, columns.scale)
    )
    shift, square = sums[1:] / sums[0]
    change = np.maximum(abs(shift), abs(np.sqrt(square) - deviation / scale))
    limit = _MAX_PASS_CHANGE + _MEAN_ROUNDING * np.spacing(abs(mean)) / scale
    has_changed = np.isfinite(change) & (change > limit)
    if abs(sums[0, 0] - mass) > _MAX_PASS_CHANGE * mass:
        subject = "The sum of sample_weight"
    elif has_changed.any():
        subject = (
            f"The mean or standard deviation of column {has_changed.argmax()} of batches"
        )
    else:
        return
    raise ValueError(
        f"{subject} changed between pass 1 and pass 2. Every pass must give the same rows "
        "with the same weights: don't modify batches in place or draw new ones, and if "
        "you shuffle them, shuffle sample_weight in the same order."
    )


def compiled_unless_streamed[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """As `compiled`, but call `function` from Python if an argument holds a `Stream`."""
    on_device = compiled(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        is_streamed = any(isinstance(leaf, Stream) for leaf in jax.tree.leaves(args))
        return (function if is_streamed else on_device)(*args, **kwargs)

    return call


def sum_chunks[T](function: Callable[[Any, Rows], T], params: Any, rows: Dataset) -> T:
    """Return `function(params, rows)`, for a compiled function that sums over rows."""
    return rows.fold(functools.partial(function, params), _add_trees)


def average_chunks(
    function: Callable[[Any, Rows], Array], params: Any, rows: Dataset
) -> Array:
    """As `sum_chunks`, for a function that takes a mean over rows."""
    if not rows.is_streamed:
        return function(params, rows.sample)
    total = rows.sum_weights()
    return rows.fold(
        lambda chunk: function(params, chunk) * (chunk.sum_weights() / total), _add_trees
    )


def prefetch_results[T](results: Iterable[T]) -> Iterator[T]:
    """Yield each of `results` once it is ready and the next has been dispatched.

    JAX computes in the background, so the host reads one chunk while the device works
    on another. Without the wait, chunks would accumulate in memory.
    """
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield jax.block_until_ready(result)


def reduce_pairwise[T](merge: Callable[[T, T], T], parts: Iterable[T]) -> T:
    """Reduce as a balanced tree, so that rounding error grows only logarithmically."""
    stack: list[T] = []
    for count, part in enumerate(parts, 1):
        while count % 2 == 0:
            part, count = merge(stack.pop(), part), count // 2
        stack.append(part)
    return functools.reduce(merge, stack)


@compiled
def _add_trees[T](a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)
