"""Plots of clusters and mixture components, projected to one or two dimensions."""

import reprlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

from jaxunsup import FitWarning, gmm, kmeans, pca
from jaxunsup._engine.data.arguments import as_count, as_params
from jaxunsup._engine.data.inputs import Data
from jaxunsup.gmm._params import is_dense, validate_params
from jaxunsup.plot._common import (
    as_axes,
    as_names,
    as_numpy_matrix,
    create_palette,
    create_type_error,
)

# More than 10 colors are hard to distinguish, and more than 100 numbers hide the rows.
_ANNOTATED_CLUSTER_COUNTS = range(11, 101)

type Columns = Sequence[int | str] | int | str
"""One or two columns, by index or by name."""


class Projection(NamedTuple):
    """An affine map from d dimensions to the m = 1 or 2 dimensions of the plot."""

    origin: Float[np.ndarray, " d"]
    basis: Float[np.ndarray, "m d"]
    axis_labels: list[str]

    def project(self, points: Any) -> Float[np.ndarray, "n m"]:
        return (np.asarray(points, float) - self.origin) @ self.basis.T


def clusters(
    params: kmeans.Params | gmm.Params,
    x: Data,
    *,
    columns: Columns | None = None,
    names: Iterable[str] | None = None,
    max_rows: int = 5000,
    ax: Axes | None = None,
) -> Axes:
    """Plot the rows colored by cluster, the centers, and the `ellipses` of a mixture.

    The rows are assigned to clusters using all the columns, not only the plotted ones.

    Args:
        params: The params of K-means or of a Gaussian mixture.
        x: The data, shape `(n, d)`. Rows that contain NaN or inf are omitted. For cosine
            K-means, the rows are scaled to length 1.
        columns: Two columns for a scatter plot or one for a histogram, by index or by name.
            If d > 2, the default is the first two principal components of the standardized
            columns. K-means uses the unstandardized columns if they separate its clusters
            better.
        names: The name of each column of `x`, by default the column names of a DataFrame.
        max_rows: If `x` has more rows, a fixed random sample of this size is plotted.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `params` has another type or is not finite, `x` has no finite row, or
            `x`, `columns` or `names` does not match the columns of `params`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> params = kmeans.Params(np.array([[0.0, 0.0], [5.0, 5.0]]))
        >>> x = np.array([[0.0, 1.0], [1.0, 0.0], [5.0, 6.0]])
        >>> ax = plot.clusters(params, x, names=["width", "height"], ax=Figure().subplots())
        >>> ax.get_xlabel(), ax.get_ylabel()
        ('width', 'height')
    """
    centers = _get_centers(params)
    k, d = centers.shape
    rows = as_numpy_matrix("x", x)
    is_cosine = isinstance(params, kmeans.Params) and params.metric == "cosine"
    rows = _sample_rows(rows, as_count("max_rows", max_rows), is_cosine)
    labels = np.asarray(
        gmm.predict(params, rows)
        if isinstance(params, gmm.Params)
        else kmeans.predict(params, rows)
    )
    if is_cosine:
        rows, centers = _normalize_rows(rows), _normalize_rows(centers)
    axis_labels = _get_axis_labels(_get_column_names(x) if names is None else names, d)
    if columns is not None or d <= 2:
        projection = _select_columns(columns, axis_labels)
    else:
        projection = _find_principal_plane(rows, standardize=True)
        if isinstance(params, kmeans.Params):  # K-means depends on the columns' units.
            projections = projection, _find_principal_plane(rows, standardize=False)
            projection = max(
                projections, key=lambda p: _measure_separation(p.project(rows), labels)
            )
    ax, points, centers = as_axes(ax), projection.project(rows), projection.project(centers)

    if len(projection.basis) == 1:
        _draw_histogram(ax, points[:, 0], labels, k)
        centers = np.column_stack([centers, np.zeros(k)])
    else:
        marker_size = np.clip(6000 / len(rows), 4, 20)
        colors = create_palette(k)[labels]
        ax.scatter(points[:, 0], points[:, 1], s=marker_size, c=colors, linewidths=0)
    if isinstance(params, gmm.Params):
        _draw_components(ax, params, projection, deviations=2.0)
    style: dict[str, Any] = {"marker": "X", "edgecolors": "w", "clip_on": False}
    ax.scatter(centers[:, 0], centers[:, 1], s=70, c="k", zorder=3, **style)
    if k in _ANNOTATED_CLUSTER_COUNTS:
        for index, center in enumerate(centers):
            ax.annotate(str(index), center, (4, 4), textcoords="offset points", size=8)
    return _set_axis_labels(ax, projection)


def ellipses(
    params: gmm.Params,
    *,
    columns: Columns | None = None,
    names: Iterable[str] | None = None,
    deviations: float = 2.0,
    ax: Axes | None = None,
) -> Axes:
    """Plot each mixture component's marginal distribution in two columns as an ellipse.

    Args:
        params: The params of a Gaussian mixture, with any covariance type.
        columns: The columns, by index or by name, by default the first two. With one
            column, the weighted density of each component is drawn as a curve.
        names: The name of each column of the data, for `columns` and the axis labels.
        deviations: The Mahalanobis radius of the ellipses. A radius of 2 encloses 86% of a
            component's probability.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `params` is not a finite `gmm.Params`, `deviations` is not positive
            and finite, or `columns` or `names` does not match the columns of `params`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> params = gmm.Params(np.zeros(1), np.zeros((1, 2)), np.array([[3.0, 1.0]]))
        >>> [ellipse] = plot.ellipses(params, ax=Figure().subplots()).patches
        >>> float(ellipse.width), float(ellipse.height)
        (12.0, 4.0)
    """
    if not isinstance(params, gmm.Params):
        raise create_type_error("params", params, "a gmm.Params")
    if not 0 < deviations < np.inf:
        raise ValueError(f"deviations must be above 0 and finite, not {deviations}.")
    d = _get_centers(params).shape[1]
    projection = _select_columns(columns, _get_axis_labels(names, d))
    ax = as_axes(ax)
    _draw_components(ax, params, projection, deviations)
    return _set_axis_labels(ax, projection)


def _get_centers(params: Any) -> Float[np.ndarray, "k d"]:
    if isinstance(params, gmm.Params):
        centers = validate_params(params, None).means
    elif isinstance(params, kmeans.Params):
        centers = as_params(params, kmeans.Params, None, centroids="k d").centroids
    else:
        raise create_type_error("params", params, "a kmeans.Params or a gmm.Params")
    if not np.isfinite(np.asarray(centers)).all():
        raise ValueError("params contains NaN or inf; jaxunsup.check(fit) names the cause.")
    return np.asarray(centers, float)


def _sample_rows(
    x: Float[np.ndarray, "n d"], max_rows: int, is_cosine: bool
) -> Float[np.ndarray, "m d"]:
    indices = np.flatnonzero(np.isfinite(x).all(1) & (x.any(1) if is_cosine else True))
    if not len(indices):
        suffix = ", or is all zeros" if is_cosine else ""
        raise ValueError(f"Every row of x contains NaN or inf{suffix}.")
    if len(indices) > max_rows:
        indices = np.sort(np.random.default_rng(0).choice(indices, max_rows, replace=False))
    return x[indices]


