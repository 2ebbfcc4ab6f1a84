"""A benchmark case, its data, and the initial params that all libraries share."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

import jax
import numpy as np
from jaxtyping import Float, Real
from sklearn.datasets import load_sample_image

from experiments.config import ConfigError, PositiveInt
from experiments.datasets import (
    EMBEDDINGS,
    FASHION_MNIST_DIRECTORY,
    load_embeddings,
    load_fashion_mnist,
    load_reference_set,
    load_user_data,
)
from jaxunsup import gmm

Matrix = Float[np.ndarray, "n d"]
Covariance = Literal["full", "tied", "diag", "spherical"]
ClusteringJob = Literal[
    "lloyd", "kmeans", "kmeans-init", "kmeans-restarts", "gmm", "gmm-restarts"
]
Job = Literal[ClusteringJob, "fa", "pca", "logistic-ica", "ica", "zca"]

# These have independent columns, which `make_problem` mixes with a random matrix.
_SOURCE_DATASETS = ("sources", "varied-sources", "speech")
_CLUSTERING_JOBS = get_args(ClusteringJob)
_FULL_RANK_JOBS = ("ica", "logistic-ica", "zca")  # On user data, their k is d.


@dataclasses.dataclass(frozen=True)
class Case:
    """One benchmark case. The fields are config keys.

    Attributes:
        job: The kind of fit to time.
        data: The name of a built-in or reference data set, or the path of a .npy file.
        n: The row count.
        d: The column count.
        k: The number of clusters, factors, components or sources.
        peers: The names of the baselines to compare with.
        photo: The photograph that pixels and patches are taken from.
        max_iter: The iteration limit of `lloyd` and `gmm`, which share initial params.
        n_init: The restart count of the restart and ICA jobs; 0 is each library's default.
        covariance: The covariance structure of a mixture.
        large: Whether to time the case sharded over several devices too.
        least: The minimum speed ratio that this case needs for its group to meet a target.
        target: The case's group, if it is not its job's.
        precision: The `precision` option of jaxunsup's fit.
        fused: The `fused` option of jaxunsup's K-means fits.
        metric: The metric of the `kmeans` job. For `"cosine"`, the data is normalized.
    """

    job: Job
    data: str
    n: PositiveInt
    d: PositiveInt
    k: PositiveInt
    peers: list[str] = dataclasses.field(default_factory=list)
    photo: Literal["china", "flower"] = "china"
    max_iter: PositiveInt = 1000
    n_init: int = 0
    covariance: Covariance = "full"
    large: bool = False
    least: float = 1.0
    target: str = ""
    precision: Literal["highest", "high", "fastest"] = "highest"
    fused: bool = False
    metric: Literal["euclidean", "cosine"] = "euclidean"

    @property
    def has_user_data(self) -> bool:
        return "." in self.data

    @property
    def group(self) -> str:
        """The name of the group of cases that share a target speed ratio."""
        if self.target:
            return self.target
        if self.job == "fa":
            return "tall-fa" if self.n > self.d else "wide-fa"
        return "restarts" if self.job.endswith("restarts") else self.job

    @property
    def data_title(self) -> str:
        photo = f"{self.photo} " if self.data.endswith(("pixels", "patches")) else ""
        return f"{photo}{self.data} {self.n} x {self.d}, k={self.k}"

    @property
    def title(self) -> str:
        job = self.job.removesuffix("-restarts")
        job += f" {self.covariance}" if job == "gmm" else ""
        job += f" x{self.n_init}" if self.n_init else ""
        options = "" if self.max_iter == Case.max_iter else f", max_iter={self.max_iter}"
        options += "" if self.precision == Case.precision else f", {self.precision}"
        options += ", fused" if self.fused else ""
        options += "" if self.metric == Case.metric else f", {self.metric}"
        return f"{job}, {self.data_title}{options}"


@dataclasses.dataclass
class Problem:
    """A case with its data."""

    case: Case
    x: Matrix
    mixing: Float[np.ndarray, "d d"] | None = None  # For sources of unit variance.
    lloyd_iterations: int = 0  # scikit-learn's iteration count, set after it has run.

    @functools.cached_property
    def x64(self) -> Matrix:
        return self.x.astype(float)

    @functools.cached_property
    def initial_centroids(self) -> Float[np.ndarray, "k d"]:
        """Distinct rows, jittered so that results do not depend on tie-breaking."""
        rng, k = np.random.default_rng(0), self.case.k
        rows = np.unique(self.x[rng.permutation(len(self.x))[: 8 * k]], axis=0)
        jitter = 0.01 * rows.std(0) * rng.normal(size=(k, self.case.d))
        return (rng.permutation(rows)[:k] + jitter).astype(self.x.dtype)

    @functools.cached_property
    def initial_mixture(self) -> gmm.Params:
        case = self.case
        return gmm.init(jax.random.key(0), self.x, case.k, covariance=case.covariance)


def make_problem(case: Case, fashion_directory: str = FASHION_MNIST_DIRECTORY) -> Problem:
    rng = np.random.default_rng(0)
    if case.data in _SAMPLERS:
        x = _SAMPLERS[case.data](case, rng)
    else:
        x = _load_dataset(case, fashion_directory)
        x = x[np.sort(rng.permutation(len(x))[: case.n])]
    if case.metric == "cosine":
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    if case.data not in _SOURCE_DATASETS:
        return Problem(case, np.ascontiguousarray(x, np.float32))
    mixing = rng.normal(size=(case.d, case.d))
    return Problem(case, (x / x.std(0) @ mixing.T).astype(np.float32), mixing)


def resolve_shape(case: Case) -> Case:
    """For a case with user data, take `d` from the file and limit `n` to its row count."""
    if not case.has_user_data:
        return case
    n, d = load_user_data(Path(case.data).expanduser()).shape
    case = dataclasses.replace(case, k=d) if case.job in _FULL_RANK_JOBS else case
    if case.k > (min(n, case.n) if case.job in _CLUSTERING_JOBS else d):
        raise ConfigError(f"{case.data} is {n} x {d}, too small for {case.job}, k={case.k}")
    return dataclasses.replace(case, n=min(case.n, n), d=d)


def check_data(case: Case, fashion_directory: str) -> None:
    """Raise a `ConfigError` if the case's data is missing or does not suit its job."""
    if case.data not in _SAMPLERS:
        _load_dataset(case, fashion_directory)
    if case.job == "ica" and case.data not in _SOURCE_DATASETS and not case.has_user_data:
        raise ConfigError(
            f"'{case.title}' has no true mixing; choose data from {_SOURCE_DATASETS}"
        )


