"""Hand-built params and fits, so that the tests of the plots need no fitting."""

import numpy as np

from jaxunsup import Fit, gmm, kmeans
from jaxunsup._engine.result import Restarts

MEANS = np.array([[0.0, 0, 0], [9, 5, -7]])
X = np.random.default_rng(0).normal(size=(40, 3)) + MEANS[np.arange(40) % 2]
CENTROIDS = kmeans.Params(MEANS)


def make_mixture(shape):
    # The upper triangle is nonzero, and must be ignored.
    scales = np.random.default_rng(1).uniform(0.5, 1.5, shape)
    return gmm.Params(np.log([0.25, 0.75]), MEANS, scales)


def make_fit(history, n_iter, losses, statuses=None):
    history, losses = np.array(history, float), np.array(losses, float)
    statuses = np.zeros(losses.shape, int) if statuses is None else np.array(statuses)
    restarts = Restarts(losses, None, statuses)
    return Fit(None, history[..., -1], np.array(n_iter), None, history, restarts, None)


def get_lines(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
