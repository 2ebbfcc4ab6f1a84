"""PCA retains more variance in k dimensions than any other linear projection."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.datasets import load_digits

from experiments.config import ConfigError, PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import (
    EXAMPLE_ROW_COUNT,
    create_subplots,
    plot_example_rows,
)
from jaxunsup import pca, plot, standardize

_ERROR_LABELS = {
    "error": "principal components",
    "error_of_widest_columns": "highest-variance columns",
    "error_of_random_directions": "random directions",
}


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    ks: list[PositiveInt]
    standardize: bool = False
    data: Path | None = None


def run(config: Config) -> Findings:
    x = load_user_data(config.data, min_columns=2) if config.data else load_digits().data
    x = np.asarray(standardize(x)[0]) if config.standardize else x
    (n, d), rng = x.shape, np.random.default_rng(config.seed)
    if not config.ks:
        raise ConfigError("'ks' must hold at least one number of components")
    ks = sorted({min(k, n - 1, d - 1) for k in config.ks})  # A larger k compresses nothing.
    full_params = pca.fit(x, ks[-1]).params
    column_variances = np.sort(x.var(0, dtype=float))[::-1]
    total_variance = column_variances.sum()
    random_directions = np.linalg.qr(rng.normal(size=(d, ks[-1])))[0]
    random_variances = (x @ random_directions).var(0)

    records, examples = {}, {"Original": x}
    for k in track_progress(ks, "Compressing"):
        params = pca.truncate(full_params, k)
        reconstructed = np.asarray(pca.inverse_transform(params, pca.transform(params, x)))
        squared_error = np.square(x - reconstructed, dtype=float).mean(0).sum()
        stored_count = n * k + k * d + d  # The scores, the components and the mean.
        records[str(k)] = record = {
            "size": stored_count / (n * d),
            "variance_kept": float(params.explained_variance_ratio.sum()),
            "error": squared_error / total_variance,
            "error_of_widest_columns": column_variances[k:].sum() / total_variance,
            "error_of_random_directions": 1 - random_variances[:k].sum() / total_variance,
        }
        title = (
            f"k = {k}: {record['size']:.0%} of the original size, "
            f"{record['error']:.0%} of the variance lost"
        )
        examples[title] = reconstructed[:EXAMPLE_ROW_COUNT]

    print(f"{n} rows of {d} columns. Errors are squared, as fractions of the variance.\n")
    print_records("k", records, **dict.fromkeys(record, "z.1%"))
    figures = {
        "errors": _plot_errors(full_params, records),
        "rebuilt": plot_example_rows(examples),
    }
    return Findings(records, figures)


def _plot_errors(params: pca.Params, records: dict[str, dict[str, Any]]) -> Figure:
    figure, [[scree_ax, error_ax]] = create_subplots(1, 2, (5.2, 4))
    plot.scree(params, ax=scree_ax).set_title("Variance explained by each component")
    for name, label in _ERROR_LABELS.items():
        errors = [record[name] for record in records.values()]
        error_ax.plot(list(map(int, records)), errors, "o-", label=label)
    error_ax.set(
        title="Reconstruction error of each projection",
        xlabel="dimensions kept, k",
        ylabel="variance lost",
        ylim=(0, 1.03),
    )
    error_ax.yaxis.set_major_formatter(PercentFormatter(1))
    error_ax.legend()
    return figure
