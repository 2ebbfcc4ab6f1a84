"""Cluster labels from the user, where -1 excludes a row."""

import dataclasses
from decimal import Decimal
from numbers import Real

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxunsup._engine.data.arguments import as_count
from jaxunsup._engine.data.conversion import read_array
from jaxunsup._engine.data.inputs import Data, require_shape
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.data.sharding import split_rows
from jaxunsup._engine.tracing import is_traced

_MAX_UNENCODED_LABELS = 2**10  # Up to here, unused label values cost little.


def as_labels(
    labels: Data, n: int, k: int | None, name: str = "labels"
) -> tuple[Int[Array, " n"], int]:
    """Return `labels` as int32 indices, with -1 for a missing one, and the cluster count.

    Strings are numbered in sorted order. Large integers are too, unless `k` is given.
    """
    labels = labels if isinstance(labels, Array) else read_array(name, labels)
    require_shape(name, labels, (n,))
    if is_traced(labels):
        if k is None:
            raise ValueError(f"Under jit or vmap, pass k: how many clusters {name} has.")
        if labels.dtype.kind not in "biu":
            raise ValueError(f"{name} must be integers when traced, not {labels.dtype}.")
        return jnp.asarray(labels, jnp.int32), as_count("k", k)
    if labels.dtype.kind not in "biu":
        labels = _convert_to_whole_numbers(name, np.asarray(labels))
    with jax.ensure_compile_time_eval():  # for labels that a `jit` closes over
        lowest, highest = int(labels.min()), int(labels.max())
    # No process can encode labels that are sharded over several.
    can_encode = k is None and getattr(labels, "is_fully_addressable", True)
    if can_encode and (lowest < -1 or highest >= _MAX_UNENCODED_LABELS):
        labels = np.asarray(labels)
        labels = _encode_labels(labels, labels != -1)
        lowest, highest = -1, int(labels.max())
    k = as_count("k", k, max(1, highest + 1))
    if lowest < -1 or highest >= k:
        raise ValueError(
            f"{name} must be from 0 to {k - 1}, or -1 to exclude a row, not {lowest} to "
            f"{highest}. k must count every cluster; to remove gaps from the numbering, "
            f"use np.unique({name}, return_inverse=True)[1]."
        )
    return jnp.asarray(labels, jnp.int32), k


def _convert_to_whole_numbers(name: str, labels: np.ndarray) -> np.ndarray:
    """Return numbers unchanged, other values encoded, and -1 for `None` or NaN."""
    is_present = labels == labels
    if labels.dtype == object:
        is_present &= (labels != np.array(None)) & (labels != -1)
        types = set(map(type, labels[is_present]))
        is_numeric = all(issubclass(each, Real | Decimal | np.bool_) for each in types)
        labels = labels.astype(float if is_numeric else str)
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        return _encode_labels(labels, is_present)
    labels = np.where(is_present, labels, -1)
    is_invalid = np.isinf(labels) | (labels != np.trunc(labels))
    if is_invalid.any():
        raise ValueError(
            f"{name} must be integers or strings, such as the result of predict, but "
            f"holds {labels[is_invalid][0]}."
        )
    return labels


def _encode_labels(labels: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Number the distinct labels from 0, with -1 where `is_present` is false."""
    indices = np.full(len(labels), -1)
    indices[is_present] = np.unique(labels[is_present], return_inverse=True)[1]
    return indices


def mask_unlabeled(rows: Rows, labels: Int[Array, " n"], k: int) -> Rows:
    """Return `rows` with weight 0 where the label is -1, and NaN if it is out of range."""
    labels = split_rows(labels, rows.layout)
    is_out_of_range = ((labels < -1) | (labels >= k)) & (rows.get_weights() != 0)
    weight = jnp.where(
        is_out_of_range, jnp.nan, jnp.where(labels < 0, 0, rows.get_weights())
    )
    return dataclasses.replace(rows, weight=weight)
