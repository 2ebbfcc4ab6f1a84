"""What `convergence`, `restarts` and `scores` draw."""

import numpy as np

from jaxunsup import Status, plot, selection
from tests.plot.helpers import get_lines, make_fit


def test_convergence_curves_end_at_n_iter(ax):
    batch = make_fit([[5, 3, 3, 3], [6, 4, 2, 2]], [2, 3], [[3], [2]])
    plot.convergence(batch, label="batch", ax=ax)
    plot.convergence(make_fit([7], 0, [7]), ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[5, 3], [6, 4, 2], [7]]
    assert list(ax.lines[1].get_xdata()) == [1, 2, 3]
    assert ax.lines[0].get_color() == ax.lines[1].get_color() != ax.lines[2].get_color()
    assert [text.get_text() for text in ax.get_legend().texts] == ["batch"]


def test_restarts_are_pooled_and_sorted(ax):
    statuses = [[0, Status.DIVERGED], [Status.DEGENERATE, 0]]
    plot.restarts(
        make_fit([[1], [3]], [1, 1], [[4, np.nan], [2, 3]], statuses), label="a", ax=ax
    )
    assert get_lines(ax) == {
        "a": [[1, 2], [2, 3], [3, 4]],
        "degenerate": [[1, 2]],
        "after the local search": [[0, 1], [1, 1]],
    }


def test_scores_marks_best_and_ineligible_fits(ax):
    is_eligible = np.array([False, True, True])
    sweep = selection.Sweep(
        (5, 2, 3), "bic", np.array([1.0, 9, 7]), (), is_eligible, np.array(3)
    )
    plot.scores(sweep, label="a", ax=ax)
    assert get_lines(ax) == {
        "a": [[2, 9], [3, 7], [5, 1]],
        "best k = 3": [[3, 7]],
        "not eligible": [[5, 1]],
    }
    assert ax.get_ylabel().startswith("BIC")
