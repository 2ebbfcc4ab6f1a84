"""The first pass over a stream: its moments, a sample of it, and any invalid values."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import apply_precision, as_choice, as_flag
from jaxunsup._engine.data.batches import UNTRACEABLE_MESSAGE, Batches
from jaxunsup._engine.data.chunks import Chunk, Reader
from jaxunsup._engine.data.downcast import downcast_array
from jaxunsup._engine.data.inputs import as_rows
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, ColumnStatistics, Rows
from jaxunsup._engine.data.stream import Stream, prefetch_results, reduce_pairwise
from jaxunsup._engine.faults import MESSAGES, Cause
from jaxunsup._engine.linalg.layout import compute_squared_norms
from jaxunsup._engine.memory import check_memory
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.stats.moments import (
    compute_column_statistics,
    merge_column_statistics,
    standardize_block,
)
from jaxunsup._engine.stats.reservoir import Reservoir
from jaxunsup._engine.tracing import is_tracing

MAX_CORRELATION_COLUMNS = 4096
"""With more columns, PCA and FA make several passes rather than hold d x d matrices."""

# A sample for restarts has up to this many rows, and at least so many per component.
_RESTART_SAMPLE_ROWS, _MIN_ROWS_PER_COMPONENT = 2**15, 32
_SCALE_SAMPLE_ROWS = 2**10  # without restarts; a few times what `RobustScale` draws
# Wide data gets fewer rows, to bound memory, but never fewer than `RobustScale` draws.
_MAX_SAMPLE_ELEMENTS, _MIN_SAMPLE_ROWS = 2**22, 256
_MAX_IMPORTANCE = 2.0**40  # replaces inf and NaN, so that priorities stay finite
_CORRELATION_COPIES = 8  # d x d matrices that are alive while chunks are merged
_TOO_MANY_COLUMNS_HINT = (
    "Reduce the columns first with pca.fit_stream and a small k, which needs less memory."
)


class _Summary(NamedTuple):
    columns: ColumnStatistics
    mass: float  # The three weights are in the user's units.
    min_weight: float
    max_weight: float
    present_count: int


def compute_stream_statistics(
    key: PRNGKeyArray,
    batches: Batches,
    sample_weight: Batches | None,
    *,
    precision: Precision,
    progress: bool,
    rereads: bool = True,
    component_count: int = 0,
    correlate: Callable[[int], bool] = lambda _: False,
) -> Stream:
    """Read `batches` once, and return them as a `Stream` with statistics and a sample.

    `rereads` is true if the fit will certainly need another pass. The sample is large
    enough to initialize `component_count` clusters or sources. `correlate(d)` returns
    whether to compute the correlations of `d` columns.
    """
    if is_tracing():
        raise ValueError(UNTRACEABLE_MESSAGE)
    seed = jax.random.bits(key, (2,), jnp.uint32)
    reader = Reader(batches, sample_weight, as_flag("progress", progress), rereads)
    as_choice("precision", precision, get_args(Precision))
    rng = np.random.default_rng(np.asarray(seed))

    @functools.cache
    def get_reservoir(d: int) -> Reservoir:
        return Reservoir(get_reservoir_size(d, component_count), rng)

    def summarize_chunks() -> Iterator[tuple[Chunk, _Summary, Array]]:
        cumulative = None
        for chunk in reader.read_chunks():
            if chunk.weight.any():
                rows, summary = _summarize_chunk(
                    chunk, precision, correlate(chunk.x.shape[1])
                )
                uncorrelated = summary._replace(
                    columns=summary.columns._replace(correlation=None)
                )
                cumulative = (
                    uncorrelated
                    if cumulative is None
                    else _merge_summaries(cumulative, uncorrelated)
                )
                yield chunk, summary, _compute_importance(cumulative.columns, rows)
        if cumulative is None:
            raise ValueError(MESSAGES[Cause.NO_WEIGHT])

    def sample_chunks() -> Iterator[_Summary]:
        for chunk, summary, importance in prefetch_results(summarize_chunks()):
            _require_finite(chunk, summary.columns)
            get_reservoir(chunk.x.shape[1]).add_rows(
                chunk.exact, chunk.weight, np.asarray(importance)
            )
            yield summary

    columns, mass, min_weight, max_weight, present_count = reduce_pairwise(
        _merge_summaries, sample_chunks()
    )
    x, weight = get_reservoir(len(columns.mean)).sample()
    # Check rounding on the whole sample: one batch of sorted rows varies too little.
    x = downcast_array("batches", x, None, None)
    sample = apply_precision(as_rows(jnp.asarray(x), weight), precision)
    unit = _get_weight_unit(max_weight)
    return Stream(reader, sample, columns, present_count, mass, min_weight, unit)


def get_reservoir_size(d: int, component_count: int) -> int:
    """Return the sample's row count. With no components, it only serves `RobustScale`."""
    rows = _RESTART_SAMPLE_ROWS if component_count else _SCALE_SAMPLE_ROWS
    min_rows = max(_MIN_ROWS_PER_COMPONENT * component_count, _MIN_SAMPLE_ROWS)
    return max(min_rows, min(rows, _MAX_SAMPLE_ELEMENTS // d))


def _require_finite(chunk: Chunk, columns: ColumnStatistics) -> None:
    cause, row, column = np.asarray(columns.fault.code).tolist()
    if cause == Cause.NON_FINITE_ROW:
        message = MESSAGES[Cause.NON_FINITE_ROW].replace(" of x", " of the batches")
        raise ValueError(message.format(index=chunk.start_index + row, column=column))


def _summarize_chunk(
    chunk: Chunk, precision: Precision, correlate: bool
) -> tuple[Rows, _Summary]:
    weight = chunk.weight[chunk.weight > 0]
    on_device = jax.device_put(
        (chunk.x, chunk.scale_weights(_get_weight_unit(weight.max())))
    )
    rows = apply_precision(Rows(*on_device), precision)
    if correlate:
        subject = f"The correlations of {rows.d:,} columns"
        check_memory(
            _CORRELATION_COPIES * rows.d**2, rows.dtype, subject, _TOO_MANY_COLUMNS_HINT
        )
    columns = _compute_statistics(rows, correlate=correlate)
    return rows, _Summary(columns, weight.sum(), weight.min(), weight.max(), len(weight))


def _get_weight_unit(max_weight: float) -> float:
    return 2.0 ** math.floor(math.log2(max_weight))


def _merge_summaries(a: _Summary, b: _Summary) -> _Summary:
    mass, dtype = a.mass + b.mass, a.columns.mean.dtype.type
    columns, _ = _merge_statistics(
        a.columns, dtype(a.mass / mass), b.columns, dtype(b.mass / mass)
    )
    extremes = min(a.min_weight, b.min_weight), max(a.max_weight, b.max_weight)
    return _Summary(columns, mass, *extremes, a.present_count + b.present_count)


_merge_statistics = compiled(merge_column_statistics)


@compiled
def _compute_statistics(rows: Rows, *, correlate: bool) -> ColumnStatistics:
    return compute_column_statistics(rows, correlate)


@compiled
def _compute_importance(columns: ColumnStatistics, rows: Rows) -> Float[Array, " n"]:
    """Return an importance that grows with distance, to sample small, distant clusters."""

    def compute_block(standardization: Any, block: Block) -> Array:
        squares = compute_squared_norms(standardize_block(standardization, block))
        return 1 + jnp.fmin(squares / rows.d, _MAX_IMPORTANCE)

    return map_rows(
        compute_block, (columns.mean, columns.scale), rows, size=get_rows_per_block(rows.d)
    )
