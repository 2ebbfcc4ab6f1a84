"""Each job's loss, computed in float64 independently of the libraries that are compared."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp
from scipy.stats import differential_entropy
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min

from experiments.benchmarks.cases import Case, Matrix, Problem


class ReferenceLoss(NamedTuple):
    """A loss, and how to compare two of its values.

    Attributes:
        loss_fn: Takes the problem's `input_name` attribute, then the solution's arrays.
        tolerance: The largest accepted excess of jaxunsup's loss over a baseline's.
        is_relative: Whether the excess is a fraction. Otherwise it is in nats per row,
            since a log-likelihood has no natural zero.
        input_name: The attribute of `Problem` that is the first argument of `loss_fn`.
    """

    loss_fn: Callable[..., float]
    tolerance: float
    is_relative: bool = False
    input_name: str = "x64"

    def evaluate_solution(self, problem: Problem, solution: Sequence[Any]) -> float:
        """Return the loss, or NaN if `solution` is not finite or is singular."""
        arrays = [np.asarray(array, float) for array in solution]
        if not all(np.isfinite(array).all() for array in arrays):
            return np.nan
        try:
            return self.loss_fn(getattr(problem, self.input_name), *arrays)
        except np.linalg.LinAlgError:
            return np.nan

    def compute_excess(self, loss: float, baseline_loss: float) -> float:
        scale = max(baseline_loss, 1e-30) if self.is_relative else 1
        return (loss - baseline_loss) / scale

    def format_excess(self, loss: float, baseline_loss: float) -> str:
        excess = self.compute_excess(loss, baseline_loss)
        return f"{excess:+.3%}" if self.is_relative else f"{excess:+.4f}"


def get_reference_loss(case: Case) -> ReferenceLoss:
    if case.job == "ica" and case.has_user_data:  # The true mixing matrix is unknown.
        return ReferenceLoss(_compute_mutual_information, 1e-2)
    return REFERENCE_LOSSES[case.job]


def compute_distortion(x: Matrix, centroids: Float[np.ndarray, "k d"]) -> float:
    """Return the mean squared distance of a row to its nearest centroid."""
    return float(np.square(pairwise_distances_argmin_min(x, centroids)[1]).mean())


def _compute_final_distortion(x: Matrix, centroids: Float[np.ndarray, "k d"]) -> float:
    """Return the distortion after scikit-learn's default run from `centroids`."""
    model = KMeans(len(centroids), init=centroids.astype(x.dtype)).fit(x)
    return model.inertia_ / len(x)


def _compute_mixture_loss(
    x: Matrix,
    weights: Float[np.ndarray, " k"],
    means: Float[np.ndarray, "k d"],
    covariances: Float[np.ndarray, "k d d"],
) -> float:
    log_joints = []
    for weight, mean, covariance in zip(weights, means, covariances, strict=True):
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        squares = np.square((x - mean) @ whitening.T).sum(1)
        log_joints.append(np.log(weight) + np.log(np.diag(whitening)).sum() - squares / 2)
    return float(x.shape[1] * np.log(2 * np.pi) / 2 - logsumexp(log_joints, axis=0).mean())


def _compute_factor_loss(
    x: Matrix, loadings: Float[np.ndarray, "d k"], noise: Float[np.ndarray, " d"]
) -> float:
    """In units of the noise the covariance is I + U S^2 U', so no d x d array is needed."""
    y = (x - x.mean(0)) / noise**0.5
    u, s, _ = np.linalg.svd(loadings / noise[:, None] ** 0.5, full_matrices=False)
    squares = y.var(0).sum() - (y @ u).var(0) @ (s**2 / (1 + s**2))
    return float(squares + np.log(2 * np.pi * noise).sum() + np.log1p(s**2).sum()) / 2


def _compute_discarded_variance(x: Matrix, components: Float[np.ndarray, "k d"]) -> float:
    return float(x.var(0).sum() - (x @ np.linalg.qr(components.T)[0]).var(0).sum())


def _compute_logistic_loss(x: Matrix, unmixing: Float[np.ndarray, "d d"]) -> float:
    sources = (x - x.mean(0)) @ unmixing.T
    source_loss = (2 * np.logaddexp(0, sources) - sources).sum(1).mean()
    return float(source_loss - np.linalg.slogdet(unmixing)[1])


def _compute_amari_distance(
    mixing: Float[np.ndarray, "d d"], unmixing: Float[np.ndarray, "d d"]
) -> float:
    """Return 0 if each output is one source, up to 1 if each mixes all sources equally."""
    gains = np.abs(unmixing @ mixing)
    gains /= np.linalg.norm(gains, axis=1, keepdims=True)
    crosstalk = [gains.sum(axis) / gains.max(axis) - 1 for axis in (0, 1)]
    return float(np.mean(crosstalk) / (len(gains) - 1))


def _compute_mutual_information(x: Matrix, unmixing: Float[np.ndarray, "d d"]) -> float:
    """Return the sources' mutual information, plus a constant: the entropy of `x`."""
    entropies = differential_entropy(x @ unmixing.T, method="vasicek")
    return float(entropies.sum() - np.linalg.slogdet(unmixing)[1])


REFERENCE_LOSSES = {
    # Rounding error can lead two runs from the same centroids to different optima.
    "lloyd": ReferenceLoss(compute_distortion, 1e-3, is_relative=True),
    "kmeans": ReferenceLoss(compute_distortion, 5e-3, is_relative=True),
    "kmeans-init": ReferenceLoss(
        _compute_final_distortion, 1e-2, is_relative=True, input_name="x"
    ),
    "kmeans-restarts": ReferenceLoss(compute_distortion, 1e-3, is_relative=True),
    "gmm": ReferenceLoss(_compute_mixture_loss, 1e-3),
    "gmm-restarts": ReferenceLoss(_compute_mixture_loss, 1e-3),
    "fa": ReferenceLoss(_compute_factor_loss, 1e-3),
    "pca": ReferenceLoss(_compute_discarded_variance, 1e-5, is_relative=True),
    # Real data has many local optima with similar losses.
    "logistic-ica": ReferenceLoss(_compute_logistic_loss, 1e-2),
    # Different estimators have different sampling errors.
    "ica": ReferenceLoss(
        _compute_amari_distance, 0.2, is_relative=True, input_name="mixing"
    ),
}
