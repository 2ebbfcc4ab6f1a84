"""ICA cannot separate two Gaussian sources: every rotation has the same likelihood."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.config import IntAtLeastTwo, PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import (
    count_sources,
    create_subplots,
    make_rotation_matrix,
    sample_mixing_matrix,
)
from jaxunsup import FitWarning, ica, metrics

Matrix = Float[np.ndarray, "n d"]
SourcePair = Float[np.ndarray, "n 2"]

# How many of the two sources are Gaussian in each case. The others are Laplace.
_GAUSSIAN_COUNTS = {"two Laplace": 0, "one Gaussian": 1, "two Gaussian": 2}
_ANGLES = np.arange(-90, 91, 3)  # In degrees.
_MAX_PLOTTED_ROWS = 3000
_LOGISTIC_STD = np.pi / 3**0.5


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    rows: IntAtLeastTwo
    draws: PositiveInt
    data: Path | None = None


class Trial(NamedTuple):
    params: ica.Params
    stability: Float[np.ndarray, " k"]


def run(config: Config) -> Findings:
    rng, key = np.random.default_rng(config.seed), jax.random.key(config.seed)
    if config.data:
        x = load_user_data(config.data, min_rows=10, min_columns=2)
        mixing = None
        draws = [{config.data.name: x, "Gaussian noise": rng.normal(size=x.shape)}]
    else:
        mixing = sample_mixing_matrix(rng, 2)
        draws = [
            {
                name: _sample_sources(rng, config.rows, gaussian_count) @ mixing.T
                for name, gaussian_count in _GAUSSIAN_COUNTS.items()
            }
            for _ in range(config.draws)
        ]
    trials: dict[str, list[Trial]] = {name: [] for name in draws[0]}
    for index, draw in enumerate(track_progress(draws, "Fitting")):
        for name, x in draw.items():
            trials[name].append(_run_trial(jax.random.fold_in(key, index), x))

    records, results, pairs = {}, {}, {}
    for name, case_trials in trials.items():
        pairs[name] = _select_least_stable_pair(case_trials[0], draws[0][name])
        likelihood = _compute_likelihood_by_angle(pairs[name])
        stability = np.array([trial.stability for trial in case_trials])
        records[name] = record = {
            "likelihood_range": np.ptp(likelihood),
            "median_stability": np.median(stability),
            "least_stability": stability.min(),
        }
        details = {"likelihood_by_angle": likelihood, "stability": stability}
        if mixing is not None:
            unmixings = [trial.params.unmixing for trial in case_trials]
            distances = np.array([metrics.amari_distance(w, mixing) for w in unmixings])
            details["amari"], record["median_amari"] = distances, np.median(distances)
        results[name] = record | details
    print_records("sources", records, **dict.fromkeys(record, ".4f"))
    figure = _plot_results(results, pairs)
    return Findings({"angles": _ANGLES, **results}, {"rotations": figure})


def _sample_sources(rng: np.random.Generator, n: int, gaussian_count: int) -> SourcePair:
    sources = rng.laplace(scale=0.5**0.5, size=(n, 2))
    sources[:, :gaussian_count] = rng.normal(size=(n, gaussian_count))
    return sources


def _run_trial(key: PRNGKeyArray, x: Matrix) -> Trial:
    # Gaussian sources have no distinct optimum, so the fit may not converge.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        params = ica.fit(key, x, count_sources(x)).params
    return Trial(params, np.asarray(ica.stability(key, params, x)))


def _select_least_stable_pair(trial: Trial, x: Matrix) -> SourcePair:
    sources = np.asarray(ica.transform(trial.params, x), float)
    pair = sources[:, np.sort(np.argsort(trial.stability)[:2])]
    return pair / pair.std(0)


def _compute_likelihood_by_angle(pair: SourcePair) -> Float[np.ndarray, " angles"]:
    """Return the logistic log-likelihood per row of each rotation, minus the maximum."""
    zeros, ones = jnp.zeros(2), jnp.ones(2)
    unmixings = [
        jnp.asarray(_LOGISTIC_STD * make_rotation_matrix(angle))
        for angle in _ANGLES.tolist()
    ]
    losses = np.array(
        [ica.loss(ica.Params(zeros, w, ones, zeros), pair) for w in unmixings]
    )
    return losses.min() - losses


def _plot_results(results: dict[str, Any], pairs: dict[str, SourcePair]) -> Figure:
    figure, (scatter_axes, summary_axes) = create_subplots(2, len(results), (4.4, 3.6))
    # User data has two cases and no true mixing, so `amari_axes` is then empty.
    likelihood_ax, stability_ax, *amari_axes = summary_axes
    limits = max(np.abs(pair).max() for pair in pairs.values()) * np.array([-1, 1])
    for j, (name, pair) in enumerate(pairs.items()):
        stride = math.ceil(len(pair) / _MAX_PLOTTED_ROWS)
        scatter_axes[j].plot(*pair[::stride].T, f"C{j}.", ms=2)
        scatter_axes[j].set(
            title=f"Estimated sources: {name}",
            xlabel="source 1",
            ylabel="source 2",
            xlim=limits,
            ylim=limits,
            aspect=1,
        )
        likelihood_ax.plot(_ANGLES, results[name]["likelihood_by_angle"], label=name)
    likelihood_ax.set(
        title="Logistic log-likelihood under rotation",
        xlabel="rotation of the estimated sources (degrees)",
        ylabel="nats per row (maximum = 0)",
        xticks=_ANGLES[::15],
    )
    # Leave space for the legend below the curves.
    likelihood_ax.set_ylim(bottom=1.35 * likelihood_ax.get_ylim()[0])
    likelihood_ax.legend(loc="lower center", fontsize="small")
    _plot_strips(stability_ax, results, "stability")
    stability_ax.set(
        title="Stability of each source", ylabel="ica.stability", ylim=(0, 1.05)
    )
    for ax in amari_axes:
        _plot_strips(ax, results, "amari")
        ax.set(
            title="Unmixing error on each data set",
            ylabel="Amari distance",
            ylim=(-0.03, 1.03),
        )
    return figure


def _plot_strips(ax: Axes, results: dict[str, Any], metric: str) -> None:
    """Draw a strip plot of `metric`, with one strip for each case."""
    for j, result in enumerate(results.values()):
        values = result[metric].ravel()
        ax.plot(j + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1], values, "o", ms=4)
    ax.set_xticks(range(len(results)), list(results))
    ax.set_xlim(-0.5, len(results) - 0.5)
