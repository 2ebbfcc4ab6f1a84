"""What `scree`, `loadings` and `sources` draw."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import pca, plot, selection
from tests.plot.helpers import X, get_lines


def test_scree_of_params_shows_fractions_of_total_variance(ax):
    params = pca.Params(np.zeros(3), np.ones(3), np.eye(3)[:2], np.array([4.0, 3]), 8.0)
    assert get_lines(plot.scree(params, ax=ax)) == {
        "per component": [[1, 0.5], [2, 0.375]],
        "cumulative": [[1, 0.5], [2, 0.875]],
    }


def test_scree_of_parallel_analysis_shows_cutoff(ax):
    analysis = selection.ParallelAnalysis(np.array(1), np.array([4, 1]), np.array([3, 2]))
    assert get_lines(plot.scree(analysis, ax=ax)) == {
        "data": [[1, 4], [2, 1]],
        "threshold from noise": [[1, 3], [2, 2]],
        "keep 1": [[1.5, 0], [1.5, 1]],
    }


def test_loadings_are_centered_at_zero_and_annotated(ax):
    matrix = [[0.8, -0.001], [0.1, -0.5], [0.3, 0.2]]
    plot.loadings(matrix, ["a", "b", "c"], ax=ax)
    assert_array_equal(ax.images[0].get_array(), matrix)
    assert ax.images[0].get_clim() == (-0.8, 0.8)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b", "c"]
    cells = {text.get_position(): text.get_text() for text in ax.texts}
    assert (cells[2, 0], cells[2, 1], cells[1, 2]) == ("0.00", "-0.50", "0.30")


def test_sources_with_same_scale_keep_proportions(ax):
    plot.sources(np.c_[X[:, 0], X[:, 0] / 4], same_scale=True, ax=ax)
    large, small = (np.ptp(line.get_ydata()) for line in ax.lines)
    assert large / small == pytest.approx(4)


def test_sources_are_normalized_to_equal_amplitude(ax):
    s = np.c_[1e6 + 1e3 * X[:, 0], np.ones(40), X[:, 1]]
    s[3, 2] = np.inf
    plot.sources(s, 10, ["a", "b", "c"], ax=ax)
    times, first = ax.lines[0].get_data()
    assert_allclose(times, np.arange(40) / 10)
    assert np.corrcoef(first, X[:, 0])[0, 1] == pytest.approx(1)
    heights = np.array([line.get_ydata() for line in ax.lines]) - ax.get_yticks()[:, None]
    assert_allclose(np.nanmax(np.abs(heights), 1), [0.48, 0, 0.48])
    assert np.argwhere(np.isnan(heights)).tolist() == [[2, 3]]
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b", "c"]
