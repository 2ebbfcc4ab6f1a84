"""Solvers from other libraries, which a case lists under its `peers` key.

Each `_make_*_solver` takes a problem and a tolerance. Libraries other than scikit-learn
are imported only when a case lists them.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.decomposition import PCA, FactorAnalysis, FastICA
from sklearn.mixture import GaussianMixture

from experiments.benchmarks.cases import Case, Problem
from experiments.benchmarks.solvers import Solver, get_solution_arrays
from experiments.config import ConfigError

_EM_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6)  # On the change in the log-likelihood per row.
_CENTROID_SHIFT_TOLERANCE = 1e-4  # The convergence test of the CUDA K-means libraries.


class Baseline(NamedTuple):
    """One library's implementation of one job.

    Attributes:
        make_solver: Builds the solver from a problem and a tolerance.
        module: The name to import.
        package: The name to install.
        tolerances: Those to try, loosest first, or (0,) if the job fixes the tolerance.
    """

    make_solver: Callable[[Problem, float], Solver]
    module: str = "sklearn"
    package: str = "scikit-learn"
    tolerances: tuple[float, ...] = (0,)


def check_baselines(case: Case) -> None:
    """Raise a `ConfigError` unless every baseline in `case.peers` supports the case."""
    supported = [name for job, name in BASELINES if job == case.job]
    if not supported:
        raise ConfigError(f"the benchmark has no peers for {case.job}")
    for index, name in enumerate(case.peers):
        if name not in supported:
            raise ConfigError(f"no peer {name!r} for {case.job}; choose from {supported}")
        if (case.job, name) == ("lloyd", "faiss") and "scikit-learn" not in case.peers[
            :index
        ]:
            raise ConfigError(
                "faiss uses scikit-learn's iteration count, so 'peers' must list "
                "scikit-learn before faiss"
            )
        if name == "gmmx" and case.covariance not in ("full", "diag"):
            raise ConfigError(f"gmmx has no {case.covariance} covariances")


def check_installed(case: Case) -> None:
    for name in case.peers:
        baseline = BASELINES[case.job, name]
        if find_spec(baseline.module) is None:
            raise ConfigError(
                f"the peer {name} is not installed; run: pip install {baseline.package} "
                '(or, for all the CPU peers, pip install -e ".[benchmark]")'
            )


# scikit-learn


def make_sklearn_estimator(problem: Problem, tol: float) -> Any:
    """Return the job's estimator. `tol`, for mixtures and FA, is in nats per row."""
    case, k = problem.case, problem.case.k
    match case.job:
        case "lloyd":
            return KMeans(k, init=problem.initial_centroids, tol=0, max_iter=case.max_iter)
        case "kmeans" | "kmeans-restarts":
            return KMeans(k, n_init=case.n_init or 10, random_state=0)
        case "gmm" | "gmm-restarts":
            init_options: dict[str, Any] = {"n_init": case.n_init or 1}
            if case.job == "gmm":
                init_options = _convert_initial_mixture(problem)
            return GaussianMixture(
                k,
                covariance_type=case.covariance,
                tol=tol,
                max_iter=case.max_iter,
                random_state=0,
                **init_options,
            )
        case "fa":
            return FactorAnalysis(k, tol=tol * case.n)
        case "pca":
            return PCA(k, random_state=0)
        case _:
            return FastICA(k, whiten_solver="eigh", random_state=0)


def _make_sklearn_solver(problem: Problem, tol: float, **options: Any) -> Solver:
    estimator = make_sklearn_estimator(problem, tol).set_params(**options)
    return Solver(lambda: estimator.fit(problem.x), partial(_get_sklearn_solution, problem))


def _make_sklearn_init_solver(problem: Problem, tol: float) -> Solver:
    init_fn = partial(kmeans_plusplus, problem.x, problem.case.k, random_state=0)
    return Solver(init_fn, lambda result: result[:1])


def _get_sklearn_solution(problem: Problem, estimator: Any) -> tuple[Any, ...]:
    match estimator:
        case KMeans():
            problem.lloyd_iterations = problem.lloyd_iterations or estimator.n_iter_
            return (estimator.cluster_centers_,)
        case GaussianMixture():
            covariances = _as_full_covariances(estimator.covariances_, problem.case)
            return estimator.weights_, estimator.means_, covariances
        case FactorAnalysis():
            return estimator.components_.T, estimator.noise_variance_
        case _:
            return (estimator.components_,)


def _convert_initial_mixture(problem: Problem) -> dict[str, np.ndarray]:
    weights, means, covariances = (
        np.asarray(array, float) for array in get_solution_arrays(problem.initial_mixture)
    )
    precisions = np.linalg.inv(covariances)
    diagonals = np.diagonal(precisions, axis1=1, axis2=2)
    precisions_by_structure = {
        "full": precisions,
        "tied": precisions[0],
        "diag": diagonals,
        "spherical": diagonals[:, 0],
    }
    return {
        "weights_init": weights / weights.sum(),
        "means_init": means,
        "precisions_init": precisions_by_structure[problem.case.covariance],
    }


