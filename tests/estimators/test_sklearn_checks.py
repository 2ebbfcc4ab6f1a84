"""The estimators pass scikit-learn's own checks."""

import jax
import numpy as np
import pytest
from sklearn.utils import estimator_checks

from jaxunsup.estimators import ICA, PCA, FactorAnalysis, GaussianMixture, KMeans

pytestmark = [
    pytest.mark.slow,
    # The checks fit a few rows of noise, which makes most models degenerate.
    pytest.mark.filterwarnings("ignore::jaxunsup.FitWarning"),
]

WEIGHT_CHECK = "check_sample_weight_equivalence_on_dense_data"
SHUFFLED_ROWS_REASON = (
    "The check shuffles the rows, which changes the initial centers and the cluster order."
)
WIDE_DATA_REASON = (
    "With more columns than rows, n_components=None counts the rows, and repeating them "
    "adds components. The check also requires a tolerance of 1e-7, beyond float32."
)
SINGULAR_DATA_REASON = (
    "With 9 distinct rows in 30 columns every partition is an optimum. The initial params "
    "and the effective sample size determine which one is found."
)
XFAIL_REASONS = {
    KMeans: SHUFFLED_ROWS_REASON,
    GaussianMixture: SINGULAR_DATA_REASON,
    FactorAnalysis: WIDE_DATA_REASON,
    PCA: WIDE_DATA_REASON,
    ICA: WIDE_DATA_REASON,
}


@estimator_checks.parametrize_with_checks(
    [KMeans(2), GaussianMixture(2), FactorAnalysis(), PCA(), ICA()]
)
def test_estimator_passes_sklearn_check(estimator, check, request):
    # Marked here because parametrize_with_checks has no strict mode before 1.8.
    if check.func.__name__ == WEIGHT_CHECK:
        reason = XFAIL_REASONS[type(estimator)]
        request.applymarker(
            pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
        )
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        KMeans(2, init=np.random.default_rng(0).uniform(size=(2, 30))),
        FactorAnalysis(2, tol=1e-11),
        PCA(2),
        ICA(2, tol=1e-11),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_weight_check_passes_with_x64_and_explicit_options(estimator):
    with jax.enable_x64(True):
        getattr(estimator_checks, WEIGHT_CHECK)(type(estimator).__name__, estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
    ],
)
@pytest.mark.parametrize(
    "estimator", [PCA(2), KMeans(2), FactorAnalysis(2), ICA(2)], ids=repr
)
def test_transformer_passes_feature_name_and_output_check(estimator, check):
    is_output_check = check is estimator_checks.check_set_output_transform
    if is_output_check and isinstance(estimator, FactorAnalysis | ICA):
        # This check has 5 columns, so 4 components share the default's compiled programs.
        estimator = type(estimator)(4)
    check(type(estimator).__name__, estimator)
