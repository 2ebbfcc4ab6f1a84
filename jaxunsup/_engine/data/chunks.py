"""Regrouping batches into chunks of one shape, so that a pass compiles once."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxunsup._engine.backend import is_cpu
from jaxunsup._engine.data.batches import REITERABLE_HINT, Batches, iterate_batches
from jaxunsup._engine.data.downcast import copy_rounded, get_device_dtype
from jaxunsup._engine.data.inputs import allocate_aligned

# The elements of a chunk: enough to amortize a call, yet small in memory.
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 2**21, 2**26
# Narrower data is sized as if it had this many columns, for its per-row temporaries.
_MIN_COLUMNS = 16
_MIN_CHUNK_ROWS = 16  # for data so wide that a chunk would otherwise be empty
_MAX_WIDE_CHUNK_ELEMENTS = 2**24  # A chunk grows up to this size to hold 2 d rows.


class Chunk(NamedTuple):
    """Rows on the host, padded with rows of weight 0."""

    x: np.ndarray
    weight: np.ndarray  # the user's, in float64
    start_index: int  # the index of its first row in the stream
    exact: np.ndarray  # `x` before it was rounded, in the first pass

    def scale_weights(self, unit: float) -> np.ndarray:
        """Return `weight / unit` in the working dtype, with subnormals flushed to 0."""
        dtype = np.float64 if self.x.dtype == np.float64 else np.float32
        weight = (self.weight / unit).astype(dtype)
        return weight * (weight >= np.finfo(dtype).tiny)


class Reader:
    """Reads the batches in passes, on the caller's thread. It holds no rows itself."""

    def __init__(
        self, batches: Batches, weights: Batches | None, progress: bool, rereads: bool
    ) -> None:
        self._batches, self._weights, self._progress = batches, weights, progress
        self.pass_count = 0  # of the passes that have begun
        self.n = 0  # the row count, once a pass has ended
        if rereads and any(isinstance(each, Iterator) for each in (batches, weights)):
            raise ValueError(
                "This fit reads its data many times, but a one-shot iterator, such as a "
                f"generator, is exhausted after one. Nothing was read. {REITERABLE_HINT}"
            )

    def read_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks of one pass."""
        self.pass_count += 1
        count = 0
        for chunk, count in self._fill_chunks():
            self._print_progress(count, end="")
            yield chunk
        self._print_progress(count, end="\n")
        if count == 0:
            prefix = "The fit needs another pass over this data, but " if self.n else ""
            raise ValueError(
                f"{prefix}batches gave no rows: it is empty, or a one-shot iterator that "
                f"is exhausted. {REITERABLE_HINT}"
            )
        if self.n not in (0, count):
            raise ValueError(
                f"batches gave {self.n:,} rows at first, and {count:,} in pass "
                f"{self.pass_count}. Every pass must give the same rows, in any order."
            )
        self.n = count

    def _fill_chunks(self) -> Iterator[tuple[Chunk, int]]:
        """Yield each chunk, and the number of rows read so far."""
        chunk, dtype, count, filled_count = None, None, 0, 0
        for x, weight in iterate_batches(self._batches, self._weights):
            dtype = x.dtype if dtype is None else dtype
            while len(x):
                if chunk is None:
                    chunk, filled_count = self._allocate_chunk(x.shape[1], dtype, count), 0
                copy_count = min(len(x), len(chunk.x) - filled_count)
                target = slice(filled_count, filled_count + copy_count)
                chunk.weight[target] = 1 if weight is None else weight[:copy_count]
                copy_rounded(chunk.x[target], x[:copy_count], chunk.weight[target], count)
                if self.pass_count == 1 and not np.can_cast(x.dtype, chunk.exact.dtype):
                    chunk = chunk._replace(exact=np.empty(chunk.x.shape))
                    chunk.exact[:filled_count] = chunk.x[:filled_count]
                if chunk.exact is not chunk.x:
                    chunk.exact[target] = x[:copy_count]
                x, weight = x[copy_count:], None if weight is None else weight[copy_count:]
                count, filled_count = count + copy_count, filled_count + copy_count
                if filled_count == len(chunk.x):
                    yield chunk, count
                    chunk = None
        if chunk is not None:
            # A short stream gets a short chunk, in one of a few sizes.
            is_first = chunk.start_index == 0
            size = 2 ** filled_count.bit_length() if is_first else len(chunk.x)
            chunk.x[filled_count:size] = 0
            yield chunk._replace(x=chunk.x[:size], weight=chunk.weight[:size]), count

    def _allocate_chunk(self, d: int, dtype: np.dtype, start_index: int) -> Chunk:
        """Return a new buffer, since a CPU device may still be reading the previous one."""
        x = allocate_aligned((get_chunk_size(d), d), get_device_dtype(dtype))
        return Chunk(x, np.zeros(len(x)), start_index, exact=x)

    def _print_progress(self, count: int, end: str) -> None:
        if self._progress:
            total_text = f" of {self.n:,}" if self.n else ""
            print(
                f"\rpass {self.pass_count}: {count:,}{total_text} rows",
                end=end,
                file=sys.stderr,
            )


def get_chunk_size(d: int) -> int:
    """Return the number of rows in a chunk with `d` columns."""
    element_count = _CPU_CHUNK_ELEMENTS if is_cpu() else _ACCELERATOR_CHUNK_ELEMENTS
    # With under d rows, merging d x d matrices would cost more than computing them.
    wide_rows = min(2 * d, _MAX_WIDE_CHUNK_ELEMENTS // d)
    return max(_MIN_CHUNK_ROWS, element_count // max(d, _MIN_COLUMNS), wide_rows)
