"""Fit all five models to scikit-learn's photographs, wines and digits, or to user data."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray, Real
from matplotlib.figure import Figure
from sklearn.datasets import load_digits, load_sample_image, load_wine

from experiments.config import PositiveInt, Seed
from experiments.datasets import load_user_data
from experiments.report import Findings, print_records, track_progress
from experiments.textbook.common import (
    EXAMPLE_ROW_COUNT,
    align_sources,
    compute_max_factors,
    compute_rank,
    create_subplots,
    estimate_silhouette,
    get_status_name,
    plot_example_rows,
)
from jaxunsup import Fit, fa, gmm, ica, kmeans, metrics, pca, plot


@dataclasses.dataclass(frozen=True)
class Config:
    seed: Seed
    colours: PositiveInt
    clusters: PositiveInt
    factors: PositiveInt
    components: PositiveInt
    data: Path | None = None


class Dataset(NamedTuple):
    name: str
    x: Real[np.ndarray, "n d"]
    column_names: list[str] | None = None
    labels: Int[np.ndarray, " n"] | None = None


class DemoResult(NamedTuple):
    """The result of one model's part of the tour."""

    data: Dataset
    fit: Fit[Any]
    summary: str
    figure: Figure


Demos = dict[str, Callable[[], DemoResult]]  # By model name.


def run(config: Config) -> Findings:
    key = jax.random.key(config.seed)
    if config.data:
        demos = _make_user_demos(key, config, config.data)
    else:
        demos = _make_default_demos(key, config)
    results = {model: demos[model]() for model in track_progress(demos, "Fitting")}
    records = {
        model: {
            "data": f"{data.name}, {data.x.shape[0]} x {data.x.shape[1]}",
            "status": get_status_name(fit),
            "iterations": int(fit.n_iter),
            "result": summary,
        }
        for model, (data, fit, summary, _) in results.items()
    }
    print_records("model", records)
    return Findings(
        {model: records[model] | {"loss": results[model].fit.loss} for model in results},
        {model: result.figure for model, result in results.items()},
    )


def _make_default_demos(key: PRNGKeyArray, config: Config) -> Demos:
    wine = load_wine()
    wines = Dataset("wine", wine.data, wine.feature_names, wine.target)
    plotted_columns = [wine.feature_names.index(name) for name in ("alcohol", "flavanoids")]
    digits = Dataset("digits", load_digits().data)
    return {
        "kmeans": lambda: _quantize_colors(key, config.colours),
        "gmm": lambda: _cluster_rows(
            gmm, key, wines, config.clusters, plotted_columns, covariance="diag"
        ),
        "fa": lambda: _fit_factors(key, wines, config.factors),
        "pca": lambda: _compress_rows(digits, config.components),
        "ica": lambda: _unmix_photographs(key),
    }


def _make_user_demos(key: PRNGKeyArray, config: Config, path: Path) -> Demos:
    """Skip the models that need a higher rank, and limit the others' k by the rank."""
    data = Dataset(path.name, load_user_data(path, min_rows=config.clusters + 1))
    rank = compute_rank(data.x)
    factor_count = min(config.factors, compute_max_factors(len(data.x), rank))
    demos: Demos = {
        "kmeans": lambda: _cluster_rows(kmeans, key, data, config.clusters),
        "gmm": lambda: _cluster_rows(gmm, key, data, config.clusters, covariance="diag"),
        "fa": lambda: _fit_factors(key, data, factor_count),
        "pca": lambda: _compress_rows(data, min(config.components, rank - 1)),
        "ica": lambda: _unmix_columns(key, data, min(config.components, rank)),
    }
    skipped = ["fa"] * (factor_count < 1) + ["pca", "ica"] * (rank < 2)
    if skipped:
        print(f"Data of rank {rank} has too few columns for {', '.join(skipped)}.\n")
    return {model: demo for model, demo in demos.items() if model not in skipped}


def _quantize_colors(key: PRNGKeyArray, k: int) -> DemoResult:
    photo = load_sample_image("china.jpg")
    pixels = photo.reshape(-1, 3)
    fit = kmeans.fit(key, pixels, k)
    quantized = np.asarray(fit.params.centroids)[kmeans.predict(fit.params, pixels)]
    images = {
        "Original": photo,
        f"Quantized to {k} colors by K-means": quantized.reshape(photo.shape) / 255,
    }
    summary = f"{k} colours, RMS error {np.sqrt(fit.loss / pixels.size):.1f} of 255"
    return DemoResult(Dataset("pixels", pixels), fit, summary, _plot_images(images))


