"""Three data sets on which K-means fails and a Gaussian mixture succeeds."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from experiments.config import PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import (
    create_subplots,
    estimate_silhouette,
    make_rotation_matrix,
    sample_gaussian_clusters,
)
from jaxunsup import gmm, kmeans, metrics, plot, standardize

# The rows, and their true labels if known.
Dataset = tuple[Float[np.ndarray, "n d"], Int[np.ndarray, " n"] | None]


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    k: PositiveInt
    data: Path | None = None


def run(config: Config) -> Findings:
    key, k = jax.random.key(config.seed), config.k
    datasets: dict[str, Dataset]
    if config.data:
        datasets = {config.data.name: (load_user_data(config.data, min_rows=k + 1), None)}
    else:
        datasets = _sample_failure_cases(np.random.default_rng(config.seed))
    figure, axes = create_subplots(2, len(datasets), (6, 4) if config.data else (4.2, 2.5))
    records: dict[str, Any] = {}
    for name, column_axes in zip(track_progress(datasets, "Fitting"), axes.T, strict=True):
        x, true_labels = datasets[name]
        z = standardize(x)[0]
        kmeans_params = kmeans.fit(key, x, k).params
        gmm_params = gmm.fit(key, x, k).params
        labels = {
            "kmeans": kmeans.predict(kmeans_params, x),
            "standardized_kmeans": kmeans.predict(kmeans.fit(key, z, k).params, z),
            "mixture": gmm.predict(gmm_params, x),
        }
        reference_labels = labels["mixture"] if true_labels is None else true_labels
        records[name] = scores = {
            method: metrics.adjusted_rand(reference_labels, labels[method])
            for method in labels
        }
        kmeans_title = f"K-means: adjusted Rand {scores['kmeans']:z.2f}"
        gmm_title = f"Mixture: adjusted Rand {scores['mixture']:z.2f}"
        if true_labels is None:
            records["silhouette"] = {
                method: estimate_silhouette(x, labels[method]) for method in labels
            }
            kmeans_title += " to the mixture"
            gmm_title = "Mixture: full covariances"

        kmeans_ax, gmm_ax = column_axes
        plot.clusters(kmeans_params, x, ax=kmeans_ax).set_title(kmeans_title, size=11)
        plot.clusters(gmm_params, x, ax=gmm_ax).set_title(gmm_title, size=11)
        kmeans_ax.annotate(
            name,
            xy=(0.5, 1),
            xytext=(0, 24),
            xycoords="axes fraction",
            textcoords="offset points",
            ha="center",
            size=13,
            weight="bold",
        )
        if true_labels is not None:
            for ax in column_axes:
                ax.set(xlabel="", ylabel="", xlim=gmm_ax.get_xlim(), ylim=gmm_ax.get_ylim())

    reference_name = "mixture's" if config.data else "true"
    print(f"Adjusted Rand to the {reference_name} labels:\n")
    print_records("data", records, **dict.fromkeys(labels, "z.2f"))
    return Findings(records, {"failures": figure})


def _sample_failure_cases(rng: np.random.Generator) -> dict[str, Dataset]:
    """Each has 900 rows in three clusters, so that they share compiled programs."""
    unscaled = sample_gaussian_clusters(
        rng, means=[[-70, 0], [70, 1], [-70, 2]], stds=[50, 0.13], sizes=[300] * 3
    )
    elongated_x, elongated_labels = sample_gaussian_clusters(
        rng, means=[[0, 0], [0, 2], [0, 4]], stds=[4, 0.27], sizes=[300] * 3
    )
    unequal = sample_gaussian_clusters(
        rng,
        means=[[0, 0], [13, 2], [13, -2]],
        stds=[[4.0], [0.5], [0.5]],
        sizes=[600, 150, 150],
    )
    return {
        "Unscaled features": unscaled,
        "Elongated clusters": (elongated_x @ make_rotation_matrix(20).T, elongated_labels),
        "Unequal densities": unequal,
    }
