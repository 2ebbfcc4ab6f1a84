"""Lloyd's algorithm converges to a local optimum that depends on the initial centroids."""

import dataclasses
import math
import operator
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from matplotlib.figure import Figure

from experiments.config import PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import create_subplots, sample_gaussian_clusters
from jaxunsup import Fit, check, kmeans, plot

Init = Literal["random", "k-means++"]
BatchedFit = Fit[kmeans.Params]  # Every field has a leading axis of restarts.

_INITS: tuple[Init, ...] = ("random", "k-means++")
_OPTIMUM_RTOL = 1e-3  # A loss within this fraction of the minimum counts as reaching it.
_MAX_BATCH_ELEMENTS = 2**26  # Bounds the working arrays of one `vmap` over restarts.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    k: PositiveInt
    starts: PositiveInt
    data: Path | None = None


def run(config: Config) -> Findings:
    x = load_user_data(config.data, config.k + 1) if config.data else _sample_blobs(config)
    key = jax.random.key(config.seed)
    fits_by_init = {init: _fit_restarts(key, x, config, init) for init in _INITS}
    min_loss = min(fits.loss.min() for fits in fits_by_init.values())
    records: dict[str, Any] = {
        init: {
            "starts": len(fits.loss),
            "best_J": fits.loss.min(),
            "median_J": np.median(fits.loss),
            "worst_J": fits.loss.max(),
            "reach_the_best": np.mean(fits.loss <= min_loss * (1 + _OPTIMUM_RTOL)),
            "mean_iterations": fits.n_iter.mean(),
        }
        for init, fits in fits_by_init.items()
    }
    print_records("start", records, reach_the_best=".1%", mean_iterations=".1f")
    return Findings(records, {"optima": _plot_optima(x, fits_by_init)})


def _sample_blobs(config: Config) -> Float[np.ndarray, "n 2"]:
    """Sample k spherical clusters, evenly spaced on a golden-angle spiral."""
    index = np.arange(config.k)
    positions = 3.4 * np.sqrt(index + 0.5) * np.exp(2.4j * index)
    means, rng = np.c_[positions.real, positions.imag], np.random.default_rng(config.seed)
    return sample_gaussian_clusters(rng, means, 1.0, [60] * config.k)[0]


def _fit_restarts(
    key: PRNGKeyArray, x: Float[np.ndarray, "n d"], config: Config, init: Init
) -> BatchedFit:
    def fit_single_start(key: PRNGKeyArray, x: Any) -> Fit[kmeans.Params]:
        return kmeans.fit(key, x, config.k, n_init=1, refine=False, init=init)

    fit_batch = jax.jit(jax.vmap(fit_single_start, (0, None)))
    # Center first, since `jit` would round float64 rows that lie far from the origin.
    mean = x.mean(0, dtype=float)
    centered = jax.device_put(x - mean)
    elements_per_start = len(x) * (config.k + x.shape[1])
    batch_size = min(config.starts, max(1, _MAX_BATCH_ELEMENTS // elements_per_start))
    key_batches = jax.random.split(key, (math.ceil(config.starts / batch_size), batch_size))
    batches = [
        jax.device_get(fit_batch(keys, centered))
        for keys in track_progress(list(key_batches), init)
    ]
    fits = jax.tree.map(lambda *leaves: np.concatenate(leaves)[: config.starts], *batches)
    check(fits)
    return dataclasses.replace(fits, params=kmeans.Params(fits.params.centroids + mean))


def _plot_optima(
    x: Float[np.ndarray, "n d"], fits_by_init: dict[Init, BatchedFit]
) -> Figure:
    figure, [[best_ax, worst_ax, loss_ax]] = create_subplots(1, 3)
    all_fits = jax.tree.map(lambda *leaves: np.concatenate(leaves), *fits_by_init.values())
    for ax, name, index in (
        (best_ax, "Best", all_fits.loss.argmin()),
        (worst_ax, "Worst", all_fits.loss.argmax()),
    ):
        fit = jax.tree.map(operator.itemgetter(index), all_fits)
        plot.clusters(fit.params, x, ax=ax).set_title(f"{name} restart: J = {fit.loss:.4g}")
    for init, fits in fits_by_init.items():
        plot.restarts(fits, label=init, ax=loss_ax)
    loss_ax.set(
        title="Final loss of every restart",
        xlabel="restart, sorted by J",
        ylabel="distortion J",
    )
    return figure