def _cluster_rows(
    model: Any,
    key: PRNGKeyArray,
    data: Dataset,
    k: int,
    plotted_columns: list[int] | None = None,
    **options: Any,
) -> DemoResult:
    fit = model.fit(key, data.x, k, **options)
    labels = model.predict(fit.params, data.x)
    if data.labels is None:
        summary = f"{k} clusters, silhouette {estimate_silhouette(data.x, labels):.2f}"
    else:
        rand_index = metrics.adjusted_rand(data.labels, labels)
        summary = f"{k} clusters, adjusted Rand {rand_index:.2f} to the true classes"
    figure, [[ax]] = create_subplots(1, 1, (6, 4.5))
    plot.clusters(
        fit.params, data.x, columns=plotted_columns, names=data.column_names, ax=ax
    )
    ax.set_title(summary)
    return DemoResult(data, fit, summary, figure)


def _fit_factors(key: PRNGKeyArray, data: Dataset, k: int) -> DemoResult:
    fit = fa.fit(key, data.x, k)
    loadings = np.asarray(fit.params.standardized_loadings)
    figure, [[ax]] = create_subplots(1, 1, (6.5, 4.5))
    plot.loadings(loadings, data.column_names, ax=ax).set_title("Standardized loadings")
    summary = f"{k} factors share {np.square(loadings).sum(1).mean():.0%} of the variance"
    return DemoResult(data, fit, summary, figure)


def _compress_rows(data: Dataset, k: int) -> DemoResult:
    fit = pca.fit(data.x, k)
    scores = pca.transform(fit.params, data.x[:EXAMPLE_ROW_COUNT])
    reconstructed = np.asarray(pca.inverse_transform(fit.params, scores))
    figure = plot_example_rows(
        {"Original": data.x, f"Reconstructed from {k} components": reconstructed}
    )
    explained_ratio = fit.params.explained_variance_ratio.sum()
    summary = f"{k} components keep {explained_ratio:.0%} of the variance"
    return DemoResult(data, fit, summary, figure)


def _unmix_columns(key: PRNGKeyArray, data: Dataset, k: int) -> DemoResult:
    fit = ica.fit(key, data.x, k)
    figure, [[ax]] = create_subplots(1, 1, (9, 1.5 + 0.4 * k))
    plot.sources(ica.transform(fit.params, data.x), ax=ax)
    ax.set_title("Sources estimated by ICA")
    stability = ica.stability(key, fit.params, data.x)
    summary = f"{k} sources, stability {stability.min():.2f} to {stability.max():.2f}"
    return DemoResult(data, fit, summary, figure)


def _unmix_photographs(key: PRNGKeyArray) -> DemoResult:
    photos = np.stack(
        [load_sample_image(f"{name}.jpg").mean(2) for name in ("china", "flower")], -1
    )
    mixed = photos @ np.array([[0.6, 0.35], [0.4, 0.65]])
    # The photographs' intensities are correlated, but their edges are independent.
    edges = np.diff(mixed, axis=1).reshape(-1, 2)
    fit = ica.fit(key, edges)
    sources = np.asarray(ica.transform(fit.params, mixed.reshape(-1, 2)))
    sources, correlations = align_sources(photos.reshape(-1, 2), sources)

    unmixed = sources.reshape(mixed.shape)
    images = {f"Mixture {j + 1}": mixed[..., j] for j in range(2)}
    images |= {f"Source {j + 1} estimated by ICA": unmixed[..., j] for j in range(2)}
    summary = f"2 photographs unmixed, correlation {correlations.min():.4f}"
    return DemoResult(Dataset("edges", edges), fit, summary, _plot_images(images))


def _plot_images(images: dict[str, np.ndarray]) -> Figure:
    figure, axes = create_subplots(len(images) // 2, 2, (4.5, 3.3))
    for ax, (title, image) in zip(axes.flat, images.items(), strict=True):
        ax.imshow(image, cmap="gray")
        ax.set(title=title, xticks=[], yticks=[])
    return figure
