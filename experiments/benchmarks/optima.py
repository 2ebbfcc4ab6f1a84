"""Compare the default K-means fit, and scikit-learn's, with the best known loss J."""

import dataclasses
import json
import sys
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from sklearn.cluster import KMeans

from experiments.benchmarks.reference_losses import compute_distortion
from experiments.config import ConfigError, PositiveInt
from experiments.datasets import find_reference_file, load_reference_set, report_read_errors
from experiments.report import print_platform, print_table
from jaxunsup import kmeans


@dataclasses.dataclass(frozen=True)
class Config:
    """The targets bound the excess of J, as a fraction of the best known J."""

    keys: PositiveInt  # The number of random keys for each problem.
    overall_target: float  # For the mean over all problems.
    problem_target: float  # For each problem's mean over the keys.
    only: list[str] = dataclasses.field(default_factory=list)  # Data set names.


def run(config: Config) -> None:
    with report_read_errors(path := find_reference_file("references.json"), "a JSON file"):
        references = json.loads(path.read_text("utf-8"))
    best_losses = {
        name: _find_best_losses(entry) for name, entry in references["datasets"].items()
    }
    names = [name for name in best_losses if best_losses[name]]
    for name in config.only:
        if name not in names:
            raise ConfigError(f"no K-means problem on {name!r}; choose from {names}")
    datasets = {name: load_reference_set(name) for name in config.only or names}

    rows, excesses = [], []
    for name, x in datasets.items():
        for k, best_loss in best_losses[name].items():
            excesses.append(_compute_losses(x, k, config.keys) / best_loss - 1)
            title = f"{name} {len(x)} x {x.shape[1]}, k={k}"
            rows.append(_format_row(title, excesses[-1], config.problem_target))
            print(*rows[-1], sep="  ", file=sys.stderr)
    rows.append(_format_row("all", np.concatenate(excesses), config.overall_target))
    print_platform()
    header = ["problem", "mean", "worst", "scikit-learn mean", "its worst", "target", "met"]
    print_table(header, rows)


def _find_best_losses(entry: dict[str, Any]) -> dict[int, float]:
    """Return the minimum J for each k among a data set's reference results."""
    published = entry.get("kmeans_published_optimum", {})
    candidates = [(int(k), optimum["sse"]) for k, optimum in published.items()]
    candidates += [
        (int(k), loss) for k, loss in entry.get("hg_means", {}).get("sse", {}).items()
    ]
    if lloyd := entry.get("lloyd_from_label_means"):
        candidates.append((lloyd["k"], lloyd["sse"]))
    return {
        k: min(loss for other_k, loss in candidates if other_k == k)
        for k, _ in sorted(candidates)
    }


def _compute_losses(x: np.ndarray, k: int, key_count: int) -> Float[np.ndarray, "keys 2"]:
    """Return jaxunsup's J and scikit-learn's, fitted in float32 and scored in float64."""
    x32, x64 = x.astype(np.float32), x.astype(float)
    centroid_pairs = [
        (
            kmeans.fit(jax.random.key(seed), x32, k).params.centroids,
            KMeans(k, random_state=seed).fit(x32).cluster_centers_,
        )
        for seed in range(key_count)
    ]
    losses = [
        [compute_distortion(x64, np.asarray(c, float)) for c in pair]
        for pair in centroid_pairs
    ]
    return len(x) * np.array(losses)


def _format_row(
    title: str, excesses: Float[np.ndarray, "runs 2"], target: float
) -> list[str]:
    ours, baseline = excesses.T
    statistics = (ours.mean(), ours.max(), baseline.mean(), baseline.max())
    met = "yes" if ours.mean() <= target else "no"
    return [title, *(f"{value:z.2%}" for value in statistics), f"{target:.1%}", met]
