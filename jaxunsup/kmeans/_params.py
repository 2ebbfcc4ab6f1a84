"""The parameters of K-means, the validation of arguments, and the cosine metric.

Cosine K-means (Dhillon and Modha, 2001) is Lloyd's algorithm on the unit sphere. Among
unit vectors the nearest one has the largest cosine, so only the update step differs: it
normalizes each mean.
"""

import dataclasses
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxunsup._engine.backend import Target, check_target, get_default_device
from jaxunsup._engine.compilation import compiled
from jaxunsup._engine.data.arguments import apply_precision, as_choice, as_flag, as_params
from jaxunsup._engine.data.inputs import Data, as_rows, require_columns
from jaxunsup._engine.data.padding import compiled_per_row
from jaxunsup._engine.data.reduction import get_rows_per_block, map_rows
from jaxunsup._engine.data.rows import Block, Rows
from jaxunsup._engine.linalg.dense import safe_divide, safe_norm
from jaxunsup._engine.precision import Precision
from jaxunsup._engine.result import raise_if_invalid
from jaxunsup._engine.stats.validity import find_host_fault
from jaxunsup.kmeans._units import get_inactive_sentinel

Metric = Literal["euclidean", "cosine"]


class Params(NamedTuple):
    """The parameters of Euclidean K-means.

    Attributes:
        centroids: The center of each cluster, of shape `(k, d)`.
    """

    centroids: Float[Array, "k d"]

    @property
    def metric(self) -> Metric:
        """The metric that functions of these params use by default: `"euclidean"`."""
        return "euclidean"


class CosineParams(Params):
    """The parameters of cosine K-means.

    The metric is part of the type, so `jit` and `vmap` preserve it.

    Attributes:
        centroids: The direction of each cluster, of shape `(k, d)`. A fit returns unit
            vectors; other lengths are normalized when they are used.
    """

    __slots__ = ()

    @property
    def metric(self) -> Metric:
        """The metric that functions of these params use by default: `"cosine"`."""
        return "cosine"


def create_params(centroids: Float[Array, "k d"], rows: Rows) -> Params:
    """Return `centroids` as params with the metric of `rows`."""
    return (CosineParams if rows.spherical else Params)(centroids)


# Validation


def prepare_inputs(
    params: Params, x: Data, sample_weight: Data | None = None, metric: Metric | None = None
) -> tuple[Params, Rows]:
    """Return validated params and rows in `metric`, which defaults to `params.metric`."""
    return apply_metric(*validate_inputs(params, x, sample_weight), metric)


def validate_inputs(
    params: Params, x: Data, sample_weight: Data | None = None
) -> tuple[Params, Rows]:
    """Return `params` and `x` in one working dtype, without normalizing them."""

    def validate_centroids(dtype: np.dtype | None) -> Array:
        return as_params(params, Params, dtype, centroids="k d").centroids

    def compute_deviations() -> Array:
        # Distances sum over the columns, so the widest one sets the scale of rounding.
        deviations = validate_centroids(None).std(0)
        return deviations.at[:].set(deviations.max())

    rows = as_rows(x, sample_weight, expected=compute_deviations)
    centroids = validate_centroids(rows.dtype)
    require_columns(rows, centroids.shape[1])
    return params._replace(centroids=centroids), rows


def with_options(rows: Rows, precision: Precision, fused: bool) -> Rows:
    """Return `rows` with the validated options of the assignment step."""
    if as_flag("fused", fused):
        require_hopper(rows.dtype)
        rows = dataclasses.replace(rows, fused=True)
    return apply_precision(rows, precision)


def require_hopper(dtype: np.dtype | None = None) -> None:
    """Raise unless the fused kernel supports the device and the working `dtype`."""
    if dtype == np.float64:
        raise ValueError(
            "fused=True computes in float32, but x is float64. Pass float32 data, or "
            "fused=False."
        )
    check_target(_check_hopper)


def _check_hopper(target: Target) -> None:
    if not is_hopper(target):
        name = target.platform if target.device is None else target.device.device_kind
        raise ValueError(
            f"fused=True needs a Hopper GPU, such as an H100, not {name}. Pass fused=False."
        )


def is_hopper(target: Target | None = None) -> bool:
    """Return whether `target`, by default the default device, may be a Hopper GPU."""
    if target is not None and target.device is None:
        return target.platform == "gpu"
    device = get_default_device() if target is None else target.device
    return getattr(device, "compute_capability", None) == "9.0"


# The cosine metric


def apply_metric(
    params: Params, rows: Rows, metric: Metric | None = None
) -> tuple[Params, Rows]:
    """Normalize the centroids and the rows if the metric is `"cosine"`."""
    rows = convert_to_metric(rows, params.metric if metric is None else metric)
    centroids = _normalize_points(params.centroids) if rows.spherical else params.centroids
    return create_params(centroids, rows), rows


def convert_to_metric(rows: Rows, metric: Metric) -> Rows:
    """Normalize the rows if `metric` is `"cosine"`."""
    if not _is_cosine(metric):
        return rows
    return dataclasses.replace(rows.with_values(_normalize_rows(rows)), spherical=True)


def require_finite(rows: Rows, metric: Metric) -> None:
    """Raise for NaN or inf in a host array, before it is normalized on a device."""
    if _is_cosine(metric):
        raise_if_invalid(find_host_fault(rows))


def project_means(
    means: Float[Array, "k d"], centroids: Float[Array, "k d"], rows: Rows
) -> Float[Array, "k d"]:
    """Return the optimal centroids for `means`: on the sphere, their directions.

    If a mean is 0, every direction is optimal, so the cluster keeps its centroid.
    """
    if not rows.spherical:
        return means
    is_kept = (means == 0).all(1) | (means[:, 0] == get_inactive_sentinel(means))
    return jnp.where(is_kept[:, None], centroids, _normalize_points(means))


def _is_cosine(metric: Metric) -> bool:
    return as_choice("metric", metric, get_args(Metric)) == "cosine"


@compiled_per_row
def _normalize_rows(rows: Rows) -> Array:
    def normalize_block(_: None, block: Block) -> Array:
        return _normalize_points(block.x)

    return map_rows(normalize_block, None, rows, size=get_rows_per_block(rows.d))


@compiled
def _normalize_points(points: Float[Array, "m d"]) -> Float[Array, "m d"]:
    """Scale each point to length 1. A point of zeros becomes NaN."""
    norms = safe_norm(points, 1)[:, None]
    return jnp.where(norms == 0, jnp.nan, safe_divide(points, norms))
