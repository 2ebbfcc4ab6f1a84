"""Plots of the loss by iteration and by restart, and of the scores of a sweep."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxunsup import Fit, Status
from jaxunsup.plot._common import as_axes, create_type_error, set_integer_ticks
from jaxunsup.selection import Sweep

_CRITERION_LABELS = {
    "bic": "BIC (lower is better)",
    "aic": "AIC (lower is better)",
    "silhouette": "silhouette (higher is better)",
    "held-out": "held-out loss (lower is better)",
}


def convergence(fit: Fit[Any], *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the loss after each iteration, with a marker at the last one.

    Args:
        fit: A `Fit`. A batch of fits from `vmap` gives one curve each, all in one color.
        label: The legend entry of the curves.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `fit` is not a `Fit`, or has no finite loss.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> x = np.random.default_rng(0).normal(size=(400, 4))
        >>> x[:100] += 10
        >>> fit = kmeans.fit(jax.random.key(0), x, 2)
        >>> [curve] = plot.convergence(fit, ax=Figure().subplots()).lines
        >>> bool(np.isclose(curve.get_ydata()[-1], fit.loss))
        True
    """
    _require_fit(fit)
    history = np.asarray(fit.history, float)
    curves, lengths = history.reshape(-1, history.shape[-1]), np.ravel(fit.n_iter)
    ax = as_axes(ax)
    style: dict[str, Any] = {"label": label, "alpha": max(len(curves) ** -0.3, 0.1)}
    for curve, length in zip(curves, lengths, strict=True):
        losses = curve[: max(length, 1)]
        steps = np.arange(1, len(losses) + 1)
        [line] = ax.plot(steps, losses, marker="o", ms=4, markevery=[-1], **style)
        style |= {"label": None, "color": line.get_color()}
    ax.set(xlabel="iteration", ylabel="loss")
    set_integer_ticks(ax.xaxis)
    return _add_legend(ax)


def restarts(fit: Fit[Any], *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the final loss of every restart in increasing order.

    Each plateau is one local optimum. Degenerate restarts are crossed out, and restarts
    with no finite loss are omitted. If the local search improved on the best restart, a
    dashed line marks its result.

    Args:
        fit: A `Fit`. The restarts of a batch of fits from `vmap` are pooled.
        label: The legend entry of the points.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `fit` is not a `Fit`, or has no finite loss.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> x = np.random.default_rng(0).normal(size=(400, 4))
        >>> x[:100] += 10
        >>> fit = kmeans.fit(jax.random.key(0), x, 2, n_init=5)
        >>> ax = plot.restarts(fit, ax=Figure().subplots())
        >>> ax.lines[0].get_xdata().tolist()  # one point for each restart
        [1, 2, 3, 4, 5]
    """
    _require_fit(fit)
    losses, statuses = np.ravel(fit.restarts.loss), np.ravel(fit.restarts.status)
    order = np.argsort(losses)
    order = order[np.isfinite(losses[order])]
    losses, ranks = losses[order].astype(float), np.arange(1, len(order) + 1)
    ax = as_axes(ax)
    marker_size = 3 if ax.lines else 7  # so that a second fit does not hide the first
    [line] = ax.plot(ranks, losses, "o", ms=marker_size, mew=0, label=label)
    if (is_degenerate := statuses[order] >= Status.DEGENERATE).any():
        ax.plot(ranks[is_degenerate], losses[is_degenerate], "kx", ms=9, label="degenerate")
    if (best_loss := float(np.nanmin(fit.loss))) < losses.min(initial=np.inf):
        ax.axhline(
            best_loss, color=line.get_color(), ls="--", label="after the local search"
        )
    ax.set(xlabel="restarts, in order of loss", ylabel="final loss")
    set_integer_ticks(ax.xaxis)
    return _add_legend(ax)


def scores(sweep: Sweep[Any], *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the score of a sweep against k.

    A ring marks `best_k`, and a cross marks each fit for which `sweep.sound` is false.

    Args:
        sweep: The result of `selection.sweep`.
        label: The legend entry of the curve.
        ax: The Axes to draw on. By default a new pyplot figure is created.

    Returns:
        The Axes that contain the plot.

    Raises:
        ValueError: If `sweep` is not a `Sweep`, or is a batch from `vmap`.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> from jaxunsup import plot
        >>> sweep = selection.Sweep(
        ...     ks=(1, 2, 3),
        ...     criterion="bic",
        ...     scores=np.array([90.0, 40.0, 55.0]),
        ...     fits=(),
        ...     sound=np.ones(3, bool),
        ...     best_k=np.array(2),
        ... )
        >>> ax = plot.scores(sweep, ax=Figure().subplots())
        >>> [text.get_text() for text in ax.get_legend().texts]
        ['best k = 2']
    """
    if not isinstance(sweep, Sweep):
        raise create_type_error("sweep", sweep, "the result of selection.sweep")
    if np.ndim(sweep.best_k):
        raise ValueError(
            "sweep is a batch: take one with jax.tree.map(lambda a: a[i], sweep)."
        )
    order = np.argsort(sweep.ks)
    ks, values, is_eligible = (
        np.asarray(array)[order] for array in (sweep.ks, sweep.scores, sweep.sound)
    )
    ax, is_best = as_axes(ax), ks == int(sweep.best_k)
    [line] = ax.plot(ks, values, "o-", ms=4, label=label)
    ring: dict[str, Any] = {"ms": 13, "mew": 2, "mfc": "none", "color": line.get_color()}
    ax.plot(ks[is_best], values[is_best], "o", label=f"best k = {sweep.best_k}", **ring)
    if not is_eligible.all():
        ax.plot(ks[~is_eligible], values[~is_eligible], "kx", ms=9, label="not eligible")
    ax.set(xlabel="k", ylabel=_CRITERION_LABELS[sweep.criterion])
    set_integer_ticks(ax.xaxis)
    return _add_legend(ax)


def _require_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise create_type_error("fit", fit, "a Fit")
    if not np.isfinite(np.asarray(fit.loss)).any():
        raise ValueError("fit has no finite loss; jaxunsup.check(fit) names the cause.")


def _add_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax
