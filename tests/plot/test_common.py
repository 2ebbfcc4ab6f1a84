"""What all the plots share: figure creation, validation and the optional import."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal

from jaxunsup import kmeans, plot
from tests.plot.helpers import CENTROIDS, MEANS, X, make_fit, make_mixture

FIT = make_fit([1], 1, [1])
BATCH = jax.tree.map(lambda a: np.stack([a, a]), CENTROIDS)


def test_each_call_without_ax_opens_figure():
    first, second = plot.sources(X), plot.sources(np.ma.masked_less(X[:, 0], 0))
    assert_array_equal(np.isnan(second.lines[0].get_ydata()), X[:, 0] < 0)
    assert (len(first.lines), len(second.lines)) == (3, 1)
    assert pyplot.gcf() is second.figure is not first.figure
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.clusters(FIT, X), r"not Fit\. Pass its \.params"),
        (lambda: plot.clusters(BATCH, X), r"centroids must have shape \(k, d\)"),
        (lambda: plot.clusters(CENTROIDS, X[:, :2]), "columns"),
        (lambda: plot.clusters(CENTROIDS, X, columns=(0, 3)), "from 0 to 2"),
        (lambda: plot.clusters(CENTROIDS, X, columns=(2, -1)), "different"),
        (lambda: plot.clusters(CENTROIDS, X, names=["a"]), "each of 3 columns, not 1"),
        (lambda: plot.clusters(CENTROIDS, X, columns="a"), "'a', which is not among"),
        (lambda: plot.clusters(CENTROIDS, X * np.nan), "Every row"),
        (lambda: plot.clusters(kmeans.Params(MEANS * np.nan), X), "params contains NaN"),
        (lambda: plot.ellipses(CENTROIDS), "gmm.Params, not kmeans.Params"),
        (lambda: plot.ellipses(make_mixture((2, 1)), deviations=0), "deviations"),
        (lambda: plot.convergence(CENTROIDS), "must be a Fit"),
        (lambda: plot.restarts(make_fit([np.nan], 0, [np.nan])), "no finite loss"),
        (lambda: plot.scores(FIT), "selection.sweep"),
        (lambda: plot.scree(FIT), r"Pass its \.params"),
        (lambda: plot.loadings(CENTROIDS), "an array such as"),
        (lambda: plot.loadings(MEANS, ["a"]), "each of 2 rows"),
        (lambda: plot.sources(np.ones((2, 999))), r"s\.T"),
        (lambda: plot.sources(X, 0), "sample_rate"),
        (lambda: plot.sources(X, ax=Figure()), "one matplotlib Axes"),
    ],
    ids=range(20),
)
def test_invalid_input_raises_and_opens_no_figure(call, message):
    before = pyplot.get_fignums()
    with pytest.raises(ValueError, match=message):
        call()
    assert pyplot.get_fignums() == before


def test_only_plots_require_matplotlib():
    code = (
        "import sys; sys.modules['matplotlib'] = None; import jaxunsup; print('imported')"
    )
    command = [sys.executable, "-c", f"{code}; from jaxunsup import plot"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert result.stdout.strip() == "imported"
    assert re.search(r'ImportError: .*pip install "\.\[plot\]"', result.stderr)
