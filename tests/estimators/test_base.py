"""What all the estimators share: validation, dtypes, pickling and column names."""

import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError

from jaxunsup import Fit
from jaxunsup.estimators import ICA, PCA, FactorAnalysis, GaussianMixture, KMeans
from jaxunsup.estimators._table import round_up_sample_size
from tests.estimators.helpers import IRIS, WINE
from tests.helpers import record_compilations

ESTIMATORS = [
    pytest.param(KMeans(3, random_state=0), marks=pytest.mark.slow),
    pytest.param(
        GaussianMixture(3, covariance_type="diag", random_state=0), marks=pytest.mark.slow
    ),
    pytest.param(FactorAnalysis(3, rotation="varimax"), marks=pytest.mark.slow),
    PCA(3, whiten=True),
    pytest.param(ICA(3, random_state=0), marks=pytest.mark.slow),
]


def get_data(estimator):
    """Return the data for which the estimator's own tests compile its programs."""
    return IRIS if isinstance(estimator, GaussianMixture) else WINE


def compute_output(estimator, x):
    is_mixture = isinstance(estimator, GaussianMixture)
    return estimator.predict_proba(x) if is_mixture else estimator.transform(x)


@pytest.mark.parametrize("estimator", ESTIMATORS[2:], ids=repr)
def test_attributes_are_invariant_to_scale_of_weights_below_one(estimator, rng):
    weight = rng.uniform(0.5, 1, len(WINE))
    small, large = (clone(estimator).fit(WINE, None, weight * unit) for unit in (2**-6, 1))
    for name, value in vars(large).items():
        if name.endswith("_") and name != "fit_":
            assert_allclose(getattr(small, name), value, rtol=1e-6, err_msg=name)


def test_masked_and_nullable_entries_are_nan():
    x, weight = WINE.copy(), np.arange(len(WINE)) != 4
    x[4, 2] = -9999
    masked = np.ma.masked_equal(x, -9999)
    durations = pd.DataFrame(WINE)
    durations[2] = np.where(weight, 1, -(2**63)).astype("m8[s]")
    for data in (masked, list(masked), pd.DataFrame(masked).convert_dtypes(), durations):
        with pytest.raises(ValueError, match=r"Row 4 .* column 2"):
            PCA(3).fit(data)
        estimator = PCA(3).fit(data, sample_weight=weight)
        assert_allclose(estimator.mean_[3:], WINE[weight, 3:].mean(0), atol=1e-6)
        with pytest.raises(ValueError, match="X contains NaN"):
            estimator.transform(data)
    with pytest.raises(ValueError, match="X contains NaN"):
        estimator.inverse_transform(masked[:, :3])


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_results_are_numpy_in_input_dtype_and_survive_pickling(estimator):
    for dtype in (np.float32, np.float64):
        x = get_data(estimator).astype(dtype)
        fitted = clone(estimator).fit(x)
        assert isinstance(fitted.fit_, Fit)
        output = compute_output(fitted, x)
        attributes = [value for name, value in vars(fitted).items() if name.endswith("_")]
        arrays = [a for a in (*attributes, output) if isinstance(a, np.ndarray | jax.Array)]
        assert all(type(a) is np.ndarray and a.flags.writeable for a in arrays)
        assert {a.dtype for a in arrays if a.dtype.kind == "f"} == {np.dtype(dtype)}
        assert_array_equal(compute_output(pickle.loads(pickle.dumps(fitted)), x), output)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_every_method_rejects_nan_and_inf(estimator):
    x = get_data(estimator).copy()
    fitted = clone(estimator).fit(x)
    names = "transform predict predict_proba score score_samples bic aic"
    methods = [getattr(fitted, name) for name in names.split() if hasattr(fitted, name)]
    for value in (np.nan, np.inf, -np.inf):
        x[100, 3] = value
        for method in methods:
            with pytest.raises(ValueError, match=r"X contains (NaN|infinity)"):
                method(x)


def test_data_frames_keep_column_names_and_index():
    frame = load_wine(as_frame=True).data
    frame.index += 1000
    estimator = PCA(3).set_output(transform="pandas")
    output = estimator.fit_transform(frame)
    assert list(output.columns) == ["pca0", "pca1", "pca2"]
    assert output.index.equals(frame.index)
    with pytest.raises(ValueError, match="feature names"):
        estimator.transform(frame.iloc[:, ::-1])


def test_sample_sizes_are_rounded_up_to_few_values():
    assert {round_up_sample_size(n) for n in range(1, 129)} == {128}
    assert all(n <= round_up_sample_size(n) <= 1.125 * n for n in range(256, 20_000))
    assert len({round_up_sample_size(n) for n in range(1, 20_000)}) < 60


def test_folds_share_one_compiled_fit():
    PCA(3).fit(WINE)
    with record_compilations() as names:
        fits = [PCA(3).fit(WINE[:n]) for n in (170, 171)]
    assert names == []
    assert_allclose(fits[1].mean_, WINE[:171].mean(0), atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (KMeans(11), "n_clusters=11 is more .* n_samples=10"),
        (KMeans(0), "n_clusters must be an integer"),
        (KMeans(2, init=np.zeros((3, 4))), r"init .* \(2, 4\), not shape \(3, 4\)"),
        (KMeans(2, init=np.full((2, 4), np.nan)), "init contains NaN"),
        (KMeans(2, init=lambda x, k, random_state: x), r"function .* not shape \(10, 4\)"),
        (KMeans(2, init=None), "init must be .* not None"),
        (KMeans(2, init="kmeans"), "init must be one of"),
        (GaussianMixture(11), "n_components=11 is more .* n_samples=10"),
        (GaussianMixture(covariance_type="round"), "covariance_type must be one of"),
        (FactorAnalysis(5), "n_components=5 is more .* n_features=4"),
        (FactorAnalysis(1, rotation="geomin"), "rotation must be one of"),
        (PCA(1.0), "n_components must be an integer, or a fraction"),
        (PCA("mle"), "n_components must be an integer"),
        (PCA(svd_solver="qr"), "svd_solver must be one of"),
        (PCA(whiten="yes"), "whiten must be"),
        (ICA(whiten=False), "whiten must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_invalid_parameter_is_named_in_error(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(IRIS[:10])


def test_invalid_data_raises_and_failed_fit_resets_estimator():
    estimator = PCA(3).fit(WINE)
    with pytest.raises(ValueError, match=r"X.reshape\(-1, 13\)"):
        estimator.transform(WINE.reshape(2, -1, 13))
    with pytest.raises(ValueError, match="n_components_=3"):
        estimator.inverse_transform(WINE)
    with pytest.raises(ValueError, match=r"sample_weight must have shape \(178,\)"):
        estimator.fit(WINE, sample_weight=np.ones(192))
    with pytest.raises(NotFittedError):
        estimator.transform(WINE)


def test_only_estimators_require_sklearn():
    program = """
import sys
import jaxunsup
assert "sklearn" not in sys.modules
sys.modules["sklearn"] = None
import jaxunsup.estimators
"""
    root = Path(__file__).parents[2]
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=root
    )
    assert run.stderr.splitlines()[-1].startswith("ImportError: jaxunsup.estimators")
    assert 'pip install ".[estimators]"' in run.stderr
