"""Compare batch, stochastic and L-BFGS ascent on ICA's logistic likelihood."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure

from experiments.config import IntAtLeastTwo, PositiveFloat, PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import count_sources, create_subplots, sample_mixing_matrix
from jaxunsup import ica, metrics, pca

_TARGET_GAPS = (1e-2, 1e-5)  # In nats per row below the optimum.
_FLOAT32_RESOLUTION = 1e-6  # Smaller gaps are rounding error.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    rows: IntAtLeastTwo
    sources: IntAtLeastTwo
    passes: PositiveInt
    batch_rate: PositiveFloat
    stochastic_rate: PositiveFloat
    batch_size: PositiveInt
    data: Path | None = None


def run(config: Config) -> Findings:
    rng, key = np.random.default_rng(config.seed), jax.random.key(config.seed)
    mixing = sample_mixing_matrix(rng, config.sources)
    if config.data:
        x = load_user_data(config.data, min_rows=3, min_columns=2)
    else:
        x = rng.laplace(size=(config.rows, config.sources)) @ mixing.T
    # Whiten, so that the same learning rates suit data in any units.
    pca_params = pca.fit(x, count_sources(x), standardize=True).params
    whitened = pca.transform(pca_params, x, whiten=True)
    initial_params = ica.init(key, whitened, density="logistic")

    methods = {  # The optimizer and the batch size.
        "batch": (optax.sgd(config.batch_rate), len(x)),
        "stochastic": (optax.sgd(config.stochastic_rate), min(config.batch_size, len(x))),
        "L-BFGS": (ica.relative_lbfgs(), len(x)),
    }
    likelihoods, unmixings = {}, {}
    for name in track_progress(methods, "Optimizing"):
        likelihoods[name], unmixings[name] = _maximize_likelihood(
            key, initial_params, whitened, config.passes, *methods[name]
        )
    reference_fit = ica.fit_from(initial_params, whitened, density="logistic")
    optimum = np.nanmax([-reference_fit.loss, *map(np.nanmax, likelihoods.values())])
    gaps = {name: optimum - curve for name, curve in likelihoods.items()}
    records = {name: _summarize_gaps(curve) for name, curve in gaps.items()}
    if not config.data:
        mixing_rows = pca_params.mean[None] + mixing.T
        whitened_mixing = pca.transform(pca_params, mixing_rows, whiten=True).T
        for name, w in unmixings.items():
            records[name]["amari_distance"] = metrics.amari_distance(w, whitened_mixing)

    print("Gaps are to the best log-likelihood found, in nats per row.\n")
    print_records("ascent", records)
    results = {name: record | {"gaps": gaps[name]} for name, record in records.items()}
    return Findings(results, {"ascent": _plot_gaps(gaps)})


def _maximize_likelihood(
    key: PRNGKeyArray,
    initial_params: ica.Params,
    x: Float[Array, "n d"],
    pass_count: int,
    optimizer: optax.GradientTransformation,
    batch_size: int,
) -> tuple[Float[np.ndarray, " passes+1"], Float[Array, "d d"]]:
    """Return the log-likelihood initially and after each pass, and the final unmixing."""
    loss_fn = functools.partial(ica.loss, density="logistic")

    def run_step(state: Any, batch: Array) -> tuple[Any, None]:
        params, opt_state = state
        return ica.step(params, opt_state, batch, optimizer, density="logistic"), None

    @jax.jit
    def run_pass(key: PRNGKeyArray, state: Any, x: Array) -> Any:
        if batch_size < len(x):
            x = jax.random.permutation(key, x)[: len(x) - len(x) % batch_size]
        return jax.lax.scan(run_step, state, x.reshape(-1, batch_size, x.shape[1]))[0]

    state = (initial_params, optimizer.init(initial_params.unmixing))
    losses = [loss_fn(initial_params, x)]
    for pass_key in jax.random.split(key, pass_count):
        state = run_pass(pass_key, state, x)
        losses.append(loss_fn(state[0], x))
    return -np.array(losses, float), state[0].unmixing


def _summarize_gaps(gaps: Float[np.ndarray, " passes+1"]) -> dict[str, Any]:
    record = {"gap_after_one_pass": gaps[1]}
    for target in _TARGET_GAPS:
        passes_within_target = (j for j, gap in enumerate(gaps) if gap < target)
        record[f"passes_to_{target:g}"] = next(passes_within_target, None)
    return record | {"last_gap": gaps[-1]}


def _plot_gaps(gaps: dict[str, Float[np.ndarray, " passes+1"]]) -> Figure:
    figure, [[ax]] = create_subplots(1, 1, (7, 4.4))
    for name, curve in gaps.items():
        ax.semilogy(np.maximum(curve, _FLOAT32_RESOLUTION), ".-", ms=4, label=name)
    ax.axhline(_FLOAT32_RESOLUTION, c="gray", ls=":", label="float32 resolution")
    ax.set(
        title="Ascent on the logistic likelihood (L-BFGS spikes are trial steps)",
        xlabel="passes over the data",
        ylabel="gap to the optimum (nats per row)",
    )
    ax.legend()
    return figure
