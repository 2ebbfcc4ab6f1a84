"""Properties that must hold for any data, checked on examples that Hypothesis draws.

Each model has one shape and always gets weights, so it compiles once. The examples are
the same in every run; `--hypothesis-profile=thorough` draws many new ones.
"""

import dataclasses
import warnings
from collections.abc import Callable
from types import ModuleType

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose

import jaxunsup
from jaxunsup import FitWarning, Status, fa, gmm, ica, kmeans, pca, zca
from tests.helpers import COVARIANCE_TYPES, KEY, f32, f64

pytestmark = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class Model:
    module: ModuleType
    generate: Callable
    shape: tuple[int, int]
    arguments: tuple = ()
    options: dict = dataclasses.field(default_factory=dict)
    is_column_scale_invariant: bool = False

    def make_data(self, seed):
        """Return multiples of 1/256, to which float32 adds an integer offset exactly."""
        x = f64(self.generate(np.random.default_rng(seed), *self.shape))
        return np.round(256 * x) / 256

    def fit(self, x, weight=None):
        weight = np.ones(len(x)) if weight is None else weight
        keys = () if self.module in (pca, zca) else (KEY,)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return self.module.fit(
                *keys, f32(x), *self.arguments, sample_weight=f32(weight), **self.options
            )

    def compute_invariants(self, fit, x):
        """Return per-row values that are invariant to origin, scale and cluster order."""
        params, x = fit.params, f32(x)
        if self.module is kmeans:
            distances = np.sort(kmeans.transform(params, x))
            return distances[:, :1] / distances[:, 1:]
        if self.module is gmm:
            log_prob = gmm.log_prob(params, x)
            return np.c_[np.sort(gmm.e_step(params, x)), (log_prob - log_prob.mean()) / 10]
        options = {"whiten": True} if self.module is pca else {}
        return np.asarray(self.module.transform(params, x, **options))

    def assert_equivalent(self, fit, x, other_fit, other_x):
        assert fit.status == other_fit.status
        assert_allclose(
            self.compute_invariants(fit, x),
            self.compute_invariants(other_fit, other_x),
            atol=3e-3,
        )


def make_clusters(rng, n, d):
    centers = np.linspace(-1, 1, d) ** np.arange(1, 4)[:, None] * [[10], [20], [-30]]
    return centers[np.arange(n) % 3] + rng.normal(size=(n, d))


def make_factors(rng, n, d):
    """Return two factors of clearly different variances, which load on every column."""
    loadings = rng.uniform(0.7, 1.3, (2, d)) * [np.ones(d), (-1) ** np.arange(d) * 0.6]
    return rng.normal(size=(n, 2)) @ loadings + 0.4 * rng.normal(size=(n, d))


def make_sources(rng, n, d):
    mixing = np.diag(np.arange(1.0, d + 1)) + np.triu(rng.uniform(0.5, 1, (d, d)), 1)
    return rng.laplace(size=(n, d)) @ mixing


MODELS = {
    "kmeans": Model(kmeans, make_clusters, (120, 3), (3,)),
    "kmeans by matmul": Model(kmeans, make_clusters, (120, 10), (3,)),
    **{
        f"gmm {covariance}": Model(
            gmm,
            make_clusters,
            (120, 3),
            (3,),
            {"covariance": covariance},
            covariance != "spherical",
        )
        for covariance in COVARIANCE_TYPES
    },
    "fa": Model(fa, make_factors, (120, 8), (2,), {}, True),
    "fa wide": Model(fa, make_factors, (30, 40), (2,), {}, True),
    "pca": Model(pca, make_factors, (120, 8), (2,)),
    "pca svd": Model(pca, make_factors, (120, 8), (2,), {"solver": "svd"}),
    "pca wide": Model(pca, make_factors, (30, 40), (2,)),
    "pca iterative": Model(pca, make_factors, (120, 40), (2,), {"solver": "iterative"}),
    "pca standardized": Model(
        pca, make_factors, (120, 8), (2,), {"standardize": True}, True
    ),
    "ica": Model(ica, make_sources, (600, 3), (), {}, True),
    "zca": Model(zca, make_factors, (120, 8)),
}
each_model = pytest.mark.parametrize("name", MODELS)
seeds = st.integers(0, 2**32 - 1)
FINITE_FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)


@each_model
@given(seed=seeds, data=st.data())
def test_fit_is_invariant_to_translation(name, seed, data):
    model = MODELS[name]
    x = model.make_data(seed)
    shifted = x + data.draw(arrays(int, x.shape[1], elements=st.integers(-2000, 2000)))
    fit, other_fit = model.fit(x), model.fit(shifted)
    model.assert_equivalent(fit, x, other_fit, shifted)
    assert_allclose(other_fit.loss, fit.loss, rtol=1e-4, atol=1e-5)


@each_model
@given(seed=seeds, exponent=st.floats(-15, 15))
def test_fit_is_invariant_to_scale(name, seed, exponent):
    model = MODELS[name]
    x = model.make_data(seed)
    scaled = x * 10**exponent
    model.assert_equivalent(model.fit(x), x, model.fit(scaled), scaled)


