"""Plots of principal components, factor loadings and independent sources."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from jaxunsup import pca
from jaxunsup._engine.data.inputs import Data
from jaxunsup.pca._params import validate_params
from jaxunsup.plot._common import (
    as_axes,
    as_names,
    as_numpy_matrix,
    create_type_error,
    set_integer_ticks,
)
from jaxunsup.selection import ParallelAnalysis

_MAX_ANNOTATED_ROWS, _MAX_ANNOTATED_COLUMNS = 30, 10  # More numbers would overlap.
# A matrix with more columns than this, and than rows, is probably transposed.
_MAX_PLAUSIBLE_SOURCES = 256
_TRACE_AMPLITUDE = 0.48  # Traces are 1 apart, so they never touch.


def scree(result: pca.Params | ParallelAnalysis, *, ax: Axes | None = None) -> Axes:
    """Plot the variance along each principal component.

    Args:
        result: `pca.Params`, to plot each component's fraction of the variance and the
            cumulative fraction. Or a `selection.ParallelAnalysis`, to plot the variances,
            their thresholds, and a vertical line after the last component to keep.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `result` has another type, or is a batch from `vmap`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> variances = np.array([3.0, 1.0])
        >>> params = pca.Params(np.zeros(2), np.ones(2), np.eye(2), variances, 4.0)
        >>> ax = plot.scree(params, ax=Figure().subplots())
        >>> [line.get_ydata().round(2).tolist() for line in ax.lines]
        [[0.75, 0.25], [0.75, 1.0]]
    """
    if isinstance(result, pca.Params):
        ratios = np.asarray(validate_params(result, None).explained_variance_ratio, float)
        ax, numbers = as_axes(ax), np.arange(1, len(ratios) + 1)
        ax.plot(numbers, ratios, "o-", ms=4, label="per component")
        ax.plot(numbers, ratios.cumsum(), ".--", label="cumulative")
        ax.set(ylabel="share of the variance", ylim=(0, 1.03))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    elif isinstance(result, ParallelAnalysis):
        if np.ndim(result.k):
            raise ValueError("result is a batch of parallel analyses: pass one of them.")
        ax, numbers = as_axes(ax), np.arange(1, len(result.variances) + 1)
        ax.plot(numbers, result.variances, "o-", ms=4, label="data")
        ax.plot(numbers, result.thresholds, "--", label="threshold from noise")
        ax.axvline(int(result.k) + 0.5, color="k", ls=":", label=f"keep {result.k}")
        ax.set(ylabel="variance")
    else:
        raise create_type_error("params", result, "a pca.Params or a ParallelAnalysis")
    ax.set(xlabel="component")
    set_integer_ticks(ax.xaxis)
    ax.legend()
    return ax


def loadings(
    matrix: Data, names: Iterable[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot a matrix of loadings as a heat map that is white at 0.

    The cells show their values if the matrix has at most 30 rows and 10 columns.

    Args:
        matrix: The loadings, shape `(d, k)`, such as `standardized_loadings` of factor
            analysis, `loadings` of PCA or `mixing` of ICA.
        names: The name of each of the d rows, which are the columns of the data.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `matrix` is not a finite array, or `names` does not have d entries.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> matrix = np.array([[0.9, 0.1], [0.2, -0.7]])
        >>> ax = plot.loadings(matrix, ["width", "height"], ax=Figure().subplots())
        >>> [text.get_text() for text in ax.texts]
        ['0.90', '0.10', '0.20', '-0.70']
    """
    if hasattr(matrix, "_fields") or hasattr(matrix, "params"):
        raise create_type_error("matrix", matrix, "an array such as params.loadings")
    values = as_numpy_matrix("matrix", matrix).astype(float)
    if not np.isfinite(values).all():
        raise ValueError("matrix contains NaN or inf.")
    d, k = values.shape
    labels, limit = as_names(names, d, "rows of matrix"), np.abs(values).max() or 1.0
    ax = as_axes(ax)
    image = ax.imshow(
        values,
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
        aspect="auto",
        interpolation="nearest",
        extent=(0.5, k + 0.5, d - 0.5, -0.5),
    )
    ax.figure.colorbar(image, ax=ax, label="loading")
    if d <= _MAX_ANNOTATED_ROWS and k <= _MAX_ANNOTATED_COLUMNS:
        number_format = "z.2f" if 0.1 <= limit < 100 else ".2g"
        for (i, j), value in np.ndenumerate(values):
            color = "w" if abs(value) > 0.6 * limit else "k"
            text = format(value, number_format)
            ax.text(j + 1, i, text, c=color, ha="center", va="center", size=8)
    ax.set(xlabel="factor")
    set_integer_ticks(ax.xaxis)
    if labels:
        ax.set_yticks(range(d), labels)
    else:
        ax.set(ylabel="column")
        set_integer_ticks(ax.yaxis)
    return ax


def sources(
    s: Data,
    sample_rate: float | None = None,
    names: Iterable[str] | None = None,
    *,
    same_scale: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot each column of `s` as a centered trace, stacked with the first on top.

    Args:
        s: The sources, shape `(n, k)`, such as the output of `ica.transform`. NaN and inf
            are drawn as gaps.
        sample_rate: The number of rows per second, to label the x-axis in seconds.
        names: The name of each trace. The default is its index, as `ica.remove` takes it.
        same_scale: Whether all traces share one scale, for example to compare a channel
            before and after `ica.remove`. By default each is scaled to its own peak.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `s` appears to be transposed, `sample_rate` is not positive and
            finite, or `names` does not have k entries.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> time = np.arange(500) / 250
        >>> s = np.c_[np.sin(20 * time), time % 0.3]
        >>> ax = plot.sources(s, 250, ["hum", "sawtooth"], ax=Figure().subplots())
        >>> [label.get_text() for label in ax.get_yticklabels()], ax.get_xlabel()
        (['hum', 'sawtooth'], 'time (s)')
    """
    traces = np.ma.masked_invalid(as_numpy_matrix("s", s).astype(float))
    n, k = traces.shape
    if k > max(n, _MAX_PLAUSIBLE_SOURCES):
        raise ValueError(f"s has {k} sources of {n} samples: pass one in each column, s.T.")
    if sample_rate is not None and not 0 < sample_rate < np.inf:
        raise ValueError(f"sample_rate must be above 0 and finite, not {sample_rate}.")
    labels = as_names(names, k, "columns of s") or [str(j) for j in range(k)]
    traces = traces - traces.mean(0)
    peaks = np.ma.filled(abs(traces).max(0), 0)
    peaks = peaks.max() if same_scale else peaks
    scaled = _TRACE_AMPLITUDE * traces.filled(np.nan) / np.where(peaks > 0, peaks, 1)
    ax = as_axes(ax)
    ax.plot(np.arange(n) / (sample_rate or 1), scaled - np.arange(k), lw=0.6)
    ax.set_yticks(-np.arange(k), labels)
    ax.set(xlabel="time (s)" if sample_rate else "sample", ylim=(0.4 - k, 0.6), xmargin=0)
    return ax
