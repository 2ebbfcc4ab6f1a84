"""Time metrics, sweeps over k and estimators against their scikit-learn counterparts."""

import dataclasses
import importlib
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import cluster, decomposition, mixture, preprocessing
from sklearn import metrics as sk_metrics

from experiments.benchmarks.api_benchmark import (
    COMPARISON_HEADER,
    CallPair,
    Size,
    time_pair,
)
from experiments.benchmarks.cases import Matrix, make_problem
from experiments.benchmarks.timing import time_call
from experiments.compilation import run_in_fresh_process
from experiments.config import PositiveInt
from experiments.report import print_platform, print_table
from jaxunsup import estimators, gmm, kmeans, metrics, pca, selection

# `kmeans.fit` runs restarts and a local search by default.
_make_sklearn_kmeans = partial(cluster.KMeans, n_init=10, random_state=0)
_SWEEP_KS = range(2, 11)
_SILHOUETTE_SAMPLE_SIZE = 8192  # The sample that `selection.sweep` scores on large data.


@dataclasses.dataclass(frozen=True)
class Config:
    repeats: PositiveInt
    sizes: list[Size]
    first_sweeps: list[Literal["kmeans", "gmm", "fa"]]  # Timed on `sizes[0]`.
    first_sweep_target: float  # In seconds.


def run(config: Config) -> None:
    rows = []
    for size in config.sizes:
        input_title = f"{size.n} x {size.d}, k={size.k}"
        for name, pair in _make_calls(make_problem(size.as_case()).x, size.k).items():
            rows.append(time_pair(name, input_title, pair, config.repeats))
    first_sweep_rows, target = [], config.first_sweep_target
    for model in config.first_sweeps:
        times = [
            run_in_fresh_process(_time_first_sweep, model, config.sizes[0])
            for _ in range(config.repeats)
        ]
        time_range = f"{min(times):.1f} to {max(times):.1f}"
        met = f"{sum(seconds < target for seconds in times)} of {len(times)}"
        first_sweep_rows.append([model, time_range, f"{target:g}", met])
    print_platform()
    print_table(COMPARISON_HEADER, rows)
    print()
    print_table(["first sweep", "s", "target", "met"], first_sweep_rows)


def _time_first_sweep(model_name: str, size: Size) -> float:
    model = importlib.import_module(f"jaxunsup.{model_name}")
    x = make_problem(size.as_case()).x
    return time_call(
        lambda: selection.sweep(model, jax.random.key(0), x, _SWEEP_KS)
    ).seconds


def _make_calls(host_x: Matrix, k: int) -> dict[str, CallPair]:
    key, x = jax.random.key(0), jnp.asarray(host_x)
    labels = kmeans.predict(kmeans.fit(key, x, k).params, x)
    host_labels, sk_pca = np.asarray(labels), decomposition.PCA(k).fit(host_x.astype(float))
    pairs = {
        f"metrics.{metric_fn.__name__}": CallPair(
            partial(metric_fn, x, labels, k), partial(baseline_fn, host_x, host_labels)
        )
        for metric_fn, baseline_fn in [
            (metrics.silhouette, sk_metrics.silhouette_score),
            (metrics.calinski_harabasz, sk_metrics.calinski_harabasz_score),
            (metrics.davies_bouldin, sk_metrics.davies_bouldin_score),
        ]
    }
    pairs["metrics.adjusted_rand"] = CallPair(
        partial(metrics.adjusted_rand, labels, labels[::-1], k),
        partial(sk_metrics.adjusted_rand_score, host_labels, host_labels[::-1]),
    )
    pairs["pca.log_prob"] = CallPair(
        partial(pca.log_prob, pca.fit(x, k).params, x),
        partial(sk_pca.score_samples, host_x),
    )
    pairs["cosine kmeans.fit"] = CallPair(
        partial(kmeans.fit, key, x - x.mean(0)[None], k, metric="cosine"),
        lambda: _make_sklearn_kmeans(k).fit(
            preprocessing.normalize(host_x - host_x.mean(0))
        ),
    )
    pairs["sweep of kmeans"] = CallPair(
        partial(selection.sweep, kmeans, key, x, _SWEEP_KS),
        partial(_sweep_sklearn_kmeans, host_x),
    )
    pairs["sweep of diagonal gmm"] = CallPair(
        partial(selection.sweep, gmm, key, x, _SWEEP_KS, covariance="diag", n_init=1),
        partial(_sweep_sklearn_mixtures, host_x),
    )
    for name, baseline_class in [
        ("KMeans", _make_sklearn_kmeans),
        ("PCA", decomposition.PCA),
        ("ICA", decomposition.FastICA),
    ]:
        pairs[f"estimators.{name}"] = CallPair(
            partial(getattr(estimators, name)(k, random_state=0).fit_transform, host_x),
            partial(baseline_class(k, random_state=0).fit_transform, host_x),
        )
    return pairs


def _sweep_sklearn_kmeans(x: Matrix) -> list[float]:
    fits = (_make_sklearn_kmeans(k).fit(x) for k in _SWEEP_KS)
    size = _SILHOUETTE_SAMPLE_SIZE if len(x) > 2 * _SILHOUETTE_SAMPLE_SIZE else None
    return [sk_metrics.silhouette_score(x, fit.labels_, sample_size=size) for fit in fits]


def _sweep_sklearn_mixtures(x: Matrix) -> list[float]:
    options = {"covariance_type": "diag", "reg_covar": 1, "random_state": 0}
    return [mixture.GaussianMixture(k, **options).fit(x).bic(x) for k in _SWEEP_KS]
