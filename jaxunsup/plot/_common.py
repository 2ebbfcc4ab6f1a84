"""Argument validation, Axes creation and colors, which all the plots use."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from jaxunsup._engine.data.arguments import get_type_name
from jaxunsup._engine.data.conversion import as_numbers
from jaxunsup._engine.data.inputs import Data, as_matrix

_LUMINANCE_WEIGHTS = np.array([0.3, 0.6, 0.1])  # of red, green and blue
_MAX_LUMINANCE = 0.8  # Lighter colors are hard to see on a white background.
_MIN_RGB_SUM = 0.4  # Darker colors look like the black markers.


def as_axes(ax: Axes | None) -> Axes:
    """Return `ax` or a new Axes. Validate other arguments first, or a figure stays open."""
    if ax is None:
        # Importing pyplot selects a backend, which an existing Axes does not need.
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise ValueError(f"ax must be one matplotlib Axes, not {type(ax).__name__}.")
    return ax


def as_numpy_matrix(name: str, values: Data) -> Float[np.ndarray, "n d"]:
    """Return `values` as a NumPy matrix. A vector becomes one column."""
    values = as_numbers(name, values)
    return np.asarray(as_matrix(name, values[:, None] if values.ndim == 1 else values))


def as_names(names: Iterable[Any] | None, count: int, subject: str) -> list[str] | None:
    if names is None:
        return None
    strings = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(strings) != count:
        raise ValueError(
            f"names must have one entry for each of {count} {subject}, not {len(strings)}."
        )
    return strings


def create_type_error(name: str, value: Any, expected: str) -> ValueError:
    actual = get_type_name(value)
    advice = " Pass its .params." if actual == "Fit" and name == "params" else ""
    return ValueError(f"{name} must be {expected}, not {actual}.{advice}")


def create_palette(k: int) -> Float[np.ndarray, "k 3"]:
    """Return matplotlib's ten colors, extended by farthest-point sampling of RGB space."""
    colors = list(colormaps["tab10"](np.arange(10))[:, :3])
    grid = np.indices((16, 16, 16)).reshape(3, -1).T / 15
    grid = grid[(grid.sum(1) > _MIN_RGB_SUM) & (grid @ _LUMINANCE_WEIGHTS < _MAX_LUMINANCE)]
    distances = np.full(len(grid), np.inf)
    for j in range(k):
        if j == len(colors):
            colors.append(grid[distances.argmax()])
        distances = np.minimum(distances, np.linalg.norm(grid - colors[j], axis=1))
    return np.array(colors[:k])


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