def _normalize_rows(x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    x = x.astype(float)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def _get_column_names(x: Data) -> list[str] | None:
    names = list(getattr(x, "columns", ()))
    return names if any(isinstance(name, str) for name in names) else None


def _get_axis_labels(names: Iterable[str] | None, d: int) -> list[str]:
    return as_names(names, d, "columns") or [f"column {j}" for j in range(d)]


def _select_columns(columns: Columns | None, axis_labels: list[str]) -> Projection:
    def get_index(column: Any) -> Any:
        if isinstance(column, str) and column not in axis_labels:
            raise ValueError(
                f"columns has {column!r}, which is not among {reprlib.repr(axis_labels)}. "
                "Names come from the argument names, or from the DataFrame x."
            )
        return axis_labels.index(column) if isinstance(column, str) else column

    d = len(axis_labels)
    requested: Any = range(min(d, 2)) if columns is None else columns
    indices = np.array(
        list(map(get_index, requested if np.ndim(requested) else [requested]))
    )
    if (
        indices.shape not in ((1,), (2,))
        or indices.dtype.kind not in "iu"
        or not ((-d <= indices) & (indices < d)).all()
        or len(set(indices % d)) < len(indices)
    ):
        raise ValueError(
            f"columns must be one or two different names, or indices from 0 to {d - 1}, "
            f"not {columns!r}."
        )
    basis = (indices[:, None] % d == np.arange(d)).astype(float)
    return Projection(np.zeros(d), basis, [axis_labels[j] for j in indices])


def _find_principal_plane(rows: Float[np.ndarray, "n d"], standardize: bool) -> Projection:
    if len(rows) < 2:
        raise ValueError("One row has no principal components: pass columns=(i, j).")
    # Rank-deficient data can still be plotted.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        axes = pca.fit(rows, 2, standardize=standardize).params
    prefix = "standardized " if standardize else ""
    axis_labels = [
        f"{prefix}principal component {j} ({ratio:.1%})"
        for j, ratio in enumerate(np.asarray(axes.explained_variance_ratio), 1)
    ]
    basis = np.asarray(axes.components, float) / np.asarray(axes.scale)
    return Projection(np.asarray(axes.mean, float), basis, axis_labels)


def _measure_separation(
    points: Float[np.ndarray, "n 2"], labels: Int[np.ndarray, " n"]
) -> float:
    """Return the between-cluster fraction of the variance, summed over centered axes."""
    counts = np.maximum(np.bincount(labels), 1)
    return sum(
        (np.bincount(labels, axis) ** 2 / counts).sum() / (axis @ axis or 1)
        for axis in points.T
    )


def _draw_histogram(
    ax: Axes, values: Float[np.ndarray, " n"], labels: Int[np.ndarray, " n"], k: int
) -> None:
    ax.hist(
        [values[labels == j] for j in range(k)],
        bins=int(np.clip(2 * len(values) ** 0.5, 10, 80)),
        density=True,
        stacked=True,
        color=list(create_palette(k)),
        alpha=0.6,
    )


def _draw_components(
    ax: Axes, params: gmm.Params, projection: Projection, deviations: float
) -> None:
    params = validate_params(params, None)
    means, scales = projection.project(params.means), np.asarray(params.scales, float)
    # Project square roots of the covariances, which avoids forming d x d matrices.
    basis = projection.basis
    roots = basis @ np.tril(scales) if is_dense(params.scales) else basis * scales[:, None]
    roots = np.broadcast_to(roots, (len(means), *basis.shape))
    for mean, root, weight, color in zip(
        means, roots, np.asarray(params.weights), create_palette(len(means)), strict=True
    ):
        directions, std, _ = np.linalg.svd(root, full_matrices=False)
        if len(mean) == 1:
            z = np.linspace(-4, 4, 201)
            density = weight * np.exp(-(z**2) / 2) / (std * np.sqrt(2 * np.pi))
            ax.plot(mean + std * z, density, color=0.7 * color)
        else:
            angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
            width, height = 2 * deviations * std
            style = {"facecolor": (*color, 0.1), "edgecolor": 0.7 * color, "lw": 1.5}
            ax.add_patch(Ellipse(mean, width, height, angle=angle, **style))
    ax.autoscale_view()


def _set_axis_labels(ax: Axes, projection: Projection) -> Axes:
    ax.set(xlabel=projection.axis_labels[0], ylabel=[*projection.axis_labels, "density"][1])
    return ax
