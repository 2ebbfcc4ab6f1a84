"""What `clusters` and `ellipses` draw."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxunsup import gmm, kmeans, plot
from tests.plot.helpers import CENTROIDS, MEANS, X, make_mixture


def compute_mahalanobis_radii(ellipse, mean, covariance):
    """Return the Mahalanobis distances of points on an ellipse."""
    angles = np.linspace(0, 6, 12)
    boundary = ellipse.get_patch_transform().transform(
        np.c_[np.cos(angles), np.sin(angles)]
    )
    return np.sqrt(
        ((boundary - mean) @ np.linalg.inv(covariance) * (boundary - mean)).sum(1)
    )


@pytest.mark.parametrize("shape", [(2, 3, 3), (1, 3, 3), (2, 3), (2, 1)], ids=str)
def test_ellipses_are_contours_of_marginals(shape, ax):
    params, columns = make_mixture(shape), [2, 0]
    names = ["x", "y", "z"]
    assert plot.ellipses(params, columns=columns, deviations=3, names=names, ax=ax) is ax
    covariances = np.asarray(params.covariances)[:, columns][:, :, columns]
    for ellipse, mean, covariance in zip(
        ax.patches, MEANS[:, columns], covariances, strict=True
    ):
        assert_allclose(compute_mahalanobis_radii(ellipse, mean, covariance), 3, rtol=1e-5)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("z", "x")
    assert ax.get_xlim()[0] < -7 < 9 < ax.get_ylim()[1]


def test_clusters_colors_rows_and_omits_non_finite_ones(ax):
    plot.clusters(CENTROIDS, np.r_[X, [[0, np.nan, 0]]], columns=(0, -1), ax=ax)
    rows, centers = ax.collections
    assert_allclose(rows.get_offsets(), X[:, [0, 2]])
    assert_allclose(centers.get_offsets(), MEANS[:, [0, 2]])
    colors = rows.get_facecolors()
    assert_array_equal((colors == colors[0]).all(1), np.arange(40) % 2 == 0)
    assert not ax.patches


@pytest.mark.slow
def test_clusters_projects_onto_principal_plane(ax):
    params = make_mixture((2, 3, 3))
    plot.clusters(params, X, ax=ax)
    points = np.asarray(ax.collections[0].get_offsets())
    assert_allclose(points.var(0), np.linalg.eigvalsh(np.corrcoef(X.T))[:0:-1], 1e-4)
    basis = np.linalg.lstsq(X - X.mean(0), points)[0]
    covariances = basis.T @ np.asarray(params.covariances) @ basis
    for ellipse, mean, covariance in zip(
        ax.patches, (MEANS - X.mean(0)) @ basis, covariances, strict=True
    ):
        assert_allclose(compute_mahalanobis_radii(ellipse, mean, covariance), 2, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("wide_column", [0, 2])
def test_kmeans_plane_separates_clusters(wide_column, ax, rng):
    labels, x = np.arange(40) % 2, rng.normal(size=(40, 4))
    x[:, 0] += 20 * labels
    x[:, 3] = x[:, 1] / 2 if wide_column == 0 else x[:, 0] + x[:, 3]
    x[:, 1:3] *= [1e-3, 1e-3] if wide_column == 0 else [1e3, 1e3]
    centroids = np.outer([0, 20], [1, 0, 0, wide_column > 0])
    plot.clusters(kmeans.Params(centroids), x, ax=ax)
    first_axis = np.asarray(ax.collections[0].get_offsets())[:, 0]
    assert abs(np.corrcoef(first_axis, labels)[0, 1]) > 0.95
    assert ax.get_xlabel().startswith("standardized") == (wide_column == 2)


def test_columns_are_selected_and_labeled_by_name(ax):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    plot.clusters(CENTROIDS, frame, columns=("c", 0), ax=ax)
    assert_allclose(ax.collections[0].get_offsets(), X[:, [2, 0]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    plot.ellipses(make_mixture((2, 1)), columns="b", names=frame.columns, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("b", "density")


def test_cosine_clusters_are_drawn_on_unit_sphere(ax):
    params = kmeans.CosineParams(np.array([[9.0, 0], [0, 1]]))
    plot.clusters(params, [[0.4, 0.3], [0, 0], [8, 6], [3, 4]], ax=ax)
    rows, centers = ax.collections
    assert_allclose(rows.get_offsets(), [[0.8, 0.6], [0.8, 0.6], [0.6, 0.8]])
    assert_allclose(centers.get_offsets(), np.eye(2))
    assert_array_equal(
        (rows.get_facecolors() == rows.get_facecolors()[0]).all(1), [1, 1, 0]
    )


def test_single_column_draws_histogram_and_weighted_densities(ax):
    params = gmm.Params(np.log([0.25, 0.75]), MEANS[:, :1], np.array([[1.0], [2]]))
    plot.clusters(params, X[:, 0], ax=ax)
    assert sum(bar.get_width() * bar.get_height() for bar in ax.patches) == pytest.approx(1)
    grid, density = ax.lines[1].get_data()
    assert_allclose(density, 0.75 * stats.norm(9, 2).pdf(grid), rtol=1e-5)


def test_clusters_samples_rows_and_uses_distinct_colors(ax):
    centroids = np.c_[np.arange(25.0), np.zeros(25)]
    plot.clusters(kmeans.Params(centroids), centroids.repeat(400, 0), max_rows=500, ax=ax)
    colors = ax.collections[0].get_facecolors()
    assert len(colors) == 500
    distinct = np.unique(colors, axis=0)
    assert len(distinct) == 25
    assert np.sort(np.linalg.norm(distinct[:, None] - distinct, axis=2))[:, 1].min() > 0.1
    assert [text.get_text() for text in ax.texts] == [str(j) for j in range(25)]
