"""With fewer rows than columns, the sample covariance is singular and FA's is not."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from experiments.config import ConfigError, IntAtLeastTwo, PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import compute_max_factors, create_subplots
from jaxunsup import fa

Matrix = Float[np.ndarray, "n d"]

_MAX_HELD_OUT_ROWS = 2000
_MAX_COLUMNS = 2000  # Every covariance here is a dense d x d matrix.
_RIDGES = np.geomspace(1e-4, 10, 51)  # As fractions of each column's variance.
_MIN_EIGENVALUE = 1e-10  # Smaller eigenvalues of a correlation matrix are rounding error.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    rows: IntAtLeastTwo
    columns: IntAtLeastTwo
    factors: PositiveInt
    data: Path | None = None


class Gaussian:
    """A Gaussian in float64, which distinguishes zero eigenvalues from small ones."""

    def __init__(
        self, mean: Float[np.ndarray, " d"], covariance: Float[np.ndarray, "d d"]
    ) -> None:
        self.mean, self.std = mean, np.sqrt(np.diag(covariance))
        correlation = covariance / np.outer(self.std, self.std)
        eigenvalues, self.eigenvectors = np.linalg.eigh(correlation)
        self.eigenvalues = np.where(eigenvalues > _MIN_EIGENVALUE, eigenvalues, 0)

    def compute_log_likelihood(self, x: Matrix, ridges: Any = 0.0) -> Any:
        """Return the mean log-density with each ridge added, or NaN where singular."""
        squares = np.mean(((x - self.mean) / self.std @ self.eigenvectors) ** 2, axis=0)
        variances = np.add.outer(ridges, self.eigenvalues)
        variances = np.where(variances > 0, variances, np.nan)
        terms = np.log(2 * np.pi * variances) + squares / variances
        return -terms.sum(-1) / 2 - np.log(self.std).sum()


def run(config: Config) -> Findings:
    rng, true_model = np.random.default_rng(config.seed), None
    if config.data:
        training, held_out = _split_user_data(rng, config.data, config.rows)
    else:
        training, held_out, true_model = _sample_factor_model(rng, config)
    n, d = training.shape
    if config.factors > (max_factors := compute_max_factors(n, d)):
        raise ConfigError(
            f"{n} training rows of {d} non-constant columns allow 'factors' to be at most "
            f"{max_factors}, not {config.factors}"
        )
    covariance_fns = {
        "full Gaussian": lambda: np.cov(training.T, bias=True),
        "diagonal Gaussian": lambda: np.diag(training.var(0)),
        "factor analysis": lambda: _fit_factor_covariance(config, training),
    }
    models = {
        name: Gaussian(training.mean(0), covariance_fns[name]())
        for name in track_progress(covariance_fns, "Fitting")
    }
    if true_model:
        models["true model"] = true_model

    records = {
        name: {
            "rank": int(np.count_nonzero(model.eigenvalues)),
            "least_eigenvalue": model.eigenvalues[0],
            "training": model.compute_log_likelihood(training),
            "held_out": model.compute_log_likelihood(held_out),
        }
        for name, model in models.items()
    }
    full_model = models["full Gaussian"]
    ridge_scores = np.array(
        [full_model.compute_log_likelihood(x, _RIDGES) for x in (training, held_out)]
    )
    best_index = ridge_scores[1].argmax()
    records["full Gaussian, best ridge"] = {
        "rank": d,
        "least_eigenvalue": full_model.eigenvalues[0] + _RIDGES[best_index],
        "training": ridge_scores[0, best_index],
        "held_out": ridge_scores[1, best_index],
    }
    print(
        f"Log-likelihood per row; {n} rows of {d} columns fitted, {len(held_out)} held out."
    )
    print("A singular Gaussian has none. The ridge was chosen on the held-out rows.\n")
    print_records("model", records, training=".1f", held_out=".1f")
    return Findings(
        {"rows": n, "columns": d, "held_out_rows": len(held_out), **records},
        {"covariances": _plot_models(models, records, ridge_scores)},
    )


def _sample_factor_model(
    rng: np.random.Generator, config: Config
) -> tuple[Matrix, Matrix, Gaussian]:
    """Return training rows, held-out rows and the model that generated them."""
    d, n = config.columns, config.rows + _MAX_HELD_OUT_ROWS
    loadings, noise = rng.normal(size=(d, config.factors)), rng.uniform(0.2, 2, d)
    x = rng.normal(rng.normal(size=(n, config.factors)) @ loadings.T, np.sqrt(noise))
    true_model = Gaussian(np.zeros(d), loadings @ loadings.T + np.diag(noise))
    return x[: config.rows], x[config.rows :], true_model


def _split_user_data(
    rng: np.random.Generator, path: Path, row_count: int
) -> tuple[Matrix, Matrix]:
    """Return up to `row_count` training rows, and hold out at least a fifth of the rows.

    Columns that are constant in the training rows have no density, and are dropped.
    """
    x = load_user_data(path, min_rows=5, min_columns=3)
    order, row_count = rng.permutation(len(x)), min(row_count, len(x) - len(x) // 5)
    training, held_out = x[order[:row_count]], x[order[row_count:][:_MAX_HELD_OUT_ROWS]]
    varying_columns = np.flatnonzero(np.ptp(training, axis=0))
    columns = np.sort(rng.permutation(varying_columns)[:_MAX_COLUMNS])
    return training[:, columns].astype(float), held_out[:, columns].astype(float)


def _fit_factor_covariance(config: Config, x: Matrix) -> Float[np.ndarray, "d d"]:
    params = fa.fit(jax.random.key(config.seed), x - x.mean(0), config.factors).params
    loadings = np.asarray(params.loadings, float)
    return loadings @ loadings.T + np.diag(np.asarray(params.noise, float))


def _plot_models(
    models: dict[str, Gaussian],
    records: dict[str, Any],
    ridge_scores: Float[np.ndarray, "2 ridges"],
) -> Figure:
    figure, [[spectrum_ax, score_ax]] = create_subplots(1, 2, (5.6, 4.2))
    score_ax.semilogx(_RIDGES, ridge_scores[0], "C0:", label="full Gaussian, training rows")
    score_ax.semilogx(_RIDGES, ridge_scores[1], "C0", label="full Gaussian, held out")
    for j, (name, model) in enumerate(models.items()):
        indices, record = np.arange(1, len(model.eigenvalues) + 1), records[name]
        label = f"{name}, rank {record['rank']}"
        spectrum_ax.semilogy(indices, model.eigenvalues[::-1], f"C{j}", label=label)
        if name != "full Gaussian":
            score_ax.axhline(record["held_out"], c=f"C{j}", label=f"{name}, held out")
    held_out_scores = [record["held_out"] for record in records.values()]
    low, high = np.nanmin(held_out_scores), np.nanmax(held_out_scores)
    margin = 1.5 * max(high - low, 1)
    score_ax.set(
        title="Log-likelihood against the full Gaussian's ridge",
        xlabel="ridge, as a fraction of each column's variance",
        ylabel="log-likelihood per row",
        ylim=(low - margin, high + margin),
    )
    spectrum_ax.set(
        title="Spectrum of each model's correlation matrix",
        xlabel="eigenvalue index",
        ylabel="eigenvalue",
    )
    spectrum_ax.legend()
    score_ax.legend(loc="lower left", fontsize="small")
    return figure
