"""`PCA` agrees with scikit-learn's class."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxunsup.estimators import PCA
from tests.estimators.helpers import IRIS, WINE, assert_results_close

PCA_ATTRIBUTES = (
    "n_components_ n_samples_ components_ explained_variance_ explained_variance_ratio_ "
    "singular_values_ noise_variance_"
)


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 3},
        {"n_components": 3, "whiten": True},
        pytest.param({"n_components": 0.9}, marks=pytest.mark.slow),
        pytest.param({"n_components": 3, "svd_solver": "full"}, marks=pytest.mark.slow),
        pytest.param({"n_components": 3, "svd_solver": "arpack"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_pca_matches_sklearn(options):
    x = WINE + 3
    estimator, reference = PCA(**options).fit(x), decomposition.PCA(**options).fit(x)
    assert_results_close(estimator, reference, f"{PCA_ATTRIBUTES} mean_", 1e-4)
    assert_results_close(estimator, reference, "transform", 1e-4, x)
    assert_results_close(
        estimator, reference, "inverse_transform", 1e-4, reference.transform(x)
    )
    # With whiten=True, scikit-learn's score is not the density of the data.
    assert_results_close(
        estimator, reference.set_params(whiten=False), "score score_samples", 1e-4, x
    )
    assert_allclose(estimator.get_covariance(), reference.get_covariance(), atol=1e-5)
    assert_allclose(estimator.get_precision(), reference.get_precision(), atol=1e-5)


@pytest.mark.slow
def test_pca_keeps_every_component_by_default():
    estimator, reference = PCA().fit(IRIS), decomposition.PCA().fit(IRIS)
    assert_results_close(estimator, reference, PCA_ATTRIBUTES, 1e-4)
    assert_results_close(estimator, reference, "transform score_samples", 1e-4, IRIS)
    assert_allclose(estimator.get_precision(), reference.get_precision(), rtol=1e-4)


@pytest.mark.slow
def test_pca_of_wide_data_has_one_component_per_row():
    x = load_digits().data[:20]
    estimator, reference = PCA().fit(x), decomposition.PCA().fit(x)
    assert_results_close(
        estimator, reference, "n_components_ explained_variance_ singular_values_", 1e-5
    )
    assert_allclose(estimator.components_[:19], reference.components_[:19], atol=1e-4)
    assert_allclose(estimator.get_covariance(), np.cov(x.T), atol=1e-3)
    assert_allclose(
        estimator.get_precision(), np.linalg.pinv(np.cov(x.T), 1e-10), atol=1e-5
    )


@pytest.mark.slow
def test_pca_counts_weights_as_rows_unless_normalized(rng):
    weight = rng.integers(4, size=len(WINE))
    x = np.where(weight[:, None] > 0, WINE, np.nan)
    estimator = PCA(3).fit(x, sample_weight=weight)
    repeated = WINE.repeat(weight, axis=0)
    reference = decomposition.PCA(3).fit(repeated)
    assert_results_close(
        estimator, reference, PCA_ATTRIBUTES.replace("n_samples_", ""), 1e-4
    )
    assert estimator.score(x, sample_weight=weight) == pytest.approx(
        reference.score(repeated)
    )
    for total in (1e-9, 1, 2, 50):
        estimator = PCA(3).fit(WINE, sample_weight=np.full(len(WINE), total / len(WINE)))
        assert_results_close(
            estimator, decomposition.PCA(3).fit(WINE), PCA_ATTRIBUTES, 1e-4
        )


@pytest.mark.slow
def test_pca_with_x64_has_float64_accuracy():
    with jax.enable_x64(True):
        estimator, reference = PCA(3).fit(WINE), decomposition.PCA(3).fit(WINE)
        assert_results_close(estimator, reference, PCA_ATTRIBUTES, 1e-12)
        assert_results_close(estimator, reference, "transform score_samples", 1e-12, WINE)


@pytest.mark.slow
def test_grid_search_over_pipeline_matches_sklearn():
    def run_grid_search(reducer):
        steps = make_pipeline(StandardScaler(), reducer, LogisticRegression())
        grid = {"pca__n_components": [1, 2, 0.8]}
        grid_search = GridSearchCV(steps, grid, scoring="neg_log_loss", error_score="raise")
        return grid_search.fit(*load_wine(return_X_y=True))

    estimator, reference = run_grid_search(PCA()), run_grid_search(decomposition.PCA())
    assert estimator.best_params_ == reference.best_params_
    assert_allclose(
        estimator.cv_results_["mean_test_score"],
        reference.cv_results_["mean_test_score"],
        1e-3,
    )