def _load_dataset(case: Case, fashion_directory: str) -> Real[np.ndarray, "rows d"]:
    if case.has_user_data:
        x = load_user_data(Path(case.data).expanduser())
    elif case.data == "pixels":
        x = _load_photo(case.photo).reshape(-1, 3)
    elif case.data == "fashion-mnist":
        x = load_fashion_mnist(fashion_directory)
    elif case.data in EMBEDDINGS:
        x = load_embeddings(case.data)
    else:
        x = load_reference_set("speech_sources" if case.data == "speech" else case.data)
    if case.n > len(x) or case.d != x.shape[1]:
        raise ConfigError(f"'{case.title}' does not match {case.data}, of shape {x.shape}")
    return x


@functools.cache
def _load_photo(name: str) -> Real[np.ndarray, "height width 3"]:
    return load_sample_image(f"{name}.jpg")


def _sample_patches(case: Case, rng: np.random.Generator) -> Matrix:
    """Return the first d values of random square patches, dequantized."""
    image = _load_photo(case.photo)
    if case.data == "grey-patches":
        image = image.mean(2, np.float32, keepdims=True)
    side = int(np.ceil((case.d / image.shape[2]) ** 0.5))
    windows = np.lib.stride_tricks.sliding_window_view(image, (side, side), (0, 1))
    top, left = (rng.integers(size, size=case.n) for size in windows.shape[:2])
    patches = windows[top, left].reshape(case.n, -1)[:, : case.d]
    return patches + rng.random(patches.shape, np.float32)


def _sample_blobs(case: Case, rng: np.random.Generator) -> Matrix:
    """Return k overlapping Gaussian clusters."""
    centers = rng.standard_normal((case.k, case.d), np.float32) * (3 / case.d**0.5)
    labels = rng.integers(case.k, size=case.n)
    return centers[labels] + rng.standard_normal((case.n, case.d), np.float32)


def _sample_sources(case: Case, rng: np.random.Generator) -> Matrix:
    """Return Laplace columns. For "varied-sources", every second column is uniform."""
    sources = rng.laplace(size=(case.n, case.d))
    if case.data == "varied-sources":
        sources[:, ::2] = rng.uniform(-1, 1, sources[:, ::2].shape)
    return sources


_SAMPLERS: dict[str, Callable[[Case, np.random.Generator], Matrix]] = {
    "patches": _sample_patches,
    "grey-patches": _sample_patches,
    "blobs": _sample_blobs,
    "sources": _sample_sources,
    "varied-sources": _sample_sources,
}
