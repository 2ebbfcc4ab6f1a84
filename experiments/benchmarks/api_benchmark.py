"""Time calls on fitted models, variants of a fit and first calls. The config is `width`.

Warm calls are compared with their scikit-learn counterparts.
"""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.decomposition import PCA, FactorAnalysis, FastICA
from sklearn.mixture import GaussianMixture

from experiments.benchmarks.baselines import check_baselines, make_sklearn_estimator
from experiments.benchmarks.cases import Case, Matrix, Problem, make_problem
from experiments.benchmarks.solvers import make_fit_fn
from experiments.benchmarks.timing import time_call, time_interleaved
from experiments.compilation import run_in_fresh_process
from experiments.config import PositiveInt
from experiments.report import format_milliseconds, print_platform, print_table
from jaxunsup import fa, gmm, ica, kmeans, pca

COMPARISON_HEADER = ["call", "input", "ms", "scikit-learn ms", "ratio"]
_TRAINING_ROWS = 2000  # The fits are not timed, so a sample is enough.


@dataclasses.dataclass(frozen=True)
class Size:
    n: PositiveInt
    d: PositiveInt
    k: PositiveInt

    def as_case(self) -> Case:
        return Case("kmeans", "patches", self.n, self.d, self.k)


@dataclasses.dataclass(frozen=True)
class Variant:
    """A way to call a fit. Where jaxunsup uses `vmap`, scikit-learn runs a Python loop."""

    how: Literal["keys", "data sets", "float64", "weights", "NumPy input"]
    case: Case
    batch: PositiveInt = 32  # The number of keys or data sets.
    peer_tol: float = 1e-4  # For mixtures and FA; see `make_sklearn_estimator`.

    @property
    def title(self) -> str:
        is_batched = self.how in ("keys", "data sets")
        return f"vmap of fit, {self.batch} {self.how}" if is_batched else f"fit, {self.how}"


@dataclasses.dataclass(frozen=True)
class Config:
    repeats: PositiveInt
    sizes: list[Size]  # For the calls on a fitted model.
    variants: list[Variant]
    first_calls: list[Case]
    first_call_target: float  # In seconds.


class CallPair(NamedTuple):
    ours: Callable[[], Any]
    baseline: Callable[[], Any]


def run(config: Config) -> None:
    for variant in config.variants:
        check_baselines(dataclasses.replace(variant.case, peers=["scikit-learn"]))

    rows = []
    for size in config.sizes:
        case = size.as_case()
        for name, pair in _make_model_calls(make_problem(case).x, size.k).items():
            rows.append(time_pair(name, case.data_title, pair, config.repeats))
    for variant in config.variants:
        with jax.enable_x64(variant.how == "float64"):
            pair = _make_variant_calls(variant)
            rows.append(time_pair(variant.title, variant.case.title, pair, config.repeats))
    first_call_rows, target = [], config.first_call_target
    for case in config.first_calls:
        name, seconds = run_in_fresh_process(_time_first_fit, case)
        print(f"The first {name} took {seconds:.2f} s", file=sys.stderr)
        met = "yes" if seconds < target else "no"
        first_call_rows.append(
            [name, case.data_title, f"{seconds:.2f}", f"{target:g}", met]
        )

    print_platform()
    print_table(COMPARISON_HEADER, rows)
    print()
    print_table(["first call", "input", "s", "target", "met"], first_call_rows)


def time_pair(name: str, input_title: str, pair: CallPair, repeats: int) -> list[str]:
    """Time both calls, and return a table row for `COMPARISON_HEADER`."""
    seconds = time_interleaved(pair, repeats)
    our_ms, baseline_ms = map(format_milliseconds, seconds)
    print(f"{name}, {input_title}: {our_ms} ms against {baseline_ms}", file=sys.stderr)
    return [name, input_title, our_ms, baseline_ms, f"{seconds[1] / seconds[0]:.2f}"]