@pytest.mark.parametrize(
    "name", [n for n, m in MODELS.items() if m.is_column_scale_invariant]
)
@given(seed=seeds, data=st.data())
def test_fit_is_invariant_to_column_scales(name, seed, data):
    model = MODELS[name]
    x = model.make_data(seed)
    scaled = x * 10 ** data.draw(arrays(float, x.shape[1], elements=st.floats(-15, 15)))
    model.assert_equivalent(model.fit(x), x, model.fit(scaled), scaled)


@each_model
@given(seed=seeds)
def test_fit_is_invariant_to_row_order(name, seed):
    model = MODELS[name]
    x = model.make_data(seed)
    model.assert_equivalent(
        model.fit(x), x, model.fit(np.random.default_rng(seed).permutation(x)), x
    )


@each_model
@given(seed=seeds, exponent=st.floats(-30, 30))
def test_weights_equal_repeated_rows_at_any_scale(name, seed, exponent):
    model = MODELS[name]
    x = model.make_data(seed)
    # The counts sum to the row count, so that both fits have the same shape.
    counts = np.bincount(
        np.random.default_rng(seed).integers(len(x), size=len(x)), minlength=len(x)
    )
    repeated, weighted = model.fit(np.repeat(x, counts, 0)), model.fit(x, counts)
    model.assert_equivalent(weighted, x, repeated, x)
    assert_allclose(weighted.loss, repeated.loss, rtol=1e-4, atol=1e-5)
    model.assert_equivalent(weighted, x, model.fit(x, counts * 10**exponent), x)


@each_model
@given(seed=seeds, data=st.data())
def test_fit_ignores_position_and_values_of_zero_weight_rows(name, seed, data):
    model = MODELS[name]
    x = model.make_data(seed)
    padding_count = data.draw(st.integers(1, len(x) // 4))
    trailing_mask = np.arange(len(x)) < len(x) - padding_count
    shuffled_mask = np.random.default_rng(seed).permutation(trailing_mask)
    padded = np.empty(x.shape, np.float32)
    padded[shuffled_mask] = x[trailing_mask]
    padded[~shuffled_mask] = data.draw(arrays(np.float32, (padding_count, x.shape[1])))
    fit, other_fit = model.fit(x, trailing_mask), model.fit(padded, shuffled_mask)
    model.assert_equivalent(fit, x, other_fit, x)
    assert_allclose(other_fit.loss, fit.loss, rtol=1e-4, atol=1e-5)


@st.composite
def corrupt_data(draw, x):
    """Apply one to three defects that occur in real data to a copy of `x`."""
    (n, d), x = x.shape, x.copy()
    column, columns = st.integers(0, d - 1), st.integers(0, d - 1) | st.just(slice(None))
    rows = st.integers(0, n - 1) | st.builds(
        slice, st.none(), st.none(), st.integers(1, 20)
    )
    magnitudes = st.floats(-20, 20).map(lambda exponent: 10**exponent)
    for _ in range(draw(st.integers(1, 3))):
        match draw(st.sampled_from(["fill", "offset", "scale", "copy", "round", "repeat"])):
            case "fill":
                x[draw(rows), draw(columns)] = draw(
                    st.just(-9999) | magnitudes | FINITE_FLOATS
                )
            case "offset":
                x[draw(rows | st.just(slice(None))), draw(columns)] += 10 ** draw(
                    st.floats(0, 9)
                )
            case "scale":
                x[:, draw(columns)] *= draw(magnitudes)
            case "copy":
                x[:, draw(column)] = x[:, draw(column)] * draw(st.floats(-3, 3))
            case "round":
                step = draw(st.floats(0.5, 30))
                x = np.round(x / step) * step
            case "repeat":
                x = x[np.arange(n) % draw(st.integers(1, 12))]
    assume(np.abs(x).max() <= np.finfo(np.float32).max)
    return x


@each_model
@given(seed=seeds, data=st.data())
def test_result_is_finite_or_status_reports_divergence(name, seed, data):
    model = MODELS[name]
    x = f32(
        data.draw(
            corrupt_data(model.make_data(seed))
            | arrays(np.float32, model.shape, elements=FINITE_FLOATS)
        )
    )
    log_weight_scale = data.draw(st.sampled_from([0, 1, 10]))
    weight = f32(np.exp(log_weight_scale * np.random.default_rng(seed).normal(size=len(x))))
    fit = model.fit(x, weight)
    assert fit.status != Status.INVALID_INPUT
    if fit.status == Status.DIVERGED:
        with pytest.warns(FitWarning, match="too large or too small"):
            jaxunsup.check(fit)
        magnitudes = np.abs(x[x != 0])
        assert magnitudes.max() > 1e12 or magnitudes.min() < 1e-12
        return

    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((fit.params, fit.loss)))
    assert not np.isnan(fit.history).any()
    if model.module in (kmeans, gmm):
        assert (model.module.predict(fit.params, x) >= 0).all()
    if model.module in (kmeans, pca, zca):
        assert fit.loss >= 0
    if fit.status == Status.CONVERGED:
        loss = model.module.loss(fit.params, x, sample_weight=weight)
        atol = {kmeans: 1e-30, pca: 1e-30}.get(model.module, 1e-4)
        assert_allclose(
            fit.loss, loss, rtol=1e-3 if model.module is pca else 1e-4, atol=atol
        )
