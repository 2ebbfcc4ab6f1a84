import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxunsup import FitWarning, Status, gmm, metrics, selection
from jaxunsup._engine.solvers import search
from tests.helpers import COVARIANCE_TYPES, KEY, f32

KEYS = [jax.random.key(seed) for seed in range(20)]


def make_narrow_and_wide_clusters(rng):
    labels = np.repeat([0, 1, 2], [600, 150, 150])
    centers, stds = np.array([[0, 0], [13, 2], [13, -2]]), np.array([[4], [0.5], [0.5]])
    return f32(centers[labels] + stds[labels] * rng.normal(size=(900, 2))), labels


def make_lattice(rng):
    """Return 16 clusters of unequal size. A single restart seldom finds them all."""
    labels = rng.choice(16, 1600, p=np.arange(2, 18) / 152)
    return f32(7 * np.stack(divmod(labels, 4), 1) + rng.normal(size=(1600, 2))), labels


def compute_adjusted_rand(fit, x, labels):
    return metrics.adjusted_rand(labels, gmm.predict(fit.params, x), labels.max() + 1)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized_code")
def test_fit_separates_narrow_clusters_beside_wide_cluster(rng):
    x, labels = make_narrow_and_wide_clusters(rng)
    assert min(compute_adjusted_rand(gmm.fit(key, x, 3), x, labels) for key in KEYS) > 0.97


@pytest.mark.filterwarnings("ignore::jaxunsup.FitWarning")  # One restart may collapse.
@pytest.mark.usefixtures("optimized_code")
@pytest.mark.slow
@pytest.mark.parametrize("covariance", COVARIANCE_TYPES)
def test_local_search_improves_single_start(covariance, rng):
    def fit_each_key(**options):
        return [
            gmm.fit(key, x, 16, n_init=1, covariance=covariance, **options) for key in KEYS
        ]

    x, labels = make_lattice(rng)
    unrefined, refined = fit_each_key(), fit_each_key(refine=True)
    assert min(compute_adjusted_rand(fit, x, labels) for fit in unrefined) < 0.97
    assert min(compute_adjusted_rand(fit, x, labels) for fit in refined) > 0.99
    for fit in refined:
        assert fit.status == Status.CONVERGED
        assert fit.loss <= fit.restarts.loss[0]
        assert_allclose(fit.loss, gmm.loss(fit.params, x), rtol=1e-6)
        assert fit.history[-1] == fit.loss


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.slow
def test_local_search_separates_parallel_elongated_clusters(rng):
    labels = np.arange(1800) % 6
    x = rng.normal(size=(1800, 2)) * [0.27, 4] + np.outer(labels, [2, 0])
    x = f32(x @ [[0.8, 0.6], [-0.6, 0.8]])
    assert (
        min(compute_adjusted_rand(gmm.fit(key, x, 6, n_init=2), x, labels) for key in KEYS)
        > 0.99
    )


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.slow
def test_sweep_runs_local_search_for_every_k(rng):
    x, labels = make_narrow_and_wide_clusters(rng)
    for key in KEYS[:8]:
        result = selection.sweep(gmm, key, x, range(1, 6), n_init=1, refine=True)
        assert result.best_k == 3
        assert compute_adjusted_rand(result.best_fit, x, labels) > 0.97


@pytest.mark.slow
def test_local_search_does_not_replace_converged_fit_with_collapsed(rng):
    x = rng.normal(size=(150, 2))
    fits = jax.vmap(lambda key: gmm.fit(key, x, 10))(jax.numpy.stack(KEYS))
    assert (fits.restarts.status == Status.DEGENERATE).any()
    has_converged_restart = (fits.restarts.status == Status.CONVERGED).any(1)
    assert has_converged_restart.sum() > 10
    assert (fits.status[has_converged_restart] == Status.CONVERGED).all()


@pytest.mark.slow
def test_local_search_is_skipped_at_max_iter(rng):
    with pytest.warns(FitWarning, match="max_iter"):
        fit = gmm.fit(KEY, make_lattice(rng)[0], 16, max_iter=2)
    assert fit.loss == fit.restarts.loss.min()


@pytest.mark.slow
def test_vmapped_and_batched_searches_match_sequential(rng, monkeypatch):
    def fit_mixture(key):
        return gmm.fit(key, x, 16, n_init=2, covariance="diag")

    x, _ = make_lattice(rng)
    sequential = jax.tree.map(lambda *leaves: np.stack(leaves), *map(fit_mixture, KEYS[:8]))
    assert (sequential.loss < sequential.restarts.loss.min(1) - 0.01).any()
    mapped = jax.vmap(fit_mixture)(jax.numpy.stack(KEYS[:8]))
    monkeypatch.setattr(search, "is_cpu", lambda: False)
    batched = jax.tree.map(lambda *leaves: np.stack(leaves), *map(fit_mixture, KEYS[:8]))
    for other in (mapped, batched):
        assert_array_equal(other.status, sequential.status)
        assert_allclose(other.loss, sequential.loss, rtol=1e-6)


def test_refine_rejects_non_boolean(rng):
    with pytest.raises(ValueError, match="refine"):
        gmm.fit(KEY, make_lattice(rng)[0], 2, refine="yes")