def _as_full_covariances(covariances: np.ndarray, case: Case) -> Float[np.ndarray, "k d d"]:
    if case.covariance in ("diag", "spherical"):
        covariances = covariances.reshape(case.k, -1, 1) * np.eye(case.d)[None]
    return np.broadcast_to(covariances, (case.k, case.d, case.d))


# Other CPU and JAX libraries


def _make_faiss_solver(problem: Problem, tol: float) -> Solver:
    case = problem.case
    model = import_module("faiss").Kmeans(
        case.d,
        case.k,
        niter=problem.lloyd_iterations,
        min_points_per_centroid=1,  # Otherwise faiss prints a warning on small data.
        max_points_per_centroid=case.n,  # Otherwise faiss trains on a sample.
    )
    return Solver(
        lambda: model.train(problem.x, init_centroids=problem.initial_centroids),
        lambda _: (model.centroids,),
    )


def _make_default_faiss_solver(problem: Problem, tol: float) -> Solver:
    """By default faiss runs 25 iterations, on at most 256 rows per cluster."""
    case = problem.case
    model = import_module("faiss").Kmeans(
        case.d, case.k, min_points_per_centroid=1, spherical=case.metric == "cosine"
    )
    return Solver(lambda: model.train(problem.x), lambda _: (model.centroids,))


def _make_ott_solver(problem: Problem, tol: float) -> Solver:
    k_means, case = import_module("ott.tools.k_means").k_means, problem.case
    fit_fn = jax.jit(lambda key, x: k_means(x, case.k, n_init=case.n_init or 10, rng=key))
    key, x = jax.random.key(0), jnp.asarray(problem.x)
    return Solver(lambda: fit_fn(key, x), lambda result: (result.centroids,), compiles=True)


def _make_gmmx_solver(problem: Problem, tol: float) -> Solver:
    gmmx, case, x = import_module("gmmx"), problem.case, jnp.asarray(problem.x)
    weights, means, covariances = get_solution_arrays(problem.initial_mixture)
    if case.covariance == "diag":
        covariances = jnp.diagonal(covariances, axis1=1, axis2=2)
    initial_model = gmmx.GaussianMixtureModelJax.from_squeezed(
        means, covariances, weights, case.covariance
    )
    fitter = gmmx.EMFitter(tol=tol, max_iter=case.max_iter)

    def get_solution(model: Any) -> tuple[Any, ...]:
        covariances = _as_full_covariances(model.covariances.values_numpy, case)
        return model.weights_numpy, model.means_numpy, covariances

    return Solver(lambda: fitter.fit(x, initial_model).gmm, get_solution, compiles=True)


def _make_picard_solver(problem: Problem, tol: float) -> Solver:
    picard = import_module("picard").picard
    # The logistic density's score is tanh(s / 2). The default, tanh(s), is another model.
    density = import_module("picard.densities").Tanh({"alpha": 0.5})
    options = {"ortho": False, "extended": False, "check_fun": False, "random_state": 0}
    columns = np.ascontiguousarray(problem.x.T)
    return Solver(
        lambda: picard(columns, density, tol=tol, **options),
        lambda result: (result[1] @ result[0],),  # The unmixing times the whitening.
    )


def _make_infomax_solver(problem: Problem, tol: float) -> Solver:
    infomax = import_module("mne.preprocessing").infomax
    options = {"extended": False, "use_bias": False, "verbose": False, "rng": 0}

    def fit_unmixing() -> np.ndarray:
        # `infomax` expects whitened data, and computes in float64.
        centered = problem.x - problem.x.mean(0, float)
        eigenvalues, eigenvectors = np.linalg.eigh(centered.T @ centered / len(centered))
        whitening = eigenvectors / eigenvalues**0.5
        return infomax(centered @ whitening, w_change=tol, **options) @ whitening.T

    return Solver(fit_unmixing, lambda unmixing: (unmixing,))


# Libraries that run on torch and an NVIDIA GPU


def _make_flash_kmeans_solver(problem: Problem, tol: float) -> Solver:
    lloyd_fn = import_module("flash_kmeans.kmeans_triton_impl").batch_kmeans_Euclid
    return _make_cuda_kmeans_solver(problem, lloyd_fn)


def _make_flashlib_kmeans_solver(problem: Problem, tol: float) -> Solver:
    lloyd_fn = import_module("flashlib.primitives.kmeans").flash_kmeans
    return _make_cuda_kmeans_solver(problem, lloyd_fn)


