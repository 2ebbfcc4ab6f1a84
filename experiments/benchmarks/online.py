"""Compare one pass of online updates with `fit`, `fit_stream` and scikit-learn."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.cluster import MiniBatchKMeans
from sklearn.decomposition import IncrementalPCA

from experiments.benchmarks.cases import Case, Problem, make_problem
from experiments.benchmarks.reference_losses import get_reference_loss
from experiments.benchmarks.solvers import Solver, get_solution_arrays
from experiments.benchmarks.timing import time_call, time_interleaved
from experiments.config import ConfigError, PositiveInt
from experiments.report import format_milliseconds, print_platform, print_table
from jaxunsup import gmm, kmeans, pca

_MODELS: dict[str, Any] = {"kmeans": kmeans, "gmm": gmm, "pca": pca}


@dataclasses.dataclass(frozen=True)
class OnlineCase:
    batch: PositiveInt  # The number of rows in a batch.
    case: Case
    decay: float = 1.0


@dataclasses.dataclass(frozen=True)
class Config:
    repeats: PositiveInt
    cases: list[OnlineCase]


def run(config: Config) -> None:
    for online_case in config.cases:
        case = online_case.case
        if case.job not in _MODELS or case.n < 2 * online_case.batch:
            raise ConfigError(
                f"'{case.title}' needs at least two batches, and a job in {[*_MODELS]}"
            )
    rows = [row for case in config.cases for row in _measure_case(case, config.repeats)]
    print_platform()
    print_table(["case", "method", "ms", "loss above fit's"], rows)


def _measure_case(online_case: OnlineCase, repeats: int) -> list[list[str]]:
    case, batch_size = online_case.case, online_case.batch
    title = f"{case.title}, batches of {batch_size}"
    print(f"Timing {title}...", file=sys.stderr)
    problem, reference = make_problem(case), get_reference_loss(case)
    x = np.random.default_rng(0).permutation(problem.x)
    batches = x[: case.n - case.n % batch_size].reshape(-1, batch_size, case.d)
    solvers = _make_jaxunsup_solvers(problem, batches, online_case.decay)
    solvers |= _make_sklearn_solvers(case, batches)
    losses = {
        name: reference.evaluate_solution(problem, get_solution(time_call(fit).result))
        for name, (fit, get_solution, _) in solvers.items()
    }
    times = time_interleaved([solver.fit for solver in solvers.values()], repeats)
    return [
        [
            title if name == "fit" else "",
            name,
            format_milliseconds(seconds),
            reference.format_excess(losses[name], losses["fit"]),
        ]
        for name, seconds in zip(solvers, times, strict=True)
    ]


def _make_jaxunsup_solvers(
    problem: Problem, batches: np.ndarray, decay: float
) -> dict[str, Solver]:
    case, model = problem.case, _MODELS[problem.case.job]
    key_args = () if model is pca else (jax.random.key(0),)
    options = {"covariance": case.covariance} if model is gmm else {}
    step_fn = functools.partial(model.online_step, decay=decay)
    device_batches = jnp.asarray(batches)

    def init_state(batches: Any, **init_options: Any) -> Any:
        return model.online_init(*key_args, batches[0], case.k, **options, **init_options)

    def run_python_loop(**init_options: Any) -> Any:
        return functools.reduce(step_fn, batches[1:], init_state(batches, **init_options))

    @jax.jit
    def run_scan(batches: jax.Array) -> Any:
        state = init_state(batches)
        return jax.lax.scan(lambda *args: (step_fn(*args), None), state, batches[1:])[0]

    calls: dict[str, Callable[[], Any]] = {
        "fit": lambda: model.fit(*key_args, problem.x, case.k, **options),
        "fit_stream": lambda: model.fit_stream(*key_args, batches, case.k, **options),
        "online, in a scan": lambda: run_scan(device_batches),
        "online, in Python": run_python_loop,
    }
    if model is kmeans:
        calls["the same, refine=False"] = functools.partial(run_python_loop, refine=False)
    return {
        name: Solver(call, lambda result: get_solution_arrays(result.params))
        for name, call in calls.items()
    }


def _make_sklearn_solvers(case: Case, batches: np.ndarray) -> dict[str, Solver]:
    def fit_batches(estimator: Any) -> Any:
        for batch in batches:
            estimator.partial_fit(batch)
        return estimator

    if case.job == "kmeans":
        solver = Solver(
            lambda: fit_batches(
                MiniBatchKMeans(case.k, random_state=0, compute_labels=False)
            ),
            lambda estimator: (estimator.cluster_centers_,),
        )
        return {"MiniBatchKMeans": solver}
    if case.job == "pca":
        solver = Solver(
            lambda: fit_batches(IncrementalPCA(case.k)),
            lambda estimator: (estimator.components_,),
        )
        return {"IncrementalPCA": solver}
    return {}
