"""Data on which the maximum-likelihood mixture has the wrong clusters."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score

import jaxunsup
from experiments.benchmarks.recovery import FAMILIES, compare_fits
from jaxunsup import FitWarning, Status, gmm, selection
from jaxunsup._engine.data.rows import Rows
from jaxunsup._engine.stats.robust_scale import RobustScale
from jaxunsup.gmm._penalty import _compute_gaussian_gap
from tests.helpers import KEY, f32, f64

slow = pytest.mark.slow
ignore_degenerate = pytest.mark.filterwarnings("ignore::jaxunsup.FitWarning")


def compute_adjusted_rand(fit, x, labels):
    return adjusted_rand_score(labels, gmm.predict(fit.params, x))


def make_separated_clusters(rng):
    labels = rng.integers(4, size=2000)
    return 6 * rng.normal(size=(4, 6))[labels] + rng.normal(size=(2000, 6)), labels


def test_resolution_reflects_discrete_steps_and_ties(rng):
    noise = rng.normal(size=(2000, 4))
    inflated = np.where(rng.random(2000) < 0.3, 0, noise[:, 2])
    x = np.c_[noise[:, 0], 5 * np.rint(noise[:, 1]), inflated, noise[:, 3] > 1]
    scale = RobustScale.from_data(Rows(f32(x)))
    assert scale.resolution[0] < 1e-3
    assert_allclose(scale.resolution[1:], [5, 0.3 * (2 * np.pi) ** 0.5, 1], rtol=0.25)
    assert_allclose(scale.step, [0, 5, 0, 1], atol=1e-3)


@pytest.mark.parametrize("d", [1, 6, 500])
def test_gaussian_gap_matches_simulation(d, rng):
    y = rng.chisquare(d, 10**6) + d / 16
    expected = np.log(y.mean()) - np.log(y).mean()
    assert_allclose(_compute_gaussian_gap(d), expected, rtol=0.01)


@slow
@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_fit_recovers_cluster_with_constant_column(covariance, rng):
    x, labels = make_separated_clusters(rng)
    x[labels == 0, 0] = 0
    for seed in range(5):
        with pytest.warns(FitWarning, match="collapsed"):
            fit = gmm.fit(jax.random.key(seed), x, 4, covariance=covariance)
        assert compute_adjusted_rand(fit, x, labels) == 1
        assert fit.fault.which == gmm.predict(fit.params, x[labels == 0])[0]


@slow
@pytest.mark.parametrize(("has_fill_value", "expected_k"), [(False, 4), (True, 5)])
def test_sweep_accepts_collapse_required_by_data(has_fill_value, expected_k, rng):
    x, labels = make_separated_clusters(rng)
    if has_fill_value:
        x[0, 1], labels[0] = -9999, 4
    else:
        x[labels == 0, 0] = 0
    with pytest.warns(FitWarning, match="collapsed"):
        result = selection.sweep(gmm, KEY, x, range(3, 6))
    assert result.best_k == expected_k
    assert compute_adjusted_rand(result.best_fit, x, labels) == 1


@slow
@ignore_degenerate
@pytest.mark.parametrize("n", [120, 48], ids=["few rows", "singular"])
def test_fit_recovers_clusters_with_few_rows_per_column(n, rng):
    labels = np.arange(n) % 3
    x = 1.3 * rng.normal(size=(3, 20))[labels] + rng.normal(size=(n, 20))
    fit = gmm.fit(KEY, x, 3)
    assert compute_adjusted_rand(fit, x, labels) == 1


@slow
@ignore_degenerate
@pytest.mark.parametrize("indicator", ["one-hot", "rare flags"])
def test_indicator_columns_do_not_determine_clusters(indicator, rng):
    labels = np.arange(600) % 4
    x = rng.normal(size=(600, 3)) + 8 * np.eye(4, 3)[labels]
    one_hot, flags = np.eye(3)[rng.integers(3, size=600)], rng.random((600, 3)) < 0.005
    x = np.c_[x, one_hot if indicator == "one-hot" else flags]
    fit = gmm.fit(KEY, x, 4)
    assert compute_adjusted_rand(fit, x, labels) == 1
    assert_allclose(gmm.step(fit.params, x).scales, fit.params.scales, atol=1e-3)


@slow
@pytest.mark.usefixtures("optimized_code")
@pytest.mark.parametrize(
    "name", ["nested", "zero-inflated", "saturated", "Student-t, 3 dof"]
)
def test_cluster_recovery_matches_scikit_learn(name):
    scores = np.array([compare_fits(FAMILIES[name], seed, "full") for seed in range(24)])
    assert scores[:, 0].mean() > scores[:, 1].mean() - 0.02


@slow
def test_heavily_weighted_rows_do_not_form_component(rng):
    x = rng.normal(size=(200, 4)) + 5 * np.eye(4)[np.arange(200) % 3]
    weight = rng.lognormal(0, 0.6, 200)
    fit = gmm.fit(KEY, x, 6, sample_weight=weight / weight.mean())
    assert fit.status == Status.CONVERGED
    assert gmm.e_step(fit.params, x).sum(0).min() > 4 + 1.5


def test_small_narrow_cluster_keeps_variance(rng):
    x = f32(np.r_[rng.normal(size=(1960, 3)), 6 + rng.normal(size=(20, 3)) / 2e4])
    params = gmm.fit(KEY, x, 2).params
    narrow = params.covariances[params.weights.argmin()]
    assert_allclose(np.diag(narrow), f64(x[1960:]).var(0), rtol=0.01)


def test_discrete_floor_is_inactive_for_one_component_and_exact_clusters(rng):
    labels = np.arange(300) % 3
    x = np.eye(3)[labels]
    with pytest.warns(FitWarning, match="constant or follows"):
        assert_allclose(gmm.fit(KEY, x, 3).params.means.max(1), 1, atol=1e-6)
    x[:, 1:] = x[:, :1] + 0.01 * rng.normal(size=(300, 2))
    start = gmm.Params(np.zeros(1), np.zeros((1, 3)), np.eye(3)[None])
    expected = np.linalg.cholesky(np.cov(x.T, bias=True))
    assert_allclose(gmm.step(start, x).scales[0], expected, rtol=1e-2, atol=1e-4)


def test_penalty_is_small_on_gaussian_clusters_and_is_saved(rng, tmp_path):
    x = rng.normal(size=(2000, 3)) @ np.triu(np.ones((3, 3)))
    fit = gmm.fit(KEY, np.r_[x[:1000], 40 + 3 * x[1000:, ::-1]], 2)
    assert abs(fit.penalty) < 1e-3
    jaxunsup.save(tmp_path / "fit.npz", fit)
    assert jaxunsup.load(tmp_path / "fit.npz").penalty == fit.penalty


@slow
def test_gradient_is_accurate_on_flat_likelihood():
    def compute_statistic(x, params, tol):
        fit = gmm.fit_from(params, x, tol=tol)
        return (fit.params.means**2).sum() + (fit.params.weights**2).sum(), fit.params

    # The flattest case is limited by rounding, so compile it as users do.
    options = {"xla_backend_optimization_level": 3}
    compute_gradient = jax.jit(
        jax.grad(compute_statistic, has_aux=True), compiler_options=options
    )
    start = gmm.Params(np.zeros(2), np.eye(2)[::-1] * [1, 0], np.ones((2, 2)))
    for seed in range(10):
        x = np.random.default_rng(seed).normal(size=(4000, 2))
        x = f32(x + np.outer(np.arange(4000) % 2, [1, 0]))
        gradient32, params = compute_gradient(x, jax.tree.map(f32, start), None)
        with jax.enable_x64():
            gradient64 = f64(compute_gradient(f64(x), jax.tree.map(f64, params), 1e-12)[0])
        assert np.linalg.norm(f64(gradient32) - gradient64) < 1e-2 * np.linalg.norm(
            gradient64
        )