def _make_cuda_kmeans_solver(problem: Problem, lloyd_fn: Callable[..., Any]) -> Solver:
    case, tol = problem.case, _CENTROID_SHIFT_TOLERANCE
    if case.n_init:
        # Restarts run on a batch of copies of the data, from the library's own random init.
        cdist = import_module("torch").cdist
        copies = _copy_to_cuda(problem.x).repeat(case.n_init, 1, 1)

        def fit_restarts() -> Any:
            centroids = lloyd_fn(copies, case.k, max_iters=case.max_iter, tol=30 * tol)[1]
            return centroids[cdist(copies, centroids).amin(2).square().sum(1).argmin()]

        return _wrap_cuda_fit(fit_restarts)
    x = _copy_to_cuda(problem.x)[None]
    initial = _copy_to_cuda(problem.initial_centroids)[None]
    # A convergence test synchronizes with the GPU, so a run of fixed length has none.
    options = {"max_iters": case.max_iter, "tol": tol * (case.max_iter == Case.max_iter)}
    # flashlib overwrites `init_centroids`.
    return _wrap_cuda_fit(
        lambda: lloyd_fn(x, case.k, init_centroids=initial.clone(), **options)[1][0]
    )


def _make_flashlib_pca_solver(problem: Problem, tol: float) -> Solver:
    flash_pca = import_module("flashlib.primitives.pca").flash_pca
    x = _copy_to_cuda(problem.x)
    return _wrap_cuda_fit(lambda: flash_pca(x - x.mean(0), problem.case.k)[1].T)


def _make_torch_pca_solver(problem: Problem, tol: float) -> Solver:
    pca_lowrank, k = import_module("torch").pca_lowrank, problem.case.k
    x = _copy_to_cuda(problem.x)
    return _wrap_cuda_fit(lambda: pca_lowrank(x, k + 6)[2][:, :k].T)


def _copy_to_cuda(array: np.ndarray) -> Any:
    return import_module("torch").from_numpy(array).cuda()


def _wrap_cuda_fit(fit_fn: Callable[[], Any]) -> Solver:
    """Time `fit_fn` up to the copy of its result to the host, which synchronizes."""
    return Solver(lambda: fit_fn().cpu(), lambda result: (result.numpy(),), compiles=True)


_SKLEARN = Baseline(_make_sklearn_solver)
_SKLEARN_EM = Baseline(_make_sklearn_solver, tolerances=_EM_TOLERANCES)
_FLASH_KMEANS = Baseline(_make_flash_kmeans_solver, "flash_kmeans", "flash-kmeans")
_FLASHLIB_KMEANS = Baseline(_make_flashlib_kmeans_solver, "flashlib", "flashlib")

# By job, and by the name that `peers` lists.
BASELINES: dict[tuple[str, str], Baseline] = {
    ("lloyd", "scikit-learn"): _SKLEARN,
    ("lloyd", "elkan"): Baseline(partial(_make_sklearn_solver, algorithm="elkan")),
    ("lloyd", "faiss"): Baseline(_make_faiss_solver, "faiss", "faiss-cpu"),
    ("lloyd", "flash-kmeans"): _FLASH_KMEANS,
    ("lloyd", "flashlib"): _FLASHLIB_KMEANS,
    ("kmeans", "scikit-learn"): _SKLEARN,
    ("kmeans", "faiss"): Baseline(_make_default_faiss_solver, "faiss", "faiss-cpu"),
    ("kmeans-init", "scikit-learn"): Baseline(_make_sklearn_init_solver),
    ("kmeans-restarts", "scikit-learn"): _SKLEARN,
    ("kmeans-restarts", "flash-kmeans"): _FLASH_KMEANS,
    ("kmeans-restarts", "flashlib"): _FLASHLIB_KMEANS,
    ("kmeans-restarts", "ott-jax"): Baseline(_make_ott_solver, "ott", "ott-jax"),
    ("gmm", "scikit-learn"): _SKLEARN_EM,
    ("gmm", "gmmx"): Baseline(_make_gmmx_solver, "gmmx", "gmmx", _EM_TOLERANCES),
    ("gmm-restarts", "scikit-learn"): _SKLEARN_EM,
    ("fa", "scikit-learn"): _SKLEARN_EM,
    ("pca", "scikit-learn"): _SKLEARN,
    ("pca", "torch"): Baseline(_make_torch_pca_solver, "torch", "torch"),
    ("pca", "flashlib"): Baseline(_make_flashlib_pca_solver, "flashlib", "flashlib"),
    ("logistic-ica", "picard"): Baseline(
        _make_picard_solver, "picard", "python-picard", (1e-2, 1e-3, 1e-4)
    ),
    ("logistic-ica", "infomax"): Baseline(
        _make_infomax_solver, "mne", "mne", (1e-3, 1e-5, 1e-7)
    ),
    ("ica", "scikit-learn"): _SKLEARN,
}
