"""Validated input data, and the conversion of results to scikit-learn's dtypes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped
from sklearn.utils import check_array

from jaxunsup._engine.data.arguments import as_count
from jaxunsup._engine.data.inputs import Data, as_per_row

# `sample` draws a rounded-up number of rows, because each number compiles a program.
MIN_SAMPLE_SIZE = 128
_MIN_SAMPLE_SIZE_STEP = 32


class Table(NamedTuple):
    """The rows and weights that were passed to an estimator."""

    x: Shaped[np.ndarray, "n d"]
    weight: Float[np.ndarray, " n"] | None

    @classmethod
    def from_array(
        cls, x: Shaped[np.ndarray, "n d"], sample_weight: Data | None = None
    ) -> "Table":
        return cls(x, _as_weights(sample_weight, len(x)))

    @property
    def n(self) -> int:
        return len(self.x)

    @property
    def d(self) -> int:
        return self.x.shape[1]

    @property
    def observation_count(self) -> float:
        """The larger of the total weight and the count of nonzero weights, as in BIC."""
        if self.weight is None:
            return float(self.n)
        return float(max(self.weight.sum(), np.count_nonzero(self.weight)))

    @property
    def dtype(self) -> np.dtype:
        """The dtype of results, which may differ from the dtype of the computation."""
        return np.dtype(np.float32 if self.x.dtype == np.float32 else np.float64)

    def drop_zero_weight_rows(self) -> "Table":
        if self.weight is None or self.weight.all():
            return self
        return Table(self.x[self.weight > 0], self.weight[self.weight > 0])

    def as_k(
        self, name: str, value: Any, default: int | None = None, *, limit_to_columns: bool
    ) -> int:
        """Validate a number of components: at most n, and at most d if so limited."""
        count = as_count(name, value, default)
        limit_name, limit = "n_samples", self.n
        if limit_to_columns and self.d < self.n:
            limit_name, limit = "n_features", self.d
        if count > limit:
            raise ValueError(
                f"{name}={count} is more than X allows, with {limit_name}={limit}: choose "
                f"{name} <= {limit}."
            )
        return count

    def as_result(self, values: ArrayLike) -> np.ndarray:
        return as_numpy(values, self.dtype)

    def apply_function(self, function: Callable[[Data], Array]) -> np.ndarray:
        return self.as_result(function(self.x))


def as_numpy(values: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """Return a writable NumPy copy of `values`. Floats are converted to `dtype`."""
    array = np.asarray(values)
    with np.errstate(over="ignore"):  # `precisions_` may overflow float32 when X does not.
        return array.astype(dtype if array.dtype.kind == "f" else array.dtype)


def round_up_sample_size(n: int) -> int:
    """Round `n` up to one of at most 8 sizes between consecutive powers of two."""
    step = max(_MIN_SAMPLE_SIZE_STEP, 2 ** n.bit_length() // 16)
    return max(MIN_SAMPLE_SIZE, n + -n % step)


def _as_weights(sample_weight: Data | None, n: int) -> Float[np.ndarray, " n"] | None:
    if sample_weight is None:
        return None
    weight: np.ndarray = check_array(
        as_per_row("sample_weight", sample_weight, (n,)),
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if not weight.any():
        raise ValueError("Every sample_weight is zero. Give some row a positive weight.")
    return weight
