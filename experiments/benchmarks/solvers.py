"""The interface through which any library is timed, and jaxunsup's solver for each job."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from experiments.benchmarks.cases import Problem
from jaxunsup import Fit, fa, gmm, ica, kmeans, pca, shard, zca


class Solver(NamedTuple):
    """One library's fit of one problem.

    Attributes:
        fit: The call to time. Its data is already on the device that computes.
        get_solution: Maps the result of `fit` to the arguments of the reference loss.
        compiles: Whether the first call compiles, which excludes it from the timings.
    """

    fit: Callable[[], Any]
    get_solution: Callable[[Any], tuple[Any, ...]]
    compiles: bool = False


def make_jaxunsup_solver(problem: Problem, *, sharded: bool) -> Solver:
    x, weights = shard(problem.x) if sharded else (jnp.asarray(problem.x), None)
    if problem.case.job == "kmeans-init":
        key, k = jax.random.key(0), problem.case.k
        init_fn = partial(kmeans.init, key, x, k, sample_weight=weights)
        return Solver(init_fn, get_solution_arrays, compiles=True)
    _, fit_fn = make_fit_fn(problem)
    options = {"fused": True} if problem.case.fused else {}
    return Solver(
        lambda: fit_fn(
            x, sample_weight=weights, precision=problem.case.precision, **options
        ),
        lambda fit: get_solution_arrays(fit.params),
        compiles=True,
    )


def make_fit_fn(
    problem: Problem, key: jax.Array | None = None
) -> tuple[ModuleType, Callable[..., Fit[Any]]]:
    """Return the job's model, and its fit as a function of the data and options."""
    case, key = problem.case, jax.random.key(0) if key is None else key
    k, n_init, max_iter = case.k, case.n_init or None, case.max_iter
    match case.job:
        case "lloyd":
            params = kmeans.Params(jnp.asarray(problem.initial_centroids))
            return kmeans, partial(kmeans.fit_from, params, max_iter=max_iter, tol=0)
        case "kmeans":
            return kmeans, partial(kmeans.fit, key, k=k, n_init=n_init, metric=case.metric)
        case "kmeans-init":
            raise ValueError("the kmeans-init job is not a fit")
        case "kmeans-restarts":
            return kmeans, partial(kmeans.fit, key, k=k, n_init=n_init, refine=False)
        case "gmm":
            return gmm, partial(gmm.fit_from, problem.initial_mixture, max_iter=max_iter)
        case "gmm-restarts":
            return gmm, partial(
                gmm.fit, key, k=k, n_init=n_init, refine=False, covariance=case.covariance
            )
        case "fa":
            return fa, partial(fa.fit, key, k=k)
        case "pca":
            return pca, partial(pca.fit, k=k)
        case "logistic-ica":
            return ica, partial(ica.fit, key, k=k, n_init=n_init, density="logistic")
        case "ica":
            return ica, partial(ica.fit, key, k=k, n_init=n_init)
        case "zca":
            return zca, zca.fit


def get_solution_arrays(params: Any) -> tuple[Any, ...]:
    """Return the arrays of jaxunsup's `params` that the reference loss takes."""
    match params:
        case kmeans.Params():
            return (params.centroids,)
        case gmm.Params():
            return params.weights, params.means, params.covariances
        case fa.Params():
            return params.loadings, params.noise
        case pca.Params():
            return (params.components,)
        case _:
            return (params.unmixing,)
