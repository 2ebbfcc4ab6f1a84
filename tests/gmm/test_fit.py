import jax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, load_sample_image

from jaxunsup import FitWarning, Status, gmm
from tests.helpers import KEY, assert_never_rises, f32, f64, make_blobs


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_acceleration_converges_faster_than_plain_em(covariance, rng):
    x, _ = make_blobs(rng, n=2000, gap=2)
    params = gmm.init(KEY, x, 3, covariance=covariance)
    fit = gmm.fit_from(params, x)
    losses = []
    for _ in range(2 * int(fit.n_iter)):
        params = gmm.step(params, x)
        losses.append(gmm.loss(params, x))
    assert_never_rises(losses)
    assert_never_rises(fit.history)
    assert fit.loss < losses[-1]
    assert_allclose(gmm.step(fit.params, x).means, fit.params.means, atol=3e-4)


def test_vmapped_fit_has_batched_properties(rng):
    x, _ = make_blobs(rng)
    fits = jax.vmap(lambda key: gmm.fit(key, x, 3, n_init=1, covariance="spherical"))(
        jax.random.split(KEY, 4)
    )
    assert (fits.status == Status.CONVERGED).all()
    assert fits.params.covariances.shape == (4, 3, 3, 3)
    assert_allclose(fits.params.weights.sum(1), 1, rtol=1e-6)


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.slow
def test_rank_deficient_component_converges():
    photo = f32(load_sample_image("china.jpg"))
    x = photo[:426, :639].reshape(142, 3, 213, 3, 3).swapaxes(1, 2).reshape(-1, 27)[::60]
    with pytest.warns(FitWarning, match="collapsed"):
        fit = gmm.fit(KEY, x, 12, n_init=24)
    assert fit.restarts.n_iter.max() < 300


@pytest.mark.usefixtures("optimized_code")
@pytest.mark.slow
def test_full_covariances_converge_on_mostly_constant_pixels():
    x = load_digits().data[:600]
    with pytest.warns(FitWarning, match="collapsed"):
        fit = gmm.fit(KEY, x, 4, n_init=3)
    assert (fit.restarts.status == Status.DEGENERATE).all()
    assert fit.restarts.n_iter.max() < 300
    assert_allclose(fit.loss, gmm.loss(fit.params, x), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["diag", "spherical"])
@pytest.mark.parametrize("gap", [3, 3000], ids=["overlapping", "far apart"])
def test_wide_diagonal_fit_reaches_float64_optimum(covariance, gap, rng):
    x, _ = make_blobs(rng, n=6000, d=24, k=3, gap=gap)
    x = f32(1e3 + x)
    start = gmm.init(KEY, x, 3, covariance=covariance)
    fit = gmm.fit_from(start, x)
    with jax.enable_x64():
        exact = gmm.Params(*map(f64, fit.params))
        loss, next_params = gmm.loss(exact, f64(x)), gmm.step(exact, f64(x))
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.loss, loss, rtol=1e-6)
    assert_allclose(next_params.scales, exact.scales, rtol=2e-5)
    assert_allclose(next_params.means, exact.means, rtol=3e-7)
    assert_never_rises(fit.history)
