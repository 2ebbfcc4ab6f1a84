"""Synthetic data, measurements and figure layouts that several experiments share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from experiments.config import ConfigError
from jaxunsup import Fit, Status, metrics

EXAMPLE_ROW_COUNT = 10  # `plot_example_rows` draws this many.
_MAX_SILHOUETTE_ROWS = 5000  # The silhouette's cost is quadratic in the row count.
_RANK_TOLERANCE = 1e-4  # Smaller relative singular values are float32 rounding error.
_MIN_IMAGE_SIDE = 8  # Shorter rows are unlikely to be images.


def sample_gaussian_clusters(
    rng: np.random.Generator, means: ArrayLike, stds: ArrayLike, sizes: Sequence[int]
) -> tuple[Float[np.ndarray, "n d"], Int[np.ndarray, " n"]]:
    """Return rows and their labels. `stds` broadcasts to the shape of `means`."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    cluster_means, cluster_stds = np.broadcast_arrays(means, stds)
    return rng.normal(cluster_means[labels], cluster_stds[labels]), labels


def make_rotation_matrix(degrees: float) -> Float[np.ndarray, "2 2"]:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cosine, -sine], [sine, cosine]])


def sample_mixing_matrix(rng: np.random.Generator, k: int) -> Float[np.ndarray, "k k"]:
    """Simulate a microphone at each of `k` sources. The gain decays with the distance."""
    distances = np.abs(np.subtract.outer(np.arange(k), np.arange(k)))
    return 0.75**distances * rng.uniform(0.93, 1.07, (k, k))


def get_status_name(fit: Fit[Any]) -> str:
    return Status(int(fit.status)).name


def estimate_silhouette(x: Float[np.ndarray, "n d"], labels: Int[Array, " n"]) -> float:
    """Return the silhouette of a sample of rows, or NaN if it has only one cluster."""
    indices = np.random.default_rng(0).permutation(len(x))[:_MAX_SILHOUETTE_ROWS]
    sample_labels = np.asarray(labels)[indices]
    if not np.ptp(sample_labels):
        return np.nan
    return float(metrics.silhouette(x[indices], sample_labels))


def compute_rank(x: Float[np.ndarray, "n d"]) -> int:
    """Return the numerical rank of `x` after standardizing its columns."""
    centered = x - x.mean(0, dtype=float)
    scale = np.where(np.ptp(x, axis=0) > 0, centered.std(0), np.inf)
    return int(np.linalg.matrix_rank(centered / scale, rtol=_RANK_TOLERANCE))


def count_sources(x: Float[np.ndarray, "n d"]) -> int:
    if (rank := compute_rank(x)) < 2:
        raise ConfigError("ICA needs two or more channels that differ, one for each source")
    return rank


def compute_max_factors(n: int, d: int) -> int:
    """Return the largest factor count that `n` rows of `d` columns determine.

    With more, FA has more parameters than the covariance, or fits the rows exactly.
    """
    return max(k for k in range(d + 1) if not k or ((d - k) ** 2 >= d + k and k < n - 1))


def align_sources(
    true_sources: Float[np.ndarray, "n k"], estimated: Float[np.ndarray, "n m"]
) -> tuple[Float[np.ndarray, "n k"], Float[np.ndarray, " k"]]:
    """Return `estimated` in the order and signs of `true_sources`, and the correlations."""
    order, signs, correlations = metrics.match_components(
        (true_sources - true_sources.mean(0)).T, (estimated - estimated.mean(0)).T
    )
    return estimated[:, np.asarray(order)] * np.asarray(signs), np.asarray(correlations)


def create_subplots(
    row_count: int,
    column_count: int,
    size: tuple[float, float] = (4.4, 3.8),
    **options: Any,
) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of Axes, each of the given `size` in inches."""
    figure = Figure((size[0] * column_count, size[1] * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def plot_example_rows(arrays: dict[str, Float[np.ndarray, "n d"]]) -> Figure:
    """Draw the first rows of each array, by title, on the scale of the first array.

    Rows that could be square images are drawn as images, and others as curves.
    """
    reference = next(iter(arrays.values()))[:EXAMPLE_ROW_COUNT]
    side = math.isqrt(reference.shape[1])
    figure, axes = create_subplots(len(arrays), 1, (9, 1.2), sharex=True, sharey=True)
    for ax, (title, x) in zip(axes.flat, arrays.items(), strict=True):
        rows = np.asarray(x[:EXAMPLE_ROW_COUNT], float)
        if side**2 == rows.shape[1] and side >= _MIN_IMAGE_SIDE:
            images = np.hstack(list(rows.reshape(-1, side, side)))
            ax.imshow(images, cmap="gray_r", vmin=reference.min(), vmax=reference.max())
            ax.set(xticks=[], yticks=[])
        else:
            ax.plot(rows.T, lw=0.8)
            figure.supxlabel("column", size="medium")
        ax.set_title(title, size="medium")
    return figure