def _make_model_calls(host_x: Matrix, k: int) -> dict[str, CallPair]:
    """Return calls on fitted models, for which both libraries hold the same params."""
    key, x, n = jax.random.key(0), jnp.asarray(host_x), len(host_x)
    sample = host_x[:_TRAINING_ROWS]
    # With the default `reg_covar`, GaussianMixture fails in float32.
    classes = KMeans, partial(GaussianMixture, reg_covar=1), FactorAnalysis, PCA, FastICA
    with warnings.catch_warnings(action="ignore"):  # The fits need not converge.
        sk_kmeans, sk_gmm, sk_fa, sk_pca, sk_ica = (
            estimator_class(k, random_state=0).fit(sample) for estimator_class in classes
        )
    as_float32 = partial(jnp.asarray, dtype=jnp.float32)
    params: dict[Any, Any] = {
        kmeans: kmeans.Params(as_float32(sk_kmeans.cluster_centers_)),
        gmm: gmm.Params(
            as_float32(np.log(sk_gmm.weights_)),
            as_float32(sk_gmm.means_),
            as_float32(np.linalg.cholesky(sk_gmm.covariances_)),
        ),
        fa: fa.Params(
            as_float32(sk_fa.mean_),
            as_float32(sk_fa.components_.T),
            as_float32(sk_fa.noise_variance_),
        ),
        pca: pca.fit(sample, k).params,
        ica: ica.init(key, sample, k)._replace(unmixing=as_float32(sk_ica.components_)),
    }
    pairs = {
        _format_function_name(model, name): CallPair(
            partial(getattr(model, name), params[model], x), partial(baseline_fn, host_x)
        )
        for model, name, baseline_fn in [
            (kmeans, "predict", sk_kmeans.predict),
            (kmeans, "transform", sk_kmeans.transform),
            (kmeans, "loss", sk_kmeans.score),
            (gmm, "predict", sk_gmm.predict),
            (gmm, "log_prob", sk_gmm.score_samples),
            (gmm, "e_step", sk_gmm.predict_proba),
            (fa, "transform", sk_fa.transform),
            (fa, "log_prob", sk_fa.score_samples),
            (pca, "transform", sk_pca.transform),
            (ica, "transform", sk_ica.transform),
        ]
    }
    scores = sk_pca.transform(host_x)
    pairs["pca.inverse_transform"] = CallPair(
        partial(pca.inverse_transform, params[pca], jnp.asarray(scores)),
        partial(sk_pca.inverse_transform, scores),
    )
    pairs["kmeans.init"] = CallPair(
        partial(kmeans.init, key, x, k), partial(kmeans_plusplus, host_x, k, random_state=0)
    )
    pairs["kmeans.predict, NumPy input"] = CallPair(
        partial(kmeans.predict, params[kmeans], host_x), partial(sk_kmeans.predict, host_x)
    )
    pairs["gmm.sample"] = CallPair(
        partial(gmm.sample, key, params[gmm], n), partial(sk_gmm.sample, n)
    )
    return dict(sorted(pairs.items()))


def _make_variant_calls(variant: Variant) -> CallPair:
    case, batch_size = variant.case, variant.batch
    host_x = make_problem(case).x.astype(float if variant.how == "float64" else np.float32)
    problem, x = Problem(case, host_x), jnp.asarray(host_x)
    _, fit_fn = make_fit_fn(problem)
    estimator = make_sklearn_estimator(problem, variant.peer_tol)
    match variant.how:
        case "keys":
            keys = jax.random.split(jax.random.key(0), batch_size)
            fit_each_key = jax.jit(
                jax.vmap(lambda key, x: make_fit_fn(problem, key)[1](x), (0, None))
            )
            return CallPair(
                lambda: fit_each_key(keys, x),
                lambda: [
                    estimator.set_params(random_state=seed).fit(host_x)
                    for seed in range(batch_size)
                ],
            )
        case "data sets":
            rows = make_problem(dataclasses.replace(case, n=batch_size * case.n)).x
            host_batch = rows.reshape(batch_size, *host_x.shape)
            batch, fit_each_dataset = jnp.asarray(host_batch), jax.jit(jax.vmap(fit_fn))
            return CallPair(
                lambda: fit_each_dataset(batch),
                lambda: [estimator.fit(dataset) for dataset in host_batch],
            )
        case "weights":  # In scikit-learn, only K-means takes `sample_weight`.
            host_weights = 0.5 + np.random.default_rng(0).random(case.n, np.float32)
            weights = jnp.asarray(host_weights)
            return CallPair(
                lambda: fit_fn(x, sample_weight=weights),
                lambda: estimator.fit(host_x, sample_weight=host_weights),
            )
        case "float64":
            return CallPair(lambda: fit_fn(x), lambda: estimator.fit(host_x))
        case "NumPy input":
            return CallPair(lambda: fit_fn(host_x), lambda: estimator.fit(host_x))


def _time_first_fit(case: Case) -> tuple[str, float]:
    """Return the fit's name, and the seconds to initialize JAX, compile and run it."""
    problem = make_problem(case)
    # `make_fit_fn` initializes JAX's backend, so its first call is inside the timed call.
    seconds, _ = time_call(lambda: make_fit_fn(problem)[1](problem.x))
    model, _ = make_fit_fn(problem)
    return _format_function_name(model, "fit"), seconds


def _format_function_name(model: ModuleType, name: str) -> str:
    return f"{model.__name__.removeprefix('jaxunsup.')}.{name}"
