"""Measure how well the default mixture fit, and scikit-learn's, recover known clusters."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Int
from numpy.random import Generator
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from experiments.benchmarks.cases import Covariance, Matrix
from experiments.config import ConfigError, PositiveInt, Seed
from experiments.report import Findings, print_platform, print_records, track_progress
from jaxunsup import FitWarning, gmm

type Labels = Int[np.ndarray, " n"]

_REPEATS_PER_UNIT_WEIGHT = 10  # Rounding to whole rows changes a weight by under 0.1.


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    repeats: PositiveInt  # The number of data sets from each family.
    covariance: Covariance = "full"
    only: list[str] = dataclasses.field(default_factory=list)  # Family names.


@dataclasses.dataclass(frozen=True)
class Family:
    """Unit-variance Gaussian clusters with random centers, modified by `distort_fn`."""

    row_count: int
    column_count: int
    proportions: tuple[float, ...]
    center_std: float  # The standard deviation of the centers in each column.
    distort_fn: Callable[[Generator, Matrix, Matrix, Labels], Matrix] | None = None
    is_weighted: bool = False

    def sample_rows(self, rng: Generator) -> tuple[Matrix, Labels]:
        """Return `row_count` training rows, followed by as many held-out rows."""
        k, proportions = len(self.proportions), np.array(self.proportions)
        labels = rng.choice(k, 2 * self.row_count, p=proportions / proportions.sum())
        centers = self.center_std * rng.normal(size=(k, self.column_count))[labels]
        noise = rng.normal(size=centers.shape)
        x = centers + noise
        if self.distort_fn:
            x = self.distort_fn(rng, centers, noise, labels)
        return x.astype(np.float32), labels


def _correlate_noise(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    d = noise.shape[1]
    mixing = rng.normal(size=(labels.max() + 1, d, d)) / d**0.5
    return centers + np.einsum("nij,nj->ni", mixing[labels], noise)


def _vary_stds(rng: Generator, centers: Matrix, noise: Matrix, labels: Labels) -> Matrix:
    return centers + noise * np.geomspace(0.2, 2, labels.max() + 1)[labels, None]


def _nest_clusters(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    """Put the first cluster, three times narrower, at the center of the second."""
    return np.where(
        labels[:, None] == 0, centers[labels == 1][:1] + noise / 3, centers + noise
    )


def _vary_units(rng: Generator, centers: Matrix, noise: Matrix, labels: Labels) -> Matrix:
    return (centers + noise) * rng.lognormal(0, 2, (1, noise.shape[1]))


def _add_one_hot(rng: Generator, centers: Matrix, noise: Matrix, labels: Labels) -> Matrix:
    return np.c_[(centers + noise)[:, :-3], np.eye(3)[rng.integers(3, size=len(noise))]]


def _add_flags(rng: Generator, centers: Matrix, noise: Matrix, labels: Labels) -> Matrix:
    return np.c_[(centers + noise)[:, :-2], rng.random((len(noise), 2)) < [0.005, 0.2]]


def _round_to_ratings(rng: Generator, centers: Matrix, noise: Matrix, _: Labels) -> Matrix:
    return np.clip(np.rint(3 + 0.7 * (centers + noise)), 1, 5)


def _binarize_values(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    return (centers + noise > 0).astype(float)


def _sample_counts(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    return rng.poisson(3 * np.exp(centers)).astype(float)


def _inflate_zeros(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    is_zero = rng.random(noise.shape) < rng.uniform(0.05, 0.4) * (np.arange(6) < 2)
    return np.where(is_zero, 0, centers + noise)


def _zero_one_cluster(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    return np.where(np.outer(labels == 0, np.arange(6) == 0), 0, centers + noise)


def _saturate_values(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    x = centers + noise
    return np.minimum(x, np.quantile(x, rng.uniform(0.75, 0.95), axis=0))


def _add_skewed_noise(
    rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    return centers + rng.exponential(size=noise.shape)


def _add_student_t_noise(
    dof: float, rng: Generator, centers: Matrix, noise: Matrix, labels: Labels
) -> Matrix:
    return centers + noise / np.sqrt(rng.chisquare(dof, (len(noise), 1)) / dof)


FAMILIES = {
    "round": Family(600, 6, (1, 1, 1, 1), 2),
    "correlated": Family(600, 6, (1, 1, 1, 1), 1.5, _correlate_noise),
    "unequal widths": Family(600, 6, (1, 1, 1, 1), 1.5, _vary_stds),
    "nested": Family(600, 6, (1, 1, 1, 1), 2, _nest_clusters),
    "unequal units": Family(600, 6, (1, 1, 1, 1), 2, _vary_units),
    "120 x 20": Family(120, 20, (1, 1, 1), 1),
    "400 x 50": Family(400, 50, (1, 1, 1), 1),
    "120 x 50": Family(120, 50, (1, 1, 1), 1),
    "300 x 20, correlated": Family(300, 20, (1, 1, 1), 1, _correlate_noise),
    "one-hot": Family(600, 6, (1, 1, 1, 1), 4, _add_one_hot),
    "flags": Family(600, 6, (1, 1, 1, 1), 3, _add_flags),
    "ratings": Family(600, 6, (1, 1, 1, 1), 1.5, _round_to_ratings),
    "binary": Family(600, 20, (1, 1, 1), 1, _binarize_values),
    "counts": Family(600, 6, (1, 1, 1, 1), 1, _sample_counts),
    "zero-inflated": Family(600, 6, (1, 1, 1, 1), 3, _inflate_zeros),
    "constant in a cluster": Family(600, 6, (1, 1, 1, 1), 3, _zero_one_cluster),
    "saturated": Family(600, 6, (1, 1, 1, 1), 3, _saturate_values),
    "weighted": Family(150, 6, (1, 1, 1, 1), 2, is_weighted=True),
    "Student-t, 3 dof": Family(
        600, 6, (1, 1, 1, 1), 3, functools.partial(_add_student_t_noise, 3)
    ),
    "Student-t, 6 dof": Family(
        600, 6, (1, 1, 1, 1), 2, functools.partial(_add_student_t_noise, 6)
    ),
    "skewed": Family(600, 6, (1, 1, 1, 1), 2, _add_skewed_noise),
    "unequal sizes": Family(600, 6, (70, 20, 7, 3), 2.5),
    "unequal sizes, 400 x 20": Family(400, 20, (75, 17, 8), 1),
}


def run(config: Config) -> Findings:
    for name in config.only:
        if name not in FAMILIES:
            raise ConfigError(f"no family {name!r}; choose from {[*FAMILIES]}")
    seeds = range(config.seed, config.seed + config.repeats)
    results = {
        name: np.array([compare_fits(FAMILIES[name], s, config.covariance) for s in seeds])
        for name in track_progress(config.only or [*FAMILIES], "families")
    }
    results["all"] = np.concatenate([*results.values()])
    # Use the median loss: a component at the variance floor can give one held-out row a
    # loss of millions.
    records = {
        name: {
            "ARI": scores[:, 0].mean(),
            "scikit-learn ARI": scores[:, 1].mean(),
            "median held-out loss": np.median(scores[:, 2]),
            "scikit-learn loss": np.median(scores[:, 3]),
        }
        for name, scores in results.items()
    }
    print_platform()
    print_records("family", records, **{"ARI": ".3f", "scikit-learn ARI": ".3f"})
    return Findings(records)


def compare_fits(family: Family, seed: int, covariance: Covariance) -> list[float]:
    """Return jaxunsup's and scikit-learn's adjusted Rand index, then held-out loss."""
    rng, n, k = np.random.default_rng(seed), family.row_count, len(family.proportions)
    x, labels = family.sample_rows(rng)
    train, held_out, weight, repeats = x[:n], x[n:], None, np.ones(n, int)
    if family.is_weighted:
        weight = rng.lognormal(0, 0.6, n)
        # scikit-learn's mixtures take no weights, so it gets repeated rows.
        repeats = np.ceil(_REPEATS_PER_UNIT_WEIGHT * weight).astype(int)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)
        key = jax.random.key(seed)
        params = gmm.fit(key, train, k, covariance=covariance, sample_weight=weight).params
        baseline = GaussianMixture(k, covariance_type=covariance, random_state=seed)
        baseline.fit(train.astype(float).repeat(repeats, axis=0))
    return [
        adjusted_rand_score(labels[:n], gmm.predict(params, train)),
        adjusted_rand_score(labels[:n], baseline.predict(train.astype(float))),
        float(gmm.loss(params, held_out)),
        -baseline.score(held_out.astype(float)),
    ]
