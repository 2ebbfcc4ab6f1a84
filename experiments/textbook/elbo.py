"""EM's lower bound (ELBO) equals the likelihood after each E-step, so EM is monotonic."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from experiments.config import PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import create_subplots, sample_gaussian_clusters
from jaxunsup import gmm, kmeans, plot, standardize

_PLOTTED_ITERATIONS = 8  # Later gaps between the ELBO and the likelihood are invisible.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    k: PositiveInt
    iterations: PositiveInt
    data: Path | None = None


def run(config: Config) -> Findings:
    if config.data:
        x = load_user_data(config.data, min_rows=config.k + 1)
    else:
        means, stds = [[0, 0], [5, 1], [2, 5]], [[1, 0.6], [0.7, 1.4], [1.5, 0.6]]
        rng = np.random.default_rng(config.seed)
        x = sample_gaussian_clusters(rng, means, stds, [200, 150, 150])[0]

    history, elbo_after_e, elbo_after_m = [_make_initial_params(config, x)], [], []
    for _ in track_progress(range(config.iterations), "EM"):
        resp = gmm.e_step(history[-1], x)
        elbo_after_e.append(float(gmm.elbo(history[-1], x, resp)))
        history.append(gmm.m_step(history[-1], x, resp))
        elbo_after_m.append(float(gmm.elbo(history[-1], x, resp)))
    likelihood = np.array([-gmm.loss(params, x) for params in history], float)

    summary = {
        "first_likelihood": likelihood[0],
        "last_likelihood": likelihood[-1],
        "largest_fall": max(0.0, -np.diff(likelihood).min()),
        "largest_gap_after_e_step": np.abs(likelihood[:-1] - elbo_after_e).max(),
        "largest_gap_after_m_step": (likelihood[1:] - elbo_after_m).max(),
    }
    records = {name.replace("_", " "): {"value": value} for name, value in summary.items()}
    print_records("nats per row", records)

    figure, [[history_ax, step_ax, cluster_ax]] = create_subplots(1, 3)
    _plot_history(history_ax, likelihood, np.column_stack([elbo_after_e, elbo_after_m]))
    _plot_m_step(step_ax, history[0], history[1], x)
    plot.clusters(history[-1], x, ax=cluster_ax)
    cluster_ax.set_title(f"Mixture after {config.iterations} iterations")
    curves = {
        "likelihood": likelihood,
        "bound_after_e_step": elbo_after_e,
        "bound_after_m_step": elbo_after_m,
    }
    return Findings(summary | curves, {"elbo": figure})


def _make_initial_params(config: Config, x: Float[np.ndarray, "n d"]) -> gmm.Params:
    """Use random rows as means, with the variances of all `x`, so that EM starts slowly."""
    means = kmeans.init(jax.random.key(config.seed), x, config.k, init="random").centroids
    scales = np.tile(np.diag(standardize(x)[2]), (config.k, 1, 1))
    return gmm.Params(jnp.zeros(config.k), means, jnp.asarray(scales))


def _plot_history(
    ax: Axes, likelihood: Float[np.ndarray, " t+1"], elbos: Float[np.ndarray, "t 2"]
) -> None:
    elbos = elbos[:_PLOTTED_ITERATIONS]
    steps = np.arange(len(elbos))
    ax.plot(likelihood[: len(elbos) + 1], "k.-", label="log-likelihood")
    ax.plot(np.c_[steps, steps + 1].ravel(), elbos.ravel(), "C1", lw=1, label="ELBO")
    ax.plot(steps, elbos[:, 0], "C1o", mfc="none", ms=9, label="ELBO after an E-step")
    ax.plot(steps + 1, elbos[:, 1], "C1^", label="ELBO after an M-step")
    ax.set(title="Each E-step closes the gap", xlabel="iteration", ylabel="nats per row")
    ax.legend()


def _plot_m_step(
    ax: Axes, params: gmm.Params, next_params: gmm.Params, x: Float[np.ndarray, "n d"]
) -> None:
    """Plot the likelihood and the ELBO on the line through `params` and `next_params`."""
    fractions, resp = np.linspace(-0.6, 1.6, 45), gmm.e_step(params, x)
    interpolated = [
        jax.tree.map(lambda a, b, t=t: a + t * (b - a), params, next_params)
        for t in fractions
    ]
    likelihood = np.array([-gmm.loss(point, x) for point in interpolated])
    elbo = np.array([gmm.elbo(point, x, resp) for point in interpolated])
    initial_elbo = float(gmm.elbo(params, x, resp))
    max_elbo = float(gmm.elbo(next_params, x, resp))
    ax.plot(fractions, likelihood, "k", label="log-likelihood")
    ax.plot(fractions, elbo, "C1", label="ELBO")
    ax.plot(0, initial_elbo, "C1o", mfc="none", ms=9, label="after the E-step")
    ax.plot(1, max_elbo, "C1^", label="after the M-step")
    # Both curves may drop steeply outside [0, 1], so the step's gain sets the limits.
    gain = max(-float(gmm.loss(next_params, x)) - initial_elbo, 1e-3)
    ax.set(
        title="The M-step maximizes the ELBO",
        xlabel="fraction of the first M-step",
        ylabel="nats per row",
        ylim=(initial_elbo - 0.6 * gain, initial_elbo + 1.5 * gain),
    )
    ax.legend()
