"""`KMeans` agrees with scikit-learn's class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster

from jaxunsup.estimators import KMeans
from tests.estimators.helpers import IRIS, WINE, assert_results_close


def test_kmeans_from_given_centers_matches_sklearn(rng):
    weight, start = rng.uniform(0.5, 2, len(IRIS)), IRIS[[0, 60, 120]]
    estimator = KMeans(3, init=start).fit(IRIS, sample_weight=weight)
    reference = cluster.KMeans(3, init=start, tol=0).fit(IRIS, sample_weight=weight)
    assert_results_close(estimator, reference, "cluster_centers_ labels_ inertia_", 1e-5)
    assert_results_close(estimator, reference, "predict transform score", 1e-5, IRIS)
    assert_array_equal(estimator.get_feature_names_out(), reference.get_feature_names_out())
    assert estimator.score(IRIS, sample_weight=weight) == pytest.approx(-estimator.inertia_)


def test_kmeans_from_init_function_matches_sklearn():
    def choose_rows(x, k, random_state):
        return x[random_state.choice(len(x), k, replace=False)]

    options = {"init": choose_rows, "n_init": 4, "random_state": 0}
    weight = np.r_[np.ones(len(IRIS)), 0]
    estimator = KMeans(3, **options).fit(np.r_[IRIS, [[np.nan] * 4]], sample_weight=weight)
    reference = cluster.KMeans(3, tol=0, **options).fit(IRIS)
    assert_results_close(estimator, reference, "cluster_centers_ inertia_", 1e-5)
    assert estimator.fit_.restarts.loss.shape == (4,)
    assert estimator.fit_.restarts.loss.min() == estimator.fit_.loss


@pytest.mark.slow
def test_kmeans_finds_optimum_with_every_seed_type():
    best_inertia = cluster.KMeans(3, n_init=50, random_state=0).fit(WINE).inertia_
    fits = [
        KMeans(3, random_state=seed).fit(WINE) for seed in (7, np.random.RandomState(7))
    ]
    assert fits[0].inertia_ == pytest.approx(best_inertia, rel=1e-5)
    assert_array_equal(fits[0].fit_.restarts.loss, fits[1].fit_.restarts.loss)
    seeds = (*range(4), None)
    others = [KMeans(3, random_state=seed).fit(WINE) for seed in seeds]
    assert len({tuple(fitted.fit_.restarts.n_iter.tolist()) for fitted in others}) > 1
    assert len({fitted.labels_.tobytes() for fitted in others}) == 1


@pytest.mark.slow
def test_cosine_kmeans_ignores_row_length(rng):
    estimator = KMeans(3, metric="cosine", random_state=0).fit(WINE)
    rescaled = WINE * rng.uniform(0.1, 10, (len(WINE), 1))
    assert_allclose(np.linalg.norm(estimator.cluster_centers_, axis=1), 1, rtol=1e-6)
    assert_array_equal(estimator.predict(rescaled), estimator.labels_)
    assert_allclose(estimator.transform(rescaled), estimator.transform(WINE), atol=1e-5)
    assert estimator.fit_.params.metric == "cosine"
    assert estimator.score(rescaled) == pytest.approx(-estimator.inertia_, rel=1e-5)
